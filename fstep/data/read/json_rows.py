"""Rows from JSON: one a line, an array, or indented objects one after another, whatever the file is called."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from fstep.data.read.rows import MAX_CHARACTERS, FileError, Row, RowError, check_text, too_deep, too_large

_WRAPPERS = ("data", "rows", "records", "examples", "items", "train")
_BLANK = " \t\n\ufeff"  # joining files leaves byte-order marks between rows
_NOT_BLANK = re.compile(f"[^{_BLANK}]")
_CHUNK = 2**16


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        names = sorted(name for name, _ in pairs)
        raise RowError("a key appears twice", next(repr(a) for a, b in itertools.pairwise(names) if a == b))
    return value


# The standard decoder, unlike msgspec's, shows repeated keys, takes the NaN that Python writes, and can stop mid-text.
_DECODER = json.JSONDecoder(object_pairs_hook=_object)
_LENIENT = json.JSONDecoder()


def parse_json(text: str, what: str = "the row") -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise _invalid(error, what) from None
    except ValueError as error:  # an integer of thousands of digits
        raise RowError(f"{what} is not valid JSON", str(error)) from None
    except RecursionError:
        raise too_deep() from None


def _invalid(error: json.JSONDecodeError, what: str) -> RowError:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return RowError(f"{what} is not valid JSON", f"{error.msg.removesuffix(' at')}, near {near!r}")


def read_json(file: TextIO) -> Iterator[Row]:
    head = file.read(_CHUNK).lstrip(_BLANK)
    file.seek(0)
    first, _, rest = head.partition("\n")
    indented = first.rstrip().endswith(("{", "[", ",")) and (first.strip() == "{" or not rest.startswith("{"))
    rows = _Scanner(file).rows() if head.startswith("[") or indented else _lines(file)
    start = list(itertools.islice(rows, 2))
    if len(start) == 1 and isinstance(only := start[0].value, dict):
        lists = [only[name] for name in _WRAPPERS if isinstance(only.get(name), list)]
        if len(lists) == 1 and lists[0] and all(isinstance(value, dict) for value in lists[0]):
            start = [Row(f" row {number}", value) for number, value in enumerate(lists[0], 1)]
    return itertools.chain(start, rows)


def _lines(file: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            yield Row(f":{number}", too_large())
            while line and not line.endswith("\n"):
                line = file.readline(_CHUNK)
        elif line := line.strip(_BLANK):
            try:
                value = parse_json(check_text(line))
            except RowError as error:
                value = error
            yield Row(f":{number}", value)


class _Scanner:
    """Reads JSON values that span lines, holding little more than one of them at a time."""

    def __init__(self, file: TextIO) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, 1

    def rows(self) -> Iterator[Row]:
        numbers = itertools.count(1)
        while mark := self._peek():
            if mark != "[":
                yield Row(f":{self.line}", self._value())
                continue
            self.at += 1
            while self._peek() != "]":
                yield Row(f":{self.line} (row {next(numbers)})", self._value())
                if (mark := self._peek()) == ",":
                    self.at += 1
                elif mark != "]":
                    found = repr(mark) if mark else "the end of the file"
                    raise FileError(self.line, f"the array is not valid JSON: expected ',' or ']', found {found}")
            self.at += 1

    def _more(self) -> bool:
        self.text, self.at = self.text[self.at :], 0
        more = self.file.read(max(_CHUNK, min(len(self.text), MAX_CHARACTERS + 1 - len(self.text))))
        self.text += more
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _peek(self) -> str:
        while not (found := _NOT_BLANK.search(self.text, self.at)):
            self._advance(len(self.text))
            if not self._more():
                return ""
        self._advance(found.start())
        return found[0]

    def _value(self) -> Any:
        decoder, fault = _DECODER, None
        while True:
            try:
                value, end = decoder.raw_decode(self.text, self.at)
                break
            except RowError as error:  # a repeated key: find the row's end all the same
                decoder, fault = _LENIENT, error
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut_short and len(self.text) - self.at > MAX_CHARACTERS:
                    raise FileError(self.line, too_large()) from None
                if not cut_short or not self._more():
                    raise FileError(line, _invalid(error, "the row")) from None
            except RecursionError:
                raise FileError(self.line, too_deep()) from None
            except ValueError as error:
                raise FileError(self.line, error) from None
        try:
            check_text(self.text[self.at : end])
        except RowError as error:
            fault = error
        self._advance(end)
        return fault or value
