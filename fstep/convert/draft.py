"""A config in the making, with the account of what became of each of the other trainer's keys.

Reading a key does not account for it: only `put` and the notes do. So a key that no rule uses is always reported.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import msgspec

from fstep.convert.source import Source
from fstep.errors import InputError, brief

T = TypeVar("T")
Level = Literal["to do", "differs", "left out"]
_MAX_WORDS = 5_000
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a table", list: "a list"}


class LackingError(InputError):
    """The config asks for a method that fstep does not have."""


class Note(NamedTuple):
    """What the user is told of some keys. `left out` is for keys that do not change what is learned."""

    level: Level
    keys: tuple[str, ...]
    text: str


class Draft:
    """Their settings to read from, and ours to write to.

    Where a method takes `names`, spaces separate them, and a dot or an index leads into a table or a list.
    """

    def __init__(self, source: Source, gpus: int | None) -> None:
        self.source = source
        self.gpus = gpus or source.gpus
        self.aliases: dict[str, str] = {}
        """This trainer's keys for the names that the shared rules read. They go before the name itself."""
        self.defaults: dict[str, Any] = {}
        """What this trainer does where a name is left out."""
        self.ours: dict[str, Any] = {}
        self.origins: dict[str, list[str]] = {}
        """The keys that each of ours was made from."""
        self.notes: list[Note] = []
        self.updates_per_step = 1
        """How many of their steps make one of ours, which is a whole rollout."""
        self.continues_adapter = False
        self._default = f"{source.trainer}'s default"
        self._theirs = dict(_nodes(source.tree, ""))
        self._accounted: set[str] = set()

    def given(self, names: str) -> list[str]:
        """Return the keys, with these names or their aliases, that the config gives a value."""
        keys = [key for name in names.split() for key in (*self.aliases.get(name, "").split(), name)]
        return [key for key in dict.fromkeys(keys) if self._theirs.get(key) not in (None, [], {})]

    def get(self, names: str, kind: type[T]) -> T | None:
        """Return the first of these settings that is given, or else its default. Text is read as that kind."""
        keys = self.given(names)
        if not keys:
            return next((self.defaults[name] for name in names.split() if name in self.defaults), None)
        value = self._theirs[keys[0]]
        if kind is str and type(value) in (int, float):
            value = str(value)
        elif kind is not str and isinstance(value, str):
            value = _literal(value)
        with suppress(msgspec.ValidationError):
            value = msgspec.convert(value, kind, strict=False)
            if not isinstance(value, int | float) or abs(value) < 2**63:
                return value
        raise InputError(f"{keys[0]} is {brief(self._theirs[keys[0]])}, and must be {_KINDS.get(kind, 'finite')}.")

    def need(self, names: str, kind: type[T]) -> T:
        value = self.get(names, kind)
        if value is None:
            name = names.split()[0]
            raise InputError(f"it gives no {self.aliases.get(name, name).split()[0]}. Add it.")
        return value

    def count(self, names: str) -> int:
        """Return a setting that multiplies or divides, which is 1 where it is left out."""
        value = self.get(names, int)
        if value is not None and value < 1:
            raise InputError(f"{self.given(names)[0]} is {value}, and must be at least 1.")
        return value or 1

    def words(self, names: str, separator: str | None = None) -> list[str]:
        """Return a setting that is one word or a list of them."""
        keys = self.given(names)
        if keys and isinstance(self._theirs[keys[0]], list):
            return [self.need(entry, str) for entry in self.entries(keys[0])]
        text = self.get(names, str) or ""
        words = text.split(separator) if separator else [text]
        if len(words) > _MAX_WORDS:
            raise InputError(f"{keys[0]} lists over {_MAX_WORDS:,} items. Shorten it, and add the rest afterwards.")
        return [word.strip() for word in words if word.strip()]

    def numbers(self, names: str) -> list[float]:
        """Return a setting that is a list of numbers, or a text with commas between them."""
        words = self.words(names, ",")
        try:
            return [float(word) for word in words]
        except ValueError:
            raise InputError(f"{self.given(names)[0]} is {brief(words)}, and must hold numbers.") from None

    def entries(self, name: str) -> list[str]:
        """Return the key of each item of a list. Anything else is its own only item."""
        value = self._theirs.get(name)
        return [f"{name}[{index}]" for index in range(len(value))] if isinstance(value, list) else self.given(name)

    def is_on(self, names: str) -> bool:
        """Whether any of these is given, as something other than false or 0."""
        return any(_is_on(self._theirs[key]) for key in self.given(names))

    def put(self, key: str, value: Any, names: str = "") -> None:
        """Set one of our keys, which was made from theirs with these names. None sets nothing."""
        if value is not None:
            self.ours[key] = value
            has_default = any(name in self.defaults for name in names.split())
            self.origins[key] = self.given(names) or ([self._default] if has_default else [])
            self._accounted.update(self.given(names))

    def carry(self, key: str, names: str, kind: type) -> None:
        """Copy the first of these settings that is given, or its default, to one of our keys."""
        self.put(key, self.get(names, kind), next(iter(self.given(names)), names))

    def credit(self, key: str, names: str) -> None:
        """Count these keys among those that one of ours was made from, if it is set."""
        if key in self.ours and (keys := self.given(names)):
            self.origins[key] = [*keys, *(origin for origin in self.origins[key] if origin != self._default)]
            self._accounted.update(keys)

    def has(self, section: str) -> bool:
        return any(key.partition(".")[0] == section for key in self.ours)

    def to_do(self, names: str, text: str) -> None:
        """Say what the user must do before the run is the one that they had."""
        self._note("to do", names, text)

    def differs(self, names: str, text: str) -> None:
        """Say how the run will differ from theirs."""
        self._note("differs", names, text)

    def leave(self, names: str, reason: str) -> None:
        """Leave out those of these keys that are given, since they change nothing."""
        if self.given(names):
            self._note("left out", names, reason)

    def refuse(self, method: str, names: str = "") -> NoReturn:
        keys = ", ".join(self.given(names))
        raise LackingError(f"fstep does not have {method}" + (f", which {keys} asks for." if keys else "."))

    def refuse_any(self, methods: dict[str, str]) -> None:
        """Refuse the config if one of these keys is on. Each stands with the name of its method."""
        for names, method in methods.items():
            if self.is_on(names):
                self.refuse(method, names)

    def unaccounted(self) -> Iterator[tuple[str, Any]]:
        """Yield the keys that are neither carried over nor in a note, with their values."""
        skipped: tuple[str, ...] = ()
        for key, value in self._theirs.items():  # a table comes before its keys
            if key.startswith(skipped):
                continue
            if key in self._accounted or not _holds_tables(value):
                skipped = (f"{key}.", f"{key}[")
                if key not in self._accounted:
                    yield key, _literal(value) if isinstance(value, str) else value

    def _note(self, level: Level, names: str, text: str) -> None:
        self.notes.append(Note(level, tuple(self.given(names)), text))
        self._accounted.update(self.given(names))


def _nodes(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yield every table, list and value inside a tree, by its key."""
    children = []
    if isinstance(value, dict):
        children = [(f"{key}.{name}" if key else name, item) for name, item in value.items()]
    elif isinstance(value, list):
        children = [(f"{key}[{index}]", item) for index, item in enumerate(value)]
    for name, item in children:
        yield name, None if item in ("None", "null") else item
        yield from _nodes(item, name)


def _holds_tables(value: Any) -> bool:
    return bool(value) and any(isinstance(item, dict) for item in (value if isinstance(value, list) else [value]))


def _is_on(value: Any) -> bool:
    return bool(_literal(value) if isinstance(value, str) else value)


def _literal(text: str) -> Any:
    """Read text, as a command line gives it, as a number, a flag or a JSON value. Other text stays as it is."""
    with suppress(ValueError, RecursionError):
        return json.loads(text.lower() if text.isalpha() else text)
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return text
