"""Files and folders that appear whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _flush(path: Path) -> None:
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
    _flush(partial)
    partial.replace(path)
    _flush(path.parent)


@contextmanager
def write_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` once it is flushed. What stood at `path` goes only after that."""
    path = path.resolve()
    recover(path)
    partial, old = _beside(path, "partial"), _beside(path, "old")
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            _flush(written)
        if path.exists():
            path.rename(old)
        partial.rename(path)
        _flush(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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
