"""Whole runs: a resume, a retry after memory has really run out, and NCCL."""

import gc
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import fstep
from fstep.gpu_check import models, rewards
from fstep.gpu_check.jobs import Result, verdict
from fstep.kernels.fp8 import has_fp8


def small_run(folder: Path, family: str, kind: str, simulated: bool, rows: int = 4, **execution: Any) -> dict[str, Any]:
    shape, length = models.small(family, simulated), (2, 4) if simulated else (100, 400)
    fields = {"sft": ("prompt", "completion"), "dpo": ("prompt", "chosen", "rejected"), "grpo": ("prompt",)}[kind]
    sampling = {
        "group_size": 2,
        "max_new_tokens": 4 if simulated else 40,
        "rewards": [f"{rewards.__file__}:odd_tokens"],
    }
    return {
        "model": {"name": models.save(shape, folder / "model")},
        "data": {"path": models.write_rows(folder / "rows.jsonl", 3 * rows, 300, **dict.fromkeys(fields, length))},
        "objective": {"kind": kind, **(sampling if kind == "grpo" else {})},
        "optimizer": {"lr": 1e-4},
        "train": {"batch_size": rows, "steps": 2 if simulated else 3},
        "execution": {"device": "cuda", **execution},
    }


def resume(family: str, kind: str, precision: str, simulated: bool) -> Iterator[Result]:
    """With `execution.deterministic`, a stopped run ends on the bits of an unbroken one."""
    if precision == "fp8" and not has_fp8(torch.device("cuda")):
        yield {"status": "skipped", "why": "it needs a card with FP8"}
        return
    with tempfile.TemporaryDirectory() as name:
        config = small_run(Path(name), family, kind, simulated, precision=precision, deterministic=True) | {
            "export": {"dtype": "fp32"}
        }
        unbroken = fstep.train(config | {"output": f"{name}/unbroken"})
        fstep.train(config | {"output": f"{name}/stopped"}, callbacks=[lambda info: fstep.Control(stop=True)])
        resumed = fstep.train(config | {"output": f"{name}/stopped"})
        wanted, found = (load_file(run.output / "export/model.safetensors") for run in (unbroken, resumed))
        differing = [name for name in wanted if not found[name].equal(wanted[name])]
        same = not differing and all(unbroken.metrics[key] == resumed.metrics[key] for key in ("loss", "grad_norm"))
        yield {"status": verdict(same), "tensors_that_differ": len(differing)}


def out_of_memory(simulated: bool) -> Iterator[Result]:
    """The allocator is held to 70% of what the run took when it was free."""
    with tempfile.TemporaryDirectory() as name:
        config = small_run(Path(name), "dense", "sft", simulated, 16 if simulated else 64, microbatch_tokens=2**16)
        peaks: list[int] = []

        def limit(info: Any) -> None:
            """After the first step, so that it is training which runs out, and not loading."""
            torch.cuda.empty_cache()
            held = torch.cuda.memory_reserved()
            bytes_allowed = held + 0.7 * (peaks[0] - held)
            torch.cuda.set_per_process_memory_fraction(bytes_allowed / torch.cuda.get_device_properties(0).total_memory)

        def measure(info: Any) -> None:
            peaks.insert(0, torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()

        wanted = fstep.train(config | {"output": f"{name}/free"}, callbacks=[measure]).metrics
        gc.collect()
        held = fstep.train(config | {"output": f"{name}/held"}, callbacks=[lambda i: limit(i) if i.step == 1 else None])
        budget = json.loads((held.output / "run.json").read_text())["layout"]["microbatch_tokens"]
        gap = max(abs(held.metrics[key] / wanted[key] - 1) for key in ("loss", "grad_norm"))
        yield {"status": verdict(budget < 2**16 and gap < 0.01), "microbatch_tokens": budget, "error": gap}


def nccl(simulated: bool) -> Iterator[Result]:
    """`fstep verify` compares two ranks, replicated, sharded, tensor parallel and context parallel, with one."""
    if torch.cuda.device_count() < 2:
        yield {"status": "skipped", "why": "it needs two devices"}
        return
    with tempfile.TemporaryDirectory() as name:
        config = small_run(Path(name), "dense", "sft", simulated) | {"output": f"{name}/run"}
        Path(name, "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "fstep", "verify", f"{name}/config.json"]
        done = subprocess.run(command, capture_output=True, text=True)
        yield {"status": verdict(not done.returncode), "output": done.stdout + done.stderr}
