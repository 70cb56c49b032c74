"""Write docs/config.md from the config's Structs and the docstring under each of their fields."""

import json
import textwrap
import typing
from pathlib import Path

import msgspec

from fstep.cli.init import meanings
from fstep.data.config import Corpus, DataConfig
from fstep.hf.config import LoraConfig, ModelConfig
from fstep.objectives.config import BUILT_IN, CustomConfig, ObjectiveConfig, RewardEntry
from fstep.run.config import sections
from fstep.run.config.sections import GroupConfig, OptimizerConfig

PAGE = Path(__file__).parent.parent / "docs/config.md"
INTRODUCTION = """# Config keys

A config is a TOML, YAML or JSON file with these sections. Only `output`, `model.name` and `data.path` are required, and
`[lora]` and `[eval]` are off when they are absent. On the command line, a key is
[written with its section](training.md), as in `train.epochs=3`. `tests/config_docs.py` writes this page.

`fstep init` writes the same keys as a JSON Schema, `fstep.schema.json`, and its configs name that file on their first
line. For a YAML config, begin with `# yaml-language-server: $schema=fstep.schema.json`.
"""
SECTIONS: dict[str, type] = {
    "## Top level": sections.Config,
    "## model": ModelConfig,
    "## lora": LoraConfig,
    "## data": DataConfig,
    "### A table in data.path": Corpus,
    "## objective": ObjectiveConfig,
    **{f"### {kind}": section for kind, section in BUILT_IN.items() if kind != "sft"},
    "### objective.rewards": RewardEntry,
    "### Your own": CustomConfig,
    "## optimizer": OptimizerConfig,
    "### optimizer.groups": GroupConfig,
    "## train": sections.TrainConfig,
    "## eval": sections.EvalConfig,
    "## log": sections.LogConfig,
    "## checkpoint": sections.CheckpointConfig,
    "## export": sections.ExportConfig,
    "## execution": sections.ExecutionConfig,
}
SHARES_KEYS_WITH = {"### ppo": "### grpo", "### optimizer.groups": "## optimizer"}


def rows(section: type) -> dict[str, str]:
    lines, known = {}, meanings(section)
    for field in msgspec.structs.fields(section):
        if field.name in known and (field.name != "kind" or section not in (*BUILT_IN.values(), CustomConfig)):
            value = "sft" if field.name == "kind" and section is ObjectiveConfig else field.default
            unset = value in (None, (), {}, msgspec.NODEFAULT)
            default = "required" if field.required and unset else "" if unset else f"`{json.dumps(value)}`"
            choices = typing.get_args(field.type) if typing.get_origin(field.type) is typing.Literal else ()
            listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            lines[field.name] = f"| `{field.name}` | {default} | {known[field.name]}{listed} |\n"
    return lines


def table(title: str) -> str:
    """A key that an earlier section describes in the same words is only named."""
    own, other = rows(SECTIONS[title]), SHARES_KEYS_WITH.get(title)
    shared = [key for key, line in own.items() if other and rows(SECTIONS[other]).get(key) == line]
    text = "| key | default | meaning |\n|---|---|---|\n" + "".join(own[key] for key in own if key not in shared)
    if other:
        name, keys = other.lstrip("# "), ", ".join(f"`{key}`" for key in shared)
        text += "\n" + textwrap.fill(f"It also takes these keys of [{name}](#{name}): {keys}.", 120) + "\n"
    return text


def page() -> str:
    return INTRODUCTION + "".join(f"\n{title}\n\n{table(title)}" for title in SECTIONS)


if __name__ == "__main__":
    PAGE.write_text(page())
