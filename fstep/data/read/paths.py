"""What a path names: files, a saved `datasets` set, or a set on the hub."""

import glob
import re
from pathlib import Path

from fstep.validation.errors import InputError, suggest

FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
# What sits beside the data in a downloaded folder.
_NOT_DATA = re.compile(r"[._].*|(readme|licen[sc]e)(\..*)?|dataset_infos?\.json", re.IGNORECASE)


def format_of(file: Path) -> str | None:
    return FORMATS.get(Path(file.name.lower().removesuffix(".gz")).suffix)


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


def find_files(pattern: str, key: str) -> list[Path]:
    """The data files that a file, a folder or a glob stands for, sorted. A saved set stands for itself."""
    path = Path(pattern).expanduser()
    if is_saved_set(path):
        return [path]
    if path.is_dir():
        files = _inside(path)
    elif path.exists():
        files = [path]
    elif glob.escape(pattern) != pattern:
        matches = map(Path, sorted(glob.glob(str(path), recursive=True)))  # noqa: PTH207 - may be absolute
        found = (file for match in matches for file in (_inside(match) if match.is_dir() else [match]))
        files = list(dict.fromkeys(found))
    else:
        near = [str(file) for file in path.parent.glob("*") if format_of(file)][:1000]
        hint = suggest(str(path), near) if near else ""
        hint = hint if hint.startswith("Did") else "Paths are relative to the working directory."
        raise InputError(f"{key}: there is no file {pattern}. {hint}")
    endings = f"fstep reads {', '.join(FORMATS)}, each with or without .gz."
    if not files:
        raise InputError(f"{key}: {pattern} holds no data files. {endings}")
    for file in files:
        if format_of(file) is None:
            raise InputError(f"{key}: the name of {file} does not say what it holds. {endings} Rename or convert it.")
        if not file.is_file():
            raise InputError(f"{key}: {file} is not a regular file. Save the data to one.")
    return files


def _inside(folder: Path) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if format_of(file)
        and file.is_file()
        and not any(_NOT_DATA.fullmatch(part) for part in file.relative_to(folder).parts)
    )
