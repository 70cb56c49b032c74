"""A run's windows from a stream: its feeds, mixed by weight."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
from attrs import frozen
from msgspec.structs import replace
from numpy.typing import NDArray

from fstep.core.rank_group import SINGLE, RankGroup
from fstep.core.state import Cursor
from fstep.data.buffers import Buffers, Chunks, Item, Position, RowChunk, Spot, Tokenizing, from_stored, stamp_of
from fstep.data.cache import digest_of
from fstep.data.config import SHUFFLE_BUFFER, DataConfig
from fstep.data.dataset import Dataset, ExampleSizes, key_of
from fstep.data.example import Example
from fstep.data.read.rows import damaged_position
from fstep.data.read.shards import Input
from fstep.data.records import unpack
from fstep.data.report import Change, Report
from fstep.data.windows import Place, Read, Window
from fstep.errors import InputError, printable

# Chunks to one example after another, with the next chunks being tokenized meanwhile.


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
        group: RankGroup,
        worker: Executor,
        entered: Callable[[RowChunk], None],
    ) -> None:
        self._chunks, self._group, self._worker, self._entered = chunks, group, worker, entered
        self._slices: Iterator[bytes] = chunks.slices(spot, tokenizing, group)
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
            self._next = self._chunks.joined(self._group.all_gather(own.result()))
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


class Stream:
    """`first` holds the corpora's first rows, which settle the kind of example and stand for the tokenizer.

    With weights, each corpus is a feed with epochs of its own. Without, all their shards are one feed.
    """

    def __init__(
        self, config: DataConfig, corpora: Sequence[Input], first: Dataset, tokenizer: Any, batch_size: int, seed: int
    ) -> None:
        self.config, self.corpora, self.first, self.batch_size = config, corpora, first, batch_size
        self.tokenizer = copy.copy(tokenizer)  # the run gives its own the template to export
        self.fingerprint = digest_of(("stream", first.fingerprint, [len(corpus.shards) for corpus in corpora]))
        self.feeds: list[Chunks] = []
        numbers = range(len(corpora))
        for group in [[number] for number in numbers] if first.weights else [list(numbers)]:
            homes = [(corpus, source) for corpus in group for source in range(len(corpora[corpus].shards))]
            shards = [corpora[corpus].shards[source] for corpus, source in homes]
            key = key_of("stream", seed, group[0]) if config.shuffle else None
            self.feeds.append(Chunks(Buffers(shards, config.shuffle_buffer or SHUFFLE_BUFFER, key), homes, batch_size))

    @contextmanager
    def reading(self, group: RankGroup = SINGLE) -> Iterator[Read]:
        worker = ThreadPoolExecutor(1, "fstep-stream")
        try:
            yield _Reading(self, group, worker)
        finally:
            worker.shutdown(cancel_futures=True)

    def epochs(self, cursor: Cursor) -> float:
        """Only whole ones, since their length is not known."""
        return float(cursor.epoch)

    def stamp(self) -> str | None:
        """While it stays the same, so do the files."""
        stamp = stamp_of([shard for corpus in self.corpora for shard in corpus.shards])
        return digest_of(stamp) if stamp else None

    def position(self, stored: Any) -> Position:
        position, feeds = from_stored(stored), [len(feed.homes) for feed in self.feeds]
        if not position.fits(feeds, [len(corpus.shards) for corpus in self.corpora]):
            raise damaged_position("it does not fit the corpora and shards of data.path")
        return position

    def is_unchanged(self, position: Any) -> bool:
        """Whether the shards that were finished there, and the rows of the buffers, are as they were."""
        for feed, spot in zip(self.feeds, self.position(position).spots, strict=True):
            try:
                same = not spot or next(feed.buffers.from_start(spot.start)).digest == spot.digest
            except InputError as error:  # it is no longer the start of a row, or the read failed
                raise InputError(
                    f"data.path: the rows at the stream's position cannot be read again. {error}"
                ) from None
            if not same or (spot and not feed.buffers.finished_are_unchanged(spot.start)):
                return False
        return True

    def describe(self, corpus: int, report: Report) -> str:
        return report.describe(self.corpora[corpus].name, [shard.name for shard in self.corpora[corpus].shards])

    def describe_change(self, corpus: int, change: Change) -> str:
        origin = self.corpora[corpus].shards[change.source].name + change.place
        return printable(f"{origin}: {change.action}: {change.reason}. Further such rows are only counted.")


class _Reading:
    """It goes on from the place that it last gave, and starts afresh at any other."""

    def __init__(self, stream: Stream, group: RankGroup, worker: Executor) -> None:
        self._stream, self._group, self._worker = stream, group, worker
        self._tokenizing = Tokenizing(stream.corpora, stream.tokenizer, stream.config, stream.first.kind)
        self._last: Place | None = None

    def __call__(self, place: Place) -> tuple[Window, Place]:
        last, self._last = self._last, None  # an error leaves the feeds anywhere
        if place != last:
            self._seek(place.position)
        feeds, position, weights = self._feeds, self._position, self._stream.first.weights
        cursor, items = self._settled(place.cursor), list[Item]()
        first = sum(position.drawn)
        # As in stored data, an epoch's last window may be short. A weighted mix has no such end.
        while len(items) < self._stream.batch_size and (weights or not items or feeds[0].epoch() == cursor.epoch):
            turn = min(range(len(weights)), key=lambda n: (position.drawn[n] + 0.5) / weights[n], default=0)
            items.append(feeds[turn].take())
            position.drawn[turn] += 1
        cursor = self._settled(Cursor(cursor.epoch, cursor.window + 1))
        position.spots = [feed.spot for feed in feeds]
        self._last = Place(cursor, msgspec.to_builtins(position))
        return Window(_Drawn(self._stream, items, first), np.arange(len(items))), self._last

    def _settled(self, cursor: Cursor) -> Cursor:
        """An epoch ends when every feed has been through its rows."""
        if (epoch := min(feed.epoch() for feed in self._feeds)) <= cursor.epoch:
            return cursor
        if not self._stream.first.weights:
            self._position.drawn = [0]
        return Cursor(epoch, 0)

    def _seek(self, stored: Any) -> None:
        stream, count = self._stream, len(self._stream.feeds)
        fresh = Position(spots=[None] * count, drawn=[0] * count, reports=[Report() for _ in stream.corpora])
        self._position = fresh if stored is None else stream.position(stored)
        self._feeds = [
            Feed(chunks, spot, self._tokenizing, self._group, self._worker, self._count)
            for chunks, spot in zip(stream.feeds, self._position.spots, strict=True)
        ]

    def _count(self, chunk: RowChunk) -> None:
        position = self._position
        for corpus, report in chunk.reports:
            position.reports[corpus].merge(report)
        position.terminators = sorted(chunk.terminators.union(position.terminators))
        position.chat_template = position.chat_template or chunk.chat_template


@frozen(eq=False)
class _Drawn:
    """One window's examples. A rank unpacks only those that it runs."""

    _stream: Stream
    _items: list[Item]
    _first_id: int

    @property
    def corpora(self) -> Sequence[str]:
        return self._stream.first.corpora

    def __getitem__(self, index: int) -> Example:
        item = self._items[index]
        corpus = self._stream.corpora[item.corpus]
        sequences, fields = unpack(item.content, source := corpus.shards[item.source].name)
        return Example(sequences, self._first_id + index, fields, corpus.name, source + item.place)

    def sizes_at(self, indices: NDArray[np.int64]) -> ExampleSizes:
        items = [self._items[index] for index in indices.tolist()]
        each = np.array([(item.corpus, len(item.lengths), item.targets) for item in items], np.int64).T
        lengths = np.array([length for item in items for length in item.lengths], np.int64)
        return ExampleSizes(each[0], each[1], each[2], lengths)
