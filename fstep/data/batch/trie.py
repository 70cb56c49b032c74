"""Finding the prefixes that sequences share, and cutting a window into groups that fit a budget."""

import bisect
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fstep.data.example import Example

Sharing = Literal["all", "long", "example", "none"]
"""Which sequences may share a prefix. "long" is all, but that two examples share none that is shorter than `LONG`."""
LONG = 16


class Match(NamedTuple):
    """The longest prefix that a sequence has in common with an earlier one, and that one's number."""

    shared: int
    earlier: int


class Trie:
    """Sequences in sorted order: a new one shares the most with one of its two neighbours."""

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._sorted: list[tuple[bytes, int]] = []
        self._ids: list[NDArray[np.int64]] = []
        self._pictures: set[bytes] = set()
        self.nodes = self._longest = 0
        self.picture_tokens = 0
        """Those of its distinct pictures."""

    @property
    def padded(self) -> int:
        """The positions that its sequences take as rows of one length."""
        return len(self._ids) * self._longest

    def add(self, example: Example) -> list[Match]:
        """One match for each of its sequences."""
        matches = []
        first = len(self._ids)  # the number of its first sequence
        for branch, sequence in enumerate(example.sequences):
            if self._sharing == "none" or (self._sharing == "example" and branch == 0):
                self._sorted.clear()
            keys = sequence.keys
            entry = keys.tobytes(), len(self._ids)
            at = bisect.bisect(self._sorted, entry)
            neighbours = self._sorted[max(0, at - 1) : at + 1]
            found = (Match(_common(self._ids[number], keys), number) for _, number in neighbours)
            match = max(found, default=Match(0, 0))
            if self._sharing == "long" and match.shared < LONG:
                own = (Match(_common(self._ids[number], keys), number) for number in range(first, len(self._ids)))
                match = max(own, default=Match(0, 0))
            matches.append(match)
            self.nodes += len(sequence) - matches[-1].shared
            self._longest = max(self._longest, len(sequence))
            self._sorted.insert(at, entry)
            self._ids.append(keys)
            for start, end, picture in sequence.media:
                self.picture_tokens += 0 if picture.digest in self._pictures else end - start
                self._pictures.add(picture.digest)
        return matches


def _common(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    at = int(differs.argmax())
    return at if differs[at] else length


def pack(
    examples: Iterable[Example], budget: int, sharing: Sharing = "all", padded: bool = False, tower: float = 0.0
) -> list[list[Example]]:
    """Cut a window into groups of at most `budget` nodes. An example over the budget gets a group of its own.

    With `padded`, each sequence counts as much as its group's longest. Each token of a distinct picture counts for
    `tower` more, which is the tower's work.
    """
    groups: list[list[Example]] = []
    trie = Trie(sharing)
    # Sorted, examples that share a prefix are neighbours.
    for example in sorted(examples, key=lambda example: example.sequences[0].keys.tobytes()):
        trie.add(example)
        if not groups or (trie.padded if padded else trie.nodes) + tower * trie.picture_tokens > budget:
            groups.append([])
            trie = Trie(sharing)
            trie.add(example)
        groups[-1].append(example)
    return groups
