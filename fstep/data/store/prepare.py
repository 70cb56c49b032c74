"""One pass over a corpus: read its rows, prepare them in batches on every core, and store the examples."""

import contextlib
import gc
import pickle
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fstep.data.config import DataConfig, Kind
from fstep.data.read.rows import OnProgress, Row, RowError
from fstep.data.read.sources import Input
from fstep.data.store.ledger import Ledger
from fstep.data.store.preparer import Entry, Prepared, Preparer
from fstep.data.store.records import RecordWriter
from fstep.data.store.report import Change
from fstep.data.store.workers import map_on_cores

BATCH_ROWS = 500
BATCH_BYTES = 2**19
SERIAL_BATCHES = 4
"""A corpus of no more batches than these is done before workers would have started."""
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


def rows_of(corpus: Input, progress: OnProgress | None = None) -> Iterator[tuple[int, Row]]:
    """Each row, with the number of its source."""
    for number, source in enumerate(corpus.sources):
        for row in source.rows(progress and partial(_of_corpus, progress, number, len(corpus.sources))):
            yield number, row


def _of_corpus(progress: OnProgress, source: int, sources: int, fraction: float) -> None:
    progress((source + fraction) / sources)


def batches(entries: Iterable[Entry], stop_at_error: bool) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in entries:
        batch.append(entry)
        if stop_at_error and isinstance(entry.value, RowError):
            break
        try:  # noqa: SIM105 - a context manager would cost as much as the pickling
            size += len(pickle.dumps(entry.value))
        except Exception:  # a row made in Python can hold anything
            pass
        if len(batch) >= BATCH_ROWS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@contextlib.contextmanager
def _collecting_by_hand() -> Iterator[None]:
    """A batch's many small lists would set off full collections of all that is imported: a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _finished(preparer: Preparer, work: Iterator[list[Entry]]) -> Generator[list[Prepared], None, None]:
    """The first batches settle the rows' kind and try the template. Workers inherit both."""

    def finish(batch: list[Entry]) -> list[Prepared]:
        gc.collect(0)  # a worker, too, collects by hand
        return preparer.finish(batch)

    for count, batch in enumerate(work, 1):
        yield finish(batch)
        if count >= SERIAL_BATCHES and preparer.is_divisible:
            break
    yield from map_on_cores(finish, work)


def prepare(folder: Path, corpus: Input, source: Any, config: DataConfig, kinds: Sequence[Kind], key: str) -> None:
    """Write the corpus's examples into `folder`. `source` is the transformers tokenizer."""
    preparer = Preparer(corpus, source, config, kinds)
    ledger = Ledger([source.name for source in corpus.sources], config)
    pace = 0.1 if sys.stderr.isatty() else 30  # a log gets a line now and then
    bar = tqdm(
        total=1, bar_format=_BAR, desc=f"Tokenizing {corpus.name}", delay=max(pace, 1), mininterval=pace, leave=False
    )
    entries = preparer.rewritten(rows_of(corpus, lambda fraction: bar.update(max(fraction - bar.n, 0))))
    finished = _finished(preparer, batches(entries, config.bad_rows == "error"))
    with RecordWriter(folder) as writer, bar, _collecting_by_hand(), contextlib.closing(finished):
        for results in finished:
            for row in results:
                ledger.add(row)
                writer.add(row.records, row.source, row.place)
                for stamp in row.stamps:
                    writer.stamp(stamp)
                for action, reason in row.changes:
                    if action != "warning":
                        writer.log(Change(action, reason, row.source, row.place))
            bar.set_postfix_str(f"{ledger.report.rows:,} rows", refresh=False)
            gc.collect(0)
        ledger.check(corpus.name, key)
        assert preparer.kind
        writer.finish(preparer.kind, ledger.terminators, ledger.chat_template, ledger.report)
