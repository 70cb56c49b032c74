"""One pass over a corpus: read its rows, prepare them in batches on every core, and store the examples.

A `Preparer` turns rows into records, and a `Ledger` adds up what became of them. Streams use those two as well.
"""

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
from fstep.data.encode import pictures
from fstep.data.encode.content import Caution, Unused
from fstep.data.encode.encoder import Encoder, Outcome
from fstep.data.encode.row_forms import Forms, Parsed
from fstep.data.encode.spellings import looks_like_weight
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import TOOLS_AS_TEXT
from fstep.data.processor import Processor
from fstep.data.read.columns import Unfit, is_conversation
from fstep.data.read.json_rows import parsed
from fstep.data.read.rows import OnProgress, Remark, Row, RowError, Undecodable
from fstep.data.read.shards import RawCorpus
from fstep.data.records import Change, PackedExample, PictureReader, RecordWriter, Report, Stamp, pack, pack_fields
from fstep.errors import InputError, printable
from fstep.lazy import collector_paused
from fstep.user_code import load_function

BATCH_ROWS = 500
BATCH_BYTES = 2**19
SERIAL_BATCHES = 4
"""A corpus of no more batches than these is done before workers would have started."""
MOST_WORKERS = 12
"""One process reads and writes for all of them, and cannot keep more busy."""
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"

T = TypeVar("T")
R = TypeVar("R")

_worker_function: Callable[[Any], Any]


def prepare(
    corpus: RawCorpus, config: DataConfig, key: str, preparer: "Preparer", read: "ReadEntries", folder: Path
) -> None:
    """Tokenize a corpus, whose entries `read` gives, and write its cache entry into `folder`."""
    ledger = Ledger([source.name for source in corpus.sources], config)
    bar, progress = progress_bar(f"Tokenizing {corpus.name}")
    entries = read(progress)
    finished = _finish_batches(preparer, batches(entries, stop_at_error=config.bad_rows == "error"))
    # A batch's many small lists would make automatic collection a fifth of the time.
    with RecordWriter(folder) as writer, bar, collector_paused(), contextlib.closing(finished):
        for batch in finished:
            for row in batch:
                ledger.add(row)
                writer.add(row.records, row.source, row.place)
                if row.changes or row.stamps:
                    writer.log(row.changes, row.stamps)
            bar.set_postfix_str(f"{ledger.report.rows:,} rows", refresh=False)
            gc.collect(0)
        ledger.check(corpus.name, key)
        assert preparer.kind
        writer.finish(preparer.kind, ledger.terminators, ledger.chat_template, ledger.report)


def progress_bar(title: str) -> tuple["tqdm[Any]", OnProgress]:
    pace = 0.1 if sys.stderr.isatty() else 30  # a log gets a line now and then
    bar = tqdm(total=1, bar_format=_BAR, desc=title, delay=max(pace, 1), mininterval=pace, leave=False)
    return bar, lambda fraction: bar.update(max(fraction - bar.n, 0))


def rows_of(corpus: RawCorpus, progress: OnProgress = lambda _: None) -> Iterator[tuple[int, Row]]:
    """Each row of a corpus, with the number of its source."""
    count = len(corpus.sources)
    for number, source in enumerate(corpus.sources):
        for row in source.rows(lambda fraction: progress((number + fraction) / count)):  # noqa: B023 - used at once
            yield number, row


def batches(entries: Iterable["Entry"], stop_at_error: bool) -> Iterator[list["Entry"]]:
    """Group entries into batches of BATCH_ROWS, or of BATCH_BYTES if they are long."""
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
            batch = []
            size = 0
    if batch:
        yield batch


def _finish_batches(preparer: "Preparer", work: Iterator[list["Entry"]]) -> Generator[list["Prepared"], None, None]:
    """Finish the first batches here, which settles the kind and tries the template. Workers inherit both."""

    def finish(batch: list[Entry]) -> list[Prepared]:
        gc.collect(0)  # a worker, too, collects by hand
        return preparer.finish(batch)

    for count, batch in enumerate(work, 1):
        yield finish(batch)
        if count >= SERIAL_BATCHES and preparer.kind:
            break
    yield from map_on_cores(finish, work)


class Entry(NamedTuple):
    """A row of a source, after the row function."""

    source: int
    place: str
    value: list[Any] | RowError | Remark


ReadEntries = Callable[[OnProgress], Iterator[Entry]]


class Prepared(Struct):
    """All that became of one row of a source."""

    source: int
    place: str
    is_row: bool = True
    records: list[PackedExample] = []
    changes: list[Change] = []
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
    """The tokens that have ended a trained turn, in all rows so far."""
    chat_template: str | None = None
    """The template, where it had to be extended to write the row's tools."""
    stamps: list[Stamp] = []
    """The stamps of the picture files that it names."""

    def log(self, action: str, reason: str) -> None:
        self.changes.append(Change(action, reason, self.source, self.place))

    def reject(self, error: RowError) -> None:
        self.error = self.error or error
        self.log("dropped", printable(error.reason))


class Preparer:
    """Turns a corpus's rows into records. The first row that fits settles their kind."""

    def __init__(
        self, corpus: RawCorpus, tokenizer: Any, config: DataConfig, kinds: Sequence[Kind], names: Sequence[str] = ()
    ) -> None:
        """Load the row function. `names` are those of the rows' sources, if not the corpus's own."""
        self._function = load_function(corpus.function, "data.function") if corpus.function else None
        self._forms = Forms(kinds, corpus.columns, config.chat)
        self._tokenizer = tokenizer
        self._config = config
        self._encoder: Encoder | None = None
        names = names or [source.name for source in corpus.sources]
        self._pictures = PictureReader(names, corpus.picture_root) if Processor.of(tokenizer) else None

    @property
    def kind(self) -> Kind | None:
        """The rows' kind. Once it is settled, `finish` may take batches in any order."""
        return self._encoder.kind if self._encoder else None

    def prepare(self, rows: Iterable[tuple[int, Row]]) -> list[Prepared]:
        """One result for each row, which comes with the number of its source. A bad row raises nothing."""
        return self.finish(list(self.rewritten(rows)))

    def rewritten(self, rows: Iterable[tuple[int, Row]]) -> Iterator[Entry]:
        """The first half of `prepare`: the row function, which may keep state, and so sees every row in order."""
        for source, row in rows:
            place, value = parsed(row)
            if not isinstance(value, (RowError, Remark)):
                value = _apply_function(self._function, value) if self._function else [_named(value)]
            yield Entry(source, place, value)

    def finish(self, entries: Sequence[Entry]) -> list[Prepared]:
        """The second half of `prepare`: parse, tokenize and pack. Any process may do it."""
        results = [Prepared(entry.source, entry.place) for entry in entries]
        rows = [
            (result, row) for entry, result in zip(entries, results, strict=True) for row in self.parse(entry, result)
        ]
        if not rows:
            return results
        encoder = self._encoder = self._encoder or Encoder(Tokenizer(self._tokenizer), self._config, *self._forms.kinds)
        encoder.forget()
        outcomes = encoder.encode([row.content for _, row in rows])
        terminators = frozenset(encoder.terminators)
        for (result, row), outcome in zip(rows, outcomes, strict=True):
            result.terminators = terminators
            try:
                _add_outcome(result, row, outcome, encoder)
            except RowError as error:
                result.reject(error)
        return results

    def parse(self, entry: Entry, result: Prepared) -> list[Parsed]:
        """Parse an entry's rows. If there are none, `result` is told why."""
        if isinstance(entry.value, Remark):
            result.is_row = False
            result.log("note", str(entry.value))
        elif isinstance(entry.value, RowError):
            result.reject(entry.value)
        elif not entry.value:
            result.log("dropped", "data.function left it out")
        else:
            try:
                if self._pictures:
                    read = partial(self._pictures.read, entry.source, result.stamps)
                    return [pictures.parse(self._forms, row, read) for row in entry.value]
                return [self._forms.parse(row) for row in entry.value]
            except RowError as error:
                result.reject(error)
        return []


def _apply_function(function: Callable[[Any], Any], row: Any) -> list[Any] | RowError:
    try:
        result = function(dict(row) if isinstance(row, dict) else row)  # a copy: the caller's rows stay as they are
        if result is None:
            return []
        is_several = isinstance(result, (list, Iterator)) and not is_conversation(result)
        return list(map(_named, result if is_several else [result]))
    except Exception as cause:
        error = RowError(f"data.function raised {type(cause).__name__}", str(cause))
        error.__cause__ = cause
        return error


def _named(row: Any) -> Any:
    """The row, with a field for its messages if it is a bare list of them."""
    return {"messages": list(row)} if is_conversation(row) else row


def _add_outcome(result: Prepared, row: Parsed, outcome: Outcome, encoder: Encoder) -> None:
    fields = pack_fields(row.fields)
    if outcome.error:
        raise outcome.error
    for sequences in outcome.examples:
        kept = row.per_token and sequences[0].kept
        result.records.append(pack(sequences, pack_fields(row.fields_of(kept)) if kept else fields))
    result.form = row.form
    result.carried = _union(result.carried, row.carried)
    if outcome.change:
        result.log(*outcome.change)
        result.length = outcome.length if outcome.length > encoder.limit else result.length
    if outcome.examples and (outcome.notes or row.notes):
        notes = outcome.notes | row.notes
        unused = sorted(note for note in notes if isinstance(note, Unused))
        result.unused = _union(result.unused, tuple(map(str, unused)))
        advice = 'to keep a text out of the loss, give it "weight": 0'
        notes |= {Caution(f"{note} is not read; {advice}") for note in unused if looks_like_weight(note.key)}
        for note in sorted(notes):
            if not isinstance(note, Unused):
                result.log("warning" if isinstance(note, Caution) else "note", str(note))
        if TOOLS_AS_TEXT in outcome.notes:
            result.chat_template = encoder.template.for_tools.text


def _union(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first + second)) if first else second


class NothingLeft(InputError):
    """No row of a corpus gave an example."""


class Ledger:
    """Adds up what became of a corpus's rows, and stops at a bad one unless those are to be dropped."""

    def __init__(self, sources: Sequence[str], config: DataConfig) -> None:
        self.report = Report()
        self.terminators: set[int] = set()
        self.chat_template: str | None = None
        """The template to export, where it had to be extended to write tools."""
        self._sources = sources
        self._drop_bad_rows = config.bad_rows == "drop"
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
        report.add_form(row.form, row.carried, row.unused)
        for change in row.changes:
            report.add(change)
        if row.length:
            self._shortest_over = min(self._shortest_over or row.length, row.length)
        self.terminators |= row.terminators
        self.chat_template = self.chat_template or row.chat_template

    def _reject(self, row: Prepared, error: RowError) -> None:
        message = f"{self._sources[row.source]}{row.place}: {error}"
        message += "" if message.endswith("?") else "."
        if not self._drop_bad_rows:
            is_whole_file = isinstance(error, Undecodable) or (isinstance(error, Unfit) and not self.report.examples)
            if not is_whole_file:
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
        raise NothingLeft(f"{key}: nothing is left to train on.\n{self.report.describe(name, self._sources)}\n{advice}")


def map_on_cores(function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """`map` on every core, for work that is pure Python.

    What a worker does not deliver is done in this process, so the results and the errors are those of plain `map`.
    The workers are forked. A spawned one would spend seconds on imports, run again a script that has no main guard, and
    find nothing that a notebook has defined.
    """
    count = worker_count()
    if count < 2:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (function,))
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


def worker_count() -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:  # where a fork is unsafe or refused
        return 1
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def _submit(pool: ProcessPoolExecutor, item: object) -> Future[Any] | None:
    """Give an item to the pool, unless it cannot be pickled or the pool has lost a worker."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        # Python warns of a fork beside threads, whose locks the child may need. These children only compute.
        warnings.simplefilter("ignore", DeprecationWarning)
        return pool.submit(_work, pickle.dumps(item))
    return None


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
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
    """Exit when the parent does. The orphan of a killed parent would wait for ever, and hold the cache's lock."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _work(item: bytes) -> Any:
    return _worker_function(pickle.loads(item))
