"""One step's examples, read when they are asked for. A rank needs the sizes of all, and the tokens of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol, overload

import numpy as np
from numpy.typing import NDArray

from fstep.data.example import Example
from fstep.data.store.dataset import ExampleSizes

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
