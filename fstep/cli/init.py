"""`fstep init`: a short config to begin from, and the schema that lets an editor check it."""

import ast
import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fstep import settings
from fstep.errors import InputError
from fstep.objectives.config import BUILT_IN, CustomConfig, SftConfig
from fstep.run.config.sections import Config
from fstep.storage import owned

SCHEMA = "fstep.schema.json"
_ANSWERS = "messages, prompt and completion, Alpaca, ShareGPT or text"
_PAIRS = "prompt, chosen and rejected"
_PROMPTS = "prompt, and what the rewards read, such as answer"
_ADAPTER = "\n[lora]\nrank = 8   # on the linear layers and the experts\n"
_REWARDS = (
    'rewards = ["exact_match"]   # or final_number, "rewards.py:function", a reward model\n'
    "max_new_tokens = 64   # in each sampled completion"
)
_CONFIG = """#:schema ./{schema}
# {purpose}. Paths are relative to the working directory.
output = {output}

[model]
name = "HuggingFaceTB/SmolLM2-135M-Instruct"   # a hub name, a folder or an earlier run
{model}
[data]
path = "train.jsonl"   # or CSV, JSON, Parquet. Rows: {rows}
# columns = {{ prompt = "question" }}   # where the fields have other names
# chat = true   # put plain prompts and answers through the chat template
# max_length = 1024   # tokens in a sequence; the default is the model's context

[objective]
{objective}

[optimizer]
lr = {lr}

[train]
batch_size = 8   # examples in an update; fstep cuts them to fit the memory
epochs = 1   # or steps

[eval]
fraction = 0.05   # of the rows are held out; or path = "eval.jsonl"
every = 100   # steps, and at the end
at_start = true   # also before the first step, as a baseline

# [log]
# trackers = ["tensorboard"]   # wandb, mlflow
"""


class Starter(NamedTuple):
    """The parts of `_CONFIG` that differ between the kinds."""

    purpose: str
    rows: str
    lr: str
    objective: str = 'kind = "sft"'
    model: str = "\n# [lora]   # train an adapter, not all weights, at about ten times the rate\n"


KINDS = {
    "sft": Starter("Supervised fine-tuning of all weights", _ANSWERS, "2e-5"),
    "lora": Starter("Supervised fine-tuning of a LoRA adapter", _ANSWERS, "2e-4", model=_ADAPTER),
    "qlora": Starter(
        "Supervised fine-tuning of a LoRA adapter on a 4-bit base",
        _ANSWERS,
        "2e-4",
        model='quantize = "nf4"   # needs bitsandbytes\n' + _ADAPTER,
    ),
    "dpo": Starter(
        "DPO: prefer the chosen answer to the rejected one",
        _PAIRS,
        "1e-6",
        'kind = "dpo"\nbeta = 0.1   # higher stays closer to the model as it starts',
    ),
    "kto": Starter(
        "KTO: learn from answers that are each labelled true or false",
        "prompt, completion and label",
        "1e-6",
        'kind = "kto"\nbeta = 0.1   # higher stays closer to the model as it starts',
    ),
    "reward": Starter("A reward model, which scores answers", _PAIRS, "2e-5", 'kind = "reward"'),
    "distill": Starter(
        "Distillation from a larger model",
        _ANSWERS,
        "2e-5",
        'kind = "distill"\nteacher = "HuggingFaceTB/SmolLM2-360M-Instruct"   # with the same tokenizer',
    ),
    "grpo": Starter(
        "GRPO: sample answers, and move towards those with the higher reward",
        _PROMPTS,
        "1e-6",
        f'kind = "grpo"\n{_REWARDS}\ngroup_size = 8   # the completions of each prompt',
    ),
    "ppo": Starter("PPO, with a value head", _PROMPTS, "1e-6", f'kind = "ppo"\n{_REWARDS}'),
}


def write(kind: str, path: Path) -> None:
    """Write a new config of this kind, and the schema beside it."""
    if path.suffix.lower() != ".toml":
        raise InputError(f"{path}: fstep init writes TOML. Give a name that ends in .toml.")
    output = json.dumps(f"runs/{path.stem}", ensure_ascii=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as stream:
            stream.write(_CONFIG.format(schema=SCHEMA, output=output, **KINDS[kind]._asdict()))
        owned.replace_file(path.with_name(SCHEMA), json.dumps(schema(), indent=1).encode() + b"\n")
    except OSError as error:
        advice = f"Give another name: fstep init {kind} NAME.toml"
        raise InputError(f"Cannot write {error.filename} ({error.strerror}). {advice}") from None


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
        if "rewards" in table.get("required", ()):
            table["required"].remove("rewards")
            table["anyOf"] = [{"required": [key]} for key in ("rewards", "environment", "agent")]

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
