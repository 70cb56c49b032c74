"""Checking a user's settings against a Struct, with messages in the user's terms."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect

from fstep.errors import InputError, suggest

T = TypeVar("T")
Name = Annotated[str, msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=1)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A table of settings. Its `__post_init__` raises InputError for keys that do not go together."""


def convert(settings: Mapping[str, Any], kind: type[T], prefix: str = "") -> T:
    """Check `settings` and convert them to a `kind`. `prefix` precedes their names in a config, as "objective."."""
    try:
        return msgspec.convert(settings, kind)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, InputError):
            raise error.__cause__ from None
        problem, _, location = str(error).partition(" - at `$")
        raise InputError(_explain(problem, location.strip(".`"), settings, list(keys(kind)), prefix)) from None


@contextmanager
def using_path(path: str, key: str) -> Iterator[None]:
    """Raise InputError if looking for `path` fails: it is too long, is not ours to read, or starts at no home."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = str(getattr(error, "strerror", None) or error).removesuffix(".")
        raise InputError(f"{key}: the path {path!r:.80} cannot be used: {cause}. Give another.") from None


def is_url(name: str | os.PathLike[str]) -> bool:
    """Whether it names a place in an object store. `hf://` is the hub, which is no such store."""
    return bool(re.match(r"(?!hf:)[a-zA-Z][\w+.-]+://", os.fspath(name)))


def check_destination(path: str | os.PathLike[str], key: str) -> None:
    """Refuse to write to a URL or an unexpanded variable, which would become a local folder of that name."""
    text = os.fspath(path)
    if re.match(r"[a-zA-Z][\w+.-]+:/", text):  # a Path has only one of a URL's two slashes
        raise InputError(f"{key}: {text!r:.80} is a URL that fstep cannot write to. Give a local or mounted folder.")
    if (variable := re.match(r"\$\w+|\$\{[^}]*\}|%\w+%", text)) and not Path(variable[0]).exists():
        raise InputError(f"{key}: fstep does not expand {variable[0]}. Write the path out, or let a shell expand it.")


def shown(path: str | os.PathLike[str]) -> str:
    """A path for a message: from the working directory, if it lies in that."""
    return os.fspath(path).removeprefix(f"{Path.cwd()}/")


def keys(kind: Any) -> Iterator[tuple[str, inspect.Type]]:
    """Every dotted key under `kind`, with each type that it can have."""
    return _walk(inspect.type_info(kind), "")


def _walk(info: inspect.Type, path: str) -> Iterator[tuple[str, inspect.Type]]:
    if path:
        yield path, info
    if isinstance(info, inspect.StructType):
        for field in info.fields:
            yield from _walk(field.type, f"{path}.{field.name}".lstrip("."))
    elif isinstance(info, inspect.UnionType):
        for option in info.types:
            if not isinstance(option, inspect.NoneType):
                yield from _walk(option, path)
    elif isinstance(info, inspect.CollectionType):
        yield from _walk(info.item_type, path)


def _explain(problem: str, path: str, settings: Any, known: list[tuple[str, inspect.Type]], prefix: str) -> str:
    """Reword msgspec's `problem` with the setting at `path`. `known` is what `keys` gives."""
    section = re.sub(r"\[.*?\]", "", path)
    if match := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL):
        key = f"{prefix}{path}.{match[2]}" if path else prefix + match[2]
        if match[1] == "missing required":
            return f"{key} is required. Add it."
        elsewhere = [name for name, _ in known if name.rpartition(".")[2] == match[2]]
        beside = {name.rpartition(".")[2]: prefix + name for name, _ in known if name.rpartition(".")[0] == section}
        hint = f"Did you mean {prefix}{elsewhere[0]}?" if elsewhere else suggest(match[2], beside)
        for name, full in beside.items():
            hint = hint.replace(f"mean {name}?", f"mean {full}?")
        return f"{key} is not a key. {hint}"
    value = settings
    for part in re.findall(r"[^.\[\]]+", path):
        if isinstance(value, Mapping | list | tuple):
            value = value.get(part) if isinstance(value, Mapping) else value[int(part)]
    kinds = [kind for name, kind in known if name == section]
    if kinds and isinstance(kinds[-1], inspect.LiteralType) and problem.startswith("Invalid enum"):
        flags = ("true", "false") if any(isinstance(kind, inspect.BoolType) for kind in kinds) else ()
        problem = suggest(str(value), [*flags, *map(str, kinds[-1].values)])
    else:
        problem = re.sub(r", got .*| \| null", "", problem).replace("`", "").replace("object", "a table") + "."
    return f"{prefix}{path} cannot be {value!r:.80}. {problem}"
