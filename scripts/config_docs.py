"""Write docs/config.md from the config's Structs and the docstring under each of their fields."""

import ast
import inspect
import itertools
import json
import typing
from pathlib import Path

import msgspec

from fstep.models.config import LoraConfig, ModelConfig
from fstep.objectives.config import BUILT_IN, CustomConfig, ObjectiveConfig, RewardEntry
from fstep.run import config

PAGE = Path(__file__).parent.parent / "docs/config.md"
INTRODUCTION = """# Config keys

`scripts/config_docs.py` writes this page. [data.md](data.md#keys) has the keys of `[data]`. `[lora]` and `[eval]` are
off when they are absent.
"""
SECTIONS: dict[str, type] = {
    "## Top level": config.Config,
    "## model": ModelConfig,
    "## lora": LoraConfig,
    "## objective": ObjectiveConfig,
    **{f"### {kind}": section for kind, section in BUILT_IN.items() if kind != "sft"},
    "### objective.rewards": RewardEntry,
    "### Your own": CustomConfig,
    "## optimizer": config.OptimizerConfig,
    "### optimizer.groups": config.GroupConfig,
    "## train": config.TrainConfig,
    "## eval": config.EvalConfig,
    "## log": config.LogConfig,
    "## checkpoint": config.CheckpointConfig,
    "## export": config.ExportConfig,
    "## execution": config.ExecutionConfig,
}


def meanings(section: type) -> dict[str, str]:
    found = {}
    for owner in section.__mro__:
        if owner.__module__.startswith("fstep") and (owner is section or owner is not ObjectiveConfig):
            (definition,) = ast.parse(inspect.getsource(owner)).body
            assert isinstance(definition, ast.ClassDef)
            for field, below in itertools.pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                    found[ast.unparse(field.target)] = " ".join(ast.literal_eval(below.value).split())
    return found


def table(section: type) -> str:
    lines, known = ["| key | default | meaning |", "|---|---|---|"], meanings(section)
    for field in msgspec.structs.fields(section):
        if field.name in known:
            value = "sft" if field.name == "kind" and section is ObjectiveConfig else field.default
            unset = value in (None, (), msgspec.NODEFAULT)
            default = "required" if field.required and unset else "" if unset else f"`{json.dumps(value)}`"
            choices = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else ()
            listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            lines.append(f"| `{field.name}` | {default} | {known[field.name]}{listed} |")
    return "\n".join(lines)


def page() -> str:
    return INTRODUCTION + "".join(f"\n{title}\n\n{table(section)}\n" for title, section in SECTIONS.items())


if __name__ == "__main__":
    PAGE.write_text(page())
