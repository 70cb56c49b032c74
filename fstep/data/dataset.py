"""`Dataset`: the examples of one or more corpora, read from the cache as they are asked for, and how to split them.

Splits and orders come from the seeded permutations at the end. Those use integer arithmetic alone, so that no library's
version can change them.
"""

import bisect
import hashlib
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar, overload

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray

from fstep.data.cache import digest_of
from fstep.data.config import Kind
from fstep.data.encode.truncation import SPLIT
from fstep.data.example import Example
from fstep.data.held_out import by_prompt
from fstep.data.pictures import PictureRoot
from fstep.data.records import ACTIONS, Report, Store, counted, unpack
from fstep.errors import InputError, printable

_MASK = 2**64 - 1
_ROUNDS = 8
_LARGE_SHARE = 0.1

Members = list[list[int]]
"""Some examples of a dataset: for each corpus, their indices in its store."""
Bits = TypeVar("Bits", int, NDArray[Any])


class Dataset(Sequence[Example]):
    """What `load` returns: a sequence of examples, corpus after corpus, each in file order.

    Attributes:
        kind: "sequence", "pair", "labelled" or "prompt".
        fingerprint: A hash of the tokens, weights and fields, in order. No path or time is part of it.
        terminators: The special tokens that end the trained turns and completions.
        chat_template: The template to export, where fstep had to extend the tokenizer's own to write tools.

    Example:
        >>> tokenizer = fstep.testing.tiny_model()[0].tokenizer
        >>> rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(10)]
        >>> train, held_out = fstep.data.load(rows, tokenizer).split(0.2)
        >>> len(train), len(held_out), train.kind
        (8, 2, 'sequence')
    """

    def __init__(
        self,
        parts: Sequence["StoredCorpus"],
        weights: Sequence[float],
        max_length: int | None,
        origin_digest: str,
        splits: Sequence[Any] = (),
        trained: "Dataset | None" = None,
    ) -> None:
        self._trained = trained
        self._parts = parts
        self._splits = splits
        self.origin_digest = origin_digest
        """A hash of the raw rows, their function and the tokenizer. It stays when fstep reads them in another way."""
        manifests = [part.store.manifest for part in parts]
        self.kind: Kind = manifests[0].kind
        self.max_length = max_length
        """The most tokens that a sequence may have; None where neither the config nor a model gave a limit."""
        self.corpora = tuple(part.name for part in parts)
        self.sizes = tuple(map(len, parts))
        """The examples in each corpus."""
        self.weights = tuple(weights)
        """Each corpus's weight in the mix, or nothing where every example comes once an epoch."""
        self.terminators = frozenset(token for manifest in manifests for token in manifest.terminators)
        self.chat_template = next((m.chat_template for m in manifests if m.chat_template), None)
        self.fingerprint = digest_of((self.kind, [m.fingerprint for m in manifests], self.weights, splits))
        self._starts = list(itertools.accumulate(self.sizes, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        index = range(len(self))[operator.index(index)]
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part].example(index - self._starts[part])

    def __repr__(self) -> str:
        return f"<Dataset of {counted(len(self), f'{self.kind} example')} from {', '.join(self.corpora)}>"

    @property
    def stores(self) -> list[Store]:
        """Each corpus's cache entry, with the examples that a split has left out."""
        return [part.store for part in self._parts]

    @property
    def longest(self) -> int:
        """The tokens in the largest example, over all its sequences."""
        return max(int(part.select(part.store.tokens).max(initial=0)) for part in self._parts)

    def sizes_at(self, indices: NDArray[np.int64]) -> "ExampleSizes":
        """The sizes of these examples, from the index alone."""
        corpus = np.searchsorted(self._starts, indices, side="right") - 1
        sequences, targets = np.empty_like(indices), np.empty_like(indices)
        lengths_by_corpus = {}
        for number in np.unique(corpus).tolist():
            part = self._parts[number]
            in_corpus = corpus == number
            stored = indices[in_corpus] - self._starts[number]
            stored = stored if part.kept is None else part.kept[stored]
            sequences[in_corpus] = part.store.sequences[stored]
            targets[in_corpus] = part.store.targets[stored]
            lengths_by_corpus[number] = part.store.lengths(stored)
        corpus_of_sequence = np.repeat(corpus, sequences)
        lengths = np.empty(sequences.sum(), np.int64)
        for number, values in lengths_by_corpus.items():
            lengths[corpus_of_sequence == number] = values
        return ExampleSizes(corpus, sequences, targets, lengths)

    def summary(self) -> str:
        """How many rows were read, cut, dropped and skipped, and why."""
        lines = []
        for part in self._parts:
            lines.append(part.store.manifest.report.describe(part.name, part.sources))
            lines += [f"  {printable(note)}" for note in (*part.notes, *_losses(part.store.manifest.report))]
        if self.weights:
            shares = (f"{n} {w / sum(self.weights):.1%}" for n, w in zip(self.corpora, self.weights, strict=True))
            lines.append(f"mixed by weight: {', '.join(shares)}")
        if self._splits:
            lines.append(f"after the split: {counted(len(self), 'example')} {self._splits[-1][0]}")
        if self._trained is not None:
            lines.append(overlap(self, self._trained))
        return "\n".join(lines)

    def changes(self) -> Iterator[tuple[str, str, str]]:
        """Every row that the summary counts: its file and line, what happened to it, and why."""
        for part in self._parts:
            for action, reason, source, place in part.store.changes():
                yield part.sources[source] + place, action, reason

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """The examples to train on, and those of about `fraction` of each corpus's rows, held out by `seed`.

        All the examples of one row lie on one side, and so do rows with one prompt, unless very many share it. Where
        each corpus is a single document, its end is held out. Both sides keep their order.
        """
        return self.split_at(self.draw(fraction, seed, "prompt"), seed)

    def draw(
        self, fraction: float, seed: int, unit: Literal["example", "row", "prompt"], first: Sequence[int] = ()
    ) -> Members:
        """Choose about `fraction` of each corpus's examples or rows to hold out, each `unit` whole.

        The prompts in `first`, as `prompts_of` gives them, are chosen before any other.
        """
        if not 0 < fraction < 1:
            raise InputError(f"The fraction to hold out must be above 0 and below 1, not {fraction}.")
        indices = self._indices()
        by_end = unit != "example" and self._is_one_document()
        # Each example's unit is known by the first example in it.
        units = indices if unit == "example" or by_end else [part.select(part.store.rows) for part in self._parts]
        chosen = self._draw_prompts(units, fraction, seed, first) if unit == "prompt" and not by_end else []
        if not any(is_member.any() for is_member in chosen):
            chosen = _draw_units(units, fraction, seed, len(self._splits), by_end)
        return [of_corpus[is_member].tolist() for of_corpus, is_member in zip(indices, chosen, strict=True)]

    def draw_among(self, units: list[NDArray[np.int64]], fraction: float, seed: int) -> list[NDArray[np.bool_]]:
        """Whether each example is held out, given a number for its unit. Both have an array for each corpus."""
        return _draw_units(units, fraction, seed, len(self._splits))

    def _draw_prompts(
        self, rows: list[NDArray[np.int64]], fraction: float, seed: int, preferred: Sequence[int]
    ) -> list[NDArray[np.bool_]]:
        """Whether each example is held out, where rows with one prompt lie on one side."""
        firsts, prompts, draws, counts = [], [], [], []
        for number, (part, of_corpus) in enumerate(zip(self._parts, rows, strict=True)):
            distinct, first, inverse = np.unique(of_corpus, return_index=True, return_inverse=True)
            firsts.append(self._starts[number] + first[inverse])
            counts.append(len(distinct))
            prompts.append(part.select(_prompts(part.store)))
            is_preferred = np.isin(prompts[-1], preferred)
            draws.append(np.where(is_preferred, 0, _draws(of_corpus, seed, number, len(self._splits))))
        quotas = _held_out_counts(fraction, counts)
        is_member = by_prompt(
            np.concatenate(firsts), np.concatenate(prompts), np.concatenate(draws), self.sizes, quotas
        )
        return np.split(is_member, self._starts[1:-1])

    def split_at(self, members: Members, seed: int) -> tuple["Dataset", "Dataset"]:
        """The examples to train on, and the held-out `members`, which `seed` chose."""
        train, held_out = [], []
        for part, indices, of_corpus in zip(self._parts, self._indices(), members, strict=True):
            is_member = np.isin(indices, of_corpus)
            train.append(evolve(part, kept=indices[~is_member]))
            held_out.append(evolve(part, kept=indices[is_member]))
        sizes = list(map(len, held_out))
        side = "to train on"
        if self._is_one_document():
            side += ". There is only one document, so its end is held out"
        shared = self.max_length, self.origin_digest
        trained = Dataset(train, self.weights, *shared, [*self._splits, (side, sizes, seed)])
        return trained, Dataset(held_out, (), *shared, [*self._splits, ("held out", sizes, seed)], trained)

    def rows_of(self, members: Members) -> list[list[str]]:
        """For each corpus, the names of the rows that these examples come from."""
        return [
            list(dict.fromkeys(map(part.store.row_name, of_corpus)))
            for part, of_corpus in zip(self._parts, members, strict=True)
        ]

    def prompts_of(self, members: Members) -> list[int]:
        """The hashes of these examples' prompts, which stay the same when the files are edited."""
        pairs = zip(self._parts, members, strict=True)
        return sorted({prompt for part, of_corpus in pairs for prompt in _prompts(part.store)[of_corpus].tolist()})

    def members_of(self, rows: Sequence[Collection[str]]) -> Members:
        """The inverse of `rows_of`: all the examples of these rows. It looks at every example."""
        return [
            [index for index in indices.tolist() if part.store.row_name(index) in names]
            for part, indices, names in zip(self._parts, self._indices(), map(set, rows), strict=True)
        ]

    def _indices(self) -> list[NDArray[np.int64]]:
        return [part.select(np.arange(len(part.store))) for part in self._parts]

    def _is_one_document(self) -> bool:
        """Whether each corpus is a single row, and some row has several examples."""
        rows = (part.select(part.store.rows) for part in self._parts)
        return len(self) > len(self._parts) and all((of_corpus == of_corpus[:1]).all() for of_corpus in rows)


@frozen(eq=False)
class StoredCorpus:
    """One corpus, or those of its examples that a split kept."""

    name: str
    sources: list[str]
    store: Store
    first_id: int
    picture_root: PictureRoot
    kept: NDArray[np.intp] | None = None
    notes: Sequence[str] = ()
    """What the summary says of its files."""

    def __len__(self) -> int:
        return len(self.store if self.kept is None else self.kept)

    def example(self, index: int) -> Example:
        index = index if self.kept is None else int(self.kept[index])
        content, source, place = self.store.record(index)
        sequences, fields = unpack(content, self.sources[source], self.picture_root)
        return Example(sequences, self.first_id + index, fields, self.name, self.sources[source] + place)

    def select(self, column: NDArray[np.int64]) -> NDArray[np.int64]:
        """Its examples' entries in a column of the store."""
        return column if self.kept is None else column[self.kept]


class ExampleSizes(NamedTuple):
    """What the index says of some examples: an entry for each, and in `lengths` for each of their sequences."""

    corpus: NDArray[np.int64]
    sequences: NDArray[np.int64]
    targets: NDArray[np.int64]
    lengths: NDArray[np.int64]


def _parts_of(dataset: Dataset) -> Sequence[StoredCorpus]:
    return dataset._parts  # noqa: SLF001 - as methods, the functions below would be public


def first_beyond(dataset: Dataset, size: int) -> Example | None:
    """The first example with an id of `size` or more."""
    for part in _parts_of(dataset):
        beyond = np.flatnonzero(part.select(part.store.highest_ids) >= size)
        if len(beyond):
            return part.example(int(beyond[0]))
    return None


def has_pictures(dataset: Dataset) -> bool:
    """Whether any row of its corpora has a picture."""
    return any(store.manifest.pictures for store in dataset.stores)


def overlap(held_out: Dataset, train: Dataset) -> str:
    """How many of the evaluation's rows have a training row's very tokens, or its prompt, as a line of the summary."""
    known = np.concatenate([part.select(part.store.digests) for part in _parts_of(train)])
    asked = np.concatenate([part.select(part.store.prompts) for part in _parts_of(train)])
    asked = asked[asked != 0]
    total = repeated = shared = 0
    for part in _parts_of(held_out):
        rows = part.select(part.store.rows)
        is_new = ~np.isin(part.select(part.store.digests), known)
        count = len(np.unique(rows))
        total += count
        repeated += count - len(np.unique(rows[is_new]))
        shared += len(np.unique(rows[np.isin(part.select(part.store.prompts), asked)]))
    line = f"also in the training data: {repeated:,} of {counted(total, 'evaluation row')}"
    return f"{line}, and the prompts of {shared:,}" if len(asked) else line


def _losses(report: Report) -> list[str]:
    """A warning, if a large share of the rows is cut or left out. A split and a row function's filter lose nothing."""
    lost = {
        name: tally.count
        for name, tally in report.tallies.items()
        if tally.first[0].action in ACTIONS and SPLIT not in name and "data.function left it out" not in name
    }
    total = max(report.rows, sum(lost.values()))  # a row function may make several rows of one
    if sum(lost.values()) <= _LARGE_SHARE * total:
        return []
    warning = f"warning: {sum(lost.values()) / total:.0%} of the rows are cut or left out"
    if any(": over " in name for name in lost):
        warning += "; raise data.max_length if the model's context allows. fstep preview shows their lengths"
    return [warning]


def _prompts(store: Store) -> NDArray[Any]:
    """A hash of each example's prompt. A document has none, and stays with its copies."""
    return np.where(store.prompts, store.prompts, store.digests[store.rows])


def _draw_units(
    units: list[NDArray[np.int64]], fraction: float, seed: int, splits: int, by_end: bool = False
) -> list[NDArray[np.bool_]]:
    """Whether each example is held out, given its unit, for each corpus. `splits` is how many came before."""
    distinct = [np.unique(of_corpus) for of_corpus in units]
    chosen = []
    for number, count in enumerate(_held_out_counts(fraction, list(map(len, distinct)))):
        # The draws are distinct, so any sort gives the same order.
        order = slice(None, None, -1) if by_end else np.argsort(_draws(distinct[number], seed, number, splits))
        chosen.append(np.isin(units[number], distinct[number][order][:count]))
    return chosen


def _draws(units: NDArray[np.int64], seed: int, corpus: int, splits: int) -> NDArray[np.uint64]:
    return mix(units.astype(np.uint64) ^ np.uint64(key_of("split", seed, corpus, splits)))


def _held_out_counts(fraction: float, sizes: list[int]) -> list[int]:
    """How many of each corpus's rows to hold out: never all of one, and at least one in all."""
    counts = [min(round(fraction * size), max(size - 1, 0)) for size in sizes]
    if not any(counts):
        if max(sizes) < 2:
            raise InputError("One example is too few to hold any out. Add rows, or give eval.path.")
        counts[sizes.index(max(sizes))] = 1
    return counts


def key_of(*parts: object) -> int:
    """A 64-bit key from the text of these parts."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8], "little")


def mix(value: Bits) -> Bits:
    """SplitMix64's finalizer: a bijection of 64-bit values, for an int or an array of uint64."""
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB & _MASK
    mixed: Bits = value ^ (value >> 31)
    return mixed


def permute(indices: NDArray[np.int64], size: int, key: int) -> NDArray[np.int64]:
    """Where `indices` go in the permutation of range(size) that `key` picks, without building the rest of it.

    A Feistel network permutes the next even power of two, and is applied again until the result is in range.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 3)  # fewer bits would favour some orders
    low = (1 << half) - 1
    values = indices.astype(np.uint64)
    moving = np.arange(len(indices))
    while len(moving):
        left, right = values[moving] >> half, values[moving] & low
        for number in range(_ROUNDS):
            left, right = right, left ^ (mix(right ^ (key ^ (number << 56))) & low)
        values[moving] = left << half | right
        moving = moving[values[moving] >= size]
    return values.astype(np.int64)
