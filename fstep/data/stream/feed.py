"""Chunks to one example after another, with the next chunks being tokenized meanwhile."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor

from msgspec.structs import replace

from fstep.data.stream.chunks import Chunks, Item, RowChunk, Tokenizing
from fstep.data.stream.position import Spot
from fstep.data.windows.interface import Team
from fstep.validation.errors import InputError

_AHEAD = 2
_LONG_SEARCH_ROWS = 100_000


class Feed:
    """The examples of some shards, from `spot` on. `entered` is told of each chunk after that one.

    `worker` only reads and tokenizes. The ranks swap slices on the caller's thread, so in the same order everywhere.
    """

    def __init__(
        self,
        chunks: Chunks,
        spot: Spot | None,
        tokenizing: Tokenizing,
        team: Team,
        worker: Executor,
        entered: Callable[[RowChunk], None],
    ) -> None:
        self._chunks, self._team, self._worker, self._entered = chunks, team, worker, entered
        self._slices: Iterator[bytes] = chunks.slices(spot, tokenizing, team)
        self._ahead = deque(worker.submit(self._slices.__next__) for _ in range(_AHEAD))
        self._next: RowChunk | None = None
        self._chunk, self._taken = (self._advance(), spot.taken) if spot else (RowChunk(), 0)
        self._fruitful_epoch, self._searched = self._epoch_of(self._chunk), 0

    @property
    def spot(self) -> Spot | None:
        return self._chunk.spot and replace(self._chunk.spot, taken=self._taken)

    def epoch(self) -> int:
        """That of the next example. A fault that lies ahead is left for `take`."""
        epoch = self._epoch_of(self._chunk)
        while self._taken >= len(self._chunk.items):
            coming = self._coming()
            if coming.error or coming.items or self._epoch_of(coming) != epoch:
                return max(self._epoch_of(coming), epoch)
            self._enter()
        return epoch

    def take(self) -> Item:
        while self._taken >= len(self._chunk.items):
            self._enter()
        self._taken += 1
        return self._chunk.items[self._taken - 1]

    def _coming(self) -> RowChunk:
        if self._next is None:
            own = self._ahead.popleft()
            self._ahead.append(self._worker.submit(self._slices.__next__))
            self._next = self._chunks.joined(self._team.all_gather(own.result()))
        return self._next

    def _advance(self) -> RowChunk:
        if (chunk := self._coming()).error:
            raise InputError(chunk.error)
        self._next = None
        return chunk

    def _enter(self) -> None:
        self._chunk, self._taken = self._advance(), 0
        self._entered(self._chunk)
        if self._chunk.items:
            self._fruitful_epoch, self._searched = self._epoch_of(self._chunk), 0
            return
        if self._epoch_of(self._chunk) > self._fruitful_epoch + 1:
            raise InputError(
                "data.path: a whole epoch of the stream gave no example, though its first rows did when the run began. "
                "Check that its files are still there, and that data.function depends only on its row."
            )
        reports = [report for _, report in self._chunk.reports]
        before, self._searched = self._searched, self._searched + sum(report.rows for report in reports)
        if before // _LONG_SEARCH_ROWS < self._searched // _LONG_SEARCH_ROWS:
            reasons = "; ".join(dict.fromkeys(reason for report in reports for reason in report.tallies))
            warnings.warn(f"The stream's last {self._searched:,} rows gave no example ({reasons}).", stacklevel=1)

    @staticmethod
    def _epoch_of(chunk: RowChunk) -> int:
        return chunk.spot.start.epoch if chunk.spot else 0
