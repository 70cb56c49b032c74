"""One step's examples, read when they are asked for. A rank needs the sizes of all, and the tokens of its own."""

from collections.abc import Sequence
from typing import Protocol, overload

import numpy as np
from numpy.typing import NDArray

from fstep.data.example import Example
from fstep.data.store.dataset import Sizes

_Ints = NDArray[np.int64]


class Packed(Protocol):
    """Examples whose sizes are known before they are unpacked: a `Dataset`, or those that a stream has drawn."""

    @property
    def corpora(self) -> Sequence[str]: ...

    def __getitem__(self, index: int, /) -> Example: ...

    def sizes_at(self, indices: _Ints) -> Sizes: ...


class Window(Sequence[Example]):
    """The examples at `indices` of a dataset."""

    def __init__(self, dataset: Packed, indices: _Ints) -> None:
        self._dataset, self._indices = dataset, indices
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
            self._read[place] = self._dataset[int(self._indices[place])]
        return self._read[place]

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
