"""What a path names: a set on the hub, a saved `datasets` set, or files, of which only some may be data."""

import functools
import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fstep.errors import InputError, suggest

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
_BESIDE_DATA = re.compile(r"[._].*|(readme|licen[sc]e)(\..*)?|dataset_infos?\.json", re.IGNORECASE)
_OF_A_PROJECT = re.compile(
    r"(\w+[-_])?(requirements|constraints)([-_]\w+)?\.txt|(changelog|contributing|notice|copying|citation)\.(md|txt)"
    r"|(config|state|dataset_dict|package|package-lock)\.json|cache-[0-9a-f]{16}.*\.arrow|node_modules",
    re.IGNORECASE,
)
# A folder that holds all the files of one entry is not data.
_FOLDERS = {
    "a run's output": (("run.json", "config.json"), ("run.json", ".lock"), ("start/fstep.json",), ("fstep.json",)),
    "a model": (("tokenizer_config.json",), ("adapter_config.json",)),
    "a Python environment": (("pyvenv.cfg",),),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), "test"),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_ANY_NAME = ("*", "**", "*.*")  # a glob that ends in one of these stands for a folder
_SHOWN = 3


class FoundFile(NamedTuple):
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
    match = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", path)
    return path if match and not Path(match[1]).exists() and format_of(Path(path)) is None else None


def find_files(pattern: str, key: str) -> list[FoundFile]:
    """List the files that a path or a glob stands for, sorted, whether data or not. A saved set counts as one file."""
    path = Path(pattern).expanduser()
    if is_saved_set(path):
        return [FoundFile(path, None)]
    if path.exists():
        matches = [path]
    elif glob.escape(pattern) != pattern:
        matches = list(map(Path, sorted(glob.glob(str(path), recursive=True))))  # noqa: PTH207 - may be absolute
    else:
        near = [str(file) for file in path.parent.glob("*") if format_of(file)][:1000]
        hint = suggest(str(path), near) if near else ""
        hint = hint if hint.startswith("Did") else "Paths are relative to the working directory."
        raise InputError(f"{key}: there is no file {pattern}. {hint}")
    files = []
    for match in matches:
        if match.is_dir():
            inside = sorted(match.rglob("*"))
            files += [FoundFile(file, match) for file in inside if file.is_symlink() or not file.is_dir()]
        elif match.suffix.lower() in _WORKBOOKS and Path(pattern).name not in _ANY_NAME:
            raise InputError(f'{key}: {match} is a workbook, which fstep does not read. Save the sheet as "CSV UTF-8".')
        elif format_of(match) is None and Path(pattern).name not in _ANY_NAME:
            raise InputError(f"{key}: the name of {match} does not say what it holds. {ENDINGS} Rename or convert it.")
        elif not match.is_file():
            raise InputError(f"{key}: {match} is not a regular file. Save the data to one.")
        else:
            files.append(FoundFile(match, None))
    if not any(format_of(file) for file, _ in files):
        only = f", only such as {files[0].file.name}" if files else ""
        raise InputError(f"{key}: {pattern} holds no data files{only}. {ENDINGS}")
    return files


def named_files(pattern: str, ends: Sequence[str], key: str) -> list[Path]:
    """Find the files of a folder or a glob whose paths have these ends, whether they look like data or not."""
    wanted = {Path(end).parts: end for end in ends}
    lengths = set(map(len, wanted))
    files = []
    matched = set()
    for file in dict.fromkeys(found.file for found in find_files(pattern, key) if format_of(found.file)):
        if own_ends := {file.parts[-length:] for length in lengths} & wanted.keys():
            files.append(file)
            matched |= own_ends
    for parts in wanted.keys() - matched:
        raise InputError(f"{key}: {pattern} has no data file {wanted[parts]}. Put it back, or mend `files`.")
    return files


def choose(
    files: list[FoundFile], pattern: str, split: str | None, key: str, output: Path | None
) -> tuple[list[Path], list[str]]:
    """Pick the data among the `files` that `pattern` stands for, and write the summary's notes on them and the rest.

    `output` is the folder of the run that reads them.
    """
    path = Path(pattern).expanduser()
    if files == [FoundFile(path, None)]:
        if split:
            raise InputError(f"{key}: {pattern} is one file, and has no splits. Remove `split`.")
        return [path], []
    before_wildcard = itertools.takewhile(lambda part: not re.search(r"[*?\[]", part), path.parts)
    root = path if path.is_dir() else Path(*before_wildcard)
    kind_of = functools.cache(functools.partial(_kind_of, output=output))
    data: dict[Path, None] = {}
    reasons: dict[Path, str] = {}
    for file, folder in files:
        swept = root if Path(pattern).name in _ANY_NAME else folder
        if exclusion := _why_left_out(file, root, swept, kind_of):
            reasons.setdefault(*exclusion)
        else:
            data[file] = None
    chosen = _of_split(list(data), root, pattern, split, key)
    reasons |= dict.fromkeys(sorted(data.keys() - chosen), f"not of the split {split}")
    for file in chosen:
        reasons.pop(file, None)  # a glob may name a file, and its folder too
    notes = [f"left out ({reason}): {names}" for reason, names in _grouped(reasons, root).items()]
    if not chosen:
        advice = f"To read one of these, name it: {'; '.join(notes)}."
        raise InputError(f"{key}: {pattern} holds no data files. {advice}")
    by_format = _grouped({file: str(format_of(file)) for file in chosen}, root)
    return chosen, [f"files read: {'; '.join(by_format.values())}", *notes]


def _why_left_out(
    file: Path, root: Path, swept: Path | None, kind_of: Callable[[Path], str | None]
) -> tuple[Path, str] | None:
    """If a file is not data: it or the folder above it that is left out, and why. Names count only below `swept`."""
    path = root
    named_depth = len((swept or file).parts)
    for part in file.parts[len(root.parts) :]:
        path /= part
        if len(path.parts) > named_depth and (_BESIDE_DATA.fullmatch(part) or _OF_A_PROJECT.fullmatch(part)):
            return path, "not data, by its name"
        if path != file and (kind := kind_of(path)):
            return path, kind
    if format_of(file) is None:
        return file, "a link to a folder" if file.is_dir() else "a format that is not read"
    return None if file.is_file() else (file, "not a regular file")


def _kind_of(folder: Path, output: Path | None) -> str | None:
    if output and folder.resolve() == output.resolve():
        return "a run's output"
    for kind, signs in _FOLDERS.items():
        if any(all((folder / name).is_file() for name in names) for names in signs):
            return kind
    return None


def _of_split(files: list[Path], root: Path, pattern: str, split: str | None, key: str) -> list[Path]:
    """Keep the files of one split. Those that are named as different splits are read together only for "all"."""
    words = {file: [_words(part) for part in file.parts[len(root.parts) :]] for file in files}
    has_train = any(_SPLITS.get(word) == "train" for parts in words.values() for part in parts for word in part)
    splits: dict[str, list[Path]] = defaultdict(list)
    for file, parts in words.items():
        # A document may be called test_plan.md.
        titled = format_of(file) == "text" and not has_train
        named = [_SPLITS[word] for part in parts if not titled or len(part) == 1 for word in part if word in _SPLITS]
        splits[named[-1] if named else "train"].append(file)
    if split == "all" or (split is None and len(splits) < 2):
        return files
    if split is None:
        listed = " and ".join(f"{name} ({_some(paths, root)})" for name, paths in splits.items())
        example = f'{key} = {{ path = "{pattern}", split = "{"train" if key == "data.path" else "test"}" }}'
        raise InputError(
            f"{key}: {pattern} holds the splits {listed}, and a model must not train on what tests it. "
            f'Name the files, or choose a split: {example}. To read them all, give split = "all".'
        )
    name = _SPLITS.get(split, split)
    if name not in splits:
        raise InputError(f"{key}: {pattern} has no file of the split {split}. {suggest(split, [*splits, 'all'])}")
    exact = [file for file in splits[name] if any(split in part for part in words[file])]
    return exact if exact and name != "train" else splits[name]


def _words(name: str) -> list[str]:
    """The words of a file's or a folder's name, without its endings."""
    stem = Path(name)
    while format_of(stem):
        stem = Path(stem.stem)
    return [word.lower() for word in _WORD.findall(re.sub(r"(?i)(held|hold)[-_ ]out", "heldout", stem.name))]


def _grouped(labels: dict[Path, str], root: Path) -> dict[str, str]:
    """For each label, name some paths of each ending, so that the odd one out among thousands is still named."""
    groups: dict[str, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path, label in labels.items():
        groups[label][path.suffix].append(path)
    return {
        label: ", ".join(_some(paths, root) for paths in list(by_ending.values())[:20])
        for label, by_ending in groups.items()
    }


def _some(paths: Sequence[Path], root: Path) -> str:
    depth = len(root.parts)
    names = ", ".join(f"{Path(*path.parts[depth:])}{'/' if path.is_dir() else ''}" for path in paths[:_SHOWN])
    return f"{names} and {len(paths) - _SHOWN:,} more" if len(paths) > _SHOWN else names
