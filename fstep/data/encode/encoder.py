"""The one encoder: parsed rows to token sequences with targets, within the length limit, for every objective."""

import bisect
import contextlib
import copy
import functools
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from fstep.data.config import DataConfig, Kind
from fstep.data.encode import pictures as picture_rows
from fstep.data.encode import pictures as picture_turns
from fstep.data.encode import truncation
from fstep.data.encode.messages import Caution, Chat, Content, Ids, Message, Segments, Strings
from fstep.data.encode.row_forms import Forms
from fstep.data.encode.template import GIVE_ONE, Template
from fstep.data.encode.tokenizer import Encoded, TargetSpan, Text, Tokenizer
from fstep.data.encode.truncation import Sequences, longest
from fstep.data.encode.turns import EMPTY_ANSWER, Conversation, note_unused
from fstep.data.example import Tokens
from fstep.data.pictures import read_picture
from fstep.data.processor import Processor
from fstep.data.read.rows import RowError
from fstep.errors import InputError

_MANY_TURNS = 8
_LONG_TEXT = 2**17
_NO_TEMPLATE = Caution(
    "the model has a chat template, and these strings do not go through it; to make them a user's and an "
    "assistant's turn, set data.chat = true"
)


class Outcome(Struct):
    """What became of one row."""

    examples: list[Sequences] = []
    length: int = 0
    """Its longest sequence before truncation."""
    change: tuple[str, str] | None = None
    """Whether it was cut, dropped or skipped, and why."""
    notes: set[str] = set()
    error: RowError | None = None


class Encoder:
    def __init__(self, tokenizer: Tokenizer, config: DataConfig, kind: Kind) -> None:
        if kind != "sequence" and config.truncation == "split":
            raise InputError(
                f'data.truncation = "split" would part a prompt from its {kind} row. Use "left" or "drop".'
            )
        if kind != "sequence" and config.targets == "all":
            raise InputError(f'data.targets = "all" is for SFT and has no meaning for {kind} rows. Remove it.')
        self.tokenizer, self.config, self.kind = tokenizer, config, kind
        self.limit = config.max_length or sys.maxsize
        self.terminators: set[int] = set()
        self._processor = Processor.of(tokenizer.source)

    @cached_property
    def template(self) -> Template:
        if self._processor and not self.tokenizer.has_template:  # some models keep it with their processor alone
            with contextlib.suppress(InputError):
                return self._picture_template
        return Template(self.tokenizer, self.config.template_options)

    @cached_property
    def _picture_template(self) -> Template:
        assert self._processor
        self._processor.sample  # noqa: B018 - it refuses a processor that cannot be followed
        source = copy.copy(self.tokenizer.source)
        source.chat_template = self._processor.source.chat_template
        same = source.chat_template == self.tokenizer.source.chat_template
        return Template(self.tokenizer if same else Tokenizer(source), self.config.template_options)

    def forget(self) -> None:
        """Let nothing that earlier rows showed about the template bear on the next."""
        if "template" in vars(self):
            self.template.written.clear()

    def encode(self, contents: Sequence[Content]) -> list[Outcome]:
        """One outcome a row. All of the batch's text is tokenized together."""
        outcomes = [Outcome() for _ in contents]
        strings = [content for content in contents if isinstance(content, Strings)]
        openings = iter(self.tokenizer.ids([s.completions[0] if s.prompt is None else s.prompt for s in strings]))
        answers = [text for s in strings if s.prompt for text in s.completions]
        continuations = iter(self.tokenizer.ids(answers, continuing=True))
        drafts: dict[int, list[Text]] = {}
        for index, content in enumerate(contents):
            if isinstance(content, Chat):
                try:
                    conversation = self._conversation(content, outcomes[index].notes)
                    drafts[index] = self._draft(conversation)
                    note_unused(conversation)
                except RowError as error:
                    outcomes[index].error = error
        marked = iter(self._tokenize([text for texts in drafts.values() for text in texts]))
        for index, (content, outcome) in enumerate(zip(contents, outcomes, strict=True)):
            try:
                if isinstance(content, Strings):
                    ends = [next(continuations) for _ in content.completions] if content.prompt else None
                    sequences = self._strings(content, next(openings), ends, outcome.notes)
                elif isinstance(content, Segments):
                    sequences = self._ids(self._joined(content))
                elif isinstance(content, Ids):
                    sequences = self._ids(content)
                else:
                    sequences = self._closed(content, [next(marked) for _ in drafts.get(index, ())], outcome.notes)
                self._fit(content, sequences, outcome)
            except RowError as error:
                outcome.error = error
        return outcomes

    def _strings(self, row: Strings, prompt: list[int], ends: list[list[int]] | None, notes: set[str]) -> Sequences:
        """The prompt is tokenized alone, as it is for generation, so no token spans the join."""
        bos, eos = self.tokenizer.bos, self.tokenizer.eos
        if row.prompt is None:
            if not row.completions[0].strip():
                return []
            prompt, ends = [], [prompt]
        elif ends is None:
            ends = self.tokenizer.ids(row.completions)
            notes.add("the prompt is empty")
        elif self.tokenizer.has_template and self.tokenizer.markers.isdisjoint(prompt):  # else it was applied by hand
            notes.add(_NO_TEMPLATE)
        if bos and (prompt or next(iter(ends), []))[: len(bos)] != bos:
            prompt = bos + prompt
        self.terminators.add(eos)
        if self.kind == "prompt":
            return [Encoded(prompt, [])] if row.prompt and prompt else []
        start = 0 if self.config.targets == "all" else len(prompt)
        sequences = []
        for end in ends:
            if not end:
                notes.add(EMPTY_ANSWER)
            ids = prompt + end if end and end[-1] == eos else [*prompt, *end, eos]
            sequences.append(Encoded(ids, [(start, len(ids), 1.0)]))
        return sequences

    def _joined(self, row: Segments) -> Ids:
        """Each segment is tokenized alone, so that no token has two weights."""
        parts = self.tokenizer.ids(row.texts[:1]) + self.tokenizer.ids(row.texts[1:], continuing=True)
        weights = [weight for part, weight in zip(parts, row.weights, strict=True) for _ in part]
        return Ids([token for part in parts for token in part], weights)

    def _ids(self, row: Ids) -> Sequences:
        if not row.ids:
            return []
        if min(row.ids) < 0 or max(row.ids) >= self.tokenizer.size:
            wrong = next(token for token in row.ids if not 0 <= token < self.tokenizer.size)
            detail = (
                f"{wrong} is not from 0 to {self.tokenizer.size - 1}; tokenize the rows with this model's tokenizer"
            )
            raise RowError("a token id is not in the vocabulary", detail)
        spans: list[TargetSpan] = [(0, len(row.ids), 1.0)]
        if row.weights is not None and self.config.targets != "all":
            edges = [i for i, weight in enumerate(row.weights) if not i or weight != row.weights[i - 1]]
            runs = zip(edges, [*edges[1:], len(row.ids)], strict=True)
            spans = [(start, end, float(row.weights[start])) for start, end in runs if row.weights[start]]
            if self.config.targets == "last":
                gaps = [i for i in range(1, len(spans)) if spans[i - 1][1] < spans[i][0]]
                spans = spans[max(gaps, default=0) :]
        self.terminators.update(self.tokenizer.markers.intersection(row.ids[end - 1] for _, end, _ in spans))
        return [Encoded(row.ids, spans)]

    def _conversation(self, chat: Chat, notes: set[str]) -> Conversation:
        as_text = self.config.tool_format == "auto"
        if chat.pictures and self._processor:
            return picture_turns.PictureConversation(self._picture_template, chat, as_text, notes, self._processor)
        return Conversation(self.template, chat, as_text, notes)

    def _draft(self, conversation: Conversation) -> list[Text]:
        chat = conversation.chat
        if self.kind == "prompt":
            self.terminators.update(self._closers)
            return [conversation.prompt()]
        texts = []
        for completion in chat.completions:
            messages = chat.prompt + completion
            if self.config.targets == "all":
                return [conversation.everything(messages)]
            turns = conversation.trained(messages, self.config.targets == "last")
            if len(turns) > _MANY_TURNS and self.kind == "sequence":
                turns = self._worth_finding(conversation, messages, turns)
            found = conversation.sequences(messages, turns)
            if not found:
                return []
            if len(found) > 1 and self.kind != "sequence":
                advice = f'set data.targets = "last", or {GIVE_ONE}'
                raise RowError("the chat template rewrites earlier turns, so the answer is not one sequence", advice)
            texts += found
        return texts

    def _worth_finding(self, conversation: Conversation, messages: list[Message], turns: list[int]) -> list[int]:
        """Finding every turn is quadratic work, and wasted on those that a cut will take away or move."""

        def overflows(turn: int) -> bool:
            return longest(self._tokenize(conversation.sequences(messages, [turn]))) > self.limit

        if self.config.max_length is None or not overflows(turns[-1]):
            return turns
        if self.config.truncation == "right":
            return turns[: bisect.bisect_left(turns, True, key=overflows) + 1]
        return turns[-1:]  # enough to show that the row is too long

    @cached_property
    def _closers(self) -> list[int]:
        closing = self.template.shape.closing or self.template.stops[0]
        return [i for text, i in self.tokenizer.added.items() if closing.endswith(text)]

    def _tokenize(self, texts: list[Text]) -> Sequences:
        """Very long texts are first measured in blocks: of one that is too long, at most the start is ever used."""
        if all(len(text.text) < _LONG_TEXT for text in texts):
            return self.tokenizer.marked(texts)
        sequences = []
        for text in texts:
            ids = self.tokenizer.ids([text.text])[0] if len(text.text) >= _LONG_TEXT else []
            if len(ids) <= self.limit:
                sequences += self.tokenizer.marked([text])
                continue
            size = _LONG_TEXT
            while size < len(text.text) and len(self.tokenizer.ids([text.text[:size]])[0]) < self.limit + 1000:
                size *= 2
            spans, pieces = (
                [(start, min(end, size), weight) for start, end, weight in part if start < size]
                for part in (text.spans, text.pieces)
            )
            head = self.tokenizer.marked([Text(text.text[:size], spans, pieces)])[0]
            head.spans = [(start, len(ids) if end == len(head.ids) else end, w) for start, end, w in head.spans]
            sequences.append(Encoded(head.ids[: self.limit] + ids[self.limit :], head.spans, head.pieces))
        return sequences

    def _closed(self, chat: Chat, sequences: Sequences, notes: set[str]) -> Sequences:
        """Record the tokens that end the turns, and then let the turns' pieces override them."""
        for sequence in sequences:
            for _, end, weight in sequence.spans:
                if end > self.limit:
                    continue
                if sequence.ids[end - 1] in self.tokenizer.markers:
                    self.terminators.add(sequence.ids[end - 1])
                elif weight and self.config.targets != "all":
                    notes.add(
                        "a turn does not end in a special token, so generation may not stop; see model.add_tokens"
                    )
            sequence.spans += sequence.pieces
        if chat.pictures and self._processor:
            picture_turns.place(chat, sequences, self._processor)
        return sequences

    def _fit(self, content: Content, sequences: Sequences, outcome: Outcome) -> None:
        outcome.length = longest(sequences)
        if outcome.length <= self.limit:
            if self._keep([sequences], outcome):
                if (
                    self.kind == "pair"
                    and sequences[0].ids == sequences[1].ids
                    and sequences[0].media == sequences[1].media
                ):
                    outcome.notes.add("chosen and rejected are the same")
            else:
                outcome.change = "skipped", "empty" if self.kind == "prompt" else "no token is a target"
            return
        plain = isinstance(content, Strings) and content.prompt is None
        method = self.config.truncation or ("split" if plain else "left")
        over = f"over {self.limit:,} tokens"
        examples, how = self._cut(content, sequences, method, outcome.notes)
        if not examples:
            outcome.change = "dropped", over if method == "drop" else f"{over}, and no cut makes it fit"
        elif self._keep(examples, outcome):
            outcome.change = "cut", f"{over}, so {how}"
        else:
            outcome.change = "skipped", f"{over}, and no target is left after the cut"

    def _cut(self, content: Content, sequences: Sequences, method: str, notes: set[str]) -> tuple[list[Sequences], str]:
        if method == "drop" or (method == "right" and self.kind == "prompt" and isinstance(content, Chat)):
            return [], ""
        if method == "right":
            return truncation.keep_start(sequences, self.limit), "the end is cut off"
        if isinstance(content, Chat):

            def encode(chat: Chat) -> Sequences:
                return self._closed(chat, self._tokenize(self._draft(self._conversation(chat, notes))), notes)

            split = method == "split" and not content.prompt
            how = "it is split between exchanges, less any that is too long alone" if split else "old exchanges are cut"
            return truncation.keep_exchanges(content, self.limit, encode, split), how
        first, bos = sequences[0], self.tokenizer.bos or [self.tokenizer.source.bos_token_id]
        head = len(bos) if first.ids[: len(bos)] == bos else 0
        if method == "split":
            return truncation.split_tokens(first, self.limit, head), "it is split into pieces"
        prompt = first.spans[0][0] if self.kind in ("pair", "labelled") else None
        return truncation.keep_end(sequences, self.limit, head, prompt), "the start is cut off"

    def _keep(self, examples: list[Sequences], outcome: Outcome) -> bool:
        """Keep what has targets. A pair needs them on both sides."""
        for sequences in examples:
            useful = sequences if self.kind == "prompt" else [s for s in sequences if count_targets(s)]
            if useful and (self.kind == "sequence" or len(useful) == len(sequences)):
                outcome.examples.append(useful)
        return bool(outcome.examples)


def count_targets(sequence: Encoded) -> int:
    spans = sequence.spans
    if len(spans) == 1:
        start, end, weight = spans[0]
        return max(end - (start or 1), 0) if weight else 0
    trained = bytearray(len(sequence.ids))
    for start, end, weight in spans:
        trained[start:end] = bytes([weight > 0]) * (end - start)
    return trained.count(1, 1)


# One row to its tokens, outside any data set, by the encoder that training uses.


def encode_row(encoder: Encoder, row: dict[str, Any]) -> Tokens:
    """Its last sequence, without targets. A bad row raises a `RowError`."""
    forms, read = Forms([encoder.kind], {}, False), functools.partial(read_picture, folder=Path.cwd())
    seeing = row.get("images") and Processor.of(encoder.tokenizer.source)
    (outcome,) = encoder.encode([(picture_rows.parse(forms, row, read) if seeing else forms.parse(row)).content])
    if outcome.error or not outcome.examples:
        raise outcome.error or RowError(outcome.change[1] if outcome.length and outcome.change else "it is empty")
    last = outcome.examples[-1][-1]
    return Tokens(last.ids, [0] * len(last.ids), last.media)
