"""One corpus's examples on disk: their records, an index and their lengths, all memory-mapped, and a manifest."""

import functools
import hashlib
import mmap
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from fstep.data.cache import FORMAT
from fstep.data.config import Kind
from fstep.data.encode.encoder import count_targets
from fstep.data.encode.tokenizer import Encoded, TargetSpan
from fstep.data.example import Tokens
from fstep.data.pictures import Media, Picture, folder_of, path_of, read_picture
from fstep.data.read.rows import RowError
from fstep.data.read.shards import as_builtin
from fstep.data.report import Change, Report

# The picture files that a cache entry was made from. The data file's own digest says nothing of them.


FILE = "pictures.jsonl"
Stamp = tuple[int, str, list[int]]
"""A source's number, a path as its row has it, and what the file system said of that. A missing file has one too."""


class PictureReader:
    """For the rows of one corpus, whose sources have these `names`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._folder = functools.cache(lambda source: folder_of(names[source]))
        self._read = functools.lru_cache(256)(lambda written, folder, _: read_picture(written, folder))

    def __call__(self, source: int, stamps: list[Stamp], given: str | bytes) -> Picture:
        """It adds the file's stamp to `stamps`, even if it then fails."""
        if isinstance(given, bytes):
            return read_picture(given, Path())
        stamps.append((source, given, status := _status(path_of(given, self._folder(source)))))
        return self._read(given, self._folder(source), tuple(status))


def are_unchanged(entry: Path, size: int, names: Sequence[str]) -> bool:
    """`size` is that which the entry's list should have."""
    folder = functools.cache(lambda source: folder_of(names[source]))
    with (entry / FILE).open("rb") as file:
        stamps = (msgspec.json.decode(line, type=Stamp) for line in file)
        same = all(_status(path_of(given, folder(source))) == status for source, given, status in stamps)
        return same and file.tell() == size


def _status(path: Path) -> list[int]:
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


_FILES = ("records.bin", "index.bin", "changes.jsonl", "lengths.bin")
_ENCODER = msgspec.msgpack.Encoder(enc_hook=as_builtin)
_RECORD = msgspec.msgpack.Decoder(tuple[msgspec.Raw, int, str])


class _Content(msgspec.Struct, array_like=True):
    """A record of text ends after its fields."""

    sequences: list[tuple[list[int], list[TargetSpan]]]
    fields: Any
    pictures: list[Picture] = []
    places: list[list[tuple[int, int, int]]] = []
    """For each sequence, the start, the end and the number of each of its pictures."""


_CONTENT = msgspec.msgpack.Decoder(_Content)


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Kind
    fingerprint: str
    terminators: list[int]
    chat_template: str | None
    report: Report
    sizes: list[int]
    pictures: bool = False
    """Whether any example has one."""
    stamps: int = 0
    """The bytes of its list of picture files."""


class PackedExample(msgspec.Struct, gc=False):
    """One example, packed."""

    content: bytes
    lengths: list[int]
    """Those of its sequences."""
    targets: int
    digest: int
    """A hash of its ids and pictures alone."""
    highest: int
    """Its highest id."""
    pictures: bool


def pack(sequences: list[Encoded], fields: bytes | str) -> PackedExample:
    """`fields` are from `pack_fields`."""
    ids = [_ENCODER.encode(sequence.ids) for sequence in sequences]
    content = [(msgspec.Raw(own), sequence.spans) for own, sequence in zip(ids, sequences, strict=True)]
    pictures = list(dict.fromkeys(media.picture for sequence in sequences for media in sequence.media))
    places = [[(start, end, pictures.index(p)) for start, end, p in s.media] for s in sequences] if pictures else []
    ids, pictures = ids + [picture.digest for picture in pictures], [picture.under(Path()) for picture in pictures]
    return PackedExample(
        _ENCODER.encode((content, fields, pictures, places) if pictures else (content, fields)),
        [len(sequence.ids) for sequence in sequences],
        sum(map(count_targets, sequences)),
        int.from_bytes(hashlib.blake2b(b"".join(ids), digest_size=8).digest(), signed=True),
        max([max(sequence.ids) for sequence in sequences]),
        bool(pictures),
    )


def unpack(content: bytes | msgspec.Raw, source: str = "") -> tuple[tuple[Tokens, ...], dict[str, Any]]:
    """A record's sequences and fields. `source` names the file that its row was in."""
    found, sequences = _CONTENT.decode(content), list[Tokens]()
    fields, pictures = found.fields, [picture.under(folder_of(source)) for picture in found.pictures]
    for ids, spans in found.sequences:
        weights = np.zeros(len(ids), np.float32)
        for start, end, weight in spans:
            weights[start:end] = weight
        weights[0] = 0
        media = tuple(Media(a, b, pictures[n]) for a, b, n in found.places[len(sequences)]) if pictures else ()
        sequences.append(Tokens(ids, weights, media))
    decode = msgspec.json.decode if isinstance(fields, str) else msgspec.msgpack.decode
    return tuple(sequences), decode(fields) if fields else {}


def pack_fields(fields: Mapping[str, Any]) -> bytes | str:
    try:
        try:
            return _ENCODER.encode(fields) if fields else b""
        except OverflowError:  # MessagePack's integers end at 64 bits
            return msgspec.json.encode(fields, enc_hook=as_builtin).decode()
    except (TypeError, UnicodeError, RecursionError) as error:
        raise RowError("a field cannot be carried along", f"{error}; remove it with data.function") from None


class RecordWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._files = [self.enter_context((folder / name).open("wb")) for name in _FILES]
        self._records, self._index, self._changes, self._lengths = self._files
        self._stamps = self.enter_context((folder / FILE).open("wb"))
        self._pictures = False
        self._digest = hashlib.sha256()
        self._end = self._examples = self._sequences = 0

    def add(self, records: list[PackedExample], source: int, place: str) -> None:
        """Those of one row."""
        first = self._examples
        for record in records:
            self._digest.update(record.content)
            self._end += self._records.write(_ENCODER.encode((msgspec.Raw(record.content), source, place)))
            lengths = record.lengths
            self._lengths.write(array("q", lengths))
            entry = self._end, sum(lengths), record.targets, self._sequences, len(lengths)
            self._index.write(array("q", (*entry, first, record.digest, record.highest)))
            self._examples += 1
            self._pictures |= record.pictures
            self._sequences += len(lengths)

    def log(self, change: Change) -> None:
        self._changes.write(msgspec.json.encode(change) + b"\n")

    def stamp(self, stamp: Stamp) -> None:
        self._stamps.write(msgspec.json.encode(stamp) + b"\n")

    def finish(self, kind: Kind, terminators: set[int], chat_template: str | None, report: Report) -> None:
        manifest = Manifest(
            kind=kind,
            fingerprint=self._digest.hexdigest(),
            terminators=sorted(terminators),
            chat_template=chat_template,
            report=report,
            sizes=[file.tell() for file in self._files],
            pictures=self._pictures,
            stamps=self._stamps.tell(),
        )
        (self.folder / "manifest.json").write_bytes(msgspec.json.encode(manifest))


class Store:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        with (folder / _FILES[0]).open("rb") as file:
            self._records = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        index = np.memmap(folder / _FILES[1], dtype=np.int64, mode="r").reshape(-1, 8)
        self._ends = index[:, 0]
        self.tokens: NDArray[np.int64] = index[:, 1]
        """The tokens in each example, over all its sequences."""
        self.targets: NDArray[np.int64] = index[:, 2]
        self._firsts = index[:, 3]
        self.sequences: NDArray[np.int64] = index[:, 4]
        self.rows: NDArray[np.int64] = index[:, 5]
        """For each example, the first example of its row."""
        self.digests: NDArray[np.int64] = index[:, 6]
        self.highest: NDArray[np.int64] = index[:, 7]
        self._lengths = np.memmap(folder / _FILES[3], dtype=np.int64, mode="r")

    @classmethod
    def open(cls, folder: Path, sources: Sequence[str] = ()) -> Self | None:
        """None where the folder is missing, of another format or not whole, or a picture of `sources` has changed."""
        try:
            manifest = msgspec.json.decode((folder / "manifest.json").read_bytes(), type=Manifest)
            whole = manifest.format == FORMAT and manifest.sizes == [(folder / n).stat().st_size for n in _FILES]
            if whole and manifest.stamps:
                whole = are_unchanged(folder, manifest.stamps, sources)
            return cls(folder, manifest) if whole else None
        except (OSError, msgspec.DecodeError):
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder, self.manifest)  # a loader's worker process maps the files again

    def __len__(self) -> int:
        return len(self._ends)

    def read(self, index: int, sources: Sequence[str]) -> tuple[tuple[Tokens, ...], dict[str, Any], int, str]:
        """An example's sequences and fields, the number of its source, and its place there."""
        content, source, place = self._record(index)
        return *unpack(content, sources[source]), source, place

    def row_name(self, index: int) -> str:
        """Name an example's row by its source's number and its line, which do not depend on how rows are read."""
        _, source, place = self._record(index)
        return f"{source}/{place}"

    def _record(self, index: int) -> tuple[msgspec.Raw, int, str]:
        start = self._ends[index - 1] if index else 0
        return _RECORD.decode(self._records[start : self._ends[index]])

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Those of these examples' sequences, example after example."""
        counts = self.sequences[indices]
        offsets = self._firsts[indices] - (np.cumsum(counts) - counts)
        return np.asarray(self._lengths[np.repeat(offsets, counts) + np.arange(counts.sum())])

    def changes(self) -> Iterator[Change]:
        with (self.folder / _FILES[2]).open("rb") as file:
            yield from (msgspec.json.decode(line, type=Change) for line in file)
