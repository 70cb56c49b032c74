"""Shards to shuffled buffers of raw rows, epoch after epoch.

A buffer is filled, shuffled and emptied whole. So it follows from where its rows begin, and a checkpoint need not hold
them. The numbers here decide the order: a change to any needs a new format of the position.
"""

import bisect
import hashlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from attrs import frozen
from msgspec import Struct

from fstep.core.rank_group import RankGroup
from fstep.data.config import DataConfig, Kind
from fstep.data.dataset import key_of, permute
from fstep.data.prepare import Ledger, Prepared, Preparer
from fstep.data.read.json_rows import parsed
from fstep.data.read.rows import Bookmark, Count, Remark, Row, RowError, damaged_position
from fstep.data.read.shards import Input, Shard, bytes_of
from fstep.data.report import Report
from fstep.errors import InputError, check_format

# A stream's position, as a checkpoint stores it. It says where rows lie, and holds none. docs/formats.md has it.


FORMAT = 1
KEY = "stream"
"""Its name in a state's `progress`."""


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
    """Of the buffer's rows."""
    chunk: Count
    taken: Count = 0


class Position(Struct, kw_only=True):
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
        """Whether it names only what a stream has whose feeds and corpora have so many shards."""
        if (len(self.spots), len(self.drawn), len(self.reports)) != (len(feeds), len(feeds), len(corpora)):
            return False
        return all(
            lane.shard < shards
            for spot, shards in zip(self.spots, feeds, strict=True)
            if spot
            for lane in spot.start.lanes
        ) and all(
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


# Buffers to chunks of examples. Each rank tokenizes a slice of a chunk's rows, and the ranks then swap the tokens.


ROWS, BYTES = 512, 2**20
"""The least that ends a chunk. They decide the order too."""
CHANGED = "its files have changed where the run has read them"


class Item(Struct, array_like=True, gc=False):
    """One example, still packed."""

    corpus: int
    source: int
    place: str
    content: bytes
    lengths: list[int]
    targets: int


class RowChunk(Struct):
    """All of one, or a rank's slice."""

    spot: Spot | None = None
    items: list[Item] = []
    reports: list[tuple[int, Report]] = []
    """Each with its corpus."""
    terminators: set[int] = set()
    chat_template: str | None = None
    error: str | None = None
    """Why the stream cannot go beyond the chunk before it."""


class Tokenizing:
    """Raw rows to a slice. A row's result depends on no other, so it does not matter which rank has it."""

    def __init__(self, corpora: Sequence[Input], tokenizer: Any, config: DataConfig, kind: Kind) -> None:
        self._config, self._names = config, [[shard.name for shard in corpus.shards] for corpus in corpora]
        self._preparers = [Preparer(c, tokenizer, config, [kind], n) for c, n in zip(corpora, self._names, strict=True)]

    def slice(self, spot: Spot, rows: Sequence[Raw], homes: Sequence[tuple[int, int]]) -> RowChunk:
        """`homes` has each shard's corpus, and its number there."""
        results: dict[int, Iterator[Prepared]] = {}
        for corpus in sorted({homes[raw.shard][0] for raw in rows}):
            own = [(homes[raw.shard][1], parsed(raw.row)) for raw in rows if homes[raw.shard][0] == corpus]
            results[corpus] = iter(self._preparers[corpus].prepare(own))
        chunk, ledgers = RowChunk(spot), {corpus: Ledger(self._names[corpus], self._config) for corpus in results}
        for raw in rows:
            corpus = homes[raw.shard][0]
            try:
                ledgers[corpus].add(row := next(results[corpus]))
            except InputError as error:
                warning = "If you mend the file instead, a resume may have to refuse it as changed."
                return RowChunk(spot, error=f"{error} {warning}")
            chunk.items += [Item(corpus, row.source, row.place, r.content, r.lengths, r.targets) for r in row.records]
        for corpus, ledger in ledgers.items():
            chunk.reports.append((corpus, ledger.report))
            chunk.terminators |= ledger.terminators
            chunk.chat_template = chunk.chat_template or ledger.chat_template
        return chunk


@frozen(eq=False)
class Chunks:
    buffers: Buffers
    homes: Sequence[tuple[int, int]]
    batch_size: int

    def slices(self, spot: Spot | None, tokenizing: Tokenizing, group: RankGroup) -> Iterator[bytes]:
        """This rank's of every chunk from `spot` on. After a fault, each is that fault."""
        first, expected = (spot.chunk, spot.digest) if spot else (0, None)
        try:
            for start, digest, rows in self.buffers.from_start(spot.start if spot else Start()):
                if expected not in (None, digest):
                    raise InputError(f"data.path: {CHANGED}. Restore them, or choose a new output folder.")
                for number, chunk in list(enumerate(self._cut(rows)))[first:]:
                    here = Spot(start, digest, number)
                    own = _share(chunk, (group.rank + _turn(here)) % group.size, group.size)
                    yield _ENCODER.encode(tokenizing.slice(here, own, self.homes))
                first, expected = 0, None
        except InputError as error:
            yield from itertools.repeat(_ENCODER.encode(RowChunk(error=str(error))))

    def joined(self, slices: Sequence[bytes]) -> RowChunk:
        """Every rank's slice as one chunk, whose examples are shuffled again to part a long document's pieces."""
        parts = [_DECODER.decode(each) for each in slices]
        spot = parts[0].spot
        if spot is None or any(part.spot is None or part.spot.digest != spot.digest for part in parts):
            unlike = "data.path: the ranks read different rows. Give every host the same files."
            return RowChunk(error=next((part.error for part in parts if part.spot is None), unlike))
        parts = [parts[(index - _turn(spot)) % len(parts)] for index in range(len(parts))]
        items = [item for part in parts for item in part.items]
        order = self.buffers.order(len(items), "examples", spot.start.epoch, spot.start.number, spot.chunk)
        return RowChunk(
            spot,
            [items[index] for index in order],
            [report for part in parts for report in part.reports],
            {token for part in parts for token in part.terminators},
            next((part.chat_template for part in parts if part.chat_template), None),
            next((part.error for part in parts if part.error), None),
        )

    def _cut(self, rows: list[Raw]) -> Iterator[list[Raw]]:
        """Chunks grow with the batch, so that many ranks each have some rows. An empty buffer gives an empty one."""
        most_rows, most_bytes = max(ROWS, 2 * self.batch_size), max(BYTES, self.batch_size * ROW_BYTES)
        first = size = 0
        for end, raw in enumerate(rows[:-1], 1):
            size += raw.size
            if end - first >= most_rows or size >= most_bytes:
                yield rows[first:end]
                first, size = end, 0
        yield rows[first:]


def _turn(spot: Spot) -> int:
    """The slices go round, or one rank would get every document that fills a chunk alone."""
    return spot.start.epoch + spot.start.number + spot.chunk


def _share(rows: list[Raw], part: int, parts: int) -> list[Raw]:
    """The rows that begin in that part of their bytes."""
    *starts, total = itertools.accumulate((raw.size * parts for raw in rows), initial=0)
    first, end = (bisect.bisect_left(starts, total // parts * edge) for edge in (part, part + 1))
    return rows[first:end]


_ENCODER, _DECODER = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(RowChunk)
