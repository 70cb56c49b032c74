"""The config as a JSON Schema, for editors. Each key's description is the docstring under its field."""

import ast
import inspect
import itertools
import typing
from collections.abc import Iterator
from typing import Any

import msgspec

from fstep import settings
from fstep.objectives.config import BUILT_IN, CustomConfig, SftConfig
from fstep.run.config.sections import Config


def meanings(section: type) -> dict[str, str]:
    found = {}
    for owner in reversed(section.__mro__):
        if issubclass(owner, msgspec.Struct) and owner.__module__.startswith("fstep"):
            (definition,) = ast.parse(inspect.getsource(owner)).body
            assert isinstance(definition, ast.ClassDef)
            for field, below in itertools.pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    found[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return found


def schema() -> dict[str, Any]:
    """Rules between keys are left to fstep itself."""
    roots = [Config[SftConfig], *BUILT_IN.values(), CustomConfig]
    (top, *objectives, own), tables = msgspec.json.schema_components(roots, ref_template="#/definitions/{name}")
    name = top["$ref"].rpartition("/")[2]
    for section in {found for root in roots for found in _sections(root)}:
        table = tables[name if section is Config else section.__name__]
        table.pop("title", None)
        for key, meaning in meanings(section).items():
            table["properties"][key]["description"] = meaning

    def kind(rule: dict[str, str], required: bool = True) -> dict[str, Any]:
        return {"properties": {"kind": rule}, "required": ["kind"] * required}

    cases = [
        {"if": kind({"const": key}, key != "sft"), "then": table}
        for key, table in zip(BUILT_IN, objectives, strict=True)
    ]
    config = tables.pop(name)
    config["required"].remove("objective")
    config["properties"]["objective"] = {
        "description": "What is learned. The other keys depend on the kind.",
        "type": "object",
        "properties": {
            "kind": {
                "description": meanings(SftConfig)["kind"],
                "anyOf": [{"enum": list(BUILT_IN)}, {"type": "string", "pattern": r"\.py:"}],
            }
        },
        "allOf": [*cases, {"if": kind({"pattern": r"\.py:"}), "then": own}],
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "fstep", **config, "definitions": tables}


def _sections(root: Any) -> Iterator[type]:
    for info in (msgspec.inspect.type_info(root), *(info for _, info in settings.keys(root))):
        if isinstance(info, msgspec.inspect.StructType):
            yield typing.get_origin(info.cls) or info.cls
