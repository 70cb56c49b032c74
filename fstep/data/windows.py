"""Which examples each step sees: its window, a pure function of the data, the seed and the cursor.

A run reads them through `Windows`, whether its data is stored or streamed.
"""

import functools
import itertools
import operator
import zlib
from collections import UserList
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, overload

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from fstep.core.rank_group import SINGLE, RankGroup
from fstep.core.state import Cursor
from fstep.data.dataset import Dataset, ExampleSizes, key_of, permute
from fstep.data.example import Example
from fstep.errors import InputError

_Ints = NDArray[np.int64]
Annotate = Callable[[Sequence[Example], int], Example]
"""Gives the example at an index of a window, with more fields and the same tokens."""


class Order:
    """Which examples each step sees. An epoch is as long as the dataset, and its short last window is kept.

    Without weights an epoch holds every example once. With weights, each corpus fills its share of the epoch,
    evenly spread, and goes through all its examples before it repeats one.

    Args:
        dataset: A `Dataset`, or any sequence.
        batch_size: The examples in a window.
        seed: What each epoch's permutation is derived from.
        shuffle: False keeps the dataset's order.
        max_steps_per_epoch: The rest of each epoch is left out.

    Example:
        >>> order = fstep.data.Order(range(5), batch_size=2, shuffle=False)
        >>> order.steps_per_epoch, order.window(fstep.Cursor())
        (3, ([0, 1], Cursor(epoch=0, window=1)))
    """

    def __init__(
        self,
        dataset: Sequence[Example],
        batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        max_steps_per_epoch: int | None = None,
    ) -> None:
        if not len(dataset):
            raise InputError("The dataset has no examples.")
        for name, value in (("batch_size", batch_size), ("max_steps_per_epoch", max_steps_per_epoch)):
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}.")
        self.dataset = dataset
        self.batch_size = batch_size
        self.seed = seed
        self.shuffle = shuffle
        steps = -(-len(dataset) // batch_size)
        self.steps_per_epoch = min(steps, max_steps_per_epoch or steps)
        sizes = quotas = [len(dataset)]
        if isinstance(dataset, Dataset) and dataset.weights:
            sizes = list(dataset.sizes)
            quotas = _quotas(dataset.weights, len(dataset))
        self._corpora = list(zip(itertools.accumulate(sizes, initial=0), sizes, quotas, strict=False))

    def window(self, cursor: Cursor) -> "tuple[list[Example] | LazyExamples, Cursor]":
        """A list of the examples at `cursor`, and the cursor after it.

        A `Dataset`'s are read when the list is used. Given it as it is, `model.microbatches` reads only this rank's.
        """
        indices, following = self.indices(cursor)
        if isinstance(self.dataset, Dataset):
            return LazyExamples(Window(self.dataset, indices, identity=self.dataset.fingerprint)), following
        return [self.dataset[index] for index in indices.tolist()], following

    def indices(self, cursor: Cursor) -> tuple[_Ints, Cursor]:
        """The indices in the dataset of the examples at `cursor`, and the cursor after it."""
        epoch, window = cursor
        if epoch < 0 or not 0 <= window < self.steps_per_epoch:
            raise InputError(f"{cursor} is outside this data, whose epochs have {self.steps_per_epoch} windows.")
        free = len(self.dataset)  # the epoch's slots that no corpus has taken
        start = window * self.batch_size
        indices = np.empty(min(self.batch_size, free - start), np.int64)
        unfilled = np.arange(len(indices))
        for corpus, (first, size, quota) in enumerate(self._corpora):
            # Each corpus takes evenly spaced slots from those that the ones before it left. Its draw number n has
            # the slot ((n + 1) free - 1) // quota, so the draws in this window are consecutive.
            draws = range(start * quota // free, (start + len(unfilled)) * quota // free)
            slots = (((draw + 1) * free - 1) // quota - start for draw in draws)
            taken = np.arange(len(draws)) if quota == free else np.fromiter(slots, np.int64)
            indices[unfilled[taken]] = first + self._draws(corpus, size, epoch * quota + draws.start, len(draws))
            unfilled = np.delete(unfilled, taken)
            start -= draws.start
            free -= quota
        return indices, Cursor(epoch, window + 1) if window + 1 < self.steps_per_epoch else Cursor(epoch + 1, 0)

    def _draws(self, corpus: int, size: int, first: int, count: int) -> _Ints:
        """Consecutive draws from a corpus, which has a new order for each lap through it."""
        lap, start = divmod(first, size)
        laps, indices = np.divmod(start + np.arange(count), size)
        for later in np.unique(laps).tolist() if self.shuffle else ():
            in_lap = laps == later
            indices[in_lap] = permute(indices[in_lap], size, key_of("order", self.seed, corpus, lap + later))
        return indices


def _quotas(weights: Sequence[float], total: int) -> list[int]:
    """`total` shared out by weight, by largest remainder. No corpus gets nothing."""
    exact = [Fraction(weight) * total / sum(map(Fraction, weights)) for weight in weights]
    quotas = [max(int(share), 1) for share in exact]
    while excess := sum(quotas) - total:
        step = -1 if excess > 0 else 1
        movable = [i for i, quota in enumerate(quotas) if quota + step > 0]
        quotas[max(movable, key=lambda i: step * (exact[i] - quotas[i]))] += step
    return quotas


class Packed(Protocol):
    """Examples whose sizes are known before they are unpacked: a `Dataset`, or those that a stream has drawn."""

    @property
    def corpora(self) -> Sequence[str]: ...

    def __getitem__(self, index: int, /) -> Example: ...

    def sizes_at(self, indices: _Ints) -> ExampleSizes: ...


class Window(Sequence[Example]):
    """The examples at `indices` of a dataset, read when they are asked for, by `read` if that is given.

    A rank needs the sizes of all of them, and the tokens only of its own. `identity` tells the dataset from
    others, where the ranks have not compared theirs.
    """

    def __init__(
        self, dataset: Packed, indices: _Ints, read: Callable[[int], Example] | None = None, identity: str = ""
    ) -> None:
        self._identity = identity
        self._dataset = dataset
        self._indices = indices
        self._read = read
        self._examples: dict[int, Example] = {}
        self.sizes = dataset.sizes_at(indices)

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        if index not in self._examples:
            self._examples[index] = self._read(index) if self._read else self._dataset[int(self._indices[index])]
        return self._examples[index]

    def to_fingerprint(self) -> object:
        """What tells it from another window without reading an example. See `fstep.core.fingerprint`."""
        lengths = zlib.crc32(self.sizes.lengths.tobytes())
        return (lengths, self._identity, zlib.crc32(self._indices.tobytes())) if self._identity else lengths

    def annotated(self, annotate: Annotate) -> "Window":
        """A window of `annotate(self, index)` at each index, again only for the examples that are asked for."""
        return Window(self._dataset, self._indices, functools.partial(annotate, self))

    def part(self, start: int, end: int) -> "Window":
        indices = range(len(self))[start:end]
        return Window(self._dataset, self._indices[start:end], lambda index: self[indices[index]])

    @staticmethod
    def joined(parts: Sequence["Window"]) -> "Window":
        """One window of several, which have the same corpora."""
        if len(parts) == 1:
            return parts[0]
        examples = _Listed([example for part in parts for example in part], parts[0]._dataset.corpora)  # noqa: SLF001
        return Window(examples, np.arange(sum(map(len, parts))))

    def by_corpus(self) -> dict[str, int]:
        """How many examples each corpus gave."""
        names = self._dataset.corpora
        return dict(zip(names, np.bincount(self.sizes.corpus, minlength=len(names)).tolist(), strict=True))


@frozen(eq=False)
class _Listed:
    """Examples that have been read, as `Packed` ones."""

    _examples: list[Example]
    corpora: Sequence[str]

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]

    def sizes_at(self, indices: _Ints) -> ExampleSizes:
        examples = [self._examples[index] for index in indices.tolist()]
        corpus = np.array([self.corpora.index(example.corpus) for example in examples], np.int64)
        targets = np.array([total_targets([example]) for example in examples], np.int64)
        lengths, sequences = sequence_lengths(examples)
        return ExampleSizes(corpus, sequences, targets, lengths)


class LazyExamples(UserList[Example]):
    """A `Window` as a list for the user. Any use of it as a list, but for its length, reads all of its examples."""

    def __new__(cls, examples: Iterable[Example] = ()) -> Any:
        # UserList makes its slices, sums and copies this way.
        return super().__new__(cls) if isinstance(examples, Window) else list(examples)

    def __init__(self, window: Window) -> None:
        self._window = window

    @functools.cached_property
    def data(self) -> list[Example]:  # type: ignore[override]
        return list(self._window)

    def __len__(self) -> int:
        return len(vars(self).get("data", self._window))

    def __copy__(self) -> Any:
        return list(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)

    def to_fingerprint(self) -> object:
        """See `fstep.core.fingerprint`."""
        return self.data

    def settled(self) -> Sequence[Example]:
        """The window, or a copy of the list if that was edited. A rank that only looked at it agrees with the rest."""
        if "data" not in vars(self):
            return self._window
        is_unchanged = len(self) == len(self._window) and all(map(operator.is_, self.data, self._window))
        return self._window if is_unchanged else list(self.data)


def sequence_lengths(examples: Sequence[Example]) -> tuple[_Ints, _Ints]:
    """The length of every sequence, example after example, and how many sequences each example has."""
    if isinstance(examples, Window):
        return examples.sizes.lengths, examples.sizes.sequences
    lengths = [len(tokens.ids) for example in examples for tokens in example.sequences]
    return np.array(lengths, np.int64), np.array([len(example.sequences) for example in examples], np.int64)


def total_targets(examples: Sequence[Example]) -> int:
    if isinstance(examples, Window):
        return int(examples.sizes.targets.sum())
    return sum(len(tokens.targets) for example in examples for tokens in example.sequences)


class Place(NamedTuple):
    """Where a window lies in the data."""

    cursor: Cursor = Cursor()
    position: Any = None
    """What a stream needs beside the cursor, as plain values. It is None at the start, and for stored data."""
    drawn: int = 0
    """How many of the examples there have already been drawn. Only `draw` leaves a part of a window."""


Read = Callable[[Place], tuple[Window, Place]]
"""Gives the window at a place and the next place, from the place alone. All ranks must ask for the same, in order."""


def draw(read: Read, place: Place, count: int) -> tuple[Window, Place]:
    """The next `count` examples from `place` on, wherever the windows end, and the place after them."""
    parts: list[Window] = []
    while count:
        window, following = read(place._replace(drawn=0))
        parts.append(window.part(place.drawn, place.drawn + count))
        count -= len(parts[-1])
        end = place.drawn + len(parts[-1])
        place = place._replace(drawn=end) if end < len(window) else following
    return Window.joined(parts), place


class Windows(Protocol):
    @property
    def fingerprint(self) -> str:
        """What a resume may not change."""

    def reading(self, group: RankGroup = SINGLE) -> AbstractContextManager[Read]: ...

    def epochs(self, cursor: Cursor) -> float:
        """How many epochs lie before the cursor."""


@frozen(eq=False)
class StoredWindows:
    """The windows of a stored dataset, which need no position."""

    dataset: Dataset
    order: Order

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def reading(self, group: RankGroup = SINGLE) -> AbstractContextManager[Read]:
        return nullcontext(self.read)

    def read(self, place: Place) -> tuple[Window, Place]:
        epoch, window = place.cursor
        # A run that goes on with fewer examples than it had may be past the end of its epoch.
        cursor = place.cursor if window < self.order.steps_per_epoch else Cursor(epoch + 1, 0)
        indices, following = self.order.indices(cursor)
        return Window(self.dataset, indices), Place(following)

    def epochs(self, cursor: Cursor) -> float:
        return cursor.epoch + cursor.window / self.order.steps_per_epoch
