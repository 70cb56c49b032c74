"""A request: what a command or a program asks for, before anything is inherited or filled in. It imports no torch."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import msgspec

from fstep import user_code
from fstep.data.config import DataConfig, check_paths, is_paths
from fstep.errors import InputError, printable
from fstep.hf.config import check_name, check_revision
from fstep.run.config import parsing
from fstep.run.config.equivalents import refuse_foreign
from fstep.run.config.sections import IN_MEMORY, RunConfig
from fstep.run.folder import RunFolder
from fstep.secrets import scrub
from fstep.settings import using_path


@attrs.frozen(eq=False)
class Request:
    """A checked config, and the objects that a program passed in place of files."""

    config: RunConfig
    """The keys that the user left out have today's defaults."""
    written: Mapping[str, Any]
    """The keys that the user wrote, by their dotted names, with their secrets hidden."""
    folder: RunFolder
    """The config's `output`."""
    rows: Mapping[str, Any] = attrs.field(factory=dict)
    """By the key that they stand for: "data.path" or "eval.path"."""
    model: Any = None
    tokenizer: Any = None
    functions: Mapping[str, Callable[..., Any]] = attrs.field(factory=dict)
    """By the name that the config has for each."""


def from_file(path: str, overrides: Iterable[str] = (), folder: RunFolder | None = None) -> Request:
    """Read a config file with the command line's overrides. `folder` is its output, if the caller has opened that."""
    tree, folder = _read(path, folder)
    for override in overrides:
        parsing.override(tree, override)
    return from_tree(tree, path, folder=folder)


def from_tree(
    tree: dict[str, Any], origin: str = "config", at_hand: Collection[str] = (), folder: RunFolder | None = None
) -> Request:
    """Check a config's keys, and that the files it names exist.

    Args:
        tree: The keys.
        origin: What messages call the config.
        at_hand: The keys and the functions that need no file.
        folder: A run's folder that is open already. It is used if the config's output names it.
    """
    try:
        parsing.check_plain(tree)
        refuse_foreign(tree, parsing.known_keys())
        config = parsing.to_config(tree)
        with using_path(config.output, "output"):
            output = Path(config.output).expanduser()
        if folder is None or folder.path != output:
            folder = RunFolder(output)
        _check_files(config, folder, at_hand)
    except InputError as error:
        raise InputError(printable(f"{origin}: {error}")) from None
    written = {key: value for key, value in parsing.dotted(scrub(tree)).items() if value is not None}
    return Request(config, written, folder)


def from_python(
    config: object,
    *,
    data: Any = None,
    eval_data: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    objective: Any = None,
) -> Request:
    """Read the arguments of `fstep.train`. Each replaces its key, as an override on the command line does."""
    folder = None
    if isinstance(config, Mapping):
        tree, origin = _plain(config), "config"
    elif isinstance(config, str | os.PathLike):
        origin = os.fspath(config)
        tree, folder = _read(origin)
    else:
        raise InputError(f"config cannot be a {type(config).__name__}. Give a mapping, or a config file's path.")
    rows, functions = {}, dict[str, Callable[..., Any]]()

    def put(key: str, value: Any) -> None:
        table, name = parsing.cleared(tree, key, origin)
        table[name] = value

    def named(function: Any) -> Any:
        if not callable(function):
            return function
        if functions.setdefault(name := user_code.name_of(function), function) is not function:
            raise InputError(f"Two functions are called {name.removeprefix(user_code.IN_PYTHON)}. Rename one.")
        return name

    if isinstance(data, DataConfig):
        for field in msgspec.structs.fields(data):
            if (value := getattr(data, field.name)) != getattr(DataConfig(path=""), field.name):
                put(f"data.{field.name}", _plain(value))
    for key, source in {"data.path": None if isinstance(data, DataConfig) else data, "eval.path": eval_data}.items():
        if is_paths(source):
            put(key, _plain(source))
        elif source is not None:
            put(key, IN_MEMORY)
            rows[key] = source
    if model is not None:
        put("model.name", IN_MEMORY)
        parsing.cleared(tree, "model.revision", origin)  # it is part of the name
    if objective is not None:
        if not callable(objective):
            raise InputError("objective must be a function that takes the model. Name a built-in one in the config.")
        put("objective.kind", named(objective))
    if isinstance(section := tree.get("objective"), dict) and isinstance(rewards := section.get("rewards"), list):
        section["rewards"] = [
            {**entry, "source": named(entry["source"])}
            if isinstance(entry, dict) and "source" in entry
            else named(entry)
            for entry in rewards
        ]
    if isinstance(section, dict):
        section |= {key: named(section[key]) for key in ("environment", "loss") if key in section}
        if isinstance(tools := section.get("tools"), list):
            section["tools"] = [named(tool) for tool in tools]
    at_hand = [*rows, *functions, *(["model.name"] if model is not None else [])]
    request = from_tree(tree, origin, at_hand, folder)
    return attrs.evolve(request, rows=rows, model=model, tokenizer=tokenizer, functions=functions)


def _read(path: str, folder: RunFolder | None = None) -> tuple[dict[str, Any], RunFolder | None]:
    """Read a config file, and open the run's folder if the file is that run's own config.json.

    Such a file means the folder that it lies in, which may be a copy, unless its output was edited.
    """
    tree = parsing.read_settings(path)
    if Path(path).name != "config.json" or "output" not in tree:
        return tree, folder
    folder = folder or RunFolder(Path(path).parent)
    if folder.record and tree["output"] == folder.record.config.get("output"):
        with suppress(OSError, TypeError, ValueError, RuntimeError):
            if folder.path.samefile(Path(tree["output"]).expanduser()):
                return tree, folder
        tree["output"] = str(folder.path)
    return tree, folder


def _check_files(config: RunConfig, folder: RunFolder, at_hand: Collection[str]) -> None:
    def on_disk(key: str, path: object) -> bool:
        if path == IN_MEMORY and key not in at_hand:
            raise InputError(f"{key}: this run got it from Python. Pass it to fstep.train again, or set {key}.")
        return key not in at_hand

    with using_path(config.output, "output"):
        branched = folder.branched_from(config.model.name)
    if not branched and on_disk("model.name", config.model.name):
        check_name(config.model.name, "model.name")
        check_revision(config.model.name, config.model.revision)
    for key, rows in (("data.path", config.data), ("eval.path", parsing.eval_data(config))):
        if rows and on_disk(key, rows.path):
            check_paths(rows, key)
    for other in config.objective.models().values():
        check_name(other.name, other.key)
    for reference, key in config.objective.functions().items():
        if reference not in at_hand:
            user_code.locate(reference, key)


def _plain(value: Any, depth: int = 0) -> Any:
    """Copy a value as a config file would give it. What no file could hold is left for `check_plain` to name."""
    if depth > parsing.MAX_DEPTH:
        return value
    if isinstance(value, msgspec.Struct):  # such as a LoraConfig or a Corpus
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # a number from numpy, as in a sweep
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
