"""Rows from a file of any format that fstep reads."""

import gzip
import importlib
import io
import json
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from fstep.conventions import CONVENTIONS
from fstep.data.read.arrow_rows import batch_rows
from fstep.data.read.json_rows import read_json
from fstep.data.read.paths import format_of
from fstep.data.read.rows import FileError, OnProgress, Row, RowError, check_text, numbered, printable, tracked
from fstep.data.read.table_rows import read_table
from fstep.validation.errors import InputError

DOCUMENT_CHARACTERS = 2**22
ARROW_BATCH_ROWS = 256


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{purpose} needs {module}. Install it: pip install {module.partition('.')[0]}") from None


def read_file(
    path: Path, known: Collection[str], progress: OnProgress | None = None, conventions: int = CONVENTIONS
) -> Iterator[Row]:
    """`known` holds the column names by which a table's header is found."""
    try:
        size = path.stat().st_size
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if (form := format_of(path)) == "parquet":
                rows = _read_parquet(stream, path, conventions)
            else:
                text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="surrogateescape")
                if form == "json":
                    rows = read_json(text)
                else:
                    rows = _read_text(text) if form == "text" else read_table(text, ",\t"[form == "tsv"], known)
            yield from tracked(rows, lambda _: raw.tell() / size, progress)
    except FileError as error:
        raise InputError(printable(f"{path}{error}. The rows after it cannot be found until it is mended.")) from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. Check that it is whole and readable.") from None


def _read_text(file: TextIO) -> Iterator[Row]:
    """The file is one document. A very long one becomes several, parted at line ends."""
    line = 1
    while text := file.read(DOCUMENT_CHARACTERS) + file.readline(DOCUMENT_CHARACTERS):
        try:
            for number, part in enumerate(text.split("\n"), line):  # noqa: B007 - the handler reads it
                check_text(part)
        except RowError as error:
            yield Row(f":{number}", error)
        else:
            yield Row(f":{line}", {"text": text})
        line += text.count("\n")


def _read_parquet(stream: Any, path: Path, conventions: int) -> Iterator[Row]:
    parquet = require("pyarrow.parquet", f"Reading {path}")
    try:
        batches = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(ARROW_BATCH_ROWS)
        yield from numbered(row for batch in batches for row in batch_rows(batch, conventions))
    except importlib.import_module("pyarrow").ArrowException as error:
        raise InputError(printable(f"{path} is not a whole Parquet file: {error}")) from None
