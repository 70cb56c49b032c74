"""A stream's position, as a checkpoint stores it. It says where rows lie, and holds none. docs/formats.md has it."""

from typing import Annotated, Any

import msgspec
from msgspec import Struct

from fstep.data.read.rows import Count, damaged_position
from fstep.data.store.report import Report
from fstep.validation.errors import check_format

FORMAT = 1
KEY = "stream"
"""Its name in a state's `extra`."""


class Lane(Struct, frozen=True):
    """A shard that is being read."""

    shard: Count
    size: Annotated[int, msgspec.Meta(gt=0, le=2**62)]
    """Its bytes when it was opened, which set its share of each buffer."""
    mark: list[Count | Annotated[str, msgspec.Meta(pattern=r"^\w+$")] | bool | None] | None = None


class Start(Struct, frozen=True):
    """Where a buffer's rows begin."""

    epoch: Count = 0
    number: Count = 0
    """The epoch's buffers before it."""
    opened: Count = 0
    """The shards that the epoch has begun."""
    lanes: tuple[Lane, ...] = ()
    finished: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0
    """A hash of the shards that have been read to their end."""


class Spot(Struct, frozen=True):
    """The chunk that a feed is in, and how many of its examples are taken."""

    start: Start
    digest: str
    """Of the buffer's rows."""
    chunk: Count
    taken: Count = 0


class Position(Struct, kw_only=True):
    format: int = FORMAT
    spots: list[Spot | None]
    drawn: list[Count]
    """The examples from each feed: in this epoch, or with weights since the start."""
    reports: list[Report]
    """For each corpus, what became of its rows so far."""
    terminators: list[Count] = []
    chat_template: str | None = None
    """The template to export, once a row's tools had to be written as text."""

    def fits(self, feeds: list[int], corpora: list[int]) -> bool:
        """Whether it names only what a stream has whose feeds and corpora have so many shards."""
        if (len(self.spots), len(self.drawn), len(self.reports)) != (len(feeds), len(feeds), len(corpora)):
            return False
        return all(
            lane.shard < shards
            for spot, shards in zip(self.spots, feeds, strict=True)
            if spot
            for lane in spot.start.lanes
        ) and all(
            tally.first and all(0 <= change.source < shards for change in tally.first)
            for report, shards in zip(self.reports, corpora, strict=True)
            for tally in report.tallies.values()
        )


def from_stored(stored: Any) -> Position:
    check_format(stored, FORMAT, "The stream's position in the checkpoint")
    try:
        return msgspec.convert(stored, Position)
    except ValueError as error:
        raise damaged_position(error) from None
