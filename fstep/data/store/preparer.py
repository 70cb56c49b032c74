"""Raw rows to records, and an account of each row. Stored and streamed data both come through here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from fstep.data.config import DataConfig, Kind
from fstep.data.encode import picture_rows
from fstep.data.encode.encoder import Encoder, Outcome
from fstep.data.encode.notes import Caution, Unused
from fstep.data.encode.row_forms import Forms, Parsed
from fstep.data.encode.spellings.weights import looks_like_weight
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import TOOLS_AS_TEXT
from fstep.data.pictures.processor import Processor
from fstep.data.read.rows import Remark, Row, RowError
from fstep.data.read.sources import Input
from fstep.data.store.picture_files import PictureReader, Stamp
from fstep.data.store.records import PackedExample, pack, pack_fields
from fstep.validation.quoting import printable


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
        self._forms = Forms(kinds, corpus.columns, config.chat, corpus.conventions)
        self._tokenizer, self._config = tokenizer, config
        self._encoder: Encoder | None = None
        names = names or [source.name for source in corpus.sources]
        self._pictures = PictureReader(names) if Processor.of(tokenizer) else None

    @property
    def kind(self) -> Kind | None:
        return self._encoder.kind if self._encoder else None

    @property
    def is_divisible(self) -> bool:
        """Whether `finish` may now take batches in any order. Under conventions 1, a row can depend on earlier ones."""
        return self.kind is not None and self._forms.respells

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
