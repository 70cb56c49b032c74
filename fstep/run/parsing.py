"""From a TOML, YAML or JSON file and command-line overrides to a checked config."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from fstep import functions, settings
from fstep.data.config import DataConfig, check_paths
from fstep.errors import InputError, suggest
from fstep.models.config import check_name
from fstep.objectives.config import BUILT_IN, CustomConfig, DistillConfig, SftConfig, reward_entries
from fstep.run.config import Config, RunConfig
from fstep.run.folder import RunFolder

_ALTERNATIVES = {"train.steps": "epochs", "train.epochs": "steps", "eval.path": "fraction", "eval.fraction": "path"}


def read_config(path: str, overrides: Iterable[str] = ()) -> RunConfig:
    """The config, with the files that it names checked to exist."""
    tree = _read(Path(path))
    for override in overrides:
        _override(tree, override)
    try:
        config = to_config(tree)
        if not RunFolder.of(config).branched_from(config.model.name):
            check_name(config.model.name, "model.name")
        check_paths(config.data)
        if held_out := eval_data(config):
            check_paths(held_out, "eval.path")
        if isinstance(config.objective, DistillConfig):
            check_name(config.objective.teacher, "objective.teacher")
        for entry in reward_entries(config.objective):
            if entry.is_model:
                check_name(entry.source, "objective.rewards")
            elif entry.is_function:
                functions.locate(entry.source, "objective.rewards")
        if isinstance(config.objective, CustomConfig):
            functions.locate(config.objective.kind, "objective.kind")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return config


def to_config(tree: dict[str, Any]) -> RunConfig:
    tree = {"model": {}, "data": {}, "objective": {}} | tree  # so that the key that is missing gets named
    kind = tree["objective"].get("kind", "sft") if isinstance(tree["objective"], dict) else "sft"
    chosen = CustomConfig if ":" in str(kind) or str(kind).endswith(".py") else BUILT_IN.get(str(kind))
    if chosen is None:
        raise InputError(
            f'objective.kind cannot be {kind!r}. {suggest(str(kind), BUILT_IN)} Your own is "file.py:function".'
        )
    for key in tree["objective"] if isinstance(tree["objective"], dict) else ():
        users = [name for name, other in BUILT_IN.items() if key in other.__struct_fields__]
        if key not in chosen.__struct_fields__ and (users or chosen is CustomConfig):
            advice = "Put it under objective.options" if chosen is CustomConfig else f"It is for {', '.join(users)}"
            raise InputError(f"objective.{key} is not used by kind = {kind!r}. {advice}.")
    config: RunConfig = settings.convert(tree, Config[chosen])  # type: ignore[valid-type]
    return config


def eval_data(config: RunConfig) -> DataConfig | None:
    return msgspec.structs.replace(config.data, path=config.eval.path) if config.eval and config.eval.path else None


class _Yaml(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 2e-5 as a string.
_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), list("-+.0123456789")
)
_PARSERS: dict[str, Any] = {
    ".toml": tomllib.loads,
    ".json": json.loads,
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _Yaml)),
}


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no config file {path}. Give a .toml, .yaml or .json file.")
    if path.suffix.lower() not in _PARSERS:
        raise InputError(f"{path}: a config's name ends in .toml, .yaml or .json. Rename it.")
    try:
        content = path.read_bytes()
        tree = _PARSERS[path.suffix.lower()](content.decode(json.detect_encoding(content)))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InputError(
            f"{path} cannot be read as {path.suffix[1:].upper()}: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no keys. A config needs output, model.name and data.path.")
    # A bare `lora:` in YAML asks for the defaults, as a bare [lora] does in TOML.
    bare = [key for key, value in tree.items() if value is None and path.suffix.lower() != ".json"]
    return tree | {key: {} for key in bare}


def _override(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    *sections, name = key.split(".")
    if not equals or not all((*sections, name)):
        raise InputError(f"{override!r} is not an override. Write section.key=value, such as train.epochs=3.")
    for section in sections:
        if tree.get(section) is None:
            tree[section] = {}
        tree = tree[section]
        if not isinstance(tree, dict):
            raise InputError(f"{override}: {section} is not a table. Give its whole value instead.")
    tree.pop(_ALTERNATIVES.get(key, name), None)
    if text == "null":
        tree.pop(name, None)
    else:
        tree[name] = _value(key, text)


def _value(key: str, text: str) -> Any:
    """A TOML or JSON value, or else the text itself."""
    types = [info for name, info in settings.keys(Config[SftConfig]) if name == key]
    if any(isinstance(info, msgspec.inspect.StrType) for info in types) and not text.startswith(("[", "{", '"')):
        return text
    for parse in (lambda: tomllib.loads(f"value = {text}")["value"], lambda: json.loads(text), lambda: float(text)):
        try:
            return parse()
        except ValueError:
            continue
    if text.startswith("[") and text.endswith("]"):  # a shell strips the quotes inside ["a","b"]
        return [item.strip() for item in text[1:-1].split(",")]
    return {"True": True, "False": False}.get(text, text)
