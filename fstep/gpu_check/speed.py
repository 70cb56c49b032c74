"""fstep's side of each timed work. One more step is profiled."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from fstep.gpu_check import models, works
from fstep.gpu_check.jobs import Result
from fstep.kernels import choice, timing
from fstep.run import setup
from fstep.run.callbacks.stopping import Stopper
from fstep.run.preflight import given
from fstep.run.preflight.preflight import preflight
from fstep.run.run import Run

_NOT_GIVEN = ("data", "eval_data", "model", "tokenizer", "objective")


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
    """`execution` has the keys of that section that differ from the defaults."""
    os.environ["FSTEP_CACHE"] = str(folder / "alone")  # the checks timed kernels while they shared the card
    config = works.read(name, folder)["config"]
    config["execution"] |= execution
    settings, objects = given.configure(config, **dict.fromkeys(_NOT_GIVEN))
    mesh = setup.make_mesh(settings.execution)
    with preflight(settings, mesh, objects) as ready:
        (run := Run(ready)).begin()
        with closing(run.steps(Stopper(settings.train, mesh))) as steps:  # type: ignore[type-var]  # so nothing is saved
            rows = [dict(next(steps).metrics) for _ in range(works.STEPS)]
            yield {
                **works.summary(name, rows),
                "microbatch_tokens": run.model.execution.microbatch_tokens,
                "kernels": choice.in_use(mesh.device, run.model.execution.dtype),
                "picks": timing.picks_for(mesh.device),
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
