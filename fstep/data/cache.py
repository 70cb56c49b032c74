"""The cache folder: entries that appear whole or not at all, and are built once however many processes ask."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import FileLock

from fstep.errors import InputError
from fstep.storage.files import cache_home, write_folder

FORMAT = 1
REMEMBERED_BYTES = 2**26
SETTLED_SECONDS = 5
UNUSED_DAYS = 60
_PACKAGE = Path(__file__).parent
_OURS = re.compile(r"\.?([0-9a-f]{32}){1,2}(\.partial|\.old)?")

T = TypeVar("T")


def cache_folder() -> Path:
    return cache_home() / f"data-v{FORMAT}"


def digest_of(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()


@functools.cache
def reader_digest() -> str:
    """Hash the code and the libraries that turn rows into examples. No cache entry outlives a change to them."""
    sources = [file_digest(file) for file in sorted(_PACKAGE.rglob("*.py"))]
    return digest_of((sources, [version(name) for name in ("transformers", "tokenizers", "jinja2")]))


def file_digest(path: Path) -> str:
    """The hash of a file's bytes. A large file's is remembered until the file system says that it changed."""
    try:
        status = path.stat()
        # A file written just now could be written again within the same tick of the clock.
        if status.st_size < REMEMBERED_BYTES or time.time() - status.st_ctime <= SETTLED_SECONDS:
            return _hash(path)
        stamp = str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        note, digest = cache_folder() / "digests" / digest_of(stamp), ""
        with contextlib.suppress(OSError):  # the cache may be full, or not ours to write
            note.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(note.with_suffix(".lock")):  # of the ranks that ask at once, one reads the file
                if not note.is_file() or len(digest := note.read_text(errors="replace")) != 64:
                    digest = _hash(path)
                    note.write_text(digest)
                note.touch()
        return digest if len(digest) == 64 else _hash(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(identity: object, build: Callable[[Path], None], open_entry: Callable[[Path], T | None]) -> T:
    """Open the entry for `identity`, first building it where `open_entry` finds it missing or damaged."""
    entry = cache_folder() / digest_of((identity, reader_digest()))[:32]
    with contextlib.suppress(OSError):
        os.utime(entry)  # an entry's time is that of its last use
    if (found := open_entry(entry)) is not None:
        return found
    _prune()
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if (found := open_entry(entry)) is not None:
                return found
            with write_folder(entry) as draft:
                build(draft)
            found = open_entry(entry)
    except OSError as error:
        raise InputError(f"The data cache cannot be written: {error}. Set FSTEP_CACHE to a folder with room.") from None
    assert found is not None
    return found


def _prune() -> None:
    """Remove what has long gone unused. No limit on size could tell what a run on another host is still reading."""
    folder, oldest = cache_folder(), time.time() - UNUSED_DAYS * 86_400
    for path in (*folder.glob("*"), *folder.glob("digests/*")):
        with contextlib.suppress(OSError):  # another process may be pruning too
            if _OURS.fullmatch(path.name) and path.lstat().st_mtime < oldest:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
