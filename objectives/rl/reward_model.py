"""Scoring episodes with a reward model."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from fstep.chat.answers import joined
from fstep.core.state import Params
from fstep.data.config import DataConfig
from fstep.data.encode.content import Chat
from fstep.data.encode.encoder import Encoder, encode_row
from fstep.data.encode.template import Template
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import Conversation
from fstep.data.example import Example, Tokens
from fstep.data.read.rows import RowError
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.targets import per_example


@attrs.frozen(eq=False, slots=False)
class RewardModel:
    """Scores episodes with a model. Each is encoded as its training pairs were, and a long one keeps its end."""

    model: Model
    params: Params

    def __call__(self, episodes: Sequence[Episode]) -> list[float | None]:
        examples = [Example((self._tokens(episode),), id=index) for index, episode in enumerate(episodes)]
        return per_example(self.model, examples, lambda batch: self.model(self.params, batch).scores().unbind())

    def _tokens(self, episode: Episode) -> Tokens:
        try:
            if episode.row.sequences[0].media:
                return self._with_pictures(episode)
            ids = self._ids(episode.prompt, episode.completion)
        except RowError as error:
            name = self.model.info.name
            raise InputError(f"{name} cannot score the episode of {episode.row.origin}: {error}.") from None
        ids = ids[-(self.model.info.context_length or len(ids)) :]
        return Tokens(ids, [0] * len(ids))

    def _ids(self, prompt: Any, completion: Any) -> list[int]:
        tokenizer = self.model.tokenizer
        if not isinstance(prompt, list):
            (continuation,) = self._tokenizer.ids([completion], continuing=True)  # it has its own first space
            return [*tokenizer.encode(prompt), *continuation, tokenizer.eos_token_id]
        messages = joined(prompt, completion)
        if not any("tool_calls" in message for message in completion):
            return list(tokenizer.apply_chat_template(messages, return_dict=False))
        conversation = Conversation(self._template, Chat(messages, ()), True, set())
        return self._tokenizer.ids([conversation.render(messages)])[0]

    def _with_pictures(self, episode: Episode) -> Tokens:
        """Encode it with this model's own processor. A placeholder that was sampled stands for no picture."""
        token = self.model.capabilities.seeing().processor.token
        answer = [message | {"content": message["content"].replace(token, "")} for message in episode.completion]
        images = [media.picture for media in episode.row.sequences[0].media]
        return encode_row(self._encoder, {"messages": joined(episode.prompt, answer), "images": images})

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.tokenizer)

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer, {})

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer, DataConfig(path="-", max_length=self.model.info.context_length), "sequence")
