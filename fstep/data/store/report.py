"""The account of a corpus: how many rows were read, cut, dropped and skipped, and why."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from fstep.data.read.rows import printable

ACTIONS = ("cut", "dropped", "skipped")
_PLACES_SHOWN = 3
_NAMES_SHOWN = 12


class Change(NamedTuple):
    """Something that happened to one row. The file is a number, since the same bytes may later have another name."""

    action: str
    """One of ACTIONS, or "note" for a row that is trained whole."""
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
    carried: list[str] = []
    tallies: dict[str, Tally] = {}

    def add(self, change: Change) -> None:
        tally = self.tallies.setdefault(f"{change.action}: {change.reason}", Tally())
        tally.count += 1
        if len(tally.first) < _PLACES_SHOWN:
            tally.first.append(change)

    def saw(self, form: str, fields: Sequence[object]) -> None:
        for names, seen in ((self.forms, [form]), (self.carried, map(str, fields))):
            names += [name for name in seen if name not in names][: _NAMES_SHOWN - len(names)]

    def count(self, action: str) -> int:
        return sum(tally.count for tally in self.tallies.values() if tally.first[0].action == action)

    def describe(self, name: str, sources: Sequence[str]) -> str:
        changes = ", ".join(f"{self.count(action):,} {action}" for action in ACTIONS)
        lines = [
            f"{name}: {counted(self.rows, 'row')} read, {changes}; "
            f"{counted(self.examples, 'example')}, {counted(self.tokens, 'token')}, {counted(self.targets, 'target')}"
        ]
        if self.forms:
            carried = f"; carried along, not trained: {', '.join(self.carried)}" if self.carried else ""
            lines.append(f"  read from: {' | '.join(self.forms)}{carried}")
        for _, tally in sorted(self.tallies.items()):
            action, reason, *_ = tally.first[0]
            places = [sources[change.source] + change.place for change in tally.first]
            more = ", ..." if tally.count > len(places) else ""
            label = f"note on {tally.count:,}" if action == "note" else f"{tally.count:,} {action}"
            lines.append(f"  {label}: {reason} ({', '.join(places)}{more})")
        return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
