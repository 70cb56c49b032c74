"""The works that are timed, and fstep's side of each. Its last step is profiled."""

import json
import os
import statistics
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import works
from transformers import AutoTokenizer

from fstep.kernels import choice, timing
from fstep.run import setup
from fstep.run.callbacks.stopping import Stopper
from fstep.run.preflight import given
from fstep.run.preflight.preflight import preflight
from fstep.run.run import Run
from proving import models
from proving.jobs import Result

WARM, TIMED = 2, 4  # steps
_NOT_GIVEN = ("data", "eval_data", "model", "tokenizer", "objective")
_SFT = {"prompt": (64, 448), "completion": (128, 896)}
_LENGTHS = {
    "sft": _SFT,
    "lora": _SFT,
    "dpo": {"prompt": (256, 768), "chosen": (128, 384), "rejected": (128, 384)},
    "grpo": {"prompt": (128, 384)},
    "even": {"prompt": (256, 256), "completion": (511, 511)},  # full SFT on rows of one length, which need no padding
}


def prepare(folder: Path, shape_name: str, names: list[str]) -> Iterator[Result]:
    """The model, and a file for each work with fstep's config and the same rows for a peer."""
    shape = models.SHAPES[shape_name]
    base, steps = models.save(shape, folder / "model"), WARM + TIMED + 2
    tokenizer = AutoTokenizer.from_pretrained(base)
    for name in names:
        (own := folder / name).mkdir()
        rows = models.write_rows(own / "text.jsonl", 32 * steps, shape["vocab_size"], **_LENGTHS[name])
        work = works.WORKS[name.replace("even", "sft")](works.Task(rows, rows, tokenizer, 32, steps, own))
        common: dict[str, Any] = {
            "model": {"name": base},
            "data": {"shuffle": False},
            "optimizer": {"lr": 2e-5, "schedule": "constant"},
            "train": {"batch_size": 32, "steps": steps},
            "execution": {"device": "cuda", "precision": "bf16"},
            "log": {"peak_memory": True},
        }
        config = {key: common.get(key, {}) | work.config.get(key, {}) for key in common | work.config}
        config["objective"] |= {"max_new_tokens": 128} if name == "grpo" else {}
        (own / "work.json").write_text(json.dumps({"config": config, "rows": work.rows}))
    yield {"name": "the benchmark's model and rows"}


def summary(rows: list[dict[str, Any]]) -> Result:
    seconds = [row["step_seconds"] + row.get("ahead", 0.0) for row in rows[WARM : WARM + TIMED]]
    peak = max(row["peak_memory_bytes"] for row in rows)
    return {
        "seconds": seconds,
        "peak_gb": peak / 1e9,
        "first_loss": rows[0]["loss"],
        "first_norm": rows[0]["grad_norm"],
    }


def ours(folder: Path, name: str, keys: dict[str, Any]) -> Iterator[Result]:
    """`keys` are more of the config's keys, by section."""
    os.environ["FSTEP_CACHE"] = str(folder / "alone")  # the checks timed kernels while they shared the card
    config = json.loads((folder / name / "work.json").read_text())["config"]
    config = {section: config.get(section, {}) | keys.get(section, {}) for section in config | keys}
    output = folder / name / f"fstep-{len(list((folder / name).iterdir()))}"
    settings, objects = given.configure(config | {"output": str(output)}, **dict.fromkeys(_NOT_GIVEN))
    mesh = setup.make_mesh(settings.execution)
    with preflight(settings, mesh, objects) as ready:
        (run := Run(ready)).begin()
        with closing(run.steps(Stopper(settings.train, mesh))) as steps:  # type: ignore[type-var]  # so nothing is saved
            rows = [dict(next(steps).metrics) for _ in range(WARM + TIMED)]
            rates = [key for key in ("tokens_per_second", "mfu", "sampling_seconds") if key in rows[0]]
            yield {
                "work": name,
                **summary(rows),
                **{key: statistics.median(row[key] for row in rows[WARM:]) for key in rates},
                "microbatch_tokens": run.model.execution.microbatch_tokens,
                "kernels": choice.in_use(mesh.device, run.model.execution.dtype),
                "picks": timing.picks_for(mesh.device),
            }
            if "deterministic" not in keys.get("execution", {}):
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                    seconds = next(steps).metrics["step_seconds"]
                yield {"name": f"{name}, profile", **_by_kernel(profile, seconds)}


def _by_kernel(profile: Any, seconds: float) -> Result:
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    busy = sum(event.self_device_time_total for event in events)
    matmuls = [e for e in events if any(mark in e.key for mark in ("nvjet", "gemm", "cutlass", "splitKreduce"))]
    return {
        "device_busy": busy / 1e6 / seconds,
        "matmuls": sum(event.self_device_time_total for event in matmuls) / busy,
        "profile": [
            {"kernel": f"{event.key:.200}", "share": event.self_device_time_total / busy, "launches": event.count}
            for event in events[:45]
        ],
    }
