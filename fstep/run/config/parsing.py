"""From a TOML, YAML or JSON file and command-line overrides to a checked config.

The file becomes a tree of plain values, within limits that keep any file from exhausting the machine.
"""

import datetime
import functools
import json
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import yaml

from fstep import settings
from fstep.data.config import DataConfig
from fstep.data.read.json_rows import parse_json
from fstep.errors import InputError, brief, suggest
from fstep.objectives.config import BUILT_IN, CustomConfig, SftConfig
from fstep.run.config.equivalents import refuse_foreign
from fstep.run.config.sections import Config, RunConfig

KeyPath = tuple[str, ...]
MAX_BYTES = 2**18
_CHARACTERS_A_VALUE = 256  # so that aliases of one long text cannot fill the memory
MAX_VALUES = 50_000  # in YAML, with its aliases written out
MAX_DEPTH = 32

_UNWRITABLE = re.compile("[\x00\ud800-\udfff]")
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")
_ALTERNATIVES = {"train.steps": "epochs", "train.epochs": "steps", "eval.path": "fraction", "eval.fraction": "path"}
"""An override of one of these keys removes the other from its section."""
_EXCLUDES = {
    "checkpoint.lowest": ("checkpoint.highest",),
    "checkpoint.highest": ("checkpoint.lowest",),
    "optimizer.warmup_steps": ("optimizer.warmup_ratio",),
    "optimizer.warmup_ratio": ("optimizer.warmup_steps",),
}
"""An override that turns one of these on removes the file's keys that exclude it."""
_ONLY_FOR = {
    ("eval.samples", "eval.scores"): ("eval.max_new_tokens",),
    ("eval.patience",): ("eval.min_delta",),
    ("eval",): ("checkpoint.lowest", "checkpoint.highest"),
    ("export.merge",): ("export.shard_size",),
    ("lora",): ("export.merge",),
    ("log.trackers",): ("log.project",),
    ("data.stream",): ("data.shuffle_buffer",),
    ("data.shuffle",): ("data.shuffle_buffer",),
    ("objective.engine",): ("objective.engine_folder", "objective.engine_timeout"),
}
"""An override that turns off the last of some features also removes the file's keys that are only for them."""
_OFF = ("null", "0", "false", "False", "[]")


def read_settings(path: str) -> dict[str, Any]:
    """Read a config file as a tree of dicts."""
    try:
        return _read_tree(Path(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def _read_tree(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"There is no config file {path}. Give a .toml, .yaml or .json file.")
    if suffix not in (".toml", ".json", ".yaml", ".yml"):
        raise InputError(f"{path}: a config's name ends in .toml, .yaml or .json. Rename it.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over a config's limit of {MAX_BYTES // 1024} KB. Data goes in data.path.")
    try:
        content = path.read_bytes()
        tree = _parse(content.decode(json.detect_encoding(content)), suffix)
    except Exception as error:  # PyYAML raises many kinds where a value does not suit its tag
        cause = "it is nested too deep" if isinstance(error, RecursionError) else " ".join(str(error).split())
        raise InputError(f"{path} cannot be read as {suffix[1:].upper()}: {cause:.500}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no keys. A config needs output, model.name and data.path.")
    if suffix != ".json":  # a bare `lora:` in YAML asks for the defaults, as [lora] does in TOML
        sections = {key.partition(".")[0] for key in known_keys() if "." in key}
        tree |= {key: {} for key, value in tree.items() if value is None and key in sections}
    return tree


def _parse(text: str, suffix: str) -> Any:
    if suffix == ".json":
        return parse_json(text, "it")
    if suffix in (".yaml", ".yml"):
        return yaml.load(text, _Yaml)
    if _DEEP_KEY.search(text):  # tomllib's memory grows with the square of a key's parts
        raise ValueError(f"a key is nested more than {MAX_DEPTH} deep")
    return tomllib.loads(text)


class _Yaml(yaml.SafeLoader):
    """A loader that also refuses a repeated key, and aliases that stand for too many values."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = 0
        self._sizes: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count the node. An alias counts as all that it stands for, and one inside its own anchor has no end."""
        before = self._values
        line = self.line + 1
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        own = 1 + len(node.value) // _CHARACTERS_A_VALUE if isinstance(node, yaml.ScalarNode) else 1
        self._values += self._sizes.get(node, MAX_VALUES) if is_alias else own
        if self._values > MAX_VALUES:
            raise yaml.YAMLError(f"by line {line} it holds over {MAX_VALUES:,} values, with its aliases written out")
        self._sizes[node] = self._values - before
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(key.value)
        return node


# YAML 1.1 reads 2e-5 as a string.
_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)[eE][-+]?\d+$"), list("-+.0123456789")
)


def override(tree: dict[str, Any], *arguments: str) -> None:
    """Apply a command line's `section.key=value` to a config's tree."""
    typed = dict(argument.partition("=")[::2] for argument in arguments)

    def is_on(key: str) -> bool:
        table, name = _table_of(tree, key)
        return typed[key] not in _OFF if key in typed else bool(table.get(name))

    outdated = [other for key in filter(is_on, typed) for other in _EXCLUDES.get(key, ())]
    for features, keys in _ONLY_FOR.items():
        if typed.keys() & features and not any(map(is_on, features)):
            outdated += keys
    for key in outdated:
        table, name = _table_of(tree, key)
        table.pop(name, None)
    for argument in arguments:
        _override(tree, argument)


def _table_of(tree: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Split `section.name` into that section's table, which is empty if the tree has none, and the name."""
    section, _, name = key.partition(".")
    table = tree.get(section)
    return table if isinstance(table, dict) else {}, name


def _override(tree: dict[str, Any], argument: str) -> None:
    key, equals, text = argument.partition("=")
    if key.startswith("-"):
        refuse_flags([argument])
    if not equals or not all(key.split(".")):
        raise InputError(f"{argument!r:.80} is not an override. Write section.key=value, such as train.epochs=3.")
    table, name = cleared(tree, key, argument)
    if text != "null":
        table[name] = _parse_value(key, text)


def cleared(tree: dict[str, Any], key: str, origin: str) -> tuple[dict[str, Any], str]:
    """Remove a dotted key and its alternative from the tree. Return the table that it belongs in, and its last part."""
    *sections, name = key.split(".")
    for section in sections:
        if tree.get(section) is None:
            tree[section] = {}
        tree = tree[section]
        if not isinstance(tree, dict):
            raise InputError(f"{origin}: {section} is not a table. Give its whole value instead.")
    for replaced in (name, _ALTERNATIVES.get(key, name)):
        tree.pop(replaced, None)
    return tree, name


def _parse_value(key: str, text: str) -> Any:
    """Read an override's text as a TOML or JSON value, or else keep it as text."""
    types = [info for name, info in settings.keys(Config[SftConfig]) if name == key]
    if any(isinstance(info, msgspec.inspect.StrType) for info in types) and not text.startswith(("[", "{", '"')):
        return text
    with suppress(ValueError, RecursionError):
        return _parse(f"value = {text}", ".toml")["value"]
    for parse in (json.loads, float):
        with suppress(ValueError, RecursionError):
            return parse(text)
    if text.startswith("[") and text.endswith("]"):  # a shell strips the quotes inside ["a","b"]
        return [item.strip() for item in text[1:-1].split(",")]
    return {"True": True, "False": False}.get(text, text)


def refuse_flags(arguments: Iterable[str]) -> None:
    """Explain any flag among arguments that the command does not know, such as TRL's `--learning_rate 2e-5`."""
    flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("--")]
    try:
        refuse_foreign({flag.lstrip("-"): None for flag in flags}, known_keys())
    except InputError as error:
        raise InputError(f"Settings are written section.key=value, with no dashes, and {error}") from None
    if flags:
        raise InputError(f"{flags[0]!r:.80} is not an option. A setting is written section.key=value, with no dashes.")


def check_plain(value: Any, key: str = "", depth: int = 0) -> None:
    """Refuse what a run could not store as JSON, or pass to the system."""
    if depth > MAX_DEPTH:
        raise InputError(f"{key:.80} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, dict):
        for name, item in value.items():
            if not isinstance(name, str) or _UNWRITABLE.search(name):
                raise InputError(f"{key or 'the config'} has a key that is not text. Put quotes around it.")
            check_plain(item, f"{key}.{name}" if key else name, depth + 1)
    elif isinstance(value, list):
        for item in value:
            check_plain(item, key, depth + 1)
    elif isinstance(value, int) and abs(value) >= 2**63:
        raise InputError(f"{key} is too large a number. Lower it.")
    elif isinstance(value, str) and (match := _UNWRITABLE.search(value)):
        raise InputError(f"{key} holds {brief(match[0])}, which is not text. Write it in UTF-8.")
    elif not isinstance(value, str | int | float | datetime.date | datetime.time | None):
        raise InputError(f"{key} cannot be a {type(value).__name__}. Write text, a number, a list or a table.")


def to_config(tree: dict[str, Any]) -> RunConfig:
    """Check a tree, and convert it to a config whose objective section is that of its `objective.kind`."""
    tree = {"model": {}, "data": {}, "objective": {}} | tree  # so that the key that is missing gets named
    objective = tree["objective"] if isinstance(tree["objective"], dict) else {}  # `convert` refuses anything else
    kind = objective.get("kind", "sft")
    chosen = CustomConfig if ":" in str(kind) or str(kind).endswith(".py") else BUILT_IN.get(str(kind))
    if chosen is None:
        suggestion = suggest(str(kind), BUILT_IN)
        raise InputError(f'objective.kind cannot be {kind!r}. {suggestion} Your own is "file.py:function".')
    for key in objective:
        users = [name for name, other in BUILT_IN.items() if key in other.__struct_fields__]
        if key not in chosen.__struct_fields__ and (users or chosen is CustomConfig):
            advice = "Put it under objective.options" if chosen is CustomConfig else f"It is for {', '.join(users)}"
            raise InputError(f"objective.{key} is not used by kind = {kind!r}. {advice}.")
    if objective.get("environment") or objective.get("agent"):  # it may have its own reward
        tree["objective"] = {"rewards": [], **objective}
    config: RunConfig = settings.convert(tree, Config[chosen])  # type: ignore[valid-type]
    return config


@functools.cache
def known_keys() -> set[str]:
    """Return every key that a config may have, with any objective, dotted."""
    configs = (Config[chosen] for chosen in (*BUILT_IN.values(), CustomConfig))  # type: ignore[valid-type]
    return {key for config in configs for key, _ in settings.keys(config)}


def by_path(tree: Mapping[str, Any], whole: Collection[str] = (), path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Flatten a config. The tables under the dotted keys in `whole` stay as they are."""
    values: dict[KeyPath, Any] = {}
    for name, value in tree.items():
        inner = (*path, name)
        if not isinstance(value, dict) or ".".join(inner) in whole:
            values[inner] = value
            continue
        if inner == ("lora",):  # its presence matters even when it holds no key
            values[inner] = True
        values |= by_path(value, whole, inner)
    return values


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a config, by dotted key."""
    return {".".join(path): value for path, value in by_path(tree).items()}


def eval_data(config: RunConfig) -> DataConfig | None:
    """Return the settings that read `eval.path`, if there is one."""
    if not (config.eval and config.eval.path):
        return None
    return msgspec.structs.replace(config.data, path=config.eval.path, max_rows=None)
