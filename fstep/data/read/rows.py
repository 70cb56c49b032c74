"""What all readers share: a row and its limits, the errors for a broken row or file, and a bookmark to resume from."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import GenericAlias
from typing import Annotated, Any, NamedTuple, TextIO, TypeVar

import msgspec

from fstep.errors import InputError, brief

MAX_CHARACTERS = 64 * 2**20
MAX_DEPTH = 100
MAX_MESSAGES = 5000
_SURROGATE = re.compile("[\ud800-\udfff]")

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
OnProgress = Callable[[float], object]
"""Is told now and then what fraction of a source has been read."""


class Row(NamedTuple):
    place: str
    """What follows the file's name in a message: ":12" for a line, " row 12" where there are no lines."""
    value: Any
    """The row, a RowError or a Remark."""


class Remark(str):
    """What a reader yields in place of a row to say that it passed over something that is not one."""


class RowError(Exception):
    """One row is broken, and the next can still be read. Rows are counted by `reason`; `detail` is this row's own."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason


class Undecodable(RowError):
    """A row is in another encoding, so it is a good row that should not be dropped."""


class FileError(Exception):
    """The file is broken so that the next row cannot be found."""

    def __init__(self, line: int, cause: object, advice: str = "") -> None:
        super().__init__(f":{line}: {cause}. {advice or 'The rows after it cannot be found until it is mended.'}")


class Reading(NamedTuple):
    """How to read a corpus's files. What is None is guessed."""

    known: Collection[str] = ()
    """The column names by which a table's header is found."""
    separator: str | None = None
    header_line: int | None = None
    quotes: bool | None = None
    encoding: str | None = None
    is_mapped: bool = False
    """Whether `data.columns` or `data.function` says what the rows mean, so that a single message can be one."""


class Bookmark:
    """A reader's position in a source. Its mark is a list of plain values, which checkpoints store.

    The reader begins at the mark `start`, or at the beginning if that is None. It sets `tell` to give the mark after
    its last row that was not a Remark.
    """

    def __init__(self, start: Any = None) -> None:
        self.start = start
        self.tell: Callable[[], Any] = lambda: start

    def parts(self, *types: Any) -> Any:
        """Unpack `start`, whose values must have these types."""
        try:
            return msgspec.convert(self.start, GenericAlias(tuple, types))
        except ValueError as error:
            raise damaged_position(f"in a reader's mark, {error}") from None

    def seek(self, file: TextIO, offset: str) -> None:
        """Go to an offset from a mark. It is a string, since a text file's offset can take over 64 bits."""
        try:
            file.seek(int(offset))
        except (ValueError, OverflowError, MemoryError):
            raise damaged_position(f"{brief(offset)} is no place in a file") from None


def damaged_position(problem: object) -> InputError:
    advice = "Move that checkpoint out of the run's folder, to go on from the one before it."
    return InputError(f"The stream's position in the checkpoint is damaged: {problem}. {advice}")


def tracked(rows: Iterable[T], fraction: Callable[[int], float], progress: OnProgress | None) -> Iterator[T]:
    for number, row in enumerate(rows):
        if progress and (number < 64 or not number % 64):
            progress(fraction(number))
        yield row


def numbered(values_after: Callable[[int], Iterable[Any]], bookmark: Bookmark) -> Iterator[Row]:
    """Number the rows of a source that has no lines. `values_after(n)` gives those after the first n."""
    (number,) = bookmark.parts(Count) if bookmark.start else [0]
    bookmark.tell = lambda: [number]
    for value in values_after(number):
        number += 1
        yield Row(f" row {number}", value)


def is_message(value: Any) -> bool:
    """Whether a value has a speaker and what they say, in one of the usual spellings."""
    if not isinstance(value, Mapping):
        return False
    return ("role" in value or "from" in value) and ("content" in value or "value" in value or "parts" in value)


def too_large() -> RowError:
    return RowError(f"the row is over the limit of {MAX_CHARACTERS // 2**20} MB", "cut it into several")


def too_deep() -> RowError:
    return RowError(f"the row is nested more than {MAX_DEPTH} deep", "flatten it")


def check_depth(row: Any) -> None:
    level: Iterable[Any] = (row,)
    for _ in range(MAX_DEPTH):
        # Keyed by identity, so that a Python row that contains itself does not multiply.
        level = {
            id(child): child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        }.values()
        if not level:
            return
    raise too_deep()


def check_text(text: str) -> str:
    """Refuse what no tokenizer takes. Files are decoded so that a bad byte becomes a lone surrogate."""
    if len(text) > MAX_CHARACTERS:
        raise too_large()
    if not text.isascii() and (match := _SURROGATE.search(text)):
        code = ord(match[0])
        if 0xDC80 <= code <= 0xDCFF:
            advice = 'save the file as UTF-8, or name its encoding, such as data.encoding = "cp1252"'
            raise Undecodable("the text is not UTF-8", f"it has the byte 0x{code - 0xDC00:02X}; {advice}")
        raise RowError("the text is not Unicode", f"it has half of a surrogate pair, \\u{code:04x}")
    return text
