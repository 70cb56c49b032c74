"""Scoring episodes with a reward model."""

import functools
from collections.abc import Sequence

import attrs

from fstep.core.state import Params
from fstep.data.config import DataConfig
from fstep.data.encode.contents import Chat
from fstep.data.encode.encoder import Encoder
from fstep.data.encode.single import encode_row
from fstep.data.encode.template import Template
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import Conversation
from fstep.data.example import Example, Tokens
from fstep.data.read.rows import RowError
from fstep.models.model import Model
from fstep.objectives.rl.episodes import Episode
from fstep.objectives.rl.rollout import for_each_example
from fstep.validation.errors import InputError


@attrs.frozen(eq=False, slots=False)
class RewardModel:
    """It reads an episode encoded as its training pairs were, and of a long one the end."""

    model: Model
    params: Params

    def __call__(self, episodes: Sequence[Episode]) -> list[float | None]:
        examples: list[Example] = []
        for episode in episodes:
            if episode.row.sequences[0].media:
                examples.append(Example((self._with_pictures(episode),), id=len(examples)))
                continue
            ids = self._encoded(episode)
            ids = ids[-(self.model.info.context_length or len(ids)) :]
            examples.append(Example((Tokens(ids, [0] * len(ids)),), id=len(examples)))
        return for_each_example(self.model, examples, lambda batch: self.model(self.params, batch).scores().unbind())

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.tokenizer)

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self._tokenizer, {})

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer, DataConfig(path="-", max_length=self.model.info.context_length), "sequence")

    def _with_pictures(self, episode: Episode) -> Tokens:
        """By its own processor. A placeholder that was sampled stands for no picture."""
        token, prompt = self.model.capabilities.seeing().processor.token, episode.prompt
        answer = [message | {"content": message["content"].replace(token, "")} for message in episode.completion]
        messages = prompt[: -1 if prompt[-1]["role"] == "assistant" else None] + answer
        images = [media.picture.file for media in episode.row.sequences[0].media]
        try:
            return encode_row(self._encoder, {"messages": messages, "images": images})
        except RowError as error:
            raise self._cannot_score(episode, error) from None

    def _cannot_score(self, episode: Episode, error: RowError) -> InputError:
        return InputError(f"{self.model.info.name} cannot score the episode of {episode.row.origin}: {error}.")

    def _encoded(self, episode: Episode) -> list[int]:
        tokenizer, prompt, completion = self.model.tokenizer, episode.prompt, episode.completion
        if not isinstance(prompt, list):
            continuing = self.model.info.conventions > 1  # the completion then has its own first space
            return [
                *tokenizer.encode(prompt),
                *self._tokenizer.ids([completion], continuing)[0],
                tokenizer.eos_token_id,
            ]
        messages = prompt[: -1 if prompt[-1]["role"] == "assistant" else None] + completion
        if not any("tool_calls" in message for message in completion):
            return list(tokenizer.apply_chat_template(messages, return_dict=False))
        try:
            return self._tokenizer.ids(
                [Conversation(self._template, Chat(messages, ()), True, set()).render(messages)]
            )[0]
        except RowError as error:
            raise self._cannot_score(episode, error) from None
