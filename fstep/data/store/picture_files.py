"""The picture files that a cache entry was made from. The data file's own digest says nothing of them."""

import functools
from collections.abc import Sequence
from pathlib import Path

import msgspec

from fstep.data.pictures.picture import Picture, folder_of, path_of, read_picture

FILE = "pictures.jsonl"
Stamp = tuple[int, str, list[int]]
"""A source's number, a path as its row has it, and what the file system said of that. A missing file has one too."""


class PictureReader:
    """For the rows of one corpus, whose sources have these `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._folder = functools.cache(lambda source: folder_of(names[source]))
        self._read = functools.lru_cache(256)(lambda written, folder, _: read_picture(written, folder))

    def __call__(self, source: int, stamps: list[Stamp], given: str | bytes) -> Picture:
        """It adds the file's stamp to `stamps`, even if it then fails."""
        if isinstance(given, bytes):
            return read_picture(given, Path())
        stamps.append((source, given, status := _status(path_of(given, self._folder(source)))))
        return self._read(given, self._folder(source), tuple(status))


def are_unchanged(entry: Path, size: int, names: Sequence[str]) -> bool:
    """`size` is that which the entry's list should have."""
    folder = functools.cache(lambda source: folder_of(names[source]))
    with (entry / FILE).open("rb") as file:
        stamps = (msgspec.json.decode(line, type=Stamp) for line in file)
        same = all(_status(path_of(given, folder(source))) == status for source, given, status in stamps)
        return same and file.tell() == size


def _status(path: Path) -> list[int]:
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
