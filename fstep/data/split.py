"""Cutting a forest that is too large to run at once: into chunks that run in turn, and each among several ranks.

A node comes after its ancestors, so a chunk is a range of nodes, and depends only on the chunks before it.
"""

import functools
import itertools

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fstep.core.rank_group import SINGLE, RankGroup
from fstep.core.ranks import to_device
from fstep.data.batch import Forest

SMALLEST = 8
"""A budget below this cuts no finer."""
_Ints = NDArray[np.int64]


@attrs.frozen(eq=False, slots=False)
class Dealt:
    """Rows that are dealt among a group's ranks. `owners` has each row's rank, and a rank keeps its rows in order."""

    owners: _Ints
    group: RankGroup
    device: torch.device

    @functools.cached_property
    def own(self) -> _Ints:
        return np.flatnonzero(self.owners == self.group.rank)

    @functools.cached_property
    def local_indices(self) -> _Ints:
        """Each row's index among those of its rank."""
        order = np.argsort(self.owners, kind="stable")
        indices = np.empty_like(self.owners)
        indices[order] = np.arange(len(order)) - np.searchsorted(self.owners[order], self.owners[order])
        return indices

    def keep(self, whole: Tensor, dim: int = 0) -> Tensor:
        """This rank's rows."""
        return whole if self.group.size == 1 else whole.index_select(dim, self._indices[0])

    def gather(self, rows: Tensor) -> Tensor:
        """All the rows, from this rank's. Every rank must ask."""
        if self.group.size == 1:
            return rows
        padded = functional.pad(rows, (0, 0) * (rows.ndim - 1) + (0, self._padded_length - len(rows)))
        everyone: Tensor = self.group.all_gather(padded)
        return everyone.index_select(0, self._indices[1])

    @functools.cached_property
    def _padded_length(self) -> int:
        return int(self.local_indices.max(initial=0)) + 1

    @functools.cached_property
    def _indices(self) -> list[Tensor]:
        """On the device: this rank's rows, and each row's index in what `all_gather` returns."""
        gathered = self.owners * self._padded_length + self.local_indices
        return [to_device(torch.from_numpy(indices), self.device) for indices in (self.own, gathered)]


@attrs.frozen(eq=False)
class Chunk:
    """The nodes from `start` to `stop`, which the ranks of a group run together."""

    start: int
    stop: int
    dealt: Dealt
    rows: slice
    """Where this rank's part of them lies among all its nodes."""

    @property
    def nodes(self) -> _Ints:
        """The nodes that this rank runs."""
        return self.start + self.dealt.own


@attrs.frozen(eq=False)
class Split:
    budget: int | None
    chunks: tuple[Chunk, ...]
    dealt: Dealt
    """How all the nodes are dealt."""
    repeats: int = 0
    """How many more times the first chunk runs, for nothing but to keep in step with ranks that have more chunks."""

    @property
    def rows(self) -> int:
        """How many nodes this rank runs."""
        return len(self.dealt.own)

    def pick(self, rows: Tensor, nodes: Tensor) -> tuple[Tensor, Dealt]:
        """Of this rank's `rows`, those for its own among `nodes`, which are on the host, and how those are dealt."""
        dealt = attrs.evolve(self.dealt, owners=self.dealt.owners[nodes.numpy()])
        indices = torch.from_numpy(self.dealt.local_indices[nodes.numpy()[dealt.own]])
        return rows.index_select(0, to_device(indices, rows.device)), dealt

    def rows_of(self, rows: Tensor, nodes: Tensor) -> Tensor:
        """Gather the rows of `nodes` from all ranks, in that order. Every rank must ask."""
        picked, dealt = self.pick(rows, nodes)
        return dealt.gather(picked)


def split(forest: Forest, budget: int | None, group: RankGroup) -> Split | None:
    """Cut a forest so that no rank gets over `budget` nodes of a chunk. None where it runs whole, on every rank."""
    nodes = len(forest.tokens)
    budget = budget and max(budget, SMALLEST)
    group = group if nodes >= group.size else SINGLE
    count = -(-nodes // (budget * group.size)) if budget else 1
    if count == 1 == group.size:
        return None
    depth = forest.on_host.depth.numpy()
    chunks: list[Chunk] = []
    for start, stop in itertools.pairwise(-(-nodes * number // count) for number in range(count + 1)):
        dealt = Dealt(_deal(depth[start:stop], group.size), group, forest.tokens.device)
        first_row = chunks[-1].rows.stop if chunks else 0
        chunks.append(Chunk(start, stop, dealt, slice(first_row, first_row + len(dealt.own))))
    owners = np.concatenate([chunk.dealt.owners for chunk in chunks])
    return Split(budget, tuple(chunks), Dealt(owners, group, forest.tokens.device))


def unsplit(forest: Forest) -> Split:
    """The whole forest as the only chunk of one rank."""
    nodes = len(forest.tokens)
    dealt = Dealt(np.zeros(nodes, np.int64), SINGLE, forest.tokens.device)
    return Split(None, (Chunk(0, nodes, dealt, slice(0, nodes)),), dealt)


def _deal(depth: _Ints, ranks: int) -> _Ints:
    """Each node's rank. The ranks get equally many nodes, and about equally many keys to attend to.

    The nodes are sorted by depth, and dealt in runs to the ranks forwards and then backwards. One such lap is exact
    for one sequence. Sequences of unlike length may need more laps, of shorter runs.
    """
    owners = np.zeros_like(depth)
    order = np.argsort(depth, kind="stable")
    counts = (len(depth) + np.arange(ranks)[::-1]) // ranks
    for runs in (2, 4, 8, 16):
        run, rank = np.divmod(np.arange(runs * ranks), ranks)
        rank = np.where(run % 2, ranks - 1 - rank, rank)
        owners[order] = np.repeat(rank, (counts[rank] + run) // runs)
        work = np.bincount(owners, depth + 1)
        if work.max() <= 1.02 * work.mean():
            break
    return owners
