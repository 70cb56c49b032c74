"""The right to write a folder in an object store, which has no locks.

Leases are numbered files, and the highest number counts. A job takes the next number by creating its file, which only
one can do, and rewrites that file every few seconds. A job that finds a lease watches it, and takes the next number
only if nothing changes. So no two clocks are compared.
"""

import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from fstep.errors import InputError
from fstep.storage.store import MissingError, Store

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0
_FOLDER = ".lease"
_FREE = b"free"


class LostError(InputError):
    """Another job has the lease, so this one may write no more."""


class Entry(NamedTuple):
    number: int
    content: bytes
    """The holder's id and a word that changes at each renewal, or `_FREE`."""

    @property
    def holder(self) -> str:
        return self.content.decode(errors="replace").partition(" ")[0]


def latest(store: Store) -> Entry:
    """Read the lease that counts."""
    numbers = [int(name) for name in store.list(_FOLDER) if name.isdecimal()]
    if not numbers:
        return Entry(0, _FREE)
    return Entry(max(numbers), store.read(f"{_FOLDER}/{max(numbers)}"))


class Lease:
    """Takes the lease, or refuses if a living job has it.

    Args:
        store: The folder.
        holder: An id. A lease that has this id is taken at once, so the caller must know that its job has ended.
        on_wait: Called with the seconds that it may take to learn whether another job is alive.
    """

    def __init__(self, store: Store, holder: str, on_wait: Callable[[float], None]) -> None:
        self._store = store
        self.holder = holder
        self.earlier = self._last_of_ended_job(on_wait)
        """The lease before this one."""
        self._number = self.earlier.number + 1
        store.create(f"{_FOLDER}/{self._number}", self._content())
        if not self._is_held():
            raise self._in_use()
        store.remove(f"{_FOLDER}/{self.earlier.number}")

    def check(self) -> None:
        """Raise LostError if another job has taken over. It comes before each write."""
        if not self._is_held():
            raise LostError(
                f"output: another job has taken over {self._store.url}, or the run was removed there, so this one "
                "stops. Its steps since the last upload are not in the store."
            )

    def renew(self) -> None:
        self.check()
        self._store.write(f"{_FOLDER}/{self._number}", self._content())

    def release(self) -> None:
        """Let the next job begin at once. The file stays, so that no number is used twice."""
        self.check()
        self._store.write(f"{_FOLDER}/{self._number}", _FREE)

    def _last_of_ended_job(self, on_wait: Callable[[float], None]) -> Entry:
        first = latest(self._store)
        if first.content == _FREE or first.holder == self.holder:
            return first
        on_wait(EXPIRY_SECONDS)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
            with suppress(MissingError):  # a third job has just replaced it, which the next look shows
                now = latest(self._store)
                if now.content == _FREE:
                    return now
                if now != first:
                    raise self._in_use()
        return first

    def _is_held(self) -> bool:
        now = latest(self._store)
        return now.number == self._number and now.holder == self.holder

    def _content(self) -> bytes:
        return f"{self.holder} {uuid.uuid4().hex}".encode()

    def _in_use(self) -> InputError:
        return InputError(f"output: another run is using {self._store.url}. Wait for it, or choose a new folder.")
