"""Streams on the simulated device. A copy to or from the host on a side stream is put off until something waits for it,
so a missing wait shows as NaN. All other work is done at once.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tests.simulator.trace import NOW, synced


class Stream:
    def __init__(self, *_: object) -> None:
        self.waiting: list[Callable[[], Any]] = []
        self._done = 0

    def record_event(self) -> "Event":
        return Event(self, self._done + len(self.waiting))

    def wait_event(self, event: "Event") -> None:
        event.stream.run_to(event.copies)

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def run_to(self, copies: int) -> None:
        while self._done < copies:
            self._done += 1
            self.waiting.pop(0)()


class Event(NamedTuple):
    stream: Stream
    copies: int

    def synchronize(self) -> None:
        synced("an event")
        self.stream.run_to(self.copies)


MAIN = Stream()


@contextmanager
def on(stream: Stream) -> Iterator[None]:
    before, NOW.stream = NOW.stream, stream
    try:
        yield
    finally:
        NOW.stream = before
