"""What a row function returns for a whole corpus: a hash, which keys the cache, and the rows, in case they are new.

The function is called once for each row, since it may keep state, take long or cost money.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO

from fstep.core import rng
from fstep.data.cache import cache_folder, must_write
from fstep.data.prepare import Entry, Prepared, Preparer, progress_bar, rows_of
from fstep.data.read.rows import OnProgress, RowError, tracked
from fstep.data.read.shards import RawCorpus, bytes_of

_BYTES_IN_MEMORY = 2**26
_TRIED_ROWS = 20
"""So many rows are parsed at once, so that a function that returns the wrong fields is not called on all the rest."""


class Returned:
    """The entries that a preparer's row function made, kept in a file."""

    def __init__(self, preparer: Preparer, file: IO[bytes]) -> None:
        self.preparer = preparer
        self._file = file
        self._hash = hashlib.sha256()
        self._count = 0
        self._held: dict[int, Entry] = {}

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def add(self, entry: Entry, hold: bool = False) -> None:
        """Add an entry. `hold` keeps it in memory, as one that cannot be pickled is."""
        value = entry.value
        self._hash.update(bytes_of((entry.source, entry.place, value if isinstance(value, list) else repr(value))))
        try:
            pickled = b"" if hold else pickle.dumps(tuple(entry))
        except Exception:  # a row made in Python can hold anything
            pickled = b""
        if not pickled:
            self._held[self._count] = entry
        self._file.write(pickled)
        self._count += 1

    def read(self, progress: OnProgress) -> Iterator[Entry]:
        self._file.seek(0)
        entries = (self._held.get(number) or Entry(*pickle.load(self._file)) for number in range(self._count))
        return tracked(entries, lambda number: number / self._count, progress)


@contextmanager
def call_on_all(corpus: RawCorpus, new_preparer: Callable[[], Preparer], stop_at_error: bool) -> Iterator[Returned]:
    """Load the row function, and call it on a corpus's rows in order. `stop_at_error` ends that at a bad row."""
    bar, progress = progress_bar(f"Calling data.function on {corpus.name}")
    with SpooledTemporaryFile(_BYTES_IN_MEMORY, dir=str(cache_folder())) as file:
        # Seeded, so that a function that draws returns the same again.
        with bar, must_write(), corpus.unchanged(), rng.seeded(rng.Key(0)):
            cache_folder().mkdir(parents=True, exist_ok=True)
            preparer = new_preparer()
            returned = Returned(preparer, file)
            for number, entry in enumerate(preparer.rewritten(rows_of(corpus, progress))):
                if stop_at_error and (error := _error_of(entry, preparer, parse=number < _TRIED_ROWS)):
                    returned.add(entry._replace(value=error), hold=True)  # pickling would lose the error's cause
                    break
                returned.add(entry)
        yield returned


def _error_of(entry: Entry, preparer: Preparer, parse: bool) -> RowError | None:
    if not parse:
        return entry.value if isinstance(entry.value, RowError) else None
    result = Prepared(entry.source, entry.place)
    preparer.parse(entry, result)
    return result.error
