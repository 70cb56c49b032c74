"""A TOML, YAML or JSON file as a tree of plain values, within limits that no file can use to exhaust the machine."""

import datetime
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from fstep.data.read.json_rows import parse_json
from fstep.validation.errors import InputError
from fstep.validation.quoting import brief, printable

MAX_BYTES = 2**18
MAX_VALUES = 50_000
"""In YAML, with its aliases written out."""
MAX_DEPTH = 32

_UNWRITABLE = re.compile("[\x00\ud800-\udfff]")
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")


class _Yaml(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = 0
        self._sizes: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as all that it stands for. One inside its own anchor has no size yet, and no end."""
        before, line = self._values, self.line + 1
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self._values += self._sizes.get(node, MAX_VALUES) if is_alias else 1
        if self._values > MAX_VALUES:
            raise yaml.YAMLError(f"by line {line} it holds over {MAX_VALUES:,} values, with its aliases written out")
        self._sizes[node] = self._values - before
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
            seen.add(key.value)
        return node


# YAML 1.1 reads 2e-5 as a string.
_Yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d++\.?\d*+|\.\d++)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_toml(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):  # tomllib's memory grows with the square of a key's parts
        raise ValueError(f"a key is nested more than {MAX_DEPTH} deep")
    return tomllib.loads(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": parse_toml,
    ".json": lambda text: parse_json(text, "it"),
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _Yaml)),
}


def read_tree(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"There is no config file {path}. Give a .toml, .yaml or .json file.")
    if suffix not in _PARSERS:
        raise InputError(f"{path}: a config's name ends in .toml, .yaml or .json. Rename it.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over a config's limit of {MAX_BYTES // 1024} KB. Data goes in data.path.")
    try:
        content = path.read_bytes()
        tree = _PARSERS[suffix](content.decode(json.detect_encoding(content)))
    except Exception as error:  # PyYAML raises many kinds where a value does not suit its tag
        cause = "it is nested too deep" if isinstance(error, RecursionError) else " ".join(str(error).split())
        raise InputError(printable(f"{path} cannot be read as {suffix[1:].upper()}: {cause:.500}")) from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no keys. A config needs output, model.name and data.path.")
    return tree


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
    elif isinstance(value, str) and (found := _UNWRITABLE.search(value)):
        raise InputError(f"{key} holds {brief(found[0])}, which is not text. Write it in UTF-8.")
    elif not isinstance(value, str | int | float | datetime.date | datetime.time | None):
        raise InputError(f"{key} cannot be a {type(value).__name__}. Write text, a number, a list or a table.")
