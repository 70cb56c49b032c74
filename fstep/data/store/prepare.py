"""One pass over a corpus: read, parse and encode its rows in batches, and store the examples."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from tqdm import tqdm

from fstep.data.config import DataConfig, Kind
from fstep.data.encode.encoder import Encoder, Outcome, count_targets
from fstep.data.encode.row_forms import Chat, Content, Forms, Ids, Parsed
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import TOOLS_AS_TEXT
from fstep.data.read.columns import Unfit
from fstep.data.read.rows import OnProgress, Remark, RowError, printable
from fstep.data.read.sources import Input
from fstep.data.store.records import RecordWriter, pack_fields
from fstep.data.store.report import Change, Report
from fstep.validation.errors import InputError

BATCH_ROWS = 1000
BATCH_CHARACTERS = 2**19
_BAR = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


class Entry(Struct):
    source: int
    place: str
    value: Parsed | RowError | Remark | None
    """None where the row function left the row out."""
    extra: bool = False
    """Whether the row function made it beside another of the same row."""


def entries(corpus: Input, forms: Forms, progress: OnProgress | None = None) -> Iterator[Entry]:
    function = corpus.row_function()
    for number, source in enumerate(corpus.sources):
        of_corpus = progress and partial(_of_corpus, progress, number, len(corpus.sources))
        for place, value in source.rows(of_corpus):
            if isinstance(value, (RowError, Remark)):
                yield Entry(number, place, value)
                continue
            try:
                rows = _apply(function, value) if function else (value,)
                parsed = [forms.parse(row) for row in rows]
            except RowError as error:
                yield Entry(number, place, error)
                continue
            for index, one in enumerate(parsed or (None,)):
                yield Entry(number, place, one, index > 0)


def _of_corpus(progress: OnProgress, source: int, sources: int, fraction: float) -> None:
    progress((source + fraction) / sources)


def _apply(function: Callable[[Any], Any], row: Any) -> list[Any]:
    try:
        result = function(dict(row) if isinstance(row, dict) else row)  # a copy: the caller's rows stay as they are
        return [] if result is None else list(result) if isinstance(result, (list, Iterator)) else [result]
    except Exception as error:
        raise RowError(f"data.function raised {type(error).__name__}", str(error)) from error


def _size(content: Content) -> int:
    if isinstance(content, Ids):
        return len(content.ids)
    if isinstance(content, Chat):
        return sum([len(m["content"]) for part in (content.prompt, *content.completions) for m in part])
    return len(content.prompt or "") + sum(map(len, content.completions))


def batches(stream: Iterable[Entry], stop_at_error: bool) -> Iterator[list[Entry]]:
    batch: list[Entry] = []
    size = 0
    for entry in stream:
        batch.append(entry)
        if isinstance(entry.value, Parsed):
            size += _size(entry.value.content)
        if (
            len(batch) >= BATCH_ROWS
            or size >= BATCH_CHARACTERS
            or (stop_at_error and isinstance(entry.value, RowError))
        ):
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


def prepare(folder: Path, corpus: Input, source: Any, config: DataConfig, kinds: Sequence[Kind], key: str) -> None:
    """Write the corpus's examples into `folder`. `source` is the transformers tokenizer."""
    forms = Forms(kinds, corpus.columns, config.chat)
    names = [source.name for source in corpus.sources]
    encoder: Encoder | None = None
    pace = 0.1 if sys.stderr.isatty() else 30  # a log gets a line now and then
    bar = tqdm(
        total=1, bar_format=_BAR, desc=f"Tokenizing {corpus.name}", delay=max(pace, 1), mininterval=pace, leave=False
    )
    with RecordWriter(folder) as writer, bar, _collecting_by_hand():
        ledger = _Ledger(writer, names, config)
        stream = entries(corpus, forms, lambda fraction: bar.update(max(fraction - bar.n, 0)))
        for batch in batches(stream, config.bad_rows == "error"):
            contents = [entry.value.content for entry in batch if isinstance(entry.value, Parsed)]
            if contents and encoder is None:
                encoder = Encoder(Tokenizer(source), config, forms.kinds[0])
            ledger.record(batch, encoder.encode(contents) if encoder else [])
            bar.set_postfix_str(f"{ledger.report.rows:,} rows", refresh=False)
            gc.collect(0)
        report = ledger.report
        if encoder is None or not report.examples:
            account = report.describe(corpus.name, names)
            raise InputError(f"{key}: nothing is left to train on.\n{account}\n{ledger.advice()}")
        as_text = f"note: {TOOLS_AS_TEXT}" in report.tallies
        writer.finish(encoder.kind, encoder.terminators, encoder.template.for_tools.text if as_text else None, report)


class _Ledger:
    """Sends each row's examples to the store, and what happened to it to the report."""

    def __init__(self, writer: RecordWriter, names: list[str], config: DataConfig) -> None:
        self.writer, self.names, self.drop_bad_rows = writer, names, config.bad_rows == "drop"
        self.limit = config.max_length or sys.maxsize
        self.shortest_over = 0
        self.report = Report()
        self.first_error = ""
        self._seen: object = None

    def record(self, batch: list[Entry], outcomes: list[Outcome]) -> None:
        report, remaining = self.report, iter(outcomes)
        for entry in batch:
            value = entry.value
            if isinstance(value, Remark):
                self._log(entry, "note", str(value))
                continue
            report.rows += not entry.extra
            if value is None:
                self._log(entry, "dropped", "data.function left it out")
            elif isinstance(value, RowError):
                self._reject(entry, value)
            else:
                self._store(entry, value, next(remaining))

    def _store(self, entry: Entry, parsed: Parsed, outcome: Outcome) -> None:
        try:
            fields = pack_fields(parsed.fields)
        except RowError as error:
            outcome.error = error
        if outcome.error:
            self._reject(entry, outcome.error)
            return
        report = self.report
        if (seen := (parsed.form, *parsed.fields)) != self._seen:
            self._seen = seen
            report.saw(parsed.form, [name for name in parsed.fields if str(name) not in parsed.form.split(", ")])
        for sequences in outcome.examples:
            targets = sum([count_targets(sequence) for sequence in sequences])
            self.writer.add(sequences, targets, fields, entry.source, entry.place)
            report.examples += 1
            report.tokens += sum([len(sequence.ids) for sequence in sequences])
            report.targets += targets
        if outcome.change:
            if outcome.length > self.limit:
                self.shortest_over = min(self.shortest_over or outcome.length, outcome.length)
            self._log(entry, *outcome.change)
        if outcome.notes and outcome.examples:
            for note in sorted(outcome.notes):
                self._log(entry, "note", note)

    def _reject(self, entry: Entry, error: RowError) -> None:
        message = printable(f"{self.names[entry.source]}{entry.place}: {error}")
        message += "" if message.endswith("?") else "."
        if not self.drop_bad_rows:
            if self.report.examples or not isinstance(error, Unfit):
                message += ' To leave such rows out, set data.bad_rows = "drop".'
            raise InputError(message) from error.__cause__
        self.first_error = self.first_error or message
        self._log(entry, "dropped", printable(error.reason))

    def _log(self, entry: Entry, action: str, reason: str) -> None:
        change = Change(action, reason, entry.source, entry.place)
        self.report.add(change)
        self.writer.log(change)

    def advice(self) -> str:
        """The keys that would help a corpus that gave no example."""
        reasons = " ".join(self.report.tallies)
        hints = [
            (not self.report.rows, "It has no rows."),
            (self.shortest_over, f"The shortest row over the limit has {self.shortest_over:,} tokens."),
            (self.shortest_over, "Raise data.max_length, or choose another data.truncation."),
            ("no token is a target" in reasons, 'Check data.columns, or train every token with data.targets = "all".'),
            ("data.function" in reasons, "Check what data.function returns."),
            (self.first_error, f"The first bad row is {self.first_error}"),
        ]
        return " ".join(hint for applies, hint in hints if applies)
