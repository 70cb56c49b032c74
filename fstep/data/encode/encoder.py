"""The one encoder: parsed rows to token sequences with targets, within the length limit, for every objective."""

import bisect
import contextlib
import copy
import hashlib
import itertools
import operator
import re
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from fstep.data.config import DataConfig, Kind
from fstep.data.encode import pictures, truncation
from fstep.data.encode.content import Caution, Chat, Content, Ids, Message, Segments, Strings, is_trained
from fstep.data.encode.row_forms import Forms
from fstep.data.encode.template import EXCHANGES, GIVE_ONE, Template
from fstep.data.encode.tokenizer import Encoded, Sequences, TargetSpan, Text, Tokenizer
from fstep.data.encode.turns import EMPTY_ANSWER, Conversation
from fstep.data.example import Tokens
from fstep.data.pictures import read_picture
from fstep.data.processor import Processor
from fstep.data.read.rows import RowError
from fstep.errors import InputError

_MANY_TURNS = 8
_LONG_TEXT = 2**17
NO_TEMPLATE = Caution(
    "the model has a chat template, and these strings do not go through it; to make them a user's and an "
    "assistant's turn, set data.chat = true"
)
_TABLE = Caution("a text looks like a table, and trains as one document; if it is a .txt file of rows, name it .tsv")
_TWO_LINES_OF_CELLS = re.compile(r"[^\t\n]++\t.*+\n[^\t\n]++\t")
_NO_TERMINATOR = "a turn does not end in a special token, so generation may not stop; see model.add_tokens"
_UNKNOWN_END = "the targets end in a special token that is not known to end a turn; to stop there, set model.eos_token"
_PARTED = Caution('some pieces train without their prompt; data.truncation = "left" keeps it with its answer')
_TURN_END = re.compile(r"\W+(im_end|eo[tm](_id)?|end_?of_?(turn|text)(_token)?)\W+|<turn\|>", re.IGNORECASE)
"""The usual names of terminators, which a base model has with no template to show what they are."""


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
    """Turns parsed rows of one kind into examples, and gathers the `terminators` that they train."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig, kind: Kind) -> None:
        if kind != "sequence" and config.truncation == "split":
            raise InputError(
                f'data.truncation = "split" would part a prompt from its {kind} row. Use "left" or "drop".'
            )
        if kind != "sequence" and config.targets == "all":
            raise InputError(f'data.targets = "all" is for SFT and has no meaning for {kind} rows. Remove it.')
        self.tokenizer = tokenizer
        self.config = config
        self.kind = kind
        self.limit = config.max_length or sys.maxsize
        self.terminators: set[int] = set()
        self._processor = Processor.of(tokenizer.source)

    def encode(self, contents: Sequence[Content]) -> list[Outcome]:
        """Encode rows, and return an outcome for each. All of the batch's text is tokenized together."""
        outcomes = [Outcome() for _ in contents]
        strings = [content for content in contents if isinstance(content, Strings)]
        first_texts = [row.completions[0] if row.prompt is None else row.prompt for row in strings]
        openings = iter(self.tokenizer.ids(first_texts))
        answers = [text for row in strings if row.prompt for text in row.completions]
        continuations = iter(self.tokenizer.ids(answers, continuing=True))
        drafts: dict[int, list[Text]] = {}
        for index, content in enumerate(contents):
            if isinstance(content, Chat):
                try:
                    conversation = self._conversation(content, outcomes[index].notes)
                    drafts[index] = self._draft(conversation)
                    conversation.note_unused()
                except RowError as error:
                    outcomes[index].error = error
        tokenized = iter(self._tokenize([text for texts in drafts.values() for text in texts]))
        for index, (content, outcome) in enumerate(zip(contents, outcomes, strict=True)):
            try:
                if isinstance(content, Strings):
                    completions = [next(continuations) for _ in content.completions] if content.prompt else []
                    sequences = self._from_strings(content, next(openings), completions, outcome.notes)
                elif isinstance(content, Segments):
                    sequences = self._from_ids(self._joined(content), outcome.notes)
                elif isinstance(content, Ids):
                    sequences = self._from_ids(content, outcome.notes)
                else:
                    sequences = self._finish(content, [next(tokenized) for _ in drafts.get(index, ())], outcome.notes)
                self._fit(content, sequences, outcome)
                digest = _prompt_digest(content, last_only=self.config.targets == "last")
                for first, *_ in outcome.examples:
                    first.prompt_digest = digest
            except RowError as error:
                outcome.error = error
        return outcomes

    def _from_strings(self, row: Strings, prompt: list[int], answers: list[list[int]], notes: set[str]) -> Sequences:
        """Join a prompt's tokens to each answer's. It was tokenized alone, as for generation, so none spans both."""
        bos, eos = self.tokenizer.bos, self.tokenizer.eos
        if row.prompt is None:
            if not row.completions[0].strip():
                return []
            if self.config.chat:
                notes.add("data.chat does nothing for plain text, which has no prompt")
            if _TWO_LINES_OF_CELLS.match(row.completions[0]):
                notes.add(_TABLE)
            prompt, answers = [], [prompt]
        elif not row.prompt:
            answers = self.tokenizer.ids(row.completions)
            notes.add("the prompt is empty")
        elif self.tokenizer.has_template and self.tokenizer.markers.isdisjoint(prompt):  # else it was applied by hand
            notes.add(NO_TEMPLATE)
        if bos and (prompt or next(iter(answers), []))[: len(bos)] != bos:
            prompt = bos + prompt
        self.terminators.add(eos)
        if self.kind == "prompt":
            return [Encoded(prompt, [])] if row.prompt and prompt else []
        start = 0 if self.config.targets == "all" else len(prompt)
        prompt_length = len(prompt) if row.prompt or self.kind != "sequence" else 0
        sequences = []
        for answer in answers:
            if not answer:
                notes.add(EMPTY_ANSWER)
            ids = prompt + answer if answer and answer[-1] == eos else [*prompt, *answer, eos]
            sequences.append(Encoded(ids, [(start, len(ids), 1.0)], prompt_length=prompt_length))
        return sequences

    def _joined(self, row: Segments) -> Ids:
        """Tokenize each segment alone, so that no token has two weights."""
        parts = self.tokenizer.ids(row.texts[:1]) + self.tokenizer.ids(row.texts[1:], continuing=True)
        weights = [weight for part, weight in zip(parts, row.weights, strict=True) for _ in part]
        return Ids([token for part in parts for token in part], weights)

    def _from_ids(self, row: Ids, notes: set[str]) -> Sequences:
        if not row.ids:
            return []
        size = self.tokenizer.size
        if min(row.ids) < 0 or max(row.ids) >= size:
            wrong = next(token for token in row.ids if not 0 <= token < size)
            detail = f"{wrong} is not from 0 to {size - 1}; tokenize the rows with this model's tokenizer"
            raise RowError("a token id is not in the vocabulary", detail)
        spans: list[TargetSpan] = [(0, len(row.ids), 1.0)]
        if row.weights is not None and self.config.targets != "all":
            edges = [i for i, weight in enumerate(row.weights) if not i or weight != row.weights[i - 1]]
            runs = zip(edges, [*edges[1:], len(row.ids)], strict=True)
            spans = [(start, end, float(row.weights[start])) for start, end in runs if row.weights[start]]
            if self.config.targets == "last":
                gaps = [i for i in range(1, len(spans)) if spans[i - 1][1] < spans[i][0]]
                spans = spans[max(gaps, default=0) :]
        # A block or a mask may end anywhere, so its last token need not end a turn.
        if ends := self.tokenizer.markers.intersection(row.ids[end - 1] for _, end, _ in spans):
            self.terminators |= ends & self.turn_ends
            if not ends & self.turn_ends:
                notes.add(_UNKNOWN_END)
        bos_length = max(len(self.tokenizer.bos), 1)
        return [Encoded(row.ids, spans, prompt_length=next((at for at, _, _ in spans if at > bos_length), 0))]

    @cached_property
    def turn_ends(self) -> set[int]:
        """The tokens that are known to end a turn or a text, by their names or by the template."""
        ends = {token for text, token in self.tokenizer.added.items() if _TURN_END.fullmatch(text)}
        ends |= {self.tokenizer.source.eos_token_id} - {None}
        for messages in EXCHANGES:
            with contextlib.suppress(InputError, RowError):  # there is no template, or it cannot write this
                text, _, end = Conversation(self.template, Chat([], (messages,)), True, set()).turn(messages, 1)
                ends |= self._last_marker(text[:end])
        return ends

    def _last_marker(self, text: str) -> set[int]:
        return self.tokenizer.markers.intersection(self.tokenizer.ids([text], continuing=True)[0][-1:])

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
        is_same = source.chat_template == self.tokenizer.source.chat_template
        return Template(self.tokenizer if is_same else Tokenizer(source), self.config.template_options)

    def forget(self) -> None:
        """Forget what earlier rows showed about the template, so that it has no bearing on the next."""
        if "template" in vars(self):
            self.template.written.clear()

    def _conversation(self, chat: Chat, notes: set[str]) -> Conversation:
        as_text = self.config.tool_format == "auto"
        if chat.pictures and self._processor:
            return pictures.PictureConversation(self._picture_template, chat, as_text, notes, self._processor)
        return Conversation(self.template, chat, as_text, notes)

    def _draft(self, conversation: Conversation) -> list[Text]:
        """Render the texts of a conversation's sequences, with their targets marked."""
        chat = conversation.chat
        if self.kind == "prompt":
            self.terminators.update(self._closing_tokens)
            return [conversation.prompt()]
        texts = []
        for completion in chat.completions:
            messages = chat.prompt + completion
            if self.config.targets == "all":
                return [conversation.everything(messages)]
            turns = conversation.trained_turns(messages, self.config.targets == "last")
            if len(turns) > _MANY_TURNS and self.kind == "sequence":
                turns = self._worth_finding(conversation, messages, turns)
            sequences = conversation.sequences(messages, turns)
            if not sequences:
                return []
            if len(sequences) > 1 and self.kind != "sequence":
                advice = f'set data.targets = "last", or {GIVE_ONE}'
                raise RowError("the chat template rewrites earlier turns, so the answer is not one sequence", advice)
            texts += sequences
        return texts

    def _worth_finding(self, conversation: Conversation, messages: list[Message], turns: list[int]) -> list[int]:
        """Leave out the turns that a cut will take away or move, since finding every turn is quadratic work."""

        def overflows(turn: int) -> bool:
            return truncation.longest(self._tokenize(conversation.sequences(messages, [turn]))) > self.limit

        if self.config.max_length is None or not overflows(turns[-1]):
            return turns
        if self.config.truncation == "right":
            return turns[: bisect.bisect_left(turns, True, key=overflows) + 1]
        return turns[-1:]  # enough to show that the row is too long

    @cached_property
    def _closing_tokens(self) -> set[int]:
        return self._last_marker(self.template.shape.closing or self.template.stops[0])

    def _tokenize(self, texts: list[Text]) -> Sequences:
        """Tokenize texts with their spans. Of a very long one over the limit, only the start is marked or ever used."""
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
            spans = [(start, len(ids) if end == len(head.ids) else end, weight) for start, end, weight in head.spans]
            sequences.append(Encoded(head.ids[: self.limit] + ids[self.limit :], spans, head.pieces))
        return sequences

    def _finish(self, chat: Chat, sequences: Sequences, notes: set[str]) -> Sequences:
        """Record the tokens that end the turns, and then let the turns' pieces override them."""
        for sequence in sequences:
            for _, end, weight in sequence.spans:
                if end > self.limit:
                    continue
                last = sequence.ids[end - 1]
                if self.config.targets == "all":  # the last message may be anyone's
                    self.terminators |= {last} & self.turn_ends
                elif last in self.tokenizer.markers:
                    self.terminators.add(last)
                elif weight:
                    notes.add(_NO_TERMINATOR)
            sequence.spans += sequence.pieces
        if chat.pictures and self._processor:
            pictures.add_media(chat, sequences, self._processor)
        return sequences

    def _fit(self, content: Content, sequences: Sequences, outcome: Outcome) -> None:
        """Put a row's sequences into its outcome, cut to the limit if they are over it."""
        outcome.length = truncation.longest(sequences)
        if outcome.length <= self.limit:
            if not self._keep([sequences], outcome):
                outcome.change = "skipped", "empty" if self.kind == "prompt" else "no token is a target"
            return
        is_document = isinstance(content, Strings) and content.prompt is None
        method = self.config.truncation or ("split" if is_document else "left")
        over = f"over {self.limit:,} tokens"
        examples, description = self._cut(content, sequences, method, outcome.notes)
        if not examples and description != truncation.NO_ROOM:
            description = "no cut makes it fit"
        if not examples:
            outcome.change = "dropped", over if method == "drop" else f"{over}, and {description}"
        elif self._keep(examples, outcome):
            outcome.change = "cut", f"{over}, so {description}"
        else:
            outcome.change = "skipped", f"{over}, and no target is left after the cut"

    def _cut(self, content: Content, sequences: Sequences, method: str, notes: set[str]) -> tuple[list[Sequences], str]:
        """The examples that are left after a cut, and what the summary says of it."""
        if method == "drop" or (method == "right" and self.kind == "prompt" and isinstance(content, Chat)):
            return [], ""
        if method == "right":
            return truncation.keep_start(sequences, self.limit), "the end is cut off"
        if isinstance(content, Chat):

            def encode(chat: Chat) -> Sequences:
                return self._finish(chat, self._tokenize(self._draft(self._conversation(chat, notes))), notes)

            split = method == "split" and not content.prompt
            examples = truncation.keep_exchanges(content, self.limit, encode, split)
            if split:
                return examples, f"{truncation.SPLIT} between exchanges, less any that is too long alone"
            return examples, "old exchanges are cut"
        first = sequences[0]
        bos = self.tokenizer.bos or [self.tokenizer.source.bos_token_id]
        bos_length = len(bos) if first.ids[: len(bos)] == bos else 0
        if bos_length >= self.limit:
            return [], ""
        if method == "split":
            examples = truncation.split_tokens(first, self.limit, bos_length)
            if first.prompt_length and any(
                piece.kept and piece.kept[1] >= first.prompt_length for (piece,) in examples
            ):
                notes.add(_PARTED)
            return examples, f"{truncation.SPLIT} into pieces"
        examples = truncation.keep_end(sequences, self.limit, bos_length)
        return examples, "the start is cut off" if examples else truncation.NO_ROOM

    def _keep(self, examples: list[Sequences], outcome: Outcome) -> bool:
        """Keep the sequences that have targets, and say whether any did. A pair needs them on both sides."""
        for sequences in examples:
            useful = sequences if self.kind == "prompt" else list(filter(count_targets, sequences))
            if useful and (self.kind == "sequence" or len(useful) == len(sequences)):
                outcome.examples.append(useful)
                if self.kind == "pair" and (useful[0].ids, useful[0].media) == (useful[1].ids, useful[1].media):
                    outcome.notes.add("chosen and rejected are the same")
        return bool(outcome.examples)


def _prompt_digest(content: Content, last_only: bool) -> int:
    """Hash what comes before a row's first trained answer, with its pictures. 0 if nothing does."""
    if isinstance(content, Strings):
        prompt = (content.prompt or "").strip()
    elif isinstance(content, Chat):
        messages = content.prompt + content.completions[0] if len(content.completions) == 1 else content.prompt
        turns = range(len(content.prompt) or 1, len(messages))  # a greeting that opens the row answers nothing
        answers = [at for at in turns if messages[at]["role"] == "assistant" and is_trained(messages[at])]
        end = answers[-1 if last_only else 0] if answers else None
        texts = [message["content"].strip() for message in messages[:end]]
        prompt = "\0".join(texts + [picture.digest.hex() for picture in content.pictures])
    else:
        count = len(list(itertools.takewhile(operator.not_, content.weights or ())))
        if isinstance(content, Segments):
            prompt = "".join(content.texts[:count]).strip()
        else:
            prompt = str(content.ids[:count]) if count > 1 else ""  # a masked BOS is no prompt
    digest = hashlib.blake2b(prompt.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True) if prompt else 0


def count_targets(sequence: Encoded) -> int:
    spans = sequence.spans
    if len(spans) == 1:
        start, end, weight = spans[0]
        return max(end - (start or 1), 0) if weight else 0
    trained = bytearray(len(sequence.ids))
    for start, end, weight in spans:
        trained[start:end] = bytes([weight > 0]) * (end - start)
    return trained.count(1, 1)


def encode_row(encoder: Encoder, row: dict[str, Any]) -> Tokens:
    """Encode one row outside any data set. Returns its last sequence, without targets, or raises a `RowError`."""
    forms = Forms([encoder.kind], {}, chat=False)
    if row.get("images") and Processor.of(encoder.tokenizer.source):
        parsed = pictures.parse(forms, row, read_picture)
    else:
        parsed = forms.parse(row)
    (outcome,) = encoder.encode([parsed.content])
    if outcome.error or not outcome.examples:
        raise outcome.error or RowError(outcome.change[1] if outcome.length and outcome.change else "it is empty")
    last = outcome.examples[-1][-1]
    return Tokens(last.ids, [0] * len(last.ids), last.media)
