"""A stream's raw rows: shards to shuffled buffers, epoch after epoch, and the position in them that checkpoints store.

A buffer is filled, shuffled and emptied whole. So it follows from where its rows begin, and a position holds no rows.
The numbers here decide the order: a change to any needs a new format of the position, which docs/formats.md describes.
"""

import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from attrs import field, frozen
from msgspec import Struct

from fstep.data.cache import digest_of, must_read
from fstep.data.dataset import key_of, permute
from fstep.data.read.rows import Bookmark, Count, Remark, Row, RowError, damaged_position
from fstep.data.read.shards import Shard, bytes_of, status_of
from fstep.data.records import Report
from fstep.errors import InputError, check_format

FORMAT = 1
KEY = "stream"
"""The position's name in a state's `progress`."""
CHANGED = "its files have changed where the run has read them"
ROW_BYTES = 2**14
"""Long rows fill a buffer once they have this much for each row that it could hold."""
_LANES = 4
_USUAL_SHARD_BYTES = 2**27
_SAMPLES = 16
_SAMPLE_BYTES = 2**12


class Lane(Struct, frozen=True):
    """A shard that is being read."""

    shard: Count
    size: Annotated[int, msgspec.Meta(gt=0, le=2**62)]
    """Its bytes when it was opened, which set its share of each buffer."""
    mark: list[Count | Annotated[str, msgspec.Meta(pattern=r"^\w+$")] | bool | None] | None = None


class Start(Struct, frozen=True):
    """Where a buffer's rows begin."""

    epoch: Count = 0
    number: Count = 0
    """The epoch's buffers before it."""
    opened: Count = 0
    """The shards that the epoch has begun."""
    lanes: tuple[Lane, ...] = ()
    finished: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    """A hash of the shards that have been read to their end."""


class Spot(Struct, frozen=True):
    """The chunk that a feed is in, and how many of its examples are taken."""

    start: Start
    digest: str
    """A hash of the buffer's rows."""
    chunk: Count
    taken: Count = 0


class Position(Struct, kw_only=True):
    """Where a stream stands. With weights each corpus is a feed, and without them all the shards are one."""

    format: int = FORMAT
    spots: list[Spot | None]
    drawn: list[Count]
    """The examples from each feed: in this epoch, or with weights since the start."""
    reports: list[Report]
    """For each corpus, what became of its rows so far."""
    terminators: list[Count] = []
    chat_template: str | None = None
    """The template to export, once a row's tools had to be written as text."""

    def fits(self, feeds: list[int], corpora: list[int]) -> bool:
        """Whether it can belong to a stream whose feeds and corpora have these numbers of shards."""
        if (len(self.spots), len(self.drawn), len(self.reports)) != (len(feeds), len(feeds), len(corpora)):
            return False
        for spot, shards in zip(self.spots, feeds, strict=True):
            if spot and any(lane.shard >= shards for lane in spot.start.lanes):
                return False
        return all(
            tally.first and all(0 <= change.source < shards for change in tally.first)
            for report, shards in zip(self.reports, corpora, strict=True)
            for tally in report.tallies.values()
        )


def from_stored(stored: Any) -> Position:
    check_format(stored, FORMAT, "The stream's position in the checkpoint")
    try:
        return msgspec.convert(stored, Position)
    except ValueError as error:
        raise damaged_position(error) from None


class RawRow(NamedTuple):
    shard: int
    row: Row
    size: int


class Buffer(NamedTuple):
    start: Start
    digest: str
    rows: list[RawRow]


class _Reader:
    def __init__(self, shard: Shard, lane: Lane, share: float = 0.0) -> None:
        self.lane = lane  # as it was at the first row
        self.bookmark = Bookmark(lane.mark)
        self.rows = shard.rows(self.bookmark, None)
        self.share = share
        """What part of the shard the present buffer has."""


@frozen(eq=False)
class Buffers:
    """Reads some shards into buffers of at most `rows` rows. Every order derives from `key`; None is file order."""

    shards: Sequence[Shard]
    rows: int
    key: int | None
    _samples: dict[Path, str] = field(init=False, factory=dict)
    """The sampled digest of each file that has been opened, as it was then."""

    def from_start(self, start: Start) -> Iterator[Buffer]:
        """Yield the buffers from `start` on, for ever. An epoch's last one may be empty."""
        while True:
            order = self.order(len(self.shards), "shards", start.epoch)
            readers = [_Reader(self.shards[lane.shard], lane) for lane in start.lanes]
            while readers or start.opened < len(order):
                buffer, start = self._fill_unchanged(start, order, readers)
                yield buffer
            start = Start(start.epoch + 1, finished=start.finished)

    def order(self, count: int, *name: object) -> Sequence[int]:
        """The permutation of `range(count)` that has this name."""
        if self.key is None:
            return range(count)
        order: list[int] = permute(np.arange(count), count, key_of(self.key, *name)).tolist()
        return order

    def finished_are_unchanged(self, start: Start) -> bool:
        """Whether the shards that were read to their end before `start` still have the hash that it holds."""
        finished = set(range(len(self.shards)))
        if not start.epoch:
            opened = self.order(len(self.shards), "shards", 0)[: start.opened]
            finished = set(opened) - {lane.shard for lane in start.lanes}
        return functools.reduce(operator.xor, map(self._hash, finished), 0) == start.finished

    def _fill_unchanged(self, start: Start, order: Sequence[int], readers: list[_Reader]) -> tuple[Buffer, Start]:
        """Fill a buffer, and refuse it if a file that it reads has changed since the run opened its data."""
        opened: list[int] = []

        def open_shard(number: int) -> Shard:
            self._check(number)  # before the read too: a mapped file that was cut short would end the process
            opened.append(number)
            return self.shards[number]

        for lane in start.lanes:
            open_shard(lane.shard)
        try:
            return self._fill(start, order, readers, open_shard)
        finally:  # a read may fail only because of the change
            for number in opened:
                self._check(number)

    def _check(self, number: int) -> None:
        shard = self.shards[number]
        for file in shard.touched():
            # With the same size, time and samples, it has only got another mode, owner or link.
            is_alike = file.exists() and status_of(file)[:2] == shard.statuses[file][:2]
            if not is_alike or (file in self._samples and self._samples[file] != _sampled_digest(file)):
                raise InputError(
                    f"data.path: {file} has changed while the run reads it. "
                    "Restore it, and the same command goes on. To train on the new rows, choose a new output folder."
                )
        self._samples.update({file: _sampled_digest(file) for file in shard.files if file not in self._samples})

    def _fill(
        self, start: Start, order: Sequence[int], readers: list[_Reader], open_shard: Callable[[int], Shard]
    ) -> tuple[Buffer, Start]:
        """Fill the buffer at `start`, and give the next one's start.

        A few shards are read at once, each at a pace that follows its size, so that they end together.
        """
        rows: list[RawRow] = []
        digest = hashlib.sha256()
        room = self.rows * ROW_BYTES
        opened = start.opened
        finished = start.finished
        share = 0.0  # that of the last reader, at which a new one joins
        for reader in readers:
            reader.share = 0.0
        remarked = False  # a bookmark cannot follow a remark, so that reader goes on
        while remarked or (len(rows) < self.rows and room > 0):
            while opened < len(order) and len(readers) < (1 if self.key is None else _LANES):
                shard = open_shard(order[opened])
                size = shard.size or sum(status.size for status in shard.statuses.values()) or _USUAL_SHARD_BYTES
                readers.append(_Reader(shard, Lane(order[opened], size), share))
                opened += 1
            if not readers:
                break
            reader = reader if remarked else min(readers, key=operator.attrgetter("share"))
            share = reader.share
            row = next(reader.rows, None)
            remarked = row is not None and isinstance(row.value, Remark)
            if row is None:
                readers.remove(reader)
                finished ^= 0 if start.epoch else self._hash(reader.lane.shard)
                continue
            # The wording of a message is not the row.
            content = b"" if isinstance(row.value, Remark | RowError) else bytes_of(row.value)
            digest.update(content + b"\0")
            rows.append(RawRow(reader.lane.shard, row, len(content) + 1))
            room -= len(content)
            reader.share += len(content) / reader.lane.size
        shuffled = [rows[index] for index in self.order(len(rows), "rows", start.epoch, start.number)]
        lanes = tuple(Lane(reader.lane.shard, reader.lane.size, reader.bookmark.tell()) for reader in readers)
        following = Start(start.epoch, start.number + 1, opened, lanes, finished)
        return Buffer(start, digest.hexdigest()[:32], shuffled), following

    def _hash(self, shard: int) -> int:
        return key_of(shard, self.shards[shard].digest(_sampled_digest)) >> 1


def stamp_of(shards: Sequence[Shard]) -> str | None:
    """A hash that changes whenever the shards do, and also when they are copied. Rows in memory have none."""
    if not all(shard.files or shard.size is not None for shard in shards):
        return None
    return digest_of(
        [[status[:2] for status in shard.statuses.values()] or shard.digest(_sampled_digest) for shard in shards]
    )


def _sampled_digest(file: Path) -> str:
    """A hash of a file's size and of evenly spaced pieces, which are all of a small one."""
    size = status_of(file).size
    digest = hashlib.sha256()
    with must_read(file), file.open("rb", buffering=0) as stream:
        for sample in range(_SAMPLES):
            stream.seek(max(size - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1))
            digest.update(stream.read(_SAMPLE_BYTES))
    return f"{size}:{digest.hexdigest()}"
