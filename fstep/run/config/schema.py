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


def schema() -> dict[str, Any]:
    """Build the schema. Rules between keys are left to fstep itself."""
    roots = [Config[SftConfig], *BUILT_IN.values(), CustomConfig]
    (top, *built_in, custom), tables = msgspec.json.schema_components(roots, ref_template="#/definitions/{name}")
    top_name = top["$ref"].rpartition("/")[2]
    for section in {section for root in roots for section in _sections(root)}:
        table = tables[top_name if section is Config else section.__name__]
        table.pop("title", None)
        for key, meaning in meanings(section).items():
            table["properties"][key]["description"] = meaning

    def case(rule: dict[str, str], table: Any) -> dict[str, Any]:
        required = [] if rule == {"const": "sft"} else ["kind"]  # sft is the default
        return {"if": {"properties": {"kind": rule}, "required": required}, "then": table}

    cases = [case({"const": name}, table) for name, table in zip(BUILT_IN, built_in, strict=True)]
    kinds = [{"enum": list(BUILT_IN)}, {"type": "string", "pattern": r"\.py:"}]
    config = tables.pop(top_name)
    config["required"].remove("objective")
    config["properties"]["objective"] = {
        "description": "What is learned. The other keys depend on the kind.",
        "type": "object",
        "properties": {"kind": {"description": meanings(SftConfig)["kind"], "anyOf": kinds}},
        "allOf": [*cases, case({"pattern": r"\.py:"}, custom)],
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "fstep", **config, "definitions": tables}


def meanings(section: type) -> dict[str, str]:
    """Read the docstring under each of a section's fields, from its source."""
    docstrings = {}
    for owner in reversed(section.__mro__):
        if issubclass(owner, msgspec.Struct) and owner.__module__.startswith("fstep"):
            (definition,) = ast.parse(inspect.getsource(owner)).body
            assert isinstance(definition, ast.ClassDef)
            for field, below in itertools.pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    docstrings[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return docstrings


def _sections(root: Any) -> Iterator[type]:
    for info in (msgspec.inspect.type_info(root), *(info for _, info in settings.keys(root))):
        if isinstance(info, msgspec.inspect.StructType):
            yield typing.get_origin(info.cls) or info.cls
