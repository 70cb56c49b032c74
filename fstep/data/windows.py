"""Which examples each step sees: a pure function of the data, the seed and the cursor."""

import functools
import itertools
from collections.abc import Callable, Sequence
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
        self.dataset, self.batch_size, self.seed, self.shuffle = dataset, batch_size, seed, shuffle
        steps = -(-len(dataset) // batch_size)
        self.steps_per_epoch = min(steps, max_steps_per_epoch or steps)
        sizes = quotas = [len(dataset)]
        if isinstance(dataset, Dataset) and dataset.weights:
            sizes, quotas = list(dataset.sizes), _quotas(dataset.weights, len(dataset))
        self._corpora = list(zip(itertools.accumulate(sizes, initial=0), sizes, quotas, strict=False))

    def window(self, cursor: Cursor) -> tuple[list[Example], Cursor]:
        """The examples at `cursor`, and the cursor after it."""
        indices, following = self.indices(cursor)
        return [self.dataset[index] for index in indices.tolist()], following

    def indices(self, cursor: Cursor) -> tuple[NDArray[np.int64], Cursor]:
        """As `window`, with the examples' places in the dataset."""
        epoch, window = cursor
        if epoch < 0 or not 0 <= window < self.steps_per_epoch:
            raise InputError(f"{cursor} is outside this data, whose epochs have {self.steps_per_epoch} windows.")
        free = len(self.dataset)
        start, stop = window * self.batch_size, min((window + 1) * self.batch_size, free)
        found, unfilled = np.empty(stop - start, np.int64), np.arange(stop - start)
        for corpus, (first, size, quota) in enumerate(self._corpora):
            # Each corpus takes evenly spaced places from those that the ones before it left. Its draw number n has
            # the place ((n + 1) free - 1) // quota, so the draws in this window are consecutive.
            before, end = start * quota // free, (start + len(unfilled)) * quota // free
            places = (((draw + 1) * free - 1) // quota - start for draw in range(before, end))
            taken = np.arange(end - before) if quota == free else np.fromiter(places, np.int64)
            found[unfilled[taken]] = first + self._draws(corpus, size, epoch * quota + before, end - before)
            unfilled, start, free = np.delete(unfilled, taken), start - before, free - quota
        return found, Cursor(epoch, window + 1) if window + 1 < self.steps_per_epoch else Cursor(epoch + 1, 0)

    def _draws(self, corpus: int, size: int, first: int, count: int) -> NDArray[np.int64]:
        """Consecutive draws from a corpus, which has a new order for each lap through it."""
        lap, start = divmod(first, size)
        laps, indices = np.divmod(start + np.arange(count), size)
        for later in np.unique(laps).tolist() if self.shuffle else ():
            own = laps == later
            indices[own] = permute(indices[own], size, key_of("order", self.seed, corpus, lap + later))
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


# One step's examples, read when they are asked for. A rank needs the sizes of all, and the tokens of its own.


_Ints = NDArray[np.int64]
Annotate = Callable[[Sequence[Example], int], Example]
"""The example at a place of a window, with more fields and the same tokens."""


class Packed(Protocol):
    """Examples whose sizes are known before they are unpacked: a `Dataset`, or those that a stream has drawn."""

    @property
    def corpora(self) -> Sequence[str]: ...

    def __getitem__(self, index: int, /) -> Example: ...

    def sizes_at(self, indices: _Ints) -> ExampleSizes: ...


class Window(Sequence[Example]):
    """The examples at `indices` of a dataset. `read` gives the one at a place, where that is not the dataset's own."""

    def __init__(self, dataset: Packed, indices: _Ints, read: Callable[[int], Example] | None = None) -> None:
        self._dataset, self._indices, self._reader = dataset, indices, read
        self._read: dict[int, Example] = {}
        self.sizes = dataset.sizes_at(indices)

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, place: int) -> Example: ...
    @overload
    def __getitem__(self, place: slice) -> list[Example]: ...
    def __getitem__(self, place: int | slice) -> Example | list[Example]:
        if isinstance(place, slice):
            return [self[at] for at in range(len(self))[place]]
        if place not in self._read:
            self._read[place] = self._reader(place) if self._reader else self._dataset[int(self._indices[place])]
        return self._read[place]

    def annotated(self, annotate: Annotate) -> "Window":
        """With `annotate(self, place)` at each place. It too is called only for the examples that are asked for."""
        return Window(self._dataset, self._indices, functools.partial(annotate, self))

    def by_corpus(self) -> dict[str, int]:
        """How many examples each corpus gave."""
        names = self._dataset.corpora
        return dict(zip(names, np.bincount(self.sizes.corpus, minlength=len(names)).tolist(), strict=True))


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


# What a run asks of its data: the examples at a place, and the place after them.


class Place(NamedTuple):
    cursor: Cursor = Cursor()
    position: Any = None
    """What a stream needs beside the cursor, as plain values. It is None at the start, and for stored data."""


Read = Callable[[Place], tuple[Window, Place]]
"""Its result depends only on the place. Every rank of the group must ask for the same places, in the same order."""


class Windows(Protocol):
    @property
    def fingerprint(self) -> str:
        """What a resume may not change."""

    def reading(self, group: RankGroup = SINGLE) -> AbstractContextManager[Read]: ...

    def epochs(self, cursor: Cursor) -> float:
        """How many lie before the cursor."""


@frozen(eq=False)
class StoredWindows:
    """The case with no position."""

    dataset: Dataset
    order: Order

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def reading(self, group: RankGroup = SINGLE) -> AbstractContextManager[Read]:
        return nullcontext(self.read)

    def read(self, place: Place) -> tuple[Window, Place]:
        indices, following = self.order.indices(place.cursor)
        return Window(self.dataset, indices), Place(following)

    def epochs(self, cursor: Cursor) -> float:
        return cursor.epoch + cursor.window / self.order.steps_per_epoch
