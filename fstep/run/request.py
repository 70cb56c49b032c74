"""A request: what a command or a program asks for, before anything is inherited or filled in. It imports no torch."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import msgspec

from fstep import user_code
from fstep.data.config import DataConfig, check_paths, is_paths
from fstep.errors import InputError
from fstep.hf.config import check_name, check_revision
from fstep.run import places
from fstep.run.config import parsing
from fstep.run.config.equivalents import refuse_foreign
from fstep.run.config.sections import IN_MEMORY, RunConfig
from fstep.run.folder import RunFolder
from fstep.run.mirror import Mirror, local
from fstep.run.places import Places
from fstep.secrets import scrub
from fstep.settings import check_destination, is_url, using_path

_FUNCTION_KEYS = {
    "objective": ("kind", "rewards", "tools", "environment", "agent", "loss", "advantage"),
    "eval": ("scores",),
}
"""By section, the keys where a program may put a function in place of "file.py:function"."""


@attrs.frozen(eq=False)
class Request:
    """A checked config, and the objects that a program passed in place of files."""

    config: RunConfig
    """The keys that the user left out have today's defaults."""
    written: Mapping[str, Any]
    """The keys that the user wrote, by their dotted names, with their secrets hidden."""
    folder: RunFolder
    """The config's `output`."""
    places: Places
    removed: Collection[str] = ()
    """The keys that the user set to null, which a resume therefore does not inherit."""
    rows: Mapping[str, Any] = attrs.field(factory=dict)
    """By the key that they stand for: "data.path" or "eval.path"."""
    model: Any = None
    tokenizer: Any = None
    functions: Mapping[str, Callable[..., Any]] = attrs.field(factory=dict)
    """By the name that the config has for each."""

    @property
    def located(self) -> RunConfig:
        """The config with absolute paths."""
        return places.located(self.config, self.places)


def from_file(path: str, overrides: Sequence[str] = (), folder: RunFolder | None = None) -> Request:
    """Read a config file with the command line's overrides. `folder` is its output, if the caller has opened that."""
    tree, folder = _read(path, folder)
    parsing.override(tree, *overrides)
    origin = folder.shown(folder.path / "config.json") if folder and folder.mirror else path
    return from_tree(tree, origin, run=folder, overrides=overrides)


def from_tree(
    tree: dict[str, Any],
    origin: str = "config",
    at_hand: Collection[str] = (),
    run: RunFolder | None = None,
    overrides: Sequence[str] = (),
) -> Request:
    """Check a config's keys, and that the files it names exist.

    Args:
        tree: The keys.
        origin: What messages call the config.
        at_hand: The keys and the functions that need no file.
        run: The run whose stored config the keys come from.
        overrides: The command line's, which the keys have taken.
    """
    record = run and run.record
    try:
        parsing.check_plain(tree)
        refuse_foreign(tree, parsing.known_keys())
        config = parsing.to_config(tree)
        stored = places.paths_in(parsing.to_config(record.config)) if record else []
        stored = [path for path in stored if not any(path in override for override in overrides)]
        with using_path(config.output, "output"):
            output = _output_folder(config.output)
            folder = run if run and run.path == output else RunFolder(output)
            resolved = places.resolve(config, folder, run, stored)
        _check_files(places.located(config, resolved), resolved, at_hand)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    given = parsing.dotted(scrub(tree))
    typed = dict(override.partition("=")[::2] for override in overrides)
    removed = [key for key, value in (given | typed).items() if value in (None, "null")]
    written = {key: value for key, value in given.items() if value is not None}
    if record:  # what the run filled in was not written
        filled = parsing.dotted(record.config).items()
        by_user = {*record.written, *typed}
        written = {key: value for key, value in written.items() if key in by_user or (key, value) not in filled}
    return Request(config, written, folder, resolved, removed)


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
        origin = "config"
        tree = _plain(config)
    elif isinstance(config, str | os.PathLike):
        origin = os.fspath(config)
        tree, folder = _read(origin)
    else:
        raise InputError(f"config cannot be a {type(config).__name__}. Give a mapping, or a config file's path.")
    rows = {}

    def put(key: str, value: Any) -> None:
        table, name = parsing.cleared(tree, key, origin)
        table[name] = value

    if isinstance(data, DataConfig):
        for field in msgspec.structs.fields(data):
            if (value := getattr(data, field.name)) != getattr(DataConfig(path=""), field.name):
                put(f"data.{field.name}", _plain(value))
    for key, source in {"data.path": None if isinstance(data, DataConfig) else data, "eval.path": eval_data}.items():
        if is_paths(source):
            put(key, _plain(source))
        elif source is not None:
            put(key, IN_MEMORY)
            is_read_twice = isinstance(tree.get("eval"), dict) and tree["eval"].get("scores")
            is_streamed = key == "data.path" and tree["data"].get("stream")
            rows[key] = list(source) if isinstance(source, Iterator) and is_read_twice and not is_streamed else source
    if model is not None:
        put("model.name", IN_MEMORY)
        parsing.cleared(tree, "model.revision", origin)  # it is part of the name
    if objective is not None:
        if not callable(objective):
            raise InputError("objective must be a function that takes the model. Name a built-in one in the config.")
        put("objective.kind", objective)
    functions = _name_functions(tree)
    at_hand = [*rows, *functions, *(["model.name"] if model is not None else [])]
    request = from_tree(tree, origin, at_hand, folder)
    return attrs.evolve(request, rows=rows, model=model, tokenizer=tokenizer, functions=functions)


def _name_functions(tree: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """Replace each function in a config's tree with its name, and return the functions by name."""
    functions: dict[str, Callable[..., Any]] = {}

    def named(value: Any) -> Any:
        if not callable(value):
            return value
        if functions.setdefault(name := user_code.name_of(value), value) is not value:
            raise InputError(f"Two functions are called {name.removeprefix(user_code.IN_PYTHON)}. Rename one.")
        return name

    def named_entry(entry: Any) -> Any:
        has_settings = isinstance(entry, dict) and "source" in entry
        return {**entry, "source": named(entry["source"])} if has_settings else named(entry)

    for section, keys in _FUNCTION_KEYS.items():
        table = tree.get(section)
        for key in keys:
            if isinstance(table, dict) and key in table:
                table[key] = list(map(named_entry, table[key])) if isinstance(table[key], list) else named(table[key])
    return functions


def _output_folder(output: str) -> Path:
    """The folder that `output` names. For a URL it is the mirror, which is given the records that the store has."""
    if not is_url(output):
        check_destination(output, "output")
        return Path(output).expanduser().absolute()
    try:
        mirror = Mirror(output)
        mirror.refresh()
    except InputError as error:
        raise InputError(f"output: {error}") from None
    return mirror.path


def _read(path: str, folder: RunFolder | None = None) -> tuple[dict[str, Any], RunFolder | None]:
    """Read a config file, and open the run's folder if the file is that run's own config.json.

    Such a file means the folder that it lies in, which may be a copy, unless its output was edited. It may come from
    someone else, so it has no say in whether a model's code runs.
    """
    path = local(path)
    tree = parsing.read_settings(path)
    if Path(path).name != "config.json" or "output" not in tree:
        return tree, folder
    folder = folder or RunFolder(Path(path).parent)
    if folder.record is None:
        return tree, None
    if isinstance(tree.get("model"), dict):
        tree["model"].pop("trust_remote_code", None)
    if tree["output"] == folder.record.config.get("output"):
        with suppress(OSError, TypeError, ValueError, RuntimeError):
            if folder.path.samefile(Path(tree["output"]).expanduser()):
                return tree, folder
        tree["output"] = folder.mirror.url if folder.mirror else str(folder.path)
    return tree, folder


def _check_files(config: RunConfig, resolved: Places, at_hand: Collection[str]) -> None:
    def on_disk(key: str, path: object) -> bool:
        if path == IN_MEMORY and key not in at_hand:
            raise InputError(f"{key}: this run got it from Python. Pass it to fstep.train again, or set {key}.")
        return key not in at_hand

    if on_disk("model.name", config.model.name):
        check_name(config.model.name, "model.name")
        check_revision(config.model.name, config.model.revision)
    for key, rows in (("data.path", config.data), ("eval.path", parsing.eval_data(config))):
        if rows and on_disk(key, rows.path):
            check_paths(rows, key)
    for other in config.objective.models().values():
        check_name(resolved.get(other.name, other.name), other.key)
    for reference, key in (config.objective.functions() | (config.eval.functions() if config.eval else {})).items():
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
