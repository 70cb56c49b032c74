"""A corpus as something that can be read row by row, and known by its content."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import partial
from typing import Any

from attrs import field, frozen

from fstep.data.read.json_rows import parsed
from fstep.data.read.rows import Bookmark, OnProgress, Remark, Row
from fstep.data.read.shards import Shard, bytes_of
from fstep.data.store.cache import file_digest
from fstep.validation.user_code import load_function, locate

_FIRST_ROW_BYTES = 2**10


@frozen
class RowSource:
    """The rows of a shard that are to be stored."""

    name: str
    digest: str
    rows: Callable[[OnProgress | None], Iterator[Row]] = field(eq=False)


@frozen
class Input:
    """A corpus, ready to be read."""

    name: str
    sources: list[RowSource]
    columns: dict[str, str]
    function: str | None
    conventions: int
    weight: float | None = None
    notes: Sequence[str] = ()
    """What the summary says of its files."""
    shards: Sequence[Shard] = ()
    """All of it. For a stream, `sources` hold only the first rows."""

    def identity(self) -> object:
        """All that the rows depend on. A row function may import its neighbours, so they count too."""
        code = None
        if self.function:
            file, name = locate(self.function, "data.function")
            neighbours = sorted(path for path in file.parent.glob("*.py") if path.is_file())
            code = name, file_digest(file), [file_digest(path) for path in neighbours]
        return [source.digest for source in self.sources], self.columns, code, self.conventions

    def row_function(self) -> Callable[[Any], Any] | None:
        return load_function(self.function, "data.function") if self.function else None


def whole(shard: Shard) -> RowSource:
    """A shard that is stored is known by all its bytes."""
    return RowSource(
        shard.name, shard.digest(file_digest), lambda progress: map(parsed, shard.rows(Bookmark(), progress))
    )


def first_rows(shards: Sequence[Shard], count: int) -> list[RowSource]:
    """A stream's first `count` rows, or fewer if they are long, held in memory."""
    sources, rows, size = [], 0, 0
    for shard in shards:
        held, digest = list[Row](), hashlib.sha256(shard.name.encode(errors="replace"))
        digest.update(date.today().isoformat().encode())  # a template may write it, as the rest of the stream will
        full = False
        for row in shard.rows(Bookmark(), None):
            if full := rows >= count or size >= count * _FIRST_ROW_BYTES:
                break
            held.append(row)
            digest.update(row.place.encode() + (content := bytes_of(row.value)))
            rows, size = rows + (not isinstance(row.value, Remark)), size + len(content)
        if held:
            sources.append(RowSource(shard.name, f"first:{digest.hexdigest()}", partial(_held, held)))
        if full:
            break
    return sources


def _held(rows: list[Row], progress: OnProgress | None) -> Iterator[Row]:
    return map(parsed, rows)
