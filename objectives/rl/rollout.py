"""A rollout's episodes: sampling them from a window's prompts, reading their answers, and passes over their examples.

An episode has one turn here. Those with tools, which have several, are played in `dialogue.py`.
"""

import functools
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core.ranks import to_device
from fstep.core.rng import Key
from fstep.data.batch import Forest
from fstep.data.config import DataConfig
from fstep.data.encode.content import Chat, Message
from fstep.data.encode.encoder import Encoder
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.example import Example, Tokens
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.models.sampler import Decoding, Generate, Reply, Request

NO_DATA = DataConfig(path="-")

_REASONING_MARKS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("to=self<|message|>", "<|eom|>"),
    ("<|content_thinking|>", "<|end_message|>"),
)
# Where a turn has several parts, such as "<|channel|>final<|message|>", the model writes their headers too.
_HEADER = re.compile(r"(?:^|<\|start\|>)(?:(?!<\|start\|>).)*?<\|message\|>|<\|turn>model\n")
_TAIL = 8  # tokens of the context, enough to hold an opening mark and to decide a first space


class Turn(NamedTuple):
    context: list[int]
    """The tokens that the reply was sampled from. If the turn `continues`, only those after the last reply."""
    reply: Reply
    continues: bool = False


@attrs.frozen(eq=False)
class Episode:
    """One sample of one prompt."""

    row: Example
    prompt: Any
    """The text or the messages that it began from."""
    completion: Any
    """What followed, as a reward reads it."""
    turns: Sequence[Turn]
    """There is none where the prompt alone fills the context."""
    finished: bool
    """Whether the model ended it, and not a limit."""
    calls: int = 0
    failed_calls: int = 0
    written: str = ""
    """Its last turn as the model wrote it, with the reasoning and its tags, and without the stop token."""

    @property
    def sampled(self) -> list[int]:
        return [token for turn in self.turns for token in turn.reply.ids]

    def example(self, index: int) -> Example:
        """The example whose targets are the sampled tokens. A turn whose context was rewritten begins a sequence."""
        sequences: list[tuple[list[int], list[int]]] = []
        for context, reply, continues in self.turns:
            ids, weights = sequences[-1] if sequences else ([], [])
            if not continues and (not ids or context[: len(ids)] != ids):
                ids, weights = [], []
                sequences.append((ids, weights))
            added = context if continues else context[len(ids) :]
            weights += [0] * len(added) + [1] * len(reply.ids)
            ids += added + reply.ids
        prompt = self.row.sequences[0]
        tokens = tuple(Tokens(*sequence, prompt.media) for sequence in sequences) or (Tokens(prompt.ids[:1], [0]),)
        return attrs.evolve(self.row, sequences=tokens, id=index)


class Prompter:
    """Samples episodes of one turn from a window's prompts."""

    def __init__(self, model: Model, data: DataConfig, decoding: Decoding) -> None:
        self._model = model
        self._data = data
        self._decoding = decoding
        self._answers = Answers(model.tokenizer)

    def decoding(self, window: Sequence[Example]) -> Decoding:
        """How to sample this window. A conversation also stops where its template ends a turn."""
        has_chats = any(isinstance(example.fields.get("prompt"), list) for example in window)
        return self._chat_decoding if has_chats else self._decoding

    @functools.cached_property
    def _chat_decoding(self) -> Decoding:
        data = DataConfig(path="-", template_options=self._data.template_options)
        encoder = Encoder(Tokenizer(self._model.tokenizer), data, "prompt")
        encoder.encode([Chat([{"role": "user", "content": "?"}], ())])
        return attrs.evolve(self._decoding, stop=self._decoding.stop | encoder.terminators)

    def episodes(self, generate: Generate, rows: Sequence[Example], samples: int, key: Key) -> list[Episode]:
        """Sample an episode for each of `rows`, which has each prompt `samples` times."""
        contexts = [row.sequences[0].ids.tolist() for row in rows]
        requests = [
            Request(*divmod(index, samples), contexts[index], self._decoding.max_new_tokens, row.sequences[0].media)
            for index, row in enumerate(rows)
        ]
        episodes = []
        for row, context, reply in zip(rows, contexts, generate(requests, key), strict=True):
            prompt = row.fields.get("prompt")
            completion = self._answers.completion(prompt, context, reply)
            written = self._answers.written(prompt, context, reply)
            episodes.append(Episode(row, prompt, completion, [Turn(context, reply)], reply.finished, written=written))
        return episodes


def decoding(model: Model, max_new_tokens: int, stop: Sequence[str] = (), **options: Any) -> Decoding:
    """How to sample until the tokenizer's EOS, one of the model's generation config, or one of `stop`."""
    return Decoding(max_new_tokens, stop=model.info.stop_ids | stop_ids(model.tokenizer, stop), **options)


def stop_ids(tokenizer: Any, stop: Sequence[str]) -> set[int]:
    vocabulary = tokenizer.get_vocab()
    if unknown := [token for token in stop if token not in vocabulary]:
        raise InputError(
            f"objective.stop: {unknown[0]!r} is not a token of this model. Give tokens as its vocabulary does."
        )
    return {vocabulary[token] for token in stop}


def sampling_key(key: Key | None) -> Key:
    """The key of a rollout's draws. Evaluation has no key, and draws the same numbers every time."""
    return (key or Key(0)).fold("sample")


class Answers:
    """Turns sampled tokens into the text that a reward reads: no special token, and the reasoning set apart."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        template, added = str(tokenizer.chat_template), tokenizer.get_added_vocab()
        known = (pair for pair in _REASONING_MARKS if all(mark in template or mark in added for mark in pair))
        self.marks = next(known, None)
        """The tags that open and close the model's reasoning, if it has any."""
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        specials |= set(tokenizer.all_special_tokens)
        self._special = re.compile("|".join(map(re.escape, sorted(specials, key=len, reverse=True))))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def completion(self, prompt: Any, context: Sequence[int], reply: Reply) -> str | list[Message]:
        """The reply as text, or as messages if the prompt is, as TRL has it."""
        if isinstance(prompt, list):
            return [self.message(*self.parts(prompt, context, reply))]
        tags = self.marks or ()  # they stay, since a text has no other place for its reasoning
        return self._special.sub(lambda token: token[0] if token[0] in tags else "", self._continuation(context, reply))

    def written(self, prompt: Any, context: Sequence[int], reply: Reply) -> str:
        """A turn's whole text but for its stop token. It begins with any words or opening tag that it was given."""
        if not isinstance(prompt, list):
            return self._continuation(context, reply)
        if prompt and prompt[-1]["role"] == "assistant" and prompt[-1]["content"]:
            return str(prompt[-1]["content"]) + self._continuation(context, reply)
        text = self.decode(_without_stop(reply))
        if not self.marks:
            return text
        # The template may have opened the block. A model that ends its turn without closing it has answered at once.
        opening, closing = self.marks
        _, opened, space = self.decode(context[-_TAIL:]).rpartition(opening)
        is_inside = opened and not space.strip() and (closing in text or not reply.finished)
        return opening + space + text if is_inside else text

    def parts(self, messages: list[Message], context: Sequence[int], reply: Reply) -> tuple[str, str]:
        """A turn's reasoning, and the rest with its special tokens."""
        text = self.written(messages, context, reply)
        if not self.marks:
            return "", text
        opening, closing = self.marks
        before, has_block, after = text.partition(opening)
        reasoning, _, rest = after.partition(closing)
        return (reasoning.strip(), (before + rest).strip()) if has_block else ("", text)

    def keeps_reasoning(self, written: str, message: Message, reply: Reply) -> bool:
        """Whether a template's text for a turn still has its block of reasoning, even an empty one."""
        closing = self.marks[1] if self.marks else ""
        lost_block = closing not in written and closing in self.decode(reply.ids)
        return not lost_block and message.get("reasoning_content", "") in written

    def message(self, reasoning: str, text: str) -> Message:
        message: Message = {"role": "assistant", "content": self._special.sub("", _HEADER.sub("", text))}
        return message | {"reasoning_content": reasoning} if reasoning else message

    def _continuation(self, context: Sequence[int], reply: Reply) -> str:
        """Decode the reply after its context. Alone, it would lose its first space to SentencePiece."""
        tail = list(context[-_TAIL:])
        return self.decode([*tail, *_without_stop(reply)]).removeprefix(self.decode(tail))


def _without_stop(reply: Reply) -> list[int]:
    return reply.ids[:-1] if reply.finished else reply.ids


def metrics(episodes: Sequence[Episode], seconds: float) -> dict[str, float | None]:
    return {
        "completion_length": mean([len(episode.sampled) for episode in episodes]),
        "cut_off": mean([not episode.finished for episode in episodes]),
        "sampling_seconds": seconds,
    }


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


@torch.no_grad()
def per_example(model: Model, examples: Sequence[Example], function: Callable[[Forest], Sequence[Tensor]]) -> list[Any]:
    """`function`'s tensor for each example, as lists. The ranks share the work, and all get every result."""
    local = []
    for batch in model.local_microbatches(examples):
        results = zip(batch.examples, function(batch), strict=True)
        if not batch.filler:  # its example rounds otherwise than among the others
            local += [(example.id, tensor.tolist()) for example, tensor in results]
    by_id = dict(pair for of_rank in model.ranks.all_gather_json(local) for pair in of_rank)
    return [by_id[example.id] for example in examples]


def target_counts(batch: Forest) -> list[int]:
    """How many targets each example has, over all its sequences."""
    spans = iter(batch.spans)
    return [sum(next(spans).targets for _ in example.sequences) for example in batch.examples]


def split(batch: Forest, values: Tensor) -> Sequence[Tensor]:
    """Cut the targets' values into a tensor for each example."""
    return values.split(target_counts(batch)) if batch.spans else ()


def spread(batch: Forest, values: Sequence[Any]) -> Tensor:
    """A number for each example, or for each of its targets, as one value a target."""
    parts = [torch.tensor(value).expand(count) for value, count in zip(values, target_counts(batch), strict=True)]
    return to_device(torch.cat([torch.zeros(0), *parts]).float(), batch.tokens.device)


def per_target(batch: Forest, field: str) -> Tensor:
    return spread(batch, [example.fields[field] for example in batch.examples])
