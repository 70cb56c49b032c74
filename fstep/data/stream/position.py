"""A stream's position, as a checkpoint stores it. It says where rows lie, and holds none. docs/formats.md has it."""

from typing import Any

import msgspec
from msgspec import Struct

from fstep.data.store.report import Report
from fstep.validation.errors import InputError, check_format

FORMAT = 1
KEY = "stream"
"""Its name in a state's `extra`."""


class Lane(Struct, frozen=True):
    """A shard that is being read."""

    shard: int
    size: int
    """Its bytes when it was opened, which set its share of each buffer."""
    mark: Any = None


class Start(Struct, frozen=True):
    """Where a buffer's rows begin."""

    epoch: int = 0
    number: int = 0
    """The epoch's buffers before it."""
    opened: int = 0
    """The shards that the epoch has begun."""
    lanes: tuple[Lane, ...] = ()
    finished: int = 0
    """A hash of the shards that have been read to their end."""


class Spot(Struct, frozen=True):
    """The chunk that a feed is in, and how many of its examples are taken."""

    start: Start
    digest: str
    """Of the buffer's rows."""
    chunk: int
    taken: int = 0


class Position(Struct, kw_only=True):
    format: int = FORMAT
    spots: list[Spot | None]
    drawn: list[int]
    """The examples from each feed: in this epoch, or with weights since the start."""
    reports: list[Report]
    """For each corpus, what became of its rows so far."""
    terminators: list[int] = []
    chat_template: str | None = None
    """The template to export, once a row's tools had to be written as text."""


def from_stored(stored: Any) -> Position:
    check_format(stored, FORMAT, "The stream's position in the checkpoint")
    try:
        return msgspec.convert(stored, Position)
    except msgspec.ValidationError as error:
        raise InputError(f"The stream's position in the checkpoint is damaged: {error}.") from None
