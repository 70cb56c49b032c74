"""The works that are timed: for each, fstep's config and the same rows for a peer. It imports no torch."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from fstep.gpu_check.rewards import REWARD

WARM_STEPS = 2
TIMED_STEPS = 4
STEPS = WARM_STEPS + TIMED_STEPS


class Work(NamedTuple):
    kind: str
    lengths: dict[str, tuple[int, int]]
    """The fewest and the most tokens in each field of a row."""
    rows: int = 32
    """In a step."""
    lora: bool = False


_RAGGED = {"prompt": (64, 448), "completion": (128, 896)}
WORKS = {
    "sft": Work("sft", _RAGGED),
    "lora": Work("sft", _RAGGED, lora=True),
    "dpo": Work("dpo", {"prompt": (256, 768), "chosen": (128, 384), "rejected": (128, 384)}),
    "grpo": Work("grpo", {"prompt": (128, 384)}),
    "long": Work("sft", {"prompt": (16000, 16000), "completion": (15999, 15999)}, rows=1, lora=True),
    "even": Work("sft", {"prompt": (256, 256), "completion": (511, 511)}),  # rows that need no padding
}


def write(name: str, model: str, rows: str, folder: Path) -> None:
    """Write the work's file. `rows` is a file of text in which the word "wn" is token n, and token 1 is EOS."""
    work = WORKS[name]
    config: dict[str, Any] = {
        "model": {"name": model},
        "data": {"path": rows, "shuffle": False, "max_length": 32768 if name == "long" else 2048},
        "objective": {"kind": work.kind},
        "optimizer": {"lr": 2e-5 if work.kind == "sft" else 1e-6, "schedule": "constant"},
        "train": {"batch_size": work.rows, "steps": STEPS + 2},  # one is profiled, and the last would be saved
        "execution": {"device": "cuda"},
        "log": {"peak_memory": True},
    }
    samples = str(folder / f"{name}-samples.jsonl")
    if work.lora:
        config["lora"] = {"rank": 8}
    if work.kind == "grpo":
        reward = {"source": REWARD, "options": {"record": samples}}
        config["objective"] |= {"rewards": [reward], "group_size": 8, "max_new_tokens": 128}
    lines = Path(rows).read_text().splitlines()[: STEPS * work.rows]
    for_peers = [_for_peers(work.kind, json.loads(line)) for line in lines]
    (folder / f"{name}.json").write_text(json.dumps({"config": config, "rows": for_peers, "samples": samples}))


def read(name: str, folder: Path) -> dict[str, Any]:
    """The work's `config`, with a new output folder, its `rows` for a peer, and the file of fstep's `samples`."""
    job: dict[str, Any] = json.loads((folder / f"{name}.json").read_text())
    job["config"]["output"] = tempfile.mkdtemp(dir=folder)
    return job


def summary(name: str, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A work's result, from a row of metrics for each step."""
    timed = rows[WARM_STEPS:STEPS]
    result = {
        "work": name,
        "seconds": [row["step_seconds"] + row.get("ahead", 0.0) for row in timed],
        "peak_gb": max(row["peak_memory_bytes"] for row in rows) / 1e9,
        "first_loss": rows[0]["loss"],
        "first_norm": rows[0]["grad_norm"],
    }
    rates = [key for key in ("tokens_per_second", "mfu", "sampling_seconds") if key in rows[0]]
    return result | {key: statistics.median(row[key] for row in timed) for key in rates}


def _for_peers(kind: str, row: dict[str, str]) -> dict[str, Any]:
    if kind == "grpo":
        return row
    ids = {field: [int(word[1:]) for word in text.split()] for field, text in row.items()}
    prompt = ids.pop("prompt")
    if kind == "dpo":
        return {"prompt_ids": prompt} | {f"{side}_ids": [*tokens, 1] for side, tokens in ids.items()}
    completion = [*ids["completion"], 1]
    return {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + [1] * len(completion)}
