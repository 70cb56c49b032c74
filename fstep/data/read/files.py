"""Rows from a file of any format that fstep reads.

JSON and Arrow have modules of their own. Plain text, CSV and TSV are read here. A table's separator and header are
found from its first lines, and every cell stays a string.
"""

import codecs
import contextlib
import csv
import importlib
import io
import itertools
import json
import lzma
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self, TextIO

from fstep import extras
from fstep.data.read.arrow_rows import arrow_values, parquet_values
from fstep.data.read.columns import plain
from fstep.data.read.folders import format_of
from fstep.data.read.json_rows import read_json
from fstep.data.read.rows import (
    MAX_CHARACTERS,
    Bookmark,
    Count,
    FileError,
    OnProgress,
    Reading,
    Remark,
    Row,
    RowError,
    check_text,
    numbered,
    too_large,
    tracked,
)
from fstep.errors import InputError, brief

DOCUMENT_CHARACTERS = 2**22
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_DECOMPRESSORS = {
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}
_EXTRAS = {"pyarrow": "parquet", "backports.zstd": "zstd", "datasets": "datasets", "fsspec": "datasets"}
_SAMPLE_CHARACTERS = 2**18
_SAMPLE_RECORDS = 50
_AS_TEXT = "If quotes are ordinary text in this file, set data.quotes = false."


def read_file(path: Path, reading: Reading, bookmark: Bookmark, progress: OnProgress | None = None) -> Iterator[Row]:
    """Read a file's rows from a bookmark on. Lines of JSON are left for `json_rows.parsed`."""
    damage: tuple[type[Exception], ...] = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
    try:
        size = path.stat().st_size
        with path.open("rb") as raw:
            stream: Any = raw
            decompressor = "gzip" if raw.peek(2).startswith(b"\x1f\x8b") else _DECOMPRESSORS.get(path.suffix.lower())
            if decompressor:
                library = require(decompressor, f"Reading {path}")
                damage += (getattr(library, "ZstdError", OSError),)
                stream = library.open(raw)
            yield from tracked(_read_format(stream, path, reading, bookmark), lambda _: raw.tell() / size, progress)
    except FileError as error:
        raise InputError(f"{path}{error}") from None
    except damage as error:
        raise InputError(f"{path} cannot be read: {error}. Check that it is whole and readable.") from None


def require(module: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        if module in _EXTRAS:
            raise InputError(extras.needs(purpose, _EXTRAS[module])) from None
        raise InputError(f"{purpose} needs {module}, which this Python lacks.") from None


def _read_format(stream: Any, path: Path, reading: Reading, bookmark: Bookmark) -> Iterator[Row]:
    file_format = format_of(path)
    if file_format in ("parquet", "arrow"):
        pyarrow = require("pyarrow", f"Reading {path}")
        values = parquet_values if file_format == "parquet" else arrow_values
        try:
            yield from numbered(partial(values, stream), bookmark)
        except pyarrow.ArrowException as error:
            raise InputError(f"{path} is not a whole {file_format.title()} file: {error}") from None
        return
    start = stream.peek(4)[:4]
    named = None if start.startswith(_BYTE_ORDER_MARKS) else reading.encoding  # a file's own mark is not a guess
    with io.TextIOWrapper(stream, named or json.detect_encoding(start), errors="surrogateescape") as text:
        if file_format == "json":
            yield from read_json(text, bookmark, reading.is_mapped)
        elif file_format == "text":
            yield from _read_text(text, bookmark)
        else:
            yield from _read_table(text, "\t" if file_format == "tsv" else ",", reading, bookmark)


def _read_text(file: TextIO, bookmark: Bookmark) -> Iterator[Row]:
    """Read a file as one document. A very long one becomes several, parted at line ends."""
    line = 1
    if bookmark.start:
        offset, line = bookmark.parts(str, Count)
        bookmark.seek(file, offset)
    bookmark.tell = lambda: [str(file.tell()), line]
    while text := file.read(DOCUMENT_CHARACTERS) + file.readline(DOCUMENT_CHARACTERS):
        first = line
        line += text.count("\n")
        try:
            for number, part in enumerate(text.split("\n"), first):  # noqa: B007 - the handler reads it
                check_text(part)
        except RowError as error:
            yield Row(f":{number}", error)
        else:
            yield Row(f":{first}", {"text": text})


def _read_table(file: TextIO, usual_separator: str, reading: Reading, bookmark: Bookmark) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    records, header, remarks = _read_header(file, usual_separator, reading)
    names = _column_names(header, records.first_line)
    if bookmark.start:
        offset, records.next_line = bookmark.parts(str, Count)
        bookmark.seek(file, offset)
    else:
        yield from remarks
    bookmark.tell = lambda: [str(file.tell()), records.next_line]
    # Files with these separators are often written with no quoting at all.
    quotes_in_doubt = reading.quotes is None and records.separator in "\t|"
    width = len(names)
    for cells in records:
        if quotes_in_doubt and len(records.lines) > 1:
            yield from _doubt_quotes(records, width, min(len(cells), len(header)))
        value: object
        try:
            check_text("".join(cells))
            if len(cells) < width or any(cells[width:]):
                advice = f"put quotes around a cell that holds {records.separator!r} or a line break"
                detail = f"it has {len(cells)}, not {width}; {advice}, or see data.separator"
                raise RowError("the row has the wrong number of cells", detail)
            is_header = cells[:width] == header[:width] and width > 1
            value = Remark("a repeated header is not a row") if is_header else dict(zip(names, cells, strict=False))
        except RowError as error:
            value = error
        yield Row(f":{records.first_line}", value)


class _Records:
    """Iterates over a table's records that are not blank. The file stands at the start of line `line`."""

    def __init__(self, file: TextIO, separator: str, quotes: bool | None, line: int = 1, spaced: bool = False) -> None:
        self.file = file
        self.separator = separator
        self.first_line = self.next_line = line
        self.lines: list[str] = []
        """The text of the last record, which began on `first_line`."""
        quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
        lines = iter(self._read_line, "")
        self._reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[str]:
        while True:
            self.first_line = self.next_line
            self.lines = []
            try:
                cells = next(self._reader)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise FileError(self.first_line, too_large()) from None
                advice = 'A cell that starts with a quote must end with one, and a quote inside it is written "". '
                raise FileError(self.first_line, f"the quotes do not pair up ({error})", advice + _AS_TEXT) from None
            if any(map(str.strip, cells)):
                return cells

    def _read_line(self) -> str:
        text = self.file.readline(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise FileError(self.first_line, too_large())
        self.next_line += 1
        self.lines.append(text)
        return text


def _read_header(file: TextIO, usual_separator: str, reading: Reading) -> tuple[_Records, list[str], list[Row]]:
    """Find a table's separator and header. Returns the records after it, the header, and remarks on lines so far."""
    start_line = reading.header_line or 1
    skipped = itertools.islice(iter(lambda: file.readline(MAX_CHARACTERS), ""), start_line - 1)
    title_lines = [line for line, text in enumerate(skipped, 1) if text.strip()]
    start = file.tell()
    sample = file.read(_SAMPLE_CHARACTERS)
    separators = reading.separator or (usual_separator, *",\t;|")
    guesses = {separator: _guess_header(sample, separator, reading) for separator in separators}
    separator = max(guesses, key=lambda separator: guesses[separator][0])
    titles = guesses[separator][1] if reading.header_line is None else 0

    def from_start(spaced: bool = False) -> _Records:
        file.seek(start)
        return _Records(file, separator, reading.quotes, start_line, spaced)

    records = from_start()
    title_lines += [records.first_line for _ in itertools.islice(records, titles)]
    header = next(records, [])
    if reading.header_line == 0:
        return from_start(), [f"column {number}" for number in range(1, len(header) + 1)], []
    if reading.header_line and (not header or records.first_line != start_line):
        raise FileError(start_line, "data.header_line names this line, which is empty", "Lines are counted from 1.")
    remarks = [Row(f":{line}", Remark("a line above the header is not a row")) for line in title_lines]
    if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
        spaces = Remark("the header has a space after each separator, so such spaces are not text")
        remarks.append(Row(f":{records.first_line}", spaces))
        records = from_start(spaced=True)
        header = next(itertools.islice(records, titles, None), [])
    return records, header, remarks


def _guess_header(sample: str, separator: str, reading: Reading) -> tuple[tuple[int, float], int]:
    """Score how well `separator` explains a table's first lines, and count the records above its header.

    The score is the number of known names in the header, and then the share of the records that have its width.
    """
    records: list[list[str]] = []
    with contextlib.suppress(FileError):  # the sample may end inside a cell, and the separator may be wrong
        for cells in itertools.islice(_Records(io.StringIO(sample), separator, reading.quotes), _SAMPLE_RECORDS):
            records.append(cells)
    if not records:
        return (0, 0), 0
    widths = Counter(map(len, records))
    width = max(widths, key=lambda width: (widths[width], width))
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in records]
    known = [len({plain(cell.strip(' "')) for cell in cells}.intersection(reading.known)) for cells in records]
    # A title has one cell, or is narrower than the table.
    wide = [index for index, count in enumerate(filled) if count > 1 or known[index] == len(records[index])]
    named = [index for index in wide if known[index] >= min(2, filled[index]) or (known[index] and index == wide[0])]
    fitting = [index for index in wide if len(records[index]) == width]
    header = next(iter(named or fitting), 0)
    share = widths[width] / len(records) if width > 1 and header in fitting else 0
    return (known[header], share), header


def _column_names(header: list[str], line: int) -> list[str]:
    try:
        check_text("".join(header))
    except RowError as error:
        raise FileError(line, error) from None
    while header and not header[-1].strip():
        header = header[:-1]
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            cause = f"the header has {count} columns named {brief(name)}; rename all but one"
            raise FileError(line, cause, "If that line is not the header, set data.header_line.")
    return names


def _doubt_quotes(records: _Records, width: int, padded_width: int) -> Iterator[Row]:
    """Refuse or remark on a record of several lines that may be several rows, if a cell merely begins with a quote.

    `padded_width` also counts the empty cells that both it and the header end with.
    """
    separator = records.separator
    for line in records.lines[0], records.lines[-1]:
        filled = len(line.rstrip("\n" + separator).split(separator))
        if filled > width or line.count(separator) + 1 < max(width, padded_width):
            return
    if width > 1 and not records.lines[-1].startswith(separator):  # or it may well be indented code
        last_line = records.next_line - 1
        cause = f"a quote opens here and closes on line {last_line}, but each of the two lines is a whole row"
        raise FileError(records.first_line, cause, f"{_AS_TEXT} If they enclose cells, set it to true.")
    remark = Remark("quotes join several lines into a row; if they are text, see data.quotes")
    yield Row(f":{records.first_line}", remark)
