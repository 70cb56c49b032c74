"""Rows from a file of any format that fstep reads."""

import importlib
import io
import json
import lzma
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from fstep.data.read.arrow_rows import arrow_values, parquet_values
from fstep.data.read.folders import format_of
from fstep.data.read.json_rows import read_json
from fstep.data.read.rows import (
    Bookmark,
    Count,
    FileError,
    OnProgress,
    Reading,
    Row,
    RowError,
    check_text,
    numbered,
    tracked,
)
from fstep.data.read.table_rows import read_table
from fstep.errors import InputError, printable

DOCUMENT_CHARACTERS = 2**22
_DECOMPRESSORS = {
    ".bz2": "bz2",
    ".xz": "lzma",
    ".zst": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{purpose} needs {module}. Install it: pip install {module}") from None


def read_file(path: Path, reading: Reading, bookmark: Bookmark, progress: OnProgress | None = None) -> Iterator[Row]:
    """The rows after a bookmark. Lines of JSON are left for `json_rows.parsed`."""
    damage: tuple[type[Exception], ...] = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
    try:
        size = path.stat().st_size
        with path.open("rb") as raw:
            stream: Any = raw
            if name := "gzip" if raw.peek(2).startswith(b"\x1f\x8b") else _DECOMPRESSORS.get(path.suffix.lower()):
                library = require(name, f"Reading {path}")
                damage += (getattr(library, "ZstdError", OSError),)
                stream = library.open(raw)
            yield from tracked(_rows(stream, path, reading, bookmark), lambda _: raw.tell() / size, progress)
    except FileError as error:
        raise InputError(printable(f"{path}{error}")) from None
    except damage as error:
        raise InputError(f"{path} cannot be read: {error}. Check that it is whole and readable.") from None


def _rows(stream: Any, path: Path, reading: Reading, bookmark: Bookmark) -> Iterator[Row]:
    if (form := format_of(path)) in ("parquet", "arrow"):
        pyarrow, values = require("pyarrow", f"Reading {path}"), parquet_values if form == "parquet" else arrow_values
        try:
            yield from numbered(partial(values, stream), bookmark)
        except pyarrow.ArrowException as error:
            raise InputError(printable(f"{path} is not a whole {form.title()} file: {error}")) from None
        return
    encoding = reading.encoding or json.detect_encoding(stream.peek(4)[:4])
    with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
        if reading.encoding and text.read(1) != "\ufeff":  # a named encoding may leave the byte-order mark in
            text.seek(0)
        if form == "json":
            yield from read_json(text, bookmark)
        elif form == "text":
            yield from _read_text(text, bookmark)
        else:
            yield from read_table(text, ",\t"[form == "tsv"], reading, bookmark)


def _read_text(file: TextIO, bookmark: Bookmark) -> Iterator[Row]:
    """The file is one document. A very long one becomes several, parted at line ends."""
    line = 1
    if bookmark.start:
        offset, line = bookmark.parts(str, Count)
        bookmark.seek(file, offset)
    bookmark.tell = lambda: [str(file.tell()), line]
    while text := file.read(DOCUMENT_CHARACTERS) + file.readline(DOCUMENT_CHARACTERS):
        first, line = line, line + text.count("\n")
        try:
            for number, part in enumerate(text.split("\n"), first):  # noqa: B007 - the handler reads it
                check_text(part)
        except RowError as error:
            yield Row(f":{number}", error)
        else:
            yield Row(f":{first}", {"text": text})
