"""One pass over a corpus: read its rows, prepare them in batches on every core, and store the examples."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from tqdm import tqdm

from fstep.data.config import DataConfig, Kind
from fstep.data.encode import pictures as picture_rows
from fstep.data.encode.encoder import Encoder, Outcome
from fstep.data.encode.messages import Caution, Unused
from fstep.data.encode.row_forms import Forms, Parsed
from fstep.data.encode.spellings import looks_like_weight
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import TOOLS_AS_TEXT
from fstep.data.processor import Processor
from fstep.data.read.columns import Unfit
from fstep.data.read.rows import OnProgress, Remark, Row, RowError
from fstep.data.read.shards import Input
from fstep.data.records import PackedExample, PictureReader, RecordWriter, Stamp, pack, pack_fields
from fstep.data.report import Change, Report
from fstep.errors import InputError, printable

# Raw rows to records, and an account of each row. Stored and streamed data both come through here.


class Entry(NamedTuple):
    """A row of a source, after the row function."""

    source: int
    place: str
    value: list[Any] | RowError | Remark


class Prepared(Struct):
    """All that became of one row of a source."""

    source: int
    place: str
    is_row: bool = True
    records: list[PackedExample] = []
    changes: list[tuple[str, str]] = []
    """Each is an action, as in `Change`, and its reason."""
    error: RowError | None = None
    """Why it, or the first of the rows that the row function made of it, cannot be read."""
    form: str = ""
    """The fields that it was read from."""
    carried: tuple[str, ...] = ()
    """Its other fields."""
    unused: tuple[str, ...] = ()
    """The keys inside it that nothing reads."""
    length: int = 0
    """Its longest sequence, where that is over the limit."""
    terminators: frozenset[int] = frozenset()
    """Those that the preparer has met so far."""
    chat_template: str | None = None
    """The template, where it had to be extended to write the row's tools."""
    stamps: list[Stamp] = []
    """Those of the picture files that it names."""

    def reject(self, error: RowError) -> None:
        self.error = self.error or error
        self.changes.append(("dropped", printable(error.reason)))


class Preparer:
    """Prepares one corpus's rows. The first row that fits settles their kind."""

    def __init__(
        self, corpus: Input, tokenizer: Any, config: DataConfig, kinds: Sequence[Kind], names: Sequence[str] = ()
    ) -> None:
        """`names` are those of the sources that rows will come from, if not the corpus's own."""
        self._function = corpus.row_function()
        self._forms = Forms(kinds, corpus.columns, config.chat)
        self._tokenizer, self._config = tokenizer, config
        self._encoder: Encoder | None = None
        names = names or [source.name for source in corpus.sources]
        self._pictures = PictureReader(names) if Processor.of(tokenizer) else None

    @property
    def kind(self) -> Kind | None:
        return self._encoder.kind if self._encoder else None

    @property
    def is_divisible(self) -> bool:
        """Whether `finish` may now take batches in any order."""
        return self.kind is not None

    def prepare(self, rows: Iterable[tuple[int, Row]]) -> list[Prepared]:
        """One result for each row, which comes with the number of its source. A bad row raises nothing."""
        return self.finish(list(self.rewritten(rows)))

    def rewritten(self, rows: Iterable[tuple[int, Row]]) -> Iterator[Entry]:
        """The first half of `prepare`: the row function, which may keep state, and so sees every row in order."""
        for source, (place, value) in rows:
            if not isinstance(value, (RowError, Remark)):
                value = _apply(self._function, value) if self._function else [value]
            yield Entry(source, place, value)

    def finish(self, entries: Sequence[Entry]) -> list[Prepared]:
        """The second half, which any process may do."""
        results = [Prepared(entry.source, entry.place) for entry in entries]
        rows = [
            (result, row) for entry, result in zip(entries, results, strict=True) for row in self.parse(entry, result)
        ]
        if not rows:
            return results
        encoder = self._encoder = self._encoder or Encoder(Tokenizer(self._tokenizer), self._config, *self._forms.kinds)
        if self.is_divisible:
            encoder.forget()
        outcomes = encoder.encode([row.content for _, row in rows])
        terminators = frozenset(encoder.terminators)
        for (result, row), outcome in zip(rows, outcomes, strict=True):
            result.terminators = terminators
            try:
                _add(result, row, outcome, encoder)
            except RowError as error:
                result.reject(error)
        return results

    def parse(self, entry: Entry, result: Prepared) -> list[Parsed]:
        """The entry's rows, or else none, and then `result` says why."""
        if isinstance(entry.value, Remark):
            result.is_row = False
            result.changes.append(("note", str(entry.value)))
        elif isinstance(entry.value, RowError):
            result.reject(entry.value)
        elif not entry.value:
            result.changes.append(("dropped", "data.function left it out"))
        else:
            try:
                if self._pictures:
                    read = partial(self._pictures, entry.source, result.stamps)
                    return [picture_rows.parse(self._forms, row, read) for row in entry.value]
                return [self._forms.parse(row) for row in entry.value]
            except RowError as error:
                result.reject(error)
        return []


def _apply(function: Callable[[Any], Any], row: Any) -> list[Any] | RowError:
    try:
        result = function(dict(row) if isinstance(row, dict) else row)  # a copy: the caller's rows stay as they are
        return [] if result is None else list(result) if isinstance(result, (list, Iterator)) else [result]
    except Exception as cause:
        error = RowError(f"data.function raised {type(cause).__name__}", str(cause))
        error.__cause__ = cause
        return error


def _add(result: Prepared, row: Parsed, outcome: Outcome, encoder: Encoder) -> None:
    fields = pack_fields(row.fields)
    if outcome.error:
        raise outcome.error
    for sequences in outcome.examples:
        own = fields
        if row.per_token and (kept := sequences[0].kept):
            own = pack_fields(row.fields_of(kept))
        result.records.append(pack(sequences, own))
    result.form, result.carried = row.form, _union(result.carried, row.carried)
    if outcome.change:
        result.changes.append(outcome.change)
        result.length = outcome.length if outcome.length > encoder.limit else result.length
    if outcome.examples and (outcome.notes or row.notes):
        notes = outcome.notes | row.notes
        keys = [note for note in notes if isinstance(note, Unused) and looks_like_weight(note.key)]
        notes |= {Caution(f'{key} is not read; to keep a text out of the loss, give it "weight": 0') for key in keys}
        result.unused = _union(result.unused, tuple([str(note) for note in sorted(notes) if isinstance(note, Unused)]))
        result.changes += [
            ("warning" if isinstance(note, Caution) else "note", str(note))
            for note in sorted(notes)
            if not isinstance(note, Unused)
        ]
        if TOOLS_AS_TEXT in outcome.notes:
            result.chat_template = encoder.template.for_tools.text


def _union(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first + second)) if first else second


# `map` on every core, for work that is pure Python.
#
# The workers are forked. A spawned one would spend seconds on imports, run again a script that has no main guard, and
# find nothing that a notebook has defined.


MOST_WORKERS = 12
"""One process reads and writes for all of them, and cannot keep more busy."""

T = TypeVar("T")
R = TypeVar("R")

_function: Callable[[Any], Any]


def worker_count() -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:  # where a fork is unsafe or refused
        return 1
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def map_on_cores(function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """`function` of each item, in order.

    What a worker does not deliver is done in this process, so the results and the errors are those of plain `map`.
    """
    if (count := worker_count()) < 2:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (function,))
    pending: deque[tuple[T, Future[R] | None]] = deque()

    def oldest() -> R:
        item, future = pending.popleft()
        return future.result() if future and not future.exception() else function(item)

    try:
        while True:
            try:
                item = next(items)
            except Exception as error:  # the end, or a fault that must not overtake those of earlier items
                while pending:
                    yield oldest()
                if isinstance(error, StopIteration):
                    return
                raise
            pending.append((item, _submit(pool, item)))
            if len(pending) > 2 * count:
                yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def _submit(pool: ProcessPoolExecutor, item: object) -> Future[Any] | None:
    """None where the item cannot be pickled, or the pool has lost a worker."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        # Python warns of a fork beside threads, whose locks the child may need. These children only compute.
        warnings.simplefilter("ignore", DeprecationWarning)
        return pool.submit(_call, pickle.dumps(item))
    return None


def _begin(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # the parent's garbage may hold memory on a GPU, which a child must not free
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # a processor may use it, and the parent's threads are not here
        torch.set_num_threads(1)
    # Ctrl-C and a scheduler signal the whole group, and the parent decides what follows.
    for number in signal.SIGINT, signal.SIGHUP, signal.SIGUSR1:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The orphan of a killed parent would wait for ever, and hold the cache's lock."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: bytes) -> Any:
    return _function(pickle.loads(item))


# Adds up what became of a corpus's rows, and stops at a bad one unless those are to be dropped.


class NothingLeft(InputError):
    """No row of a corpus gave an example."""


class Ledger:
    def __init__(self, names: Sequence[str], config: DataConfig) -> None:
        """`names` are those of the corpus's sources."""
        self.report = Report()
        self.terminators: set[int] = set()
        self.chat_template: str | None = None
        """The template to export, where it had to be extended to write tools."""
        self._names, self._drop_bad_rows = names, config.bad_rows == "drop"
        self._shortest_over = 0
        self._first_error = ""

    def add(self, row: Prepared) -> None:
        if row.error:
            self._reject(row, row.error)
        report = self.report
        report.rows += row.is_row
        for record in row.records:
            report.examples += 1
            report.tokens += sum(record.lengths)
            report.targets += record.targets
        report.saw(row.form, row.carried, row.unused)
        for action, reason in row.changes:
            report.add(Change(action, reason, row.source, row.place))
        if row.length:
            self._shortest_over = min(self._shortest_over or row.length, row.length)
        self.terminators |= row.terminators
        self.chat_template = self.chat_template or row.chat_template

    def _reject(self, row: Prepared, error: RowError) -> None:
        message = printable(f"{self._names[row.source]}{row.place}: {error}")
        message += "" if message.endswith("?") else "."
        if not self._drop_bad_rows:
            if self.report.examples or not isinstance(error, Unfit):
                message += ' To leave such rows out, set data.bad_rows = "drop".'
            raise InputError(message) from error.__cause__
        self._first_error = self._first_error or message

    def check(self, name: str, key: str) -> None:
        """Refuse a corpus that has given no example, with the keys that would help."""
        if self.report.examples:
            return
        reasons = " ".join(tally for tally in self.report.tallies if not tally.startswith("warning"))
        hints = [
            (not self.report.rows, "It has no rows."),
            (self._shortest_over, f"The shortest row over the limit has {self._shortest_over:,} tokens."),
            (self._shortest_over, "Raise data.max_length, or choose another data.truncation."),
            ("no token is a target" in reasons, 'Check data.columns, or train every token with data.targets = "all".'),
            ("data.function" in reasons, "Check what data.function returns."),
            (self._first_error, f"The first bad row is {self._first_error}"),
        ]
        advice = " ".join(hint for applies, hint in hints if applies)
        raise NothingLeft(f"{key}: nothing is left to train on.\n{self.report.describe(name, self._names)}\n{advice}")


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
