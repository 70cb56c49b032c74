"""A corpus in parts that can each be read alone, from a bookmark: files, `datasets` sets and Python sequences."""

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from attrs import field, frozen

from fstep.data.cache import file_digest
from fstep.data.config import Corpus
from fstep.data.pictures import is_image
from fstep.data.read.arrow_rows import dataset_values, iterable_values
from fstep.data.read.files import read_file, require
from fstep.data.read.folders import choose, find_files, format_of, hub_name, is_saved_set
from fstep.data.read.json_rows import parsed
from fstep.data.read.rows import Bookmark, Count, OnProgress, Reading, Remark, Row, numbered, tracked
from fstep.errors import InputError, printable, suggest
from fstep.user_code import load_function, locate

FileDigest = Callable[[Path], str]


@frozen
class Shard:
    name: str
    rows: Callable[[Bookmark, OnProgress | None], Iterator[Row]]
    digest: Callable[[FileDigest], str]
    """Of its content, given the way to hash a file."""
    files: tuple[Path, ...] = ()
    """Those on this machine that hold it."""
    size: int | None = None
    """Its bytes, where no such files tell them."""


def from_path(
    corpus: Corpus, reading: Reading, key: str, streamed: bool, output: Path | None
) -> tuple[list[Shard], list[str]]:
    """With what the summary should say of them. `output` is the folder of the run that reads them."""
    split = corpus.split or "train"
    if name := hub_name(corpus.path):
        with _datasets(corpus, key) as datasets:
            if streamed:
                return _from_hub(datasets.load_dataset_builder(name, corpus.subset), corpus.path, split), []
            return from_rows(datasets.load_dataset(name, corpus.subset, split=split), corpus.path, split), []
    if corpus.subset:
        raise InputError(f"{key}: {corpus.path} is not on the hub and has no subsets. Remove `subset`.")
    found = find_files(corpus.path, key)
    if is_saved_set(found[0].file):
        return from_rows(_saved(found[0].file, corpus, key), corpus.path, split), []
    files, notes = choose(found, corpus.path, corpus.split, key, output)
    return [_from_file(file, reading) for file in files], notes


def _from_file(file: Path, reading: Reading) -> Shard:
    options = format_of(file), reading.separator, reading.header_line, reading.quotes, reading.encoding
    return Shard(str(file), partial(read_file, file, reading), lambda of: f"{options}:{of(file)}", (file,))


@contextmanager
def _datasets(corpus: Corpus, key: str) -> Iterator[Any]:
    datasets = require("datasets", f"{key}: {corpus.path} is not a data file, and reading it as a set")
    try:
        yield datasets
    except Exception as error:  # it raises many kinds, for the network, names, splits and files
        raise InputError(
            printable(f"{key}: {corpus.path} is no local data file, and `datasets` could not load it: {error}")
        ) from error


def _saved(folder: Path, corpus: Corpus, key: str) -> Any:
    with _datasets(corpus, key) as datasets:
        rows = datasets.load_from_disk(str(folder))
    if not isinstance(rows, Mapping):
        if corpus.split:
            raise InputError(f"{key}: {corpus.path} was saved without splits. Remove `split`.")
        return rows
    if (split := corpus.split or "train") not in rows:
        raise InputError(f"{key}: {corpus.path} has no split {split}. {suggest(split, map(str, rows))}")
    return rows[split]


def _from_hub(builder: Any, path: str, split: str) -> list[Shard]:
    """A set's shards are usually its files. They are then named by them, and known by what the hub says of them."""
    rows, urls = builder.as_streaming_dataset(split), (builder.config.data_files or {}).get(split, ())
    if len(urls) != rows.num_shards:
        return _from_iterable(rows, path)

    def shard(index: int, url: str) -> Shard:
        name = f"{path} ({url.rpartition('/')[2]})"
        read = partial(_iterated, rows, index, name, cut=True)
        if Path(url).is_absolute():
            return Shard(name, read, lambda of: of(Path(url)), (Path(url),))
        system, place = require("fsspec", path).url_to_fs(url)
        facts = system.info(place)  # from the listing that found the file
        return Shard(name, read, lambda _: f"{facts.get('blob_id')}:{facts['size']}", size=facts["size"])

    return list(itertools.starmap(shard, enumerate(urls)))


def is_iterable_set(rows: object) -> bool:
    return "datasets" in sys.modules and isinstance(rows, sys.modules["datasets"].IterableDataset)


def _from_iterable(rows: Any, name: str) -> list[Shard]:
    names = [f"{name} (shard {index + 1})" for index in range(rows.num_shards)]
    return [Shard(own, partial(_iterated, rows, n, own, cut=False), lambda _: "") for n, own in enumerate(names)]


def _iterated(
    rows: Any, index: int, name: str, bookmark: Bookmark, progress: OnProgress | None, *, cut: bool
) -> Iterator[Row]:
    """`datasets` can only skip rows by reading them. So a file is `cut` where it can be: Parquet, into row groups."""
    number, cut_into, part, before = bookmark.parts(*[Count] * 4) if bookmark.start else (0, 0, 0, 0)
    try:
        parts = _shard(rows, index)
        parts = parts.reshard() if cut and hasattr(parts, "reshard") else parts
        if parts.num_shards != cut_into:  # another version of the library cuts elsewhere
            part = before = 0
        bookmark.tell = lambda: [number, parts.num_shards, part, before]
        while part < parts.num_shards:
            reached = before
            for reached, value in enumerate(iterable_values(_shard(parts, part)), before + 1):
                if reached > number:
                    number = reached
                    yield Row(f" row {number}", value)
            part, before = part + 1, reached
    except Exception as error:  # `datasets` has already retried what can be retried
        cause = f"{type(error).__name__}: {error}".removesuffix(".")
        raise InputError(printable(f"{name} cannot be read after {number:,} rows: {cause}.")) from error


def _shard(rows: Any, index: int) -> Any:
    return rows.shard(rows.num_shards, index) if rows.num_shards > 1 else rows


def from_rows(rows: Any, name: str, split: str | None = None) -> list[Shard]:
    """A sequence, or a `datasets` set. Given its `split`, a set is known by that and its Arrow files."""
    if is_iterable_set(rows):
        return _from_iterable(rows.with_format(None), name)
    files = tuple(Path(file["filename"]) for file in rows.cache_files) if split else ()

    def values(skip: int) -> Iterable[Any]:
        if "datasets" in sys.modules and isinstance(rows, sys.modules["datasets"].Dataset):
            return dataset_values(rows.with_format(None), skip)
        return itertools.islice(rows, skip, None)

    def read(bookmark: Bookmark, progress: OnProgress | None) -> Iterator[Row]:
        return tracked(numbered(values, bookmark), lambda number: number / len(rows), progress)

    def digest(of: FileDigest) -> str:
        if files:
            return f"arrow:{split}:{list(map(of, files))}"
        content = hashlib.sha256()
        for value in values(0):
            content.update(bytes_of(value))
        return f"rows:{content.hexdigest()}"

    return [Shard(name, read, digest, files)]


def bytes_of(value: Any) -> bytes:
    """What a row is measured and recognised by."""
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    try:
        return _ENCODER.encode(value)
    except (TypeError, OverflowError, UnicodeError, RecursionError):  # reported when the row is tokenized
        return ascii(value).encode()


def as_builtin(value: Any) -> Any:
    """Arrays, tensors and mappings as plain Python values."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _as_known(value: Any) -> Any:
    """A PIL image's `repr` holds its address, and nothing of its pixels."""
    if not is_image(value):
        return str(value) if isinstance(value, Path) else as_builtin(value)
    try:
        return value.mode, value.size, value.getpalette(), value.getexif().tobytes(), value.tobytes()
    except Exception:  # reported when the row is tokenized
        return None


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_as_known)


# A corpus as something that can be read row by row, and known by its content.


_FIRST_ROW_BYTES = 2**10


@frozen
class RowSource:
    """The rows of a shard that are to be stored."""

    name: str
    digest: str
    rows: Callable[[OnProgress | None], Iterator[Row]] = field(eq=False)


@frozen
class Input:
    """A corpus, ready to be read."""

    name: str
    sources: list[RowSource]
    columns: dict[str, str]
    function: str | None
    weight: float | None = None
    notes: Sequence[str] = ()
    """What the summary says of its files."""
    shards: Sequence[Shard] = ()
    """All of it. For a stream, `sources` hold only the first rows."""

    def identity(self) -> tuple[object, ...]:
        """All that the rows depend on. A row function may import its neighbours, so they count too."""
        code = None
        if self.function:
            file, name = locate(self.function, "data.function")
            neighbours = sorted(path for path in file.parent.glob("*.py") if path.is_file())
            code = name, file_digest(file), [file_digest(path) for path in neighbours]
        return [source.digest for source in self.sources], self.columns, code

    def row_function(self) -> Callable[[Any], Any] | None:
        return load_function(self.function, "data.function") if self.function else None


def whole(shard: Shard) -> RowSource:
    """A shard that is stored is known by all its bytes."""
    return RowSource(
        shard.name, shard.digest(file_digest), lambda progress: map(parsed, shard.rows(Bookmark(), progress))
    )


def first_rows(shards: Sequence[Shard], count: int) -> list[RowSource]:
    """A stream's first `count` rows, or fewer if they are long, held in memory."""
    sources, rows, size = [], 0, 0
    for shard in shards:
        held, digest = list[Row](), hashlib.sha256(shard.name.encode(errors="replace"))
        digest.update(date.today().isoformat().encode())  # a template may write it, as the rest of the stream will
        full = False
        for row in shard.rows(Bookmark(), None):
            if full := rows >= count or size >= count * _FIRST_ROW_BYTES:
                break
            held.append(row)
            digest.update(row.place.encode() + (content := bytes_of(row.value)))
            rows, size = rows + (not isinstance(row.value, Remark)), size + len(content)
        if held:
            sources.append(RowSource(shard.name, f"first:{digest.hexdigest()}", partial(_held, held)))
        if full:
            break
    return sources


def _held(rows: list[Row], progress: OnProgress | None) -> Iterator[Row]:
    return map(parsed, rows)
