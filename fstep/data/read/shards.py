"""A corpus as shards: parts that can each be read alone, from a bookmark, and recognised by their content.

A shard is a file, a `datasets` set or a part of one, or a Python sequence.
"""

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from attrs import field, frozen

from fstep.data.cache import file_digest, must_read
from fstep.data.config import Corpus
from fstep.data.pictures import PictureRoot, is_image
from fstep.data.read.arrow_rows import dataset_values, iterable_values
from fstep.data.read.files import read_file, require
from fstep.data.read.folders import choose, find_files, format_of, hub_name, is_saved_set, named_files
from fstep.data.read.rows import Bookmark, Count, OnProgress, Reading, Remark, Row, numbered, tracked
from fstep.errors import InputError, suggest
from fstep.settings import shown
from fstep.user_code import locate

_FIRST_ROW_BYTES = 2**10

HashFile = Callable[[Path], str]


class Status(NamedTuple):
    """What the file system says of a file. Any write alters it."""

    size: int
    modified: int
    changed: int
    """A new owner, mode or link moves this time too, and no program can set it back."""


def status_of(file: Path) -> Status:
    with must_read(file):
        status = file.stat()
    return Status(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@frozen
class Shard:
    name: str
    rows: Callable[[Bookmark, OnProgress | None], Iterator[Row]]
    digest: Callable[[HashFile], str]
    """Hashes its content, given the way to hash a file."""
    files: tuple[Path, ...] = ()
    """The local files that hold it."""
    size: int | None = None
    """Its bytes, if it is a remote file."""
    statuses: dict[Path, Status] = field(init=False, eq=False)
    """Those of its files before any row was read."""

    @statuses.default
    def _present_statuses(self) -> dict[Path, Status]:
        return {file: status_of(file) for file in self.files}

    def touched(self) -> list[Path]:
        """Its files that are gone, or have another status."""
        return [file for file, status in self.statuses.items() if not file.exists() or status_of(file) != status]


@frozen
class RowSource:
    """The rows of a shard that are to be stored."""

    name: str
    digest: str
    rows: Callable[[OnProgress | None], Iterator[Row]] = field(eq=False)


@frozen
class RawCorpus:
    """A corpus whose rows are ready to be read, and not tokenized yet."""

    name: str
    shards: Sequence[Shard]
    sources: list[RowSource]
    """What is to be stored: all the shards, or a stream's first rows."""
    columns: dict[str, str]
    function: str | None
    weight: float | None
    notes: Sequence[str]
    """What the summary says of its files."""
    picture_root: PictureRoot

    def identity(self) -> tuple[object, ...]:
        """What the rows are made from: the sources, the columns, and the code in the row function's folder."""
        code = None
        if self.function:
            file, name = locate(self.function, "data.function")
            neighbours = sorted(path for path in file.parent.glob("*.py") if path.is_file())
            code = name, file_digest(file), [file_digest(path) for path in neighbours]
        return [source.digest for source in self.sources], self.columns, code

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuse what the block has read if a file has changed meanwhile. Any other fault may be due to that."""
        try:
            yield
        except InputError:
            self._check_files()
            raise
        self._check_files()

    def _check_files(self) -> None:
        for file in (file for shard in self.shards for file in shard.touched()):
            raise InputError(f"{file} changed while it was read. Start again once nothing writes to it.")


def from_path(
    corpus: Corpus, reading: Reading, key: str, streamed: bool, output: Path | None
) -> tuple[list[Shard], list[str]]:
    """The shards that a path names, and the summary's notes on them. `output` is the folder of the run."""
    split = corpus.split or "train"
    if corpus.files:
        if corpus.split or corpus.subset or hub_name(corpus.path):
            raise InputError(f"{key}: `files` is for a local folder or glob, without `split` or `subset`. Remove it.")
        return [_from_file(file, reading) for file in named_files(corpus.path, corpus.files, key)], []
    if name := hub_name(corpus.path):
        with _datasets(corpus, key) as datasets:
            if streamed:
                return _from_hub(datasets.load_dataset_builder(name, corpus.subset), corpus.path, split), []
            return from_rows(datasets.load_dataset(name, corpus.subset, split=split), corpus.path, split), []
    if corpus.subset:
        raise InputError(f"{key}: {corpus.path} is not on the hub and has no subsets. Remove `subset`.")
    files = find_files(corpus.path, key)
    if is_saved_set(files[0].file):
        return from_rows(_load_saved(files[0].file, corpus, split, key), corpus.path, split), []
    chosen, notes = choose(files, corpus.path, corpus.split, key, output)
    return [_from_file(file, reading) for file in chosen], notes


def from_rows(rows: Any, name: str, split: str | None = None) -> list[Shard]:
    """The shards of a sequence or a `datasets` set. Given its `split`, a set is known by that and its Arrow files."""
    if is_datasets(rows, "IterableDataset"):
        return _from_iterable(rows.with_format(None), name)
    files = tuple(Path(file["filename"]) for file in rows.cache_files) if split else ()

    def values(skip: int) -> Iterable[Any]:
        if is_datasets(rows, "Dataset"):
            return dataset_values(rows.with_format(None), skip)
        return itertools.islice(rows, skip, None)

    def read(bookmark: Bookmark, progress: OnProgress | None) -> Iterator[Row]:
        return tracked(numbered(values, bookmark), lambda number: number / len(rows), progress)

    def digest(hash_file: HashFile) -> str:
        if files:
            return f"arrow:{split}:{list(map(hash_file, files))}"
        content = hashlib.sha256()
        for value in values(0):
            content.update(bytes_of(value))
        return f"rows:{content.hexdigest()}"

    return [Shard(name, read, digest, files)]


def all_rows(shard: Shard) -> RowSource:
    """A whole shard, to be stored. It is known by all its bytes."""
    return RowSource(shard.name, shard.digest(file_digest), lambda progress: shard.rows(Bookmark(), progress))


def first_rows(shards: Sequence[Shard], count: int, of_stream: bool = True) -> list[RowSource]:
    """The first `count` rows, held in memory. Of a stream they are fewer if they are long."""
    sources = []
    taken = size = 0
    for shard in shards:
        rows: list[Row] = []
        digest = hashlib.sha256(shard.name.encode(errors="replace"))
        if of_stream:
            digest.update(date.today().isoformat().encode())  # a template may write it, as the rest of the stream will
        full = False
        for row in shard.rows(Bookmark(), None):
            if full := taken >= count or (of_stream and size >= count * _FIRST_ROW_BYTES):
                break
            rows.append(row)
            content = bytes_of(row.value)
            digest.update(row.place.encode() + content)
            taken += not isinstance(row.value, Remark)
            size += len(content)
        if rows:
            sources.append(RowSource(shard.name, f"first:{digest.hexdigest()}", partial(_from_memory, rows)))
        if full:
            break
    return sources


def _from_memory(rows: list[Row], progress: OnProgress | None) -> Iterator[Row]:
    return iter(rows)


def _from_file(file: Path, reading: Reading) -> Shard:
    options = format_of(file), reading.separator, reading.header_line, reading.quotes, reading.encoding
    read = partial(read_file, file, reading)
    return Shard(shown(file), read, lambda hash_file: f"{options}:{hash_file(file)}", (file,))


def is_datasets(rows: object, class_name: str) -> bool:
    """Whether `rows` is of this class of the `datasets` library, which is not imported for the question."""
    return "datasets" in sys.modules and isinstance(rows, getattr(sys.modules["datasets"], class_name))


@contextmanager
def _datasets(corpus: Corpus, key: str) -> Iterator[Any]:
    datasets = require("datasets", f"{key}: {corpus.path} is not a data file, and reading it as a set")
    try:
        yield datasets
    except Exception as error:  # it raises many kinds, for the network, names, splits and files
        message = f"{key}: {corpus.path} is no local data file, and `datasets` could not load it: {error}"
        raise InputError(message) from error


def _load_saved(folder: Path, corpus: Corpus, split: str, key: str) -> Any:
    with _datasets(corpus, key) as datasets:
        rows = datasets.load_from_disk(str(folder))
    if not isinstance(rows, Mapping):
        if corpus.split:
            raise InputError(f"{key}: {corpus.path} was saved without splits. Remove `split`.")
        return rows
    if split not in rows:
        raise InputError(f"{key}: {corpus.path} has no split {split}. {suggest(split, map(str, rows))}")
    return rows[split]


def _from_hub(builder: Any, path: str, split: str) -> list[Shard]:
    """The shards of a streamed hub set. They are usually its files, and then known by what the hub says of those."""
    rows = builder.as_streaming_dataset(split)
    urls = (builder.config.data_files or {}).get(split, ())
    if len(urls) != rows.num_shards:
        return _from_iterable(rows, path)

    def shard(index: int, url: str) -> Shard:
        name = f"{path} ({url.rpartition('/')[2]})"
        read = partial(_read_iterable, rows, index, name, cut=True)
        if Path(url).is_absolute():
            return Shard(name, read, lambda hash_file: hash_file(Path(url)), (Path(url),))
        file_system, remote_path = require("fsspec", path).url_to_fs(url)
        info = file_system.info(remote_path)  # from the listing that found the file
        return Shard(name, read, lambda _: f"{info.get('blob_id')}:{info['size']}", size=info["size"])

    return list(itertools.starmap(shard, enumerate(urls)))


def _from_iterable(rows: Any, set_name: str) -> list[Shard]:
    names = {index: f"{set_name} (shard {index + 1})" for index in range(rows.num_shards)}
    return [Shard(name, partial(_read_iterable, rows, n, name, cut=False), lambda _: "") for n, name in names.items()]


def _read_iterable(
    rows: Any, index: int, name: str, bookmark: Bookmark, progress: OnProgress | None, *, cut: bool
) -> Iterator[Row]:
    """Read one shard of an `IterableDataset`.

    `datasets` can only skip rows by reading them. So a file is `cut` into parts where it can be: Parquet, by row group.
    """
    number, part_count, part, before_part = bookmark.parts(*[Count] * 4) if bookmark.start else (0, 0, 0, 0)
    try:
        parts = _shard(rows, index)
        parts = parts.reshard() if cut and hasattr(parts, "reshard") else parts
        if parts.num_shards != part_count:  # another version of the library cuts elsewhere
            part = before_part = 0
        bookmark.tell = lambda: [number, parts.num_shards, part, before_part]
        while part < parts.num_shards:
            reached = before_part
            for reached, value in enumerate(iterable_values(_shard(parts, part)), before_part + 1):
                if reached > number:
                    number = reached
                    yield Row(f" row {number}", value)
            part += 1
            before_part = reached
    except Exception as error:  # `datasets` has already retried what can be retried
        cause = f"{type(error).__name__}: {error}".removesuffix(".")
        raise InputError(f"{name} cannot be read after {number:,} rows: {cause}.") from error


def _shard(rows: Any, index: int) -> Any:
    return rows.shard(rows.num_shards, index) if rows.num_shards > 1 else rows


def bytes_of(value: Any) -> bytes:
    """The bytes that a row is measured and recognised by."""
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


def _content_of(value: Any) -> Any:
    """Plain values to hash, also for a path or a PIL image, whose `repr` holds its address and no pixels."""
    if not is_image(value):
        return str(value) if isinstance(value, Path) else as_builtin(value)
    try:
        return value.mode, value.size, value.getpalette(), value.getexif().tobytes(), value.tobytes()
    except Exception:  # reported when the row is tokenized
        return None


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_content_of)
