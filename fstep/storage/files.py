"""Files and folders that appear whole or not at all, and one clear error on every rank when a write fails."""

import hashlib
import os
import re
import shutil
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from fstep.core.rank_group import SINGLE, RankGroup
from fstep.errors import InputError
from fstep.settings import check_destination

Discard = Callable[[Path, Path], None]
"""Disposes of a replaced folder, given its hidden name and its former one. After a crash it is called again."""
_LARGE = 2**18  # bytes; a smaller chunk is hashed before another thread would wake


class WriteError(InputError, OSError):
    """The system refused a write. It is an OSError still, for callers that have better advice."""


def write_file(path: Path, content: bytes) -> None:
    """Write and flush a file under a hidden name, and then rename it to `path`."""
    check_destination(path, "Cannot write")
    partial = _beside(path, "partial")
    with writing(path):
        try:
            partial.write_bytes(content)
            flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        flush(path.parent)


def write_hashed(path: Path, chunks: Iterable[bytes | memoryview]) -> str:
    """Write and flush a large file, and return its SHA-256. Another thread hashes each chunk as it is written."""
    sha256 = hashlib.sha256()
    with ThreadPoolExecutor(1, "fstep-hash") as thread, path.open("wb") as stream:
        for chunk in chunks:
            if len(chunk) < _LARGE or not threading.main_thread().is_alive():  # at the exit, a pool takes no work
                sha256.update(chunk)
                stream.write(chunk)
                continue
            hashing = thread.submit(sha256.update, chunk)
            stream.write(chunk)
            hashing.result()
        stream.flush()
        os.fsync(stream.fileno())
    return sha256.hexdigest()


def _remove(old: Path, path: Path) -> None:
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def write_folder(path: Path, group: RankGroup = SINGLE, discard: Discard = _remove) -> Iterator[Path]:
    """Yield a folder to fill, which becomes `path` once it is flushed. What stood at `path` goes only after that.

    Several processes may fill it together: each flushes its own files, and the first one commits.
    """
    check_destination(path, "Cannot write")
    first = group.rank == 0
    target = path.resolve()
    partial = _beside(target, "partial")
    try:
        with writing(path, group):
            if first:
                recover(target)
                _clear(target, discard)
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
        with writing(path, group):
            yield partial
        with writing(path, group):
            if first:
                _commit(partial, target)
                _clear(target, discard)
    finally:
        if first:
            shutil.rmtree(partial, ignore_errors=True)


def _commit(partial: Path, path: Path) -> None:
    for written in (*partial.rglob("*"), partial):
        flush(written)
    if path.exists():
        path.rename(_beside(path, "old"))
    partial.rename(path)
    for folder in path.parents[:2]:  # the parent may be new too
        with suppress(PermissionError):
            flush(folder)


def _clear(path: Path, discard: Discard) -> None:
    """Discard what stood at `path`. It is renamed once more first, so that `recover` never finds half of it."""
    old = _beside(path, "old")
    replaced = _beside(path, "replaced")
    if replaced.exists():
        discard(replaced, path)
    if old.exists():
        discard(old.rename(replaced), path)


def recover(path: Path) -> None:
    """Bring the old folder back, if a crash came between the two renames that replace it."""
    path = path.resolve()
    if not path.exists():
        with suppress(FileNotFoundError, NotADirectoryError):
            _beside(path, "old").rename(path)


def remove_folder(path: Path) -> None:
    """Remove a folder. It is renamed first, so that a crash leaves no half of it under its name."""
    doomed = _beside(path, "partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed), ignore_errors=True)


def sweep(parent: Path, pattern: str) -> None:
    """Remove what crashes left unfinished of the folders in `parent` whose names match `pattern`."""
    for leftover in parent.glob(".*.partial"):
        if re.fullmatch(pattern, leftover.stem[1:]):
            shutil.rmtree(leftover, ignore_errors=True)


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{role}")


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path, group: RankGroup = SINGLE) -> Iterator[None]:
    """Raise InputError on every rank if the system refuses a write in this block on any. The ranks meet at its end."""
    try:
        yield
    except InputError as error:
        group.all_gather(str(error))
        raise
    except Exception as error:
        if (reason := _refusal(error)) is None:
            raise
        message = f"Cannot write {path}: {reason}. What was saved before is whole. Mend that, and run again."
        group.all_gather(message)
        raise WriteError(message) from error
    for rank, problem in enumerate(group.all_gather(None)):
        if problem:
            raise InputError(f"On rank {rank}: {problem}")


def _refusal(error: Exception) -> str | None:
    if isinstance(error, OSError):
        return error.strerror or str(error)
    code = re.search(r"\(os error (\d+)\)|Os \{ code: (\d+)", str(error))  # from safetensors or tokenizers, in Rust
    return os.strerror(int(code[1] or code[2])) if code else None


def digest(path: Path) -> str:
    with plain_file(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def plain_file(path: Path) -> Path:
    """Refuse all but a plain file: a link could lead out of the folder, and a pipe or a device might never end."""
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        raise ValueError(f"{path.name} is missing") from None
    if not stat.S_ISREG(mode):
        raise ValueError(f"{path.name} is a link, or not a plain file")
    return path


def cache_home() -> Path:
    """Where fstep keeps what it can make again: prepared rows, and the timing of kernels."""
    home = os.environ.get("FSTEP_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fstep"
    return Path(home).expanduser()
