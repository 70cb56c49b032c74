"""What a run asks of its data: the examples at a place, and the place after them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from attrs import frozen

from fstep.core.cursor import Cursor
from fstep.data.store.dataset import Dataset
from fstep.data.windows.order import Order
from fstep.data.windows.window import Window


class Place(NamedTuple):
    cursor: Cursor = Cursor()
    position: Any = None
    """What a stream needs beside the cursor, as plain values. It is None at the start, and for stored data."""


class Team(NamedTuple):
    """The ranks that read the same windows, and may share the work."""

    rank: int = 0
    size: int = 1
    all_gather: Callable[[bytes], list[bytes]] = lambda own: [own]


ALONE = Team()
Read = Callable[[Place], tuple[Window, Place]]
"""Its result depends only on the place. Every rank of the team must ask for the same places, in the same order."""


class Windows(Protocol):
    @property
    def fingerprint(self) -> str:
        """What a resume may not change."""

    def reading(self, team: Team = ALONE) -> AbstractContextManager[Read]: ...

    def epochs(self, cursor: Cursor) -> float:
        """How many lie before the cursor."""


@frozen(eq=False)
class StoredWindows:
    """The case with no position."""

    dataset: Dataset
    order: Order

    @property
    def fingerprint(self) -> str:
        return self.dataset.fingerprint

    def reading(self, team: Team = ALONE) -> AbstractContextManager[Read]:
        return nullcontext(self.read)

    def read(self, place: Place) -> tuple[Window, Place]:
        indices, following = self.order.indices(place.cursor)
        return Window(self.dataset, indices), Place(following)

    def epochs(self, cursor: Cursor) -> float:
        return cursor.epoch + cursor.window / self.order.steps_per_epoch
