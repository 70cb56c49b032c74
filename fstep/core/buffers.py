"""A module's buffers as state. A step works on copies of those in `extra`, and its new state gets the results."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core.copying import TreePath, tensors_in
from fstep.core.ranks import Ranks

_CURRENT: ContextVar["BufferLedger | None"] = ContextVar("ledger", default=None)


class RunningMean(NamedTuple):
    """How a BatchNorm's statistic moves: its momentum, and its count of batches before and after a call."""

    momentum: float | None
    before: Tensor
    after: Tensor


class _Change(NamedTuple):
    turn: int
    """The microbatch's place in the window."""
    before: Tensor
    after: Tensor
    mean: RunningMean


class BufferLedger:
    """What has become of the buffers in one state's `extra`, during one gradient or one evaluation."""

    def __init__(self, extra: Any, evaluating: bool = False) -> None:
        self.evaluating, self._extra = evaluating, extra
        self._turn: int | None = None
        self._places: dict[int, TreePath] | None = None
        self._latest: dict[TreePath, Tensor] = {}
        self._calls: dict[TreePath, int] = defaultdict(int)
        self._changes: dict[TreePath, list[_Change]] = defaultdict(list)

    @staticmethod
    def current() -> "BufferLedger | None":
        """None outside a step."""
        return _CURRENT.get()

    @contextmanager
    def opened(self, turn: int | None = None) -> Iterator[None]:
        """Changes count only with a `turn`: in the pass that trains, on a microbatch that is this rank's own."""
        token, outer, self._turn = _CURRENT.set(self), self._turn, turn
        try:
            yield
        finally:
            self._turn = outer
            _CURRENT.reset(token)

    @property
    def used(self) -> bool:
        return bool(self._latest)

    def read(self, buffer: Tensor) -> Tensor:
        """Its value after the microbatches so far."""
        return buffer if (place := self._place(buffer)) is None else self._latest.get(place, buffer)

    def write(self, buffer: Tensor, value: Tensor, mean: RunningMean | None) -> None:
        if self._turn is None:
            return
        if (place := self._place(buffer)) is not None:
            if mean:
                self._changes[place].append(_Change(self._turn, self.read(buffer), value, mean))
            self._latest[place] = value
            self._calls[place] += 1
        elif not value.equal(buffer):
            warnings.warn(
                "The module changed buffers that are not in the state, so they are neither saved nor equal on all "
                "ranks. Keep them in extra, and pass buffers=context.extra[...].",
                stacklevel=3,
            )
            buffer.copy_(value)

    def results(self, ranks: Ranks) -> dict[TreePath, Tensor]:
        """The new buffers, which are the same on every rank. Every rank must ask.

        BatchNorm's statistics are those that one process would get. Of the rest, integers add up the ranks' changes,
        and floats take their mean.
        """
        if ranks.data_size == 1:
            return self._latest
        starts = list(tensors_in(self._extra))
        notes = ranks.all_gather_json([self._note(place) for place, _ in starts])
        parts = notes[:: ranks.size // ranks.data_size]  # the ranks of one tensor-parallel group did the same
        moved = {}
        for (place, start), *of_ranks in zip(starts, *parts, strict=True):
            if calls := sum(note["calls"] for note in of_ranks):
                steps = sorted((tuple(step) for note in of_ranks for step in note["steps"]), key=lambda s: s[:2])
                moved[place] = start, self._movement(place, start, steps) if steps else self._share(place, start, calls)
        sums = ranks.all_reduce_sum([movement for _, movement in moved.values()])
        return {
            place: (start + torch.as_tensor(total).to(start.device)).to(start.dtype)
            for (place, (start, _)), total in zip(moved.items(), sums, strict=True)
        }

    def _place(self, buffer: Tensor) -> TreePath | None:
        if self._places is None:
            self._places = {id(tensor): place for place, tensor in tensors_in(self._extra)}
        return self._places.get(id(buffer))

    def _note(self, place: TreePath) -> dict[str, Any]:
        changes = enumerate(self._changes.get(place, ()))
        steps = [[c.turn, n, c.mean.momentum, int(c.mean.before), int(c.mean.after)] for n, c in changes]
        return {"calls": self._calls.get(place, 0), "steps": steps}

    def _share(self, place: TreePath, start: Tensor, calls: int) -> Tensor:
        end = self._latest.get(place, start)
        change = torch.where(end == start, 0, end.double() - start.double())  # a mask may hold infinities
        return change * self._calls.get(place, 0) / calls if start.is_floating_point() else change

    def _movement(self, place: TreePath, start: Tensor, steps: list[tuple[Any, ...]]) -> Tensor:
        """This rank's part of what all ranks' `steps`, taken in the window's order, add to a running mean."""
        own = {(change.turn, n): change for n, change in enumerate(self._changes.get(place, ()))}
        seen, moved = steps[0][3], torch.zeros_like(start, dtype=torch.float64)
        for turn, n, momentum, before, after in steps:
            batches = after - before
            rate, local_rate = (_rate(momentum, count, batches) for count in (seen, before))
            seen, moved = seen + batches, moved * (1 - rate)
            if (change := own.get((turn, n))) and local_rate:
                statistic = change.before.double() + (change.after.double() - change.before.double()) / local_rate
                moved += rate * (statistic - start.double())
        return moved


def _rate(momentum: float | None, seen: int, batches: int) -> float:
    """The weight of new `batches` in a running mean. Without a momentum, BatchNorm weighs all batches alike."""
    return batches / max(1, seen + batches) if momentum is None else 1 - (1 - momentum) ** batches
