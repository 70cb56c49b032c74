"""What a path names: files, a saved `datasets` set, or a set on the hub."""

import glob
import re
from pathlib import Path
from typing import NamedTuple

from fstep.validation.errors import InputError, suggest

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")
ENDINGS = f"fstep reads {', '.join(FORMATS)}, each with or without one of {', '.join(COMPRESSIONS)}."


class Found(NamedTuple):
    file: Path
    folder: Path | None
    """The folder that stood for it, or None where the path or a glob named the file itself."""


def format_of(file: Path) -> str | None:
    name = Path(file.name.lower())
    return FORMATS.get((Path(name.stem) if name.suffix in COMPRESSIONS else name).suffix)


def is_saved_set(path: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    return (path / "dataset_dict.json").is_file() or all(
        (path / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def hub_name(path: str) -> str | None:
    """The hub set that `path` names: "hf:NAME", or an "owner/name" that cannot be a local path."""
    if path.startswith("hf:"):
        return path.removeprefix("hf:").removeprefix("//").removeprefix("datasets/")
    named = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", path)
    return path if named and not Path(named[1]).exists() and format_of(Path(path)) is None else None


def find_files(pattern: str, key: str) -> list[Found]:
    """All that a file, a folder or a glob stands for, sorted, whether it is data or not. A saved set is one file."""
    path = Path(pattern).expanduser()
    if is_saved_set(path):
        return [Found(path, None)]
    if path.exists():
        matches = [path]
    elif glob.escape(pattern) != pattern:
        matches = list(map(Path, sorted(glob.glob(str(path), recursive=True))))  # noqa: PTH207 - may be absolute
    else:
        near = [str(file) for file in path.parent.glob("*") if format_of(file)][:1000]
        hint = suggest(str(path), near) if near else ""
        hint = hint if hint.startswith("Did") else "Paths are relative to the working directory."
        raise InputError(f"{key}: there is no file {pattern}. {hint}")
    found = []
    for match in matches:
        if match.is_dir():
            found += [Found(file, match) for file in sorted(match.rglob("*")) if file.is_symlink() or not file.is_dir()]
        elif format_of(match) is None and not is_everything(pattern):
            raise InputError(f"{key}: the name of {match} does not say what it holds. {ENDINGS} Rename or convert it.")
        elif not match.is_file():
            raise InputError(f"{key}: {match} is not a regular file. Save the data to one.")
        else:
            found.append(Found(match, None))
    if not any(format_of(file) for file, _ in found):
        only = f", only such as {found[0].file.name}" if found else ""
        raise InputError(f"{key}: {pattern} holds no data files{only}. {ENDINGS}")
    return found


def is_everything(pattern: str) -> bool:
    """Whether it is a glob that asks for any name, as a folder does."""
    return Path(pattern).name in ("*", "**", "*.*")
