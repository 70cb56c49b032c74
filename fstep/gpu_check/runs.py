"""The jobs that are whole runs, and the one that describes the machine.

The checks are a resume, a retry after memory has really run out, and NCCL. The timings are fstep's side of each work.
"""

import gc
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import fstep
from fstep.gpu_check import models, rewards, works
from fstep.gpu_check.check import Result, verdict
from fstep.kernels import choice
from fstep.kernels.fp8 import has_fp8
from fstep.run import setup
from fstep.run.callbacks import Stopper
from fstep.run.preflight import preflight
from fstep.run.request import from_python
from fstep.run.run import Run

_LIBRARIES = ("torch", "transformers", "peft", "triton", "liger-kernel", "fla-core", "flash-attn", "trl", "unsloth")


def describe() -> Iterator[Result]:
    if not torch.cuda.is_available():
        why = f"torch {torch.__version__} finds no CUDA device. It needs a GPU, and a build of torch for it"
        yield {"status": "failed", "why": why}
        return
    versions = {package.name.replace("_", "-"): package.version for package in importlib.metadata.distributions()}
    card = {"name": torch.cuda.get_device_name(), "devices": torch.cuda.device_count()}
    card["gb"] = torch.cuda.get_device_properties(0).total_memory / 1e9
    card["flash"] = torch.cuda.get_device_capability() >= (8, 0)
    card["fp8"] = has_fp8(torch.device("cuda"))
    libraries = {name: versions[name] for name in _LIBRARIES if name in versions}
    yield card | {"python": platform.python_version()} | libraries


def small_run(folder: Path, family: str, kind: str, simulated: bool, rows: int = 4, **execution: Any) -> dict[str, Any]:
    """Write a small model and its rows, and return the config of a run on them."""
    length = (2, 4) if simulated else (100, 400)
    fields = {"sft": ("prompt", "completion"), "dpo": ("prompt", "chosen", "rejected"), "grpo": ("prompt",)}[kind]
    sampling = {"group_size": 2, "max_new_tokens": 4 if simulated else 40, "rewards": [rewards.REWARD]}
    return {
        "model": {"name": models.save(models.small(family, simulated), folder / "model")},
        "data": {"path": models.write_rows(folder / "rows.jsonl", 3 * rows, 300, **dict.fromkeys(fields, length))},
        "objective": {"kind": kind, **(sampling if kind == "grpo" else {})},
        "optimizer": {"lr": 1e-4},
        "train": {"batch_size": rows, "steps": 2 if simulated else 3},
        "execution": {"device": "cuda", **execution},
    }


def resume(family: str, kind: str, precision: str, promise: str, simulated: bool) -> Iterator[Result]:
    """A stopped run ends on the bits of an unbroken one. An exact one goes on with recomputation and offload.

    `promise` is the key of `execution` that is on: "deterministic" or "exact".
    """
    if precision == "fp8" and not has_fp8(torch.device("cuda")):
        yield {"status": "skipped", "why": "it needs a card with FP8"}
        return
    with tempfile.TemporaryDirectory() as name:
        config = small_run(Path(name), family, kind, simulated, precision=precision)
        config["execution"][promise] = True
        config["export"] = {"dtype": "fp32"}
        unbroken = fstep.train(config | {"output": f"{name}/unbroken"})
        fstep.train(config | {"output": f"{name}/stopped"}, callbacks=[lambda info: fstep.Control(stop=True)])
        if promise == "exact":
            config["execution"] |= {"recompute": True, "offload": True}
        resumed = fstep.train(config | {"output": f"{name}/stopped"})
        wanted, actual = (load_file(run.output / "export/model.safetensors") for run in (unbroken, resumed))
        differing = [name for name in wanted if not actual[name].equal(wanted[name])]
        same = not differing and all(unbroken.metrics[key] == resumed.metrics[key] for key in ("loss", "grad_norm"))
        yield {"status": verdict(same), "tensors_that_differ": len(differing)}


def out_of_memory(simulated: bool) -> Iterator[Result]:
    """The allocator is held to 70% of what the run took when it was free."""
    with tempfile.TemporaryDirectory() as name:
        config = small_run(Path(name), "dense", "sft", simulated, 16 if simulated else 64, microbatch_tokens=2**16)
        peaks: list[int] = []

        def limit(info: Any) -> None:
            if info.step == 1:  # so that it is training which runs out, and not loading
                torch.cuda.empty_cache()
                reserved = torch.cuda.memory_reserved()
                allowed = reserved + 0.7 * (peaks[-1] - reserved)
                torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)

        def measure(info: Any) -> None:
            peaks.append(torch.cuda.max_memory_allocated())
            torch.cuda.reset_peak_memory_stats()

        wanted = fstep.train(config | {"output": f"{name}/free"}, callbacks=[measure]).metrics
        gc.collect()
        limited = fstep.train(config | {"output": f"{name}/limited"}, callbacks=[limit])
        record = json.loads((limited.output / "run.json").read_text())
        budget = record["plan"]["config"]["execution"]["microbatch_tokens"]
        gap = max(abs(limited.metrics[key] / wanted[key] - 1) for key in ("loss", "grad_norm"))
        yield {"status": verdict(budget < 2**16 and gap < 0.01), "microbatch_tokens": budget, "error": gap}


def nccl(family: str, simulated: bool) -> Iterator[Result]:
    """`fstep verify` compares two ranks in each layout with one process. A mixture also divides its experts."""
    if torch.cuda.device_count() < 2:
        yield {"status": "skipped", "why": "it needs two devices"}
        return
    with tempfile.TemporaryDirectory() as name:
        config = small_run(Path(name), family, "sft", simulated) | {"output": f"{name}/run"}
        Path(name, "config.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "fstep", "verify", f"{name}/config.json"]
        done = subprocess.run(command, capture_output=True, text=True)
        yield {"status": verdict(not done.returncode), "output": done.stdout + done.stderr}


def prepare(folder: Path, shape_name: str, names: list[str]) -> Iterator[Result]:
    """Write the model, and each work's rows."""
    shape = models.SHAPES[shape_name]
    model = models.save(shape, folder / "model")
    for name in names:
        work = works.WORKS[name]
        count = work.rows * (works.STEPS + 2)
        rows = models.write_rows(folder / f"{name}-rows.jsonl", count, shape["vocab_size"], **work.lengths)
        works.write(name, model, rows, folder)
    yield {"name": "the benchmark's model and rows"}


def ours(folder: Path, name: str, execution: dict[str, Any]) -> Iterator[Result]:
    """Time fstep on a work, and profile one more step. `execution` has the keys that differ from the defaults."""
    os.environ["FSTEP_CACHE"] = str(folder / "alone")  # the checks timed kernels while they shared the card
    config = works.read(name, folder)["config"]
    config["execution"] |= execution
    request = from_python(config)
    settings = request.config
    mesh = setup.make_mesh(settings.execution)
    with preflight(request, mesh) as ready:
        run = Run(ready)
        run.begin()
        with closing(run.steps(Stopper(settings.train, mesh))) as steps:  # type: ignore[type-var]  # so nothing is saved
            rows = [dict(next(steps).metrics) for _ in range(works.STEPS)]
            yield {
                **works.summary(name, rows),
                "microbatch_tokens": run.model.execution.microbatch_tokens,
                "kernels": choice.in_use(mesh.device, run.model.execution.dtype),
                "picks": choice.picks_for(mesh.device),
            }
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                seconds = next(steps).metrics["step_seconds"]
            yield {"name": ", ".join([name, *execution, "profile"]), **_by_kernel(profile, seconds)}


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
