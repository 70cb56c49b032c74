"""Rows from CSV and TSV, with the separator and the header found from the first lines. Every cell stays a string."""

import contextlib
import csv
import io
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from typing import TextIO

from fstep.data.read.columns import plain
from fstep.data.read.rows import MAX_CHARACTERS, FileError, Remark, Row, RowError, brief, check_text, too_large

_SAMPLE_CHARACTERS = 2**18
_SAMPLE_RECORDS = 50


def read_table(file: TextIO, usual_separator: str, known: Collection[str]) -> Iterator[Row]:
    """`known` holds the column names that mark a line as the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    sample = file.read(_SAMPLE_CHARACTERS)
    file.seek(0)
    guesses = {separator: _find_header(sample, separator, known) for separator in (usual_separator, *",\t;|")}
    separator = max(guesses, key=lambda separator: guesses[separator][0])
    *titles, (line, header) = [*itertools.islice(_records(file, separator), guesses[separator][1] + 1)] or [(1, [])]
    yield from (Row(f":{title}", Remark("a line above the header is not a row")) for title, _ in titles)
    if spaced := len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
        yield Row(f":{line}", Remark("the header has a space after each separator, so such spaces are not text"))
    file.seek(0)
    records = _records(file, separator, spaced)
    line, header = next(itertools.islice(records, len(titles), None), (1, []))
    names = _names(line, header)
    named = max((index + 1 for index, cell in enumerate(header) if cell.strip()), default=0)
    for line, cells in records:
        value: object
        try:
            check_text("".join(cells))
            if len(cells) < named or any(cells[named:]):
                advice = f"put quotes around a cell that holds {separator!r} or a line break"
                raise RowError("the row has the wrong number of cells", f"it has {len(cells)}, not {named}; {advice}")
            repeated = cells[:named] == header[:named] and named > 1
            value = Remark("a repeated header is not a row") if repeated else dict(zip(names, cells, strict=False))
        except RowError as error:
            value = error
        yield Row(f":{line}", value)


def _names(line: int, header: list[str]) -> list[str]:
    try:
        check_text("".join(header))
    except RowError as error:
        raise FileError(line, error) from None
    while header and not header[-1].strip():
        header = header[:-1]
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise FileError(line, f"the header has {count} columns named {brief(name)}; rename all but one")
    return names


def _records(file: TextIO, separator: str, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, each with the line that it starts on."""
    line = 1

    def lines() -> Iterator[str]:
        while text := file.readline(MAX_CHARACTERS + 1):
            if len(text) > MAX_CHARACTERS:
                raise FileError(line, too_large())
            yield text

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        advice = 'a cell that starts with a quote must end with one, and a quote inside it is written ""'
        cause = too_large() if "field limit" in str(error) else f"the quotes do not pair up ({error}): {advice}"
        raise FileError(line, cause) from None


def _find_header(sample: str, separator: str, known: Collection[str]) -> tuple[tuple[int, float], int]:
    """How well `separator` explains the sample, and how many records come before the header."""
    records: list[list[str]] = []
    with contextlib.suppress(FileError):  # the sample may end inside a cell, and the separator may be wrong
        for _, cells in itertools.islice(_records(io.StringIO(sample), separator), _SAMPLE_RECORDS):
            records.append(cells)
    if not records:
        return (0, 0), 0
    widths = Counter(map(len, records))
    width = max(widths, key=lambda width: (widths[width], width))
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in records]
    hits = [len({plain(cell.strip(' "')) for cell in cells}.intersection(known)) for cells in records]
    # A title has one cell, or is narrower than the table.
    wide = [index for index, count in enumerate(filled) if count > 1 or hits[index] == len(records[index])]
    named = [index for index in wide if hits[index] >= min(2, filled[index]) or (hits[index] and index == wide[0])]
    fitting = [index for index in wide if len(records[index]) == width]
    header = next(iter(named or fitting), 0)
    return (hits[header], widths[width] / len(records) if width > 1 and header in fitting else 0), header
