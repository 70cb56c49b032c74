"""A corpus as something that can be read row by row, and known by its content."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from attrs import frozen

from fstep.data.config import Corpus
from fstep.data.read.arrow_rows import dataset_rows
from fstep.data.read.columns import plain
from fstep.data.read.files import read_file, require
from fstep.data.read.paths import find_files, format_of, hub_name, is_saved_set
from fstep.data.read.rows import OnProgress, Row, numbered, printable, tracked
from fstep.data.roles import COLUMNS
from fstep.data.store.cache import file_digest
from fstep.validation.errors import InputError, suggest
from fstep.validation.user_code import load_function, locate


@frozen
class RowSource:
    """One file, one `datasets` set or one Python sequence."""

    name: str
    digest: str
    rows: Callable[[OnProgress | None], Iterator[Row]]


@frozen
class Input:
    """A corpus, ready to be read."""

    name: str
    sources: list[RowSource]
    columns: dict[str, str]
    function: str | None
    conventions: int
    weight: float | None = None

    def identity(self) -> object:
        """All that the rows depend on. A row function may import its neighbours, so they count too."""
        code = None
        if self.function:
            file, name = locate(self.function, "data.function")
            neighbours = sorted(path for path in file.parent.glob("*.py") if path.is_file())
            code = name, file_digest(file), [file_digest(path) for path in neighbours]
        return [source.digest for source in self.sources], self.columns, code, self.conventions

    def row_function(self) -> Callable[[Any], Any] | None:
        return load_function(self.function, "data.function") if self.function else None


def from_path(corpus: Corpus, columns: Mapping[str, str], key: str, conventions: int) -> list[RowSource]:
    if name := hub_name(corpus.path):
        return [
            _from_datasets(corpus, key, conventions, "load_dataset", name, corpus.subset, split=corpus.split or "train")
        ]
    files = find_files(corpus.path, key)
    saved = is_saved_set(files[0])
    if corpus.subset or (corpus.split and not saved):
        unused = "subset" if corpus.subset else "split"
        raise InputError(f"{key}: {corpus.path} is not on the hub and has no {unused}s. Remove `{unused}`.")
    if saved:
        return [_from_datasets(corpus, key, conventions, "load_from_disk", str(files[0]))]
    known = {name for names in COLUMNS.values() for name in names} | set(map(plain, columns.values()))
    return [
        RowSource(str(f), f"{format_of(f)}:{file_digest(f)}", partial(read_file, f, known, conventions=conventions))
        for f in files
    ]


def _from_datasets(
    corpus: Corpus, key: str, conventions: int, loader: str, *arguments: object, **options: object
) -> RowSource:
    datasets = require("datasets", f"{key}: {corpus.path} is not a data file, and reading it as a set")
    try:
        rows = getattr(datasets, loader)(*arguments, **options)
    except Exception as error:  # it raises many kinds, for the network, names, splits and files
        raise InputError(
            printable(f"{key}: {corpus.path} is no local data file, and `datasets` could not load it: {error}")
        ) from error
    if isinstance(rows, Mapping):
        if (split := corpus.split or "train") not in rows:
            raise InputError(f"{key}: {corpus.path} has no split {split}. {suggest(split, map(str, rows))}")
        rows = rows[split]
    elif corpus.split and "split" not in options:
        raise InputError(f"{key}: {corpus.path} was saved without splits. Remove `split`.")
    if not rows.cache_files:
        return from_rows(rows, corpus.path, conventions)
    digests = [file_digest(Path(file["filename"])) for file in rows.cache_files]
    return RowSource(
        corpus.path,
        f"arrow:{corpus.split}:{digests}",
        partial(_in_memory, partial(dataset_rows, conventions=conventions), rows),
    )


def from_rows(rows: Iterable[Any], name: str, conventions: int) -> RowSource:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(rows, datasets.Dataset):
        read = partial(_in_memory, partial(dataset_rows, conventions=conventions), rows.with_format(None))
    else:
        read = partial(_in_memory, iter, rows)
    digest = hashlib.sha256()
    for _, value in read(None):
        try:
            digest.update(_ENCODER.encode(value))
        except (TypeError, OverflowError, UnicodeError, RecursionError):  # reported when the row is read
            digest.update(ascii(value).encode())
    return RowSource(name, f"rows:{digest.hexdigest()}", read)


def _in_memory(read: Callable[[Any], Iterable[Any]], rows: Any, progress: OnProgress | None) -> Iterator[Row]:
    return tracked(numbered(read(rows)), lambda number: number / len(rows), progress)


def as_builtin(value: Any) -> Any:
    """Arrays, tensors and mappings as plain Python values."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be stored")


_ENCODER = msgspec.msgpack.Encoder(enc_hook=as_builtin)
