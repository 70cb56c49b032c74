"""The account of a corpus: how many rows were read, cut, dropped and skipped, and why."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from fstep.errors import printable

ACTIONS = ("cut", "dropped", "skipped")
_PLACES_SHOWN = 3
_FORMS_SHOWN = 12
_MOST_NAMES = 200
_OTHER_NAMES = "further keys"


class Change(NamedTuple):
    """Something that happened to one row. The file is a number, since the same bytes may later have another name."""

    action: str
    """One of ACTIONS, or "note" or "warning" for a row that is trained whole."""
    reason: str
    source: int
    place: str


class Tally(Struct):
    count: int = 0
    first: list[Change] = []


class Report(Struct):
    rows: int = 0
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    forms: list[str] = []
    carried: dict[str, int] = {}
    """How many rows have each field that their form does not read."""
    unused: dict[str, int] = {}
    """The same for the keys inside a row."""
    tallies: dict[str, Tally] = {}

    def add(self, change: Change, *alike: Change, count: int = 1) -> None:
        name = f"{change.action}: {change.reason}"
        if change.action == "warning" and name not in self.tallies and len(self.tallies) >= _MOST_NAMES:
            return  # a warning may name a key, and rows whose keys are all different must not fill the memory
        tally = self.tallies.setdefault(name, Tally())
        tally.count += count
        tally.first += [change, *alike][: _PLACES_SHOWN - len(tally.first)]

    def saw(self, form: str, carried: Sequence[str], unused: Sequence[str]) -> None:
        if form and form not in self.forms and len(self.forms) < _FORMS_SHOWN:
            self.forms.append(form)
        _count(self.carried, carried)
        _count(self.unused, unused)

    def merge(self, later: "Report") -> None:
        """Add the account of rows that follow these."""
        self.rows += later.rows
        self.examples += later.examples
        self.tokens += later.tokens
        self.targets += later.targets
        for form in later.forms:
            self.saw(form, (), ())
        for counts, more in (self.carried, later.carried), (self.unused, later.unused):
            for name, count in more.items():
                _count(counts, [name], count)
        for tally in later.tallies.values():
            self.add(*tally.first, count=tally.count)

    def count(self, action: str) -> int:
        return sum(tally.count for tally in self.tallies.values() if tally.first[0].action == action)

    def describe(self, name: str, sources: Sequence[str]) -> str:
        changes = ", ".join(f"{self.count(action):,} {action}" for action in ACTIONS)
        lines = [
            f"{name}: {counted(self.rows, 'row')} read, {changes}; "
            f"{counted(self.examples, 'example')}, {counted(self.tokens, 'token')}, {counted(self.targets, 'target')}"
        ]
        if self.forms:
            lines.append(f"  read from: {' | '.join(self.forms)}")
        for title, counts in ("carried along, not trained", self.carried), ("not used", self.unused):
            if counts:
                lines.append(f"  {title}: " + ", ".join(f"{key} ({counted(n, 'row')})" for key, n in counts.items()))
        for _, tally in sorted(self.tallies.items()):
            action, reason, *_ = tally.first[0]
            places = [sources[change.source] + change.place for change in tally.first]
            more = ", ..." if tally.count > len(places) else ""
            label = f"{tally.count:,} {action}" if action in ACTIONS else f"{action} on {tally.count:,}"
            lines.append(f"  {label}: {reason} ({', '.join(places)}{more})")
        return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def _count(counts: dict[str, int], names: Sequence[str], rows: int = 1) -> None:
    for name in names:
        name = name if name in counts or len(counts) < _MOST_NAMES else _OTHER_NAMES
        counts[name] = counts.get(name, 0) + rows


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
