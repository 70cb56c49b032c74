"""A transformers tokenizer as the encoder needs it: batches, continuations, and spans of text as spans of tokens."""

import bisect
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from fstep.data.pictures import Media
from fstep.errors import InputError

TargetSpan = tuple[int, int, float]
"""A start, an end, and the loss weight of what lies between."""

_BLOCK = 2**16
_BLOCKS_AT_ONCE = 8
_MANY_TEXTS = 16
_SEAM = re.compile(r"(?<=\w) (?=\w)")


class Text(Struct):
    """One sequence before tokenizing. Later spans override earlier ones."""

    text: str
    spans: list[TargetSpan]
    pieces: list[TargetSpan] = []
    """Stretches inside those turns that have their own weights."""


class Encoded(Struct):
    """One sequence after tokenizing. Later spans override earlier ones."""

    ids: list[int]
    spans: list[TargetSpan]
    pieces: list[TargetSpan] = []
    """Stretches with their own weights. The encoder adds them to `spans` once it has found the turns' ends."""
    kept: tuple[int, int, int] | None = None
    """After a cut: how many of the first tokens it has, and the start and the end of the others."""
    media: tuple[Media, ...] = ()
    prompt_length: int = 0
    """The tokens before the answer, in strings and token ids that are not yet cut. 0 where there is no prompt."""
    prompt_digest: int = 0
    """A hash of the row's whole prompt, on an example's first sequence. 0 where there is none."""


Sequences = list[Encoded]


class Tokenizer:
    """A transformers tokenizer, `source`, that adds no special token of its own accord."""

    def __init__(self, tokenizer: Any) -> None:
        self.source = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        self.size = max(tokenizer.get_vocab().values()) + 1
        self.added: dict[str, int] = {text: i for text, i in tokenizer.get_added_vocab().items() if text.strip()}
        self.markers = {*self.added.values(), *tokenizer.all_special_ids} - {tokenizer.unk_token_id}
        self.markers |= {tokenizer.eos_token_id} - {None}
        bare, framed = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
        self.bos: list[int] = framed[: framed.index(bare[0])] if bare else []
        """What the tokenizer puts before every text; often nothing."""

    @cached_property
    def eos(self) -> int:
        if self.source.eos_token_id is None:
            raise InputError("The tokenizer has no end-of-sequence token to end a text with. Set model.eos_token.")
        return int(self.source.eos_token_id)

    @cached_property
    def _opening(self) -> Any:
        return self._backend(continuing=False)

    @cached_property
    def _continuing(self) -> Any:
        return self._backend(continuing=True)

    def _backend(self, continuing: bool) -> Any:
        """A private copy of the Rust tokenizer that pads, cuts and adds nothing; None for a Python tokenizer."""
        if (backend := getattr(self.source, "backend_tokenizer", None)) is None:
            return None
        steps = backend.normalizer, backend.pre_tokenizer
        states = [None if step is None else json.loads(step.__getstate__()) for step in steps]
        if continuing and _without_prefix(states) == states:
            return self._opening
        copy = type(backend).from_str(backend.to_str())
        copy.no_padding()
        copy.no_truncation()
        copy.post_processor = None
        if getattr(copy.model, "dropout", None):
            copy.model.dropout = None
        if continuing:
            normalizer, pre_tokenizer = copy.normalizer, copy.pre_tokenizer
            for step, state in zip((normalizer, pre_tokenizer), _without_prefix(states), strict=True):
                if state:
                    step.__setstate__(json.dumps(state).encode())
            copy.normalizer, copy.pre_tokenizer = normalizer, pre_tokenizer
        copy.encode_special_tokens = self.source.split_special_tokens
        return copy

    def ids(self, texts: Sequence[str], continuing: bool = False) -> list[list[int]]:
        """Tokenize each text alone. One that continues another lacks the space that SentencePiece puts first."""
        if not texts:
            return []
        if max(map(len, texts)) <= 2 * _BLOCK:
            return self._ids(texts, continuing)
        return [self._ids_in_blocks(text, continuing) for text in texts]

    def _ids_in_blocks(self, text: str, continuing: bool) -> list[int]:
        """Tokenize in blocks that end between words, since the library needs hundreds of bytes a character."""
        first, *rest = _blocks(text)
        (ids,) = self._ids([first], continuing)
        for start in range(0, len(rest), _BLOCKS_AT_ONCE):
            ids += itertools.chain(*self._ids(rest[start : start + _BLOCKS_AT_ONCE], continuing=True))
        return ids

    def _ids(self, texts: Sequence[str], continuing: bool) -> list[list[int]]:
        backend = self._continuing if continuing else self._opening
        if backend is None:
            return [self.source.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def marked(self, texts: Sequence[Text]) -> Sequences:
        """Tokenize each text whole, with its spans. A token that holds any part of a span belongs to it."""
        if not texts:
            return []
        if self._opening is None:
            return [self._marked_by_prefix(text) for text in texts]
        skipped, head, marker = self._shared_opening(texts)
        sequences = self._marked_from(skipped, head, texts)
        if head:  # a text that goes on so that the marker is not read as one is tokenized whole
            for index, sequence in enumerate(sequences):
                if sequence.ids[len(head)] != marker:
                    (sequences[index],) = self._marked_from(0, [], [texts[index]])
        return sequences

    def _marked_from(self, skipped: int, head: list[int], texts: Sequence[Text]) -> Sequences:
        """`marked`, given in `head` the tokens of the first `skipped` characters of every text."""
        encodings = self._opening.encode_batch([text.text[skipped:] for text in texts], add_special_tokens=False)
        return [
            Encoded(
                head + encoding.ids,
                _token_spans(encoding, text.spans, skipped, len(head)),
                _token_spans(encoding, text.pieces, skipped, len(head)),
            )
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _shared_opening(self, texts: Sequence[Text]) -> tuple[int, list[int], int]:
        """The characters and tokens before a marker that all the texts begin with, and that marker.

        A system prompt and tools are often most of a row. No token spans a marker, so they are tokenized once.
        """
        if len(texts) < _MANY_TEXTS:
            return 0, [], 0
        strings = [text.text for text in texts]
        starts = [start for text in texts for start, _, _ in text.spans]
        shared = min([shared_length(min(strings), max(strings)), *starts])
        first = self._opening.encode(strings[0], add_special_tokens=False)
        ids = first.ids
        cuts = [(i, start) for i, (start, end) in enumerate(first.offsets) if end <= shared and ids[i] in self.markers]
        count, skipped = cuts[-1] if cuts else (0, 0)
        if count and self._opening.encode(strings[0][skipped:], add_special_tokens=False).ids == ids[count:]:
            return skipped, ids[:count], ids[count]
        return 0, [], 0

    def _marked_by_prefix(self, text: Text) -> Encoded:
        """`marked` for a Python tokenizer, which gives no offsets: the text is tokenized up to each edge."""
        ids = self.ids([text.text])[0]
        spans = []
        for start, end, weight in text.spans + text.pieces:
            before, through = self.ids([text.text[:start], text.text[:end]])
            spans.append((shared_length(before, ids), min(len(through), len(ids)), weight))
        return Encoded(ids, spans[: len(text.spans)], spans[len(text.spans) :])


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that two texts, or two lists, have in common."""
    ends = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(ends, True, key=lambda end: first[:end] != second[:end])


def tokenizer_digest(tokenizer: Any) -> str:
    """A hash of all that decides which ids a text or a conversation gets."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        model = repr((sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs, getattr(tokenizer, "bpe_ranks", 0)))
    else:
        model = backend.to_str()
        # A call with padding or truncation leaves its setting behind, ahead of the parts that matter.
        model = model[model.index('"added_tokens"') :]
    specials = sorted((name, str(token)) for name, token in tokenizer.special_tokens_map.items())
    settings = type(tokenizer).__name__, specials, tokenizer.chat_template, tokenizer.split_special_tokens
    return hashlib.sha256((model + ascii(settings)).encode()).hexdigest()


def _token_spans(encoding: Any, spans: list[TargetSpan], skipped: int, head: int) -> list[TargetSpan]:
    """Spans of characters as spans of tokens. The encoding lacks the first `skipped`, which make `head` tokens."""
    token_spans = []
    for start, end, weight in spans:
        first, last = _token_span(encoding, start - skipped, end - skipped)
        token_spans.append((head + first, head + last, weight))
    return token_spans


def _token_span(encoding: Any, start: int, end: int) -> tuple[int, int]:
    first, last = encoding.char_to_token(start), encoding.char_to_token(end - 1)
    if first is not None and last is not None:
        after = encoding.token_to_chars(last + 1) if last + 1 < len(encoding) else None
        if after is None or after[0] >= end:
            return first, last + 1
    # The edge is a space that no token covers, or a character that takes several tokens.
    starts, ends = zip(*encoding.offsets, strict=True) if len(encoding) else ((), ())
    return bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)


def _blocks(text: str) -> list[str]:
    cuts = [0]
    while len(text) - cuts[-1] > 2 * _BLOCK:
        seam = _SEAM.search(text, cuts[-1] + _BLOCK, cuts[-1] + 2 * _BLOCK)
        cuts.append(seam.start() if seam else cuts[-1] + 2 * _BLOCK)
    return [text[start:end] for start, end in itertools.pairwise([*cuts, len(text)])]


def _without_prefix(part: Any) -> Any:
    """A normalizer or pre-tokenizer, as JSON, that no longer puts a space before the text."""
    if isinstance(part, list):
        return [_without_prefix(step) for step in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _without_prefix(value) for key, value in part.items()}
