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
from fstep.errors import check_format
from fstep.storage import files

LIST = "fstep.json"
"""Under "files", it has the SHA-256 of each file that fstep wrote in its folder."""
_FORMAT = 2
_DECISIVE = re.compile(r"(adapter_|generation_)?config\.json|(adapter_|pytorch_)?model[-\w]*\.(safetensors|bin).*")
"""Left among a new model's files, these would change what loads."""


@contextmanager
def write_folder(path: Path, group: RankGroup = SINGLE) -> Iterator[Path]:
    """Write a folder as `files.write_folder` does, and list its files. The first rank must be the last to write."""
    with files.write_folder(path, group, _discard) as folder:
        yield folder
        if group.rank == 0:
            written = _files_in(folder)
            mode = folder.stat().st_mode & 0o666  # the folder was made with the umask
            for file in written.values():
                with suppress(OSError):  # some file systems have no modes
                    file.chmod(mode)
            with ThreadPoolExecutor() as threads:
                flushes = threads.map(files.flush, written.values())  # the disk works while they are hashed
                digests = dict(zip(written, threads.map(files.digest, written.values()), strict=True))
                list(flushes)  # the system reports a failed write to one flush only
            _write_list(folder, digests)


def write_file(folder: Path, name: str, content: bytes) -> None:
    """Add a file to a folder that `write_folder` made."""
    digests = _listed_digests(folder) or {}
    _write_list(folder, {**digests, name: hashlib.sha256(content).hexdigest()})
    replace_file(folder / name, content, lambda _: _unchanged(folder / name, digests.get(name)))


def replace_file(path: Path, content: bytes, is_ours: Callable[[bytes], bool] = lambda _: False) -> None:
    """Write a file. Other bytes that it holds now are kept beside it, unless `is_ours` says that they may be lost."""
    with files.writing(path):
        old = path.read_bytes() if path.is_file() else content
        if old != content and not is_ours(old):
            kept = _free_name(path)
            files.write_file(kept, old)
            warnings.warn(f"{path} was not as fstep wrote it. What it held is kept as {kept}.", stacklevel=2)
    files.write_file(path, content)


def describe(folder: Path, **facts: object) -> None:
    """Add these to the list of a folder that `write_folder` is making."""
    (folder / LIST).write_text(json.dumps(description(folder) | facts))


def description(folder: Path) -> dict[str, Any]:
    """Read a folder's list. It is empty if missing, damaged or of a later format, and every file is then the user's."""
    with suppress(OSError, ValueError, RecursionError):
        record = json.loads(files.plain_file(folder / LIST).read_bytes())
        check_format(record, _FORMAT, folder / LIST)
        return record if isinstance(record, dict) else {}
    return {}


def weight_files(folder: Path) -> list[str]:
    """Name the files of weights that a folder lists. Some may have been deleted since."""
    return [name for name in _listed_digests(folder) or () if name.endswith(".safetensors")]


def clear(folder: Path) -> None:
    """Remove the files that fstep wrote in a folder, and their list. Those that the user added or changed stay."""
    _remove_unchanged(folder)
    (folder / LIST).unlink(missing_ok=True)


def _listed_digests(folder: Path) -> dict[str, Any] | None:
    digests = description(folder).get("files")
    return digests if isinstance(digests, dict) else None


def _write_list(folder: Path, digests: Mapping[str, str]) -> None:
    record = {"format": _FORMAT, **description(folder), "files": dict(sorted(digests.items()))}
    files.write_file(folder / LIST, json.dumps(record, indent=2).encode() + b"\n")


def set_aside(old: Path, path: Path) -> Path:
    """Give `old`, which stood at `path`, a name beside it that fstep never touches."""
    return old.rename(_free_name(path))


def _free_name(path: Path) -> Path:
    prefixes = (f"kept-{number}" if number > 1 else "kept" for number in itertools.count(1))
    candidates = (path.with_name(f"{prefix}-{path.name}") for prefix in prefixes)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _discard(old: Path, path: Path) -> None:
    """Dispose of the folder that stood at `path`. It can go on after a crash."""
    digests = _listed_digests(old)
    _remove_unchanged(old)

    # The user's own files go back to `path`, unless they are in the way.
    written = {LIST, *(["README.md"] if digests is None else (name.partition("/")[0] for name in digests))}
    returned = []
    for entry in sorted(old.iterdir()):
        if not (entry.name in written or _DECISIVE.fullmatch(entry.name) or os.path.lexists(path / entry.name)):
            with suppress(OSError):
                returned.append(entry.rename(path / entry.name).name)
    if returned:
        warnings.warn(f"{path} is replaced. Your own files are still in it: {_some(returned)}.", stacklevel=1)

    # The rest is set aside.
    left = sorted({entry.name for entry in old.iterdir()} - {LIST})
    if not left:
        (old / LIST).unlink(missing_ok=True)
        old.rmdir()
    elif digests is None:
        warnings.warn(
            f"The earlier {path} had no list of its files, so fstep cannot tell whether you changed any. It is kept as "
            f"{set_aside(old, path)}; remove that if you do not need it.",
            stacklevel=1,
        )
    else:
        kept = set_aside(old, path)
        warnings.warn(f"{path} is replaced. What you changed in it is kept in {kept}: {_some(left)}.", stacklevel=1)
        (kept / LIST).unlink()


def _remove_unchanged(folder: Path) -> None:
    """Remove the listed files that are as fstep wrote them, and any that it had begun to write."""
    digests = _listed_digests(folder) or {}
    for name, file in _files_in(folder).items():
        unfinished = name.endswith(".partial") and file.stem[1:] in (LIST, *digests)
        if unfinished or _unchanged(file, digests.get(name)):
            with suppress(OSError):  # what cannot be removed stays
                file.unlink()
                for parent in Path(name).parents[:-1]:
                    (folder / parent).rmdir()


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _files_in(folder: Path) -> dict[str, Path]:
    """Every file but the list itself, by its relative name. No link is followed."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path.relative_to(folder).as_posix(): path for path in paths if path != folder / LIST}


def _unchanged(path: Path, digest: object) -> bool:
    with suppress(OSError, ValueError):
        return digest is not None and files.digest(path) == digest
    return False
