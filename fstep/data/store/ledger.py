"""Adds up what became of a corpus's rows, and stops at a bad one unless those are to be dropped."""

from collections.abc import Sequence

from fstep.data.config import DataConfig
from fstep.data.read.columns import Unfit
from fstep.data.read.rows import RowError
from fstep.data.store.preparer import Prepared
from fstep.data.store.report import Change, Report
from fstep.validation.errors import InputError
from fstep.validation.quoting import printable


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
