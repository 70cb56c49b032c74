"""Shards to shuffled buffers of raw rows, epoch after epoch.

A buffer is filled, shuffled and emptied whole. So it follows from where its rows begin, and a checkpoint need not hold
them. The numbers here decide the order: a change to any needs a new format of the position.
"""

import hashlib
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from attrs import frozen

from fstep.data.read.rows import Bookmark, Remark, Row, RowError
from fstep.data.read.shards import Shard, bytes_of
from fstep.data.stream.position import Lane, Start
from fstep.data.windows.shuffle import key_of, permute
from fstep.validation.errors import InputError

ROW_BYTES = 2**14
"""Long rows fill a buffer once they have this much for each row that it could hold."""
_LANES = 4
_USUAL_SHARD_BYTES = 2**27
_SAMPLES, _SAMPLE_BYTES = 16, 2**12


class Raw(NamedTuple):
    shard: int
    row: Row
    size: int


class Buffer(NamedTuple):
    start: Start
    digest: str
    rows: list[Raw]


class _Reader:
    def __init__(self, shard: Shard, lane: Lane) -> None:
        self.shard, self.size, self.bookmark = lane.shard, lane.size, Bookmark(lane.mark)
        self.rows = shard.rows(self.bookmark, None)
        self.share = 0.0
        """What part of the shard the present buffer has."""

    def lane(self) -> Lane:
        return Lane(self.shard, self.size, self.bookmark.tell())


@frozen(eq=False)
class Buffers:
    shards: Sequence[Shard]
    rows: int
    """The most in a buffer."""
    key: int | None
    """What the orders are derived from. None is file order."""

    def from_start(self, start: Start) -> Iterator[Buffer]:
        """It never ends. An epoch's last buffer may be empty."""
        while True:
            order = self.order(len(self.shards), "shards", start.epoch)
            readers = [_Reader(self.shards[lane.shard], lane) for lane in start.lanes]
            while readers or start.opened < len(order):
                buffer, start = self._fill(start, order, readers)
                yield buffer
            start = Start(start.epoch + 1, finished=start.finished)

    def order(self, count: int, *name: object) -> Sequence[int]:
        if self.key is None:
            return range(count)
        order: list[int] = permute(np.arange(count), count, key_of(self.key, *name)).tolist()
        return order

    def finished_are_unchanged(self, start: Start) -> bool:
        begun = self.order(len(self.shards), "shards", 0)[: None if start.epoch else start.opened]
        finished = 0
        for shard in set(begun) - {lane.shard for lane in start.lanes if not start.epoch}:
            finished ^= self._hash(shard)
        return finished == start.finished

    def _fill(self, start: Start, order: Sequence[int], readers: list[_Reader]) -> tuple[Buffer, Start]:
        """A few shards are read at once, each at a pace that follows its size, so that they end together."""
        rows, digest, room = list[Raw](), hashlib.sha256(), self.rows * ROW_BYTES
        opened, finished, share = start.opened, start.finished, 0.0
        for reader in readers:
            reader.share = 0.0
        remarked = False  # a bookmark cannot follow a remark, so that reader goes on
        while remarked or (len(rows) < self.rows and room > 0):
            while opened < len(order) and len(readers) < (1 if self.key is None else _LANES):
                shard = self.shards[order[opened]]
                readers.append(_Reader(shard, Lane(order[opened], _size(shard))))
                readers[-1].share, opened = share, opened + 1
            if not readers:
                break
            reader = reader if remarked else min(readers, key=operator.attrgetter("share"))
            row, share = next(reader.rows, None), reader.share
            remarked = row is not None and isinstance(row.value, Remark)
            if row is None:
                readers.remove(reader)
                finished ^= 0 if start.epoch else self._hash(reader.shard)
                continue
            # The wording of a message is not the row.
            content = b"" if isinstance(row.value, Remark | RowError) else bytes_of(row.value)
            digest.update(content + b"\0")
            rows.append(Raw(reader.shard, row, len(content) + 1))
            room -= len(content)
            reader.share += len(content) / reader.size
        shuffled = [rows[index] for index in self.order(len(rows), "rows", start.epoch, start.number)]
        following = Start(start.epoch, start.number + 1, opened, tuple(r.lane() for r in readers), finished)
        return Buffer(start, digest.hexdigest()[:32], shuffled), following

    def _hash(self, shard: int) -> int:
        return key_of(shard, self.shards[shard].digest(_sampled)) >> 1


def stamp_of(shards: Sequence[Shard]) -> list[object] | None:
    """What changes whenever the shards do, and also when they are copied. Rows in memory have none."""
    if not all(shard.files or shard.size is not None for shard in shards):
        return None
    return [[_status(file) for file in shard.files] or shard.digest(_sampled) for shard in shards]


def _size(shard: Shard) -> int:
    return shard.size or sum(_status(file)[0] for file in shard.files) or _USUAL_SHARD_BYTES


def _status(file: Path) -> tuple[int, int]:
    try:
        status = file.stat()
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    return status.st_size, status.st_mtime_ns


def _sampled(file: Path) -> str:
    """A hash of a file's size and of evenly spaced pieces, which are all of a small one."""
    size, digest = _status(file)[0], hashlib.sha256()
    try:
        with file.open("rb", buffering=0) as stream:
            for sample in range(_SAMPLES):
                stream.seek(max(size - _SAMPLE_BYTES, 0) * sample // (_SAMPLES - 1))
                digest.update(stream.read(_SAMPLE_BYTES))
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    return f"{size}:{digest.hexdigest()}"
