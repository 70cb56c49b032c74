"""Replacing a file or a folder that the user may have changed. Only what fstep wrote, and is unchanged since, goes."""

import hashlib
import itertools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fstep.core.rank_group import SINGLE, RankGroup
from fstep.errors import InputError, check_format
from fstep.storage import files as atomic
from fstep.storage import files as checksums

LIST = "fstep.json"
"""Under "files", it has the SHA-256 of each file that fstep wrote in its folder."""
_FORMAT = 2
"""Format 1 had no other key than its number."""
# Left among a new model's files, these would change what loads.
_DECISIVE = re.compile(r"(adapter_|generation_)?config\.json|(adapter_|pytorch_)?model[-\w]*\.(safetensors|bin).*")


@contextmanager
def write_folder(path: Path, group: RankGroup = SINGLE) -> Iterator[Path]:
    """As `atomic.write_folder`, and the folder lists its files. The first rank must be the last to write."""
    with atomic.write_folder(path, group, _discard) as folder:
        yield folder
        if group.rank == 0:
            files, mode = _files(folder), folder.stat().st_mode & 0o666  # the folder was made with the umask
            for file in files.values():
                with suppress(OSError):  # some file systems have no modes
                    file.chmod(mode)
            with ThreadPoolExecutor() as threads:
                _list(folder, dict(zip(files, threads.map(checksums.digest, files.values()), strict=True)))


def describe(folder: Path, **facts: object) -> None:
    """Add these to the list of a folder that `write_folder` is making."""
    (folder / LIST).write_text(json.dumps(description(folder) | facts))


def write_file(folder: Path, name: str, content: bytes) -> None:
    """Add a file to a folder that `write_folder` made."""
    path, listed = folder / name, _listed(folder) or {}
    _list(folder, {**listed, name: hashlib.sha256(content).hexdigest()})
    replace_file(path, content, lambda _: _unchanged(path, listed.get(name)))


def replace_file(path: Path, content: bytes, is_ours: Callable[[bytes], bool] = lambda _: False) -> None:
    """`is_ours` says whether other bytes that the file holds now may be lost."""
    with atomic.writing(path):
        if path.is_file() and (held := path.read_bytes()) != content and not is_ours(held):
            atomic.write_file(kept := _free_name(path), held)
            warnings.warn(f"{path} was not as fstep wrote it. What it held is kept as {kept}.", stacklevel=2)
    atomic.write_file(path, content)


def set_aside(old: Path, path: Path) -> Path:
    """Give `old`, which stood at `path`, a name beside it that fstep never touches."""
    return old.rename(_free_name(path))


def _free_name(path: Path) -> Path:
    names = (f"kept-{f'{n}-' if n > 1 else ''}{path.name}" for n in itertools.count(1))
    return next(place for place in map(path.with_name, names) if not os.path.lexists(place))


def _discard(old: Path, path: Path) -> None:
    """The user's own files go back to `path`, and those in the way are set aside. It can go on after a crash."""
    listed, returned = _listed(old), []
    for name, file in _files(old).items():
        unfinished = name.endswith(".partial") and file.stem[1:] in (LIST, *(listed or ()))
        if unfinished or (listed and _unchanged(file, listed.get(name))):
            with suppress(OSError):  # what cannot be removed is set aside
                file.unlink()
                for folder in Path(name).parents[:-1]:
                    (old / folder).rmdir()
    written = {LIST, *(["README.md"] if listed is None else (name.partition("/")[0] for name in listed))}
    for entry in sorted(old.iterdir()):
        if not (entry.name in written or _DECISIVE.fullmatch(entry.name) or os.path.lexists(path / entry.name)):
            with suppress(OSError):
                returned.append(entry.rename(path / entry.name).name)
    if returned:
        warnings.warn(f"{path} is replaced. Your own files are still in it: {_some(returned)}.", stacklevel=1)
    if not (left := sorted({entry.name for entry in old.iterdir()} - {LIST})):
        (old / LIST).unlink(missing_ok=True)
        old.rmdir()
    elif listed is None:
        warnings.warn(
            f"The earlier {path} had no list of its files, so fstep cannot tell whether you changed any. It is kept as "
            f"{set_aside(old, path)}; remove that if you do not need it.",
            stacklevel=1,
        )
    else:
        kept = set_aside(old, path)
        warnings.warn(f"{path} is replaced. What you changed in it is kept in {kept}: {_some(left)}.", stacklevel=1)
        (kept / LIST).unlink()


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _files(folder: Path) -> dict[str, Path]:
    """By relative name, but for the list itself. No link is followed."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path.relative_to(folder).as_posix(): path for path in paths if path != folder / LIST}


def _unchanged(path: Path, digest: object) -> bool:
    with suppress(OSError, ValueError):
        return digest is not None and checksums.digest(path) == digest
    return False


def description(folder: Path) -> dict[str, Any]:
    """Empty for a list that is missing, damaged or of a later format. Every file then counts as the user's."""
    with suppress(OSError, ValueError, RecursionError, InputError):
        if isinstance(record := json.loads(checksums.plain_file(folder / LIST).read_bytes()), dict):
            check_format(record, _FORMAT, folder / LIST)
            return record
    return {}


def _listed(folder: Path) -> dict[str, Any] | None:
    files = description(folder).get("files")
    return files if isinstance(files, dict) else None


def _list(folder: Path, digests: Mapping[str, str]) -> None:
    record = {"format": _FORMAT, **description(folder), "files": dict(sorted(digests.items()))}
    atomic.write_file(folder / LIST, json.dumps(record, indent=2).encode() + b"\n")
