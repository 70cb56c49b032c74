"""Rows from CSV and TSV, with the separator and the header found from the first lines. Every cell stays a string."""

import contextlib
import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, Self, TextIO

from fstep.data.read.columns import plain
from fstep.data.read.rows import (
    MAX_CHARACTERS,
    Bookmark,
    Count,
    FileError,
    Reading,
    Remark,
    Row,
    RowError,
    check_text,
    too_large,
)
from fstep.errors import brief

_SAMPLE_CHARACTERS = 2**18
_SAMPLE_RECORDS = 50
_WRONG_HEADER = "If that line is not the header, set data.header_line."
_AS_TEXT = "If quotes are ordinary text in this file, set data.quotes = false."


def read_table(file: TextIO, usual_separator: str, reading: Reading, bookmark: Bookmark) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    records, header, remarks = _open(file, usual_separator, reading)
    names, separator = _names(records.began, header), records.separator
    if bookmark.start:
        offset, records.line = bookmark.parts(str, Count)
        bookmark.seek(file, offset)
    else:
        yield from remarks
    bookmark.tell = lambda: [str(file.tell()), records.line]
    # Files with these separators are often written with no quoting at all.
    in_doubt = reading.quotes is None and separator in "\t|"
    named = len(names)
    for cells in records:
        place = f":{records.began}"
        if in_doubt and len(records.lines) > 1:
            yield from _doubt_quotes(records, named)
        value: object
        try:
            check_text("".join(cells))
            if len(cells) < named or any(cells[named:]):
                advice = f"put quotes around a cell that holds {separator!r} or a line break, or see data.separator"
                raise RowError("the row has the wrong number of cells", f"it has {len(cells)}, not {named}; {advice}")
            repeated = cells[:named] == header[:named] and named > 1
            value = Remark("a repeated header is not a row") if repeated else dict(zip(names, cells, strict=False))
        except RowError as error:
            value = error
        yield Row(place, value)


class _Records:
    """The records that are not blank, from the file's present place, which is on line `line`."""

    def __init__(self, file: TextIO, separator: str, quotes: bool | None, line: int = 1, spaced: bool = False) -> None:
        self.file, self.separator, self.line = file, separator, line
        self.began, self.lines = line, list[str]()
        """Of the last record: the line that it starts on, and its text."""
        quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
        lines = iter(self._read_line, "")
        self._reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[str]:
        while True:
            self.began, self.lines = self.line, []
            try:
                cells = next(self._reader)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise FileError(self.began, too_large()) from None
                advice = 'A cell that starts with a quote must end with one, and a quote inside it is written "". '
                raise FileError(self.began, f"the quotes do not pair up ({error})", advice + _AS_TEXT) from None
            if any(map(str.strip, cells)):
                return cells

    def _read_line(self) -> str:
        text = self.file.readline(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise FileError(self.began, too_large())
        self.line += 1
        self.lines.append(text)
        return text


def _open(file: TextIO, usual_separator: str, reading: Reading) -> tuple[_Records, list[str], list[Row]]:
    """The records after the header, the header, and what to say of the lines up to it."""
    first, titles = reading.header_line or 1, []
    for line in range(1, first):
        if not (text := file.readline(MAX_CHARACTERS)):
            break
        titles += [line] * bool(text.strip())
    start, sample = file.tell(), file.read(_SAMPLE_CHARACTERS)
    separators = reading.separator or (usual_separator, *",\t;|")
    guesses = {separator: _find_header(sample, separator, reading) for separator in separators}
    separator = max(guesses, key=lambda separator: guesses[separator][0])
    above = guesses[separator][1] if reading.header_line is None else 0

    def records(spaced: bool = False) -> _Records:
        file.seek(start)
        return _Records(file, separator, reading.quotes, first, spaced)

    found = records()
    titles += [found.began for _ in itertools.islice(found, above)]
    header = next(found, [])
    if reading.header_line == 0:
        return records(), [f"column {number}" for number in range(1, len(header) + 1)], []
    if reading.header_line and (not header or found.began != first):
        raise FileError(first, "data.header_line names this line, which is empty", "Lines are counted from 1.")
    remarks = [Row(f":{title}", Remark("a line above the header is not a row")) for title in titles]
    if len(header) > 1 and all(cell.startswith(" ") for cell in header[1:]):
        spaces = Remark("the header has a space after each separator, so such spaces are not text")
        remarks.append(Row(f":{found.began}", spaces))
        found = records(spaced=True)
        header = next(itertools.islice(found, above, None), [])
    return found, header, remarks


def _doubt_quotes(records: _Records, width: int) -> Iterator[Row]:
    """A record of several lines may be several rows, of which one has a cell that merely begins with a quote."""
    ends, separator = (records.lines[0], records.lines[-1]), records.separator
    if not all(
        len(line.rstrip("\n" + separator).split(separator)) <= width <= line.count(separator) + 1 for line in ends
    ):
        return
    if width > 1 and not ends[1].startswith(separator):  # or it may well be indented code
        cause = f"a quote opens here and closes on line {records.line - 1}, but each of the two lines is a whole row"
        raise FileError(records.began, cause, f"{_AS_TEXT} If they enclose cells, set it to true.")
    yield Row(f":{records.began}", Remark("quotes join several lines into a row; if they are text, see data.quotes"))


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
            raise FileError(
                line, f"the header has {count} columns named {brief(name)}; rename all but one", _WRONG_HEADER
            )
    return names


def _find_header(sample: str, separator: str, reading: Reading) -> tuple[tuple[int, float], int]:
    """How well `separator` explains the sample, and how many records come before the header."""
    records: list[list[str]] = []
    with contextlib.suppress(FileError):  # the sample may end inside a cell, and the separator may be wrong
        for cells in itertools.islice(_Records(io.StringIO(sample), separator, reading.quotes), _SAMPLE_RECORDS):
            records.append(cells)
    if not records:
        return (0, 0), 0
    widths = Counter(map(len, records))
    width = max(widths, key=lambda width: (widths[width], width))
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in records]
    hits = [len({plain(cell.strip(' "')) for cell in cells}.intersection(reading.known)) for cells in records]
    # A title has one cell, or is narrower than the table.
    wide = [index for index, count in enumerate(filled) if count > 1 or hits[index] == len(records[index])]
    named = [index for index in wide if hits[index] >= min(2, filled[index]) or (hits[index] and index == wide[0])]
    fitting = [index for index in wide if len(records[index]) == width]
    header = next(iter(named or fitting), 0)
    return (hits[header], widths[width] / len(records) if width > 1 and header in fitting else 0), header
