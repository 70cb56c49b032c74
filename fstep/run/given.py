"""What a program hands to a run in place of files, and the config that stands for it."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import msgspec

from fstep import user_code
from fstep.data.config import DataConfig, is_paths
from fstep.errors import InputError
from fstep.run.config import parsing
from fstep.run.config.parsing import MAX_DEPTH
from fstep.run.config.sections import IN_MEMORY, RunConfig


@attrs.frozen(eq=False)
class Given:
    rows: Mapping[str, Any] = attrs.field(factory=dict)
    """By the key that they stand for: "data.path" or "eval.path"."""
    model: Any = None
    tokenizer: Any = None
    functions: Mapping[str, Callable[..., Any]] = attrs.field(factory=dict)
    """By the name that the config has for each."""


def configure(
    config: object, *, data: Any, eval_data: Any, model: Any, tokenizer: Any, objective: Any
) -> tuple[RunConfig, Given]:
    """Each argument replaces its key, as an override on the command line does."""
    if isinstance(config, Mapping):
        tree, origin = _plain(config), "config"
    elif isinstance(config, str | os.PathLike):
        tree, origin = parsing.read_settings(os.fspath(config)), os.fspath(config)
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
    at_hand = [*rows, *functions, *["model.name"] * (model is not None)]
    return parsing.checked(tree, origin, at_hand), Given(rows, model, tokenizer, functions)


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy, as a config file would give it. What no file could hold is left for `check_plain` to name."""
    if depth > MAX_DEPTH:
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
