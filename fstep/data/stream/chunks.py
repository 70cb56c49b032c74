"""Buffers to chunks of examples. Each rank tokenizes a slice of a chunk's rows, and the ranks then swap the tokens."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from attrs import frozen
from msgspec import Struct

from fstep.data.config import DataConfig, Kind
from fstep.data.read.json_rows import parsed
from fstep.data.read.sources import Input
from fstep.data.store.ledger import Ledger
from fstep.data.store.preparer import Prepared, Preparer
from fstep.data.store.report import Report
from fstep.data.stream.buffers import ROW_BYTES, Buffers, Raw
from fstep.data.stream.position import Spot, Start
from fstep.data.windows.interface import Team
from fstep.validation.errors import InputError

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

    def slices(self, spot: Spot | None, tokenizing: Tokenizing, team: Team) -> Iterator[bytes]:
        """This rank's of every chunk from `spot` on. After a fault, each is that fault."""
        first, expected = (spot.chunk, spot.digest) if spot else (0, None)
        try:
            for start, digest, rows in self.buffers.from_start(spot.start if spot else Start()):
                if expected not in (None, digest):
                    raise InputError(f"data.path: {CHANGED}. Restore them, or choose a new output folder.")
                for number, chunk in list(enumerate(self._cut(rows)))[first:]:
                    here = Spot(start, digest, number)
                    own = _share(chunk, (team.rank + _turn(here)) % team.size, team.size)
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
