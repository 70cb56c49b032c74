"""What is stored of a corpus: its examples as packed records, and the report of what became of its rows.

A cache entry holds the records, an index and the sequences' lengths, all memory-mapped, and a manifest with the report.
It also lists the picture files that it was made from, since the data file's own digest says nothing of them.
"""

import functools
import hashlib
import mmap
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from fstep.data.cache import FORMAT
from fstep.data.config import Kind
from fstep.data.encode.encoder import count_targets
from fstep.data.encode.tokenizer import Encoded, TargetSpan
from fstep.data.example import Tokens
from fstep.data.pictures import Measured, Media, Picture, PictureRoot, path_of, read_picture
from fstep.data.read.rows import RowError
from fstep.data.read.shards import as_builtin
from fstep.errors import one_line

ACTIONS = ("cut", "dropped", "skipped")
_PLACES_SHOWN = 3
_FORMS_SHOWN = 12
_MOST_NAMES = 200
_SIZED_FILES = _RECORDS, _INDEX, _CHANGES, _LENGTHS = "records.bin", "index.bin", "changes.jsonl", "lengths.bin"
_STAMPS = "pictures.jsonl"
_ENCODER = msgspec.msgpack.Encoder(enc_hook=as_builtin)
_JSON = msgspec.json.Encoder()
_RECORD_DECODER = msgspec.msgpack.Decoder(tuple[msgspec.Raw, int, str])

Stamp = tuple[int, str, list[int]]
"""A picture file: its source's number, its path as the row has it, and its size and times, or none if it is missing."""


class Manifest(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    kind: Kind
    fingerprint: str
    terminators: list[int]
    chat_template: str | None
    report: "Report"
    sizes: list[int]
    pictures: bool = False
    """Whether any example has one."""
    stamps: int = 0
    """The bytes of its list of picture files."""


class Store:
    """Reads a cache entry. Its arrays are the columns of the index, which has a row for each example."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        with (folder / _RECORDS).open("rb") as file:
            self._records = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._lengths = np.memmap(folder / _LENGTHS, dtype=np.int64, mode="r")
        index: NDArray[np.int64] = np.memmap(folder / _INDEX, dtype=np.int64, mode="r").reshape(-1, 9)
        self._ends = index[:, 0]
        self.tokens = index[:, 1]  # over all the example's sequences
        self.targets = index[:, 2]
        self._first_sequences = index[:, 3]
        self.sequences = index[:, 4]
        self.rows = index[:, 5]  # the first example of the same row
        self.digests = index[:, 6]
        self.highest_ids = index[:, 7]
        self.prompts = index[:, 8]

    @classmethod
    def open(cls, folder: Path, sources: Sequence[str], picture_root: PictureRoot) -> Self | None:
        """Open an entry, unless it is missing, of another format or not whole, or one of its pictures has changed."""
        try:
            manifest = msgspec.json.decode((folder / "manifest.json").read_bytes(), type=Manifest)
            if manifest.format != FORMAT or manifest.sizes != [(folder / name).stat().st_size for name in _SIZED_FILES]:
                return None
            pictures = PictureReader(sources, picture_root)
            if manifest.stamps and not pictures.are_unchanged(folder / _STAMPS, manifest.stamps):
                return None
            return cls(folder, manifest)
        except (OSError, msgspec.DecodeError):
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.folder, self.manifest)  # a loader's worker process maps the files again

    def __len__(self) -> int:
        return len(self._ends)

    def record(self, index: int) -> tuple[msgspec.Raw, int, str]:
        """An example's content for `unpack`, the number of its source, and its place there."""
        start = self._ends[index - 1] if index else 0
        return _RECORD_DECODER.decode(self._records[start : self._ends[index]])

    def row_name(self, index: int) -> str:
        """Name an example's row by its source's number and its line, which do not depend on how rows are read."""
        _, source, place = self.record(index)
        return f"{source}/{place}"

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """The lengths of these examples' sequences, example after example."""
        counts = self.sequences[indices]
        offsets = self._first_sequences[indices] - (np.cumsum(counts) - counts)
        return np.asarray(self._lengths[np.repeat(offsets, counts) + np.arange(counts.sum())])

    def changes(self) -> Iterator["Change"]:
        with (self.folder / _CHANGES).open("rb") as file:
            yield from (msgspec.json.decode(line, type=Change) for line in file)


class RecordWriter(ExitStack):
    """Writes a cache entry, row by row."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files = [self.enter_context((folder / name).open("wb")) for name in _SIZED_FILES]
        self._records, self._index, self._changes, self._lengths = self._files
        self._stamps = self.enter_context((folder / _STAMPS).open("wb"))
        self._has_pictures = False
        self._digest = hashlib.sha256()
        self._end = self._examples = self._sequences = 0

    def add(self, records: list["PackedExample"], source: int, place: str) -> None:
        """Write the examples of one row."""
        first_of_row = self._examples
        for record in records:
            self._digest.update(record.content)
            self._end += self._records.write(_ENCODER.encode((msgspec.Raw(record.content), source, place)))
            self._lengths.write(array("q", record.lengths))
            sizes = sum(record.lengths), record.targets, self._sequences, len(record.lengths)
            contents = record.digest, record.highest_id, record.prompt_digest
            self._index.write(array("q", (self._end, *sizes, first_of_row, *contents)))
            self._examples += 1
            self._sequences += len(record.lengths)
            self._has_pictures |= record.has_pictures

    def log(self, changes: Sequence["Change"], stamps: Sequence[Stamp]) -> None:
        """Write what happened to a row, but for its warnings, and the stamps of its picture files."""
        self._changes.write(_JSON.encode_lines([change for change in changes if change.action != "warning"]))
        self._stamps.write(_JSON.encode_lines(stamps))

    def finish(self, kind: Kind, terminators: set[int], chat_template: str | None, report: "Report") -> None:
        manifest = Manifest(
            kind=kind,
            fingerprint=self._digest.hexdigest(),
            terminators=sorted(terminators),
            chat_template=chat_template,
            report=report,
            sizes=[file.tell() for file in self._files],
            pictures=self._has_pictures,
            stamps=self._stamps.tell(),
        )
        (self._folder / "manifest.json").write_bytes(msgspec.json.encode(manifest))


class PackedExample(Struct, gc=False):
    """One example's record, and what the index says of it."""

    content: bytes
    lengths: list[int]
    targets: int
    digest: int
    """A hash of its ids and pictures alone."""
    highest_id: int
    has_pictures: bool
    prompt_digest: int


class _Content(Struct, array_like=True):
    """A record's content. Without pictures, it ends after its fields."""

    sequences: list[tuple[list[int], list[TargetSpan]]]
    fields: Any
    pictures: list[Picture] = []
    media: list[list[tuple[int, int, int]]] = []
    """For each sequence, the start, the end and the number of each of its pictures."""


_CONTENT_DECODER = msgspec.msgpack.Decoder(_Content)


def pack(sequences: list[Encoded], fields: bytes | str) -> PackedExample:
    """Make an example's record. `fields` are from `pack_fields`."""
    ids = [_ENCODER.encode(sequence.ids) for sequence in sequences]
    tokens = [(msgspec.Raw(packed), sequence.spans) for packed, sequence in zip(ids, sequences, strict=True)]
    content: tuple[object, ...] = tokens, fields
    pictures = list(dict.fromkeys(media.picture for sequence in sequences for media in sequence.media))
    if pictures:
        spans = [[(start, end, pictures.index(p)) for start, end, p in sequence.media] for sequence in sequences]
        content += [picture.under(Path()) for picture in pictures], spans
    digest = hashlib.blake2b(b"".join(ids + [picture.digest for picture in pictures]), digest_size=8)
    return PackedExample(
        _ENCODER.encode(content),
        [len(sequence.ids) for sequence in sequences],
        sum(map(count_targets, sequences)),
        int.from_bytes(digest.digest(), signed=True),
        max([max(sequence.ids) for sequence in sequences]),
        bool(pictures),
        sequences[0].prompt_digest,
    )


def pack_fields(fields: Mapping[str, Any]) -> bytes | str:
    try:
        try:
            return _ENCODER.encode(fields) if fields else b""
        except OverflowError:  # MessagePack's integers end at 64 bits
            return msgspec.json.encode(fields, enc_hook=as_builtin).decode()
    except (TypeError, UnicodeError, RecursionError) as error:
        raise RowError("a field cannot be carried along", f"{error}; remove it with data.function") from None


def unpack(
    packed: bytes | msgspec.Raw, source: str, picture_root: PictureRoot
) -> tuple[tuple[Tokens, ...], dict[str, Any]]:
    """A record's sequences and fields. `source` names the file that its row was in."""
    content = _CONTENT_DECODER.decode(packed)
    pictures = [picture.under(picture_root.folder_of(source)) for picture in content.pictures]
    sequences = []
    for number, (ids, spans) in enumerate(content.sequences):
        weights = np.zeros(len(ids), np.float32)
        for start, end, weight in spans:
            weights[start:end] = weight
        weights[0] = 0
        media = tuple(Media(start, end, pictures[n]) for start, end, n in content.media[number]) if pictures else ()
        sequences.append(Tokens(ids, weights, media))
    decode = msgspec.json.decode if isinstance(content.fields, str) else msgspec.msgpack.decode
    return tuple(sequences), decode(content.fields) if content.fields else {}


class PictureReader:
    """Reads and stamps the pictures of a corpus's rows. A path starts at `root`, or beside its row's source."""

    def __init__(self, sources: Sequence[str], root: PictureRoot) -> None:
        self._folder = functools.cache(lambda source: root.folder_of(sources[source]))
        self._read = functools.lru_cache(256)(lambda path, folder, _status: read_picture(path, folder))

    def read(self, source: int, stamps: list[Stamp], picture: Any) -> Measured:
        """Read a picture. A file's stamp is added to `stamps`, even if reading then fails."""
        if not isinstance(picture, str):
            return read_picture(picture)
        status = self._status(source, picture)
        stamps.append((source, picture, status))
        return self._read(picture, self._folder(source), tuple(status))

    def are_unchanged(self, stamps_file: Path, size: int) -> bool:
        """Whether a file of stamps has this size, and each of its pictures is as it says."""
        with stamps_file.open("rb") as file:
            stamps = (msgspec.json.decode(line, type=Stamp) for line in file)
            return all(self._status(source, path) == status for source, path, status in stamps) and file.tell() == size

    def _status(self, source: int, path: str) -> list[int]:
        file = path_of(path, self._folder(source))
        try:
            status = file.stat()
        except OSError:
            return []
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Change(NamedTuple):
    """Something that happened to one row. The file is a number, since the same bytes may later have another name."""

    action: str
    """One of ACTIONS, or "note" or "warning" for a row that is trained whole."""
    reason: str
    source: int
    place: str


class Tally(Struct):
    count: int = 0
    first: list[Change] = []


class Report(Struct):
    """How many of a corpus's rows were read, cut, dropped and skipped, and why."""

    rows: int = 0
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    forms: list[str] = []
    carried: dict[str, int] = {}
    """How many rows have each field that their form does not read."""
    unused: dict[str, int] = {}
    """The same for the keys inside a row."""
    tallies: dict[str, Tally] = {}

    def add(self, change: Change, *alike: Change, count: int = 1) -> None:
        """Count a change `count` times. `alike` are further examples of it."""
        name = f"{change.action}: {change.reason}"
        if change.action == "warning" and name not in self.tallies and len(self.tallies) >= _MOST_NAMES:
            return  # a warning may name a key, and rows whose keys are all different must not fill the memory
        tally = self.tallies.setdefault(name, Tally())
        tally.count += count
        tally.first += [change, *alike][: _PLACES_SHOWN - len(tally.first)]

    def add_form(self, form: str, carried: Sequence[str], unused: Sequence[str]) -> None:
        if form and form not in self.forms and len(self.forms) < _FORMS_SHOWN:
            self.forms.append(form)
        for name in carried:
            _count(self.carried, name, 1)
        for name in unused:
            _count(self.unused, name, 1)

    def merge(self, later: "Report") -> None:
        """Add the report of the rows that follow these."""
        self.rows += later.rows
        self.examples += later.examples
        self.tokens += later.tokens
        self.targets += later.targets
        for form in later.forms:
            self.add_form(form, (), ())
        for counts, more in (self.carried, later.carried), (self.unused, later.unused):
            for name, count in more.items():
                _count(counts, name, count)
        for tally in later.tallies.values():
            self.add(*tally.first, count=tally.count)

    def count(self, action: str) -> int:
        return sum(tally.count for tally in self.tallies.values() if tally.first[0].action == action)

    def describe(self, name: str, sources: Sequence[str]) -> str:
        changes = ", ".join(f"{self.count(action):,} {action}" for action in ACTIONS)
        lines = [
            f"{name}: {counted(self.rows, 'row')} read, {changes}; "
            f"{counted(self.examples, 'example')}, {counted(self.tokens, 'token')}, {counted(self.targets, 'target')}"
        ]
        if self.forms:
            lines.append(f"  read from: {' | '.join(self.forms)}")
        for title, counts in ("carried along, not trained", self.carried), ("not used", self.unused):
            if counts:
                lines.append(f"  {title}: " + ", ".join(f"{key} ({counted(n, 'row')})" for key, n in counts.items()))
        for _, tally in sorted(self.tallies.items()):
            action, reason, *_ = tally.first[0]
            places = [sources[change.source] + change.place for change in tally.first]
            more = ", ..." if tally.count > len(places) else ""
            label = f"{tally.count:,} {action}" if action in ACTIONS else f"{action} on {tally.count:,}"
            lines.append(f"  {label}: {reason} ({', '.join(places)}{more})")
        return "\n".join(map(one_line, lines))


def _count(counts: dict[str, int], name: str, rows: int) -> None:
    name = name if name in counts or len(counts) < _MOST_NAMES else "further keys"
    counts[name] = counts.get(name, 0) + rows


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
