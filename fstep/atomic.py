"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{role}")


def write_file(path: Path, content: bytes) -> None:
    partial = _beside(path, "partial")
    partial.write_bytes(content)
    flush(partial)
    partial.replace(path)
    flush(path.parent)


@contextmanager
def write_folder(path: Path, first: bool = True, barrier: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """A folder to fill, which becomes `path` once it is flushed. What stood at `path` goes only after that.

    Several processes may fill it together: each flushes its own files, and the `first` one commits.
    """
    path = path.resolve()
    partial, old = _beside(path, "partial"), _beside(path, "old")
    if first:
        recover(path)
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)
        partial.mkdir(parents=True)
    try:
        barrier()
        yield partial
        barrier()
        if first:
            for written in (*partial.rglob("*"), partial):
                flush(written)
            if path.exists():
                path.rename(old)
            partial.rename(path)
            flush(path.parent)
            shutil.rmtree(old, ignore_errors=True)
        barrier()
    except BaseException:
        if first:
            shutil.rmtree(partial, ignore_errors=True)
        raise


def recover(path: Path) -> None:
    """Replacing a folder takes two renames. If a crash came between them, bring the old folder back."""
    path = path.resolve()
    if not path.exists() and _beside(path, "old").is_dir():
        _beside(path, "old").rename(path)


def remove_folder(path: Path) -> None:
    """Take the folder out of sight first, so that a crash leaves no half of it under its name."""
    doomed = _beside(path, "partial")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def sweep(parent: Path) -> None:
    """Remove the unfinished folders that crashes left in `parent`."""
    for leftover in parent.glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)
