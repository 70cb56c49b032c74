"""`fstep verify`: a few steps of the user's own recipe, cut in several ways, and how far their results lie apart."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import msgspec
import torch
from msgspec.structs import replace

from fstep.core.ranks import find_device
from fstep.errors import InputError
from fstep.run import estimate, history, origin
from fstep.run.config.sections import SPLIT_TOLERANCES, ExecutionConfig, LogConfig, RunConfig
from fstep.run.folder import RunFolder
from fstep.storage import checkpoint

_WEIGHT_TOLERANCES = {"fp32": 3e-2, "bf16": 0.5, "fp16": 0.5, "fp8": 0.7}
"""As shares of the weights' movement. They are wide: Adam makes a whole step of the rounding of a gradient near 0."""
_DISCRETE = ("accuracy", "clip_fraction", "routing_changed", "expert_load/")  # one near tie moves these by a lot
_LAYOUT_METRICS = ("loss_scale", "computed_tokens", "_seconds", "_per_second", "_per_device", "mfu")
_DERIVED = ("perplexity",)  # cross_entropy is compared; the exponential would only magnify its rounding
_NOT_COMPARED = _LAYOUT_METRICS + _DERIVED + _DISCRETE
_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
_ROW = "{:<34}{:>10}{:>11}{:>10}{:>10}  {}"


@attrs.frozen
class Trial:
    """One way to run the recipe."""

    name: str
    ranks: int = 1
    execution: dict[str, Any] = attrs.field(factory=dict)
    resumed: bool = False
    threads: int | None = None
    keeps_cut: bool = True
    """Whether an exact run has the same microbatches and kernels in this trial, and so must have the same bits."""


class Problem(NamedTuple):
    verdict: str  # "FAILED", or "refused": a layout that fstep refuses is no failure
    reason: str


def verify(config: RunConfig, steps: int, ranks: int | None) -> int:
    """Run the trials and print their table. Return 0 if every one that could run agrees with the first, else 1."""
    asked = config.execution
    if asked.precision == "auto" and find_device(asked.device).type == "cpu" and not asked.exact:
        config = replace(config, execution=replace(asked, precision="fp32"))  # rounding would hide faults
    room = torch.cuda.device_count() if find_device(asked.device).type == "cuda" else 2
    ranks = ranks or max(min(2, room), asked.fewest_ranks)
    first, *others = _trials(config.execution, ranks, steps)
    failed = refused = 0
    with tempfile.TemporaryDirectory(prefix="fstep-verify-") as scratch:
        recipe = Path(scratch, "config.json")
        recipe.write_bytes(msgspec.json.encode(replace(config, log=LogConfig())))  # no trackers
        baseline = RunFolder(Path(scratch, "baseline"))
        if problem := _run(first, recipe, baseline, steps):
            raise InputError(f"The recipe does not run as it is: {problem.reason}")
        assert baseline.record is not None
        planned = baseline.record.plan.config
        others.insert(1, _in_chunks(first, planned, baseline))
        source = origin.open_model(planned, baseline)
        experts = estimate.without_loading(source, planned.model, None, planned.objective.head).expert_count
        others += _layouts(asked, first.ranks, ranks, experts)
        budget = [f"execution.microbatch_tokens={planned.execution.microbatch_tokens}"] if asked.exact else []
        unmoved = RunFolder(Path(scratch, "unmoved"))
        _run(first, recipe, unmoved, 1, 'optimizer={"kind": "sgd", "lr": 0}')  # the user's own may refuse that rate
        movement = _distance(unmoved, baseline)
        shutil.rmtree(unmoved.path)

        print(f"The largest relative difference over {max(baseline.checkpoints())} steps, from the run {first.name}:")
        print(_ROW.format("", "loss", "grad_norm", "metrics", "weights", ""), flush=True)
        for trial in others:
            with tempfile.TemporaryDirectory(dir=scratch) as output:
                folder = RunFolder(Path(output))
                if problem := _run(trial, recipe, folder, steps, *budget):
                    cells = [""] * 4
                    verdict = ": ".join(problem)
                else:
                    gaps = [*_metric_gaps(folder, baseline), _distance(folder, baseline) / (movement or 1.0)]
                    cells = [f"{gap:.0e}" if gap else "0" for gap in gaps]
                    verdict = _verdict(trial, gaps, planned.execution)
            failed += verdict.startswith(("DIFFERENT", "FAILED"))
            refused += verdict.startswith("refused")
            print(_ROW.format(trial.name, *cells, verdict), flush=True)
    if failed:
        print(f"FAILED: {failed} of {len(others)} trials. For your own objective, fstep.testing.check names the cause.")
        return 1
    remark = f"; {refused} could not run." if refused else ""
    print(f"PASSED: {len(others) - refused} trials give one result{remark}")
    return 0


def _trials(asked: ExecutionConfig, ranks: int, steps: int) -> Iterator[Trial]:
    """List the trials in the config's own layout. They come first, since the model may fit no other."""
    usual = ranks if asked.shard or asked.fewest_ranks > 1 else 1
    yield Trial("as configured", usual)
    alone = {"microbatch_tokens": 1, "recompute": True, "chunked": False}
    yield Trial("one example a microbatch", usual, alone, keeps_cut=False)
    other_path = "the plain path" if asked.packed else "the packed path"
    yield Trial(other_path, usual, {"packed": not asked.packed}, keeps_cut=False)
    if asked.exact:
        yield Trial("recomputed, with offload", usual, {"recompute": True, "offload": True})
        yield Trial("one thread", usual, threads=1)
    if steps > 1:
        yield Trial("stopped and resumed", usual, resumed=True)


def _layouts(asked: ExecutionConfig, usual: int, ranks: int, experts: int) -> Iterator[Trial]:
    """List the layouts other than that on the `usual` ranks, for a model with so many `experts` that can be divided."""
    layouts = [Trial("one process")]
    if ranks > 1:
        layouts.append(Trial(f"{ranks} ranks, replicated", ranks))
        layouts.append(Trial(f"{ranks} ranks, sharded", ranks, {"shard": True}))
        layouts.append(Trial(f"{ranks} ranks, tensor parallel", ranks, {"tensor_parallel": ranks}))
        layouts.append(Trial(f"{ranks} ranks, context parallel", ranks, {"context_parallel": ranks}))
    if ranks > 2 and ranks % 2 == 0:
        half = ranks // 2
        layouts.append(Trial(f"{half} sharded x 2 tensor parallel", ranks, {"shard": True, "tensor_parallel": 2}))
        layouts.append(Trial(f"{half} sharded x 2 context parallel", ranks, {"shard": True, "context_parallel": 2}))
        layouts.append(Trial(f"2 copies, sharded {half} ways", ranks, {"shard_group": half}))
    if experts and (size := math.gcd(ranks, experts)) > 1:
        layouts.append(Trial(f"{ranks} ranks, expert parallel", ranks, {"expert_parallel": size}))
        layouts.append(Trial(f"{ranks} sharded, expert parallel", ranks, {"shard": True, "expert_parallel": size}))
    for layout in layouts:
        splits = ExecutionConfig(**layout.execution).splits  # all of them, so that none of the config's remains
        if asked.exact and layout.execution.keys() & {"tensor_parallel", "context_parallel"}:
            continue
        if layout.ranks != usual or splits != asked.splits:
            yield Trial(layout.name, layout.ranks, splits)


def _in_chunks(first: Trial, planned: RunConfig, baseline: RunFolder) -> Trial:
    """Make a trial with offload, whose budget cuts a typical example in three."""
    row = next(row for row in history.read(baseline) if row["step"])
    third = row["computed_tokens"] // (3 * planned.train.batch_size * planned.execution.context_parallel)
    budget = max(1, min(third, (planned.execution.microbatch_tokens or 0) // 2))
    execution = {"microbatch_tokens": budget, "chunked": True, "offload": True}
    return Trial("in chunks, with offload", first.ranks, execution, keeps_cut=False)


def _run(trial: Trial, recipe: Path, folder: RunFolder, steps: int, *overrides: str) -> Problem | None:
    """Train the trial into `folder`, in processes of its own. Return what went wrong, if anything."""
    launcher = [*_TORCHRUN, f"--nproc-per-node={trial.ranks}"] if trial.ranks > 1 else []
    keys = [f"execution.{key}={json.dumps(value)}" for key, value in trial.execution.items()]
    keys = [*overrides, *keys, f"output={folder.path}", "execution.deterministic=true"]
    environment = os.environ | ({"OMP_NUM_THREADS": str(trial.threads)} if trial.threads else {})
    command = [sys.executable, *launcher, "-m", "fstep", "train", str(recipe), *keys]
    for stop in (1, steps) if trial.resumed else (steps,):
        done = subprocess.run([*command, f"--stop-after={stop}"], capture_output=True, text=True, env=environment)
        if done.returncode:
            lines = done.stderr.splitlines() or [f"status {done.returncode}"]
            if refusal := next((line for line in lines if line.startswith("error: ")), None):
                unable = not (folder.path / "run.json").is_file() or "out of memory" in refusal.lower()
                return Problem("refused" if unable else "FAILED", refusal.removeprefix("error: "))
            return Problem("FAILED", next((line for line in lines if "Error: " in line), lines[-1]))
    return None


def _verdict(trial: Trial, gaps: list[float], execution: ExecutionConfig) -> str:
    """Judge the gaps in the metrics, and lastly in the weights. A resume and an exact run may have none."""
    if (trial.resumed and not execution.compile) or (execution.exact and trial.keeps_cut):
        return "DIFFERENT bits" if any(gaps) else "same bits"
    precision = execution.precision
    is_rounding = max(gaps[:-1]) <= SPLIT_TOLERANCES[precision] and gaps[-1] <= _WEIGHT_TOLERANCES[precision]
    return "same" if is_rounding else "DIFFERENT"


def _metric_gaps(run: RunFolder, baseline: RunFolder) -> list[float]:
    """Find the largest relative difference in the loss, in the gradient's norm, and in the other metrics."""
    gaps = dict.fromkeys(("loss", "grad_norm", "metrics"), 0.0)
    for row, expected in zip(history.read(run), history.read(baseline), strict=True):
        for key in (key for key in row | expected if not key.rstrip("0123456789_").endswith(_NOT_COMPARED)):
            column = key if key in gaps else "metrics"
            # A margin may be near 0 by cancellation, as a policy's loss is, so below 1 its difference is absolute.
            floor = 1.0 if column == "metrics" or (column == "loss" and "reward" in expected) else 0.0
            gaps[column] = max(gaps[column], _gap(row.get(key), expected.get(key), floor))
    return list(gaps.values())


def _gap(value: Any, expected: Any, floor: float) -> float:
    if value == expected:
        return 0.0
    are_numbers = isinstance(value, int | float) and isinstance(expected, int | float)
    return abs(value - expected) / max(abs(value), abs(expected), floor) if are_numbers else math.inf


def _distance(*runs: RunFolder) -> float:
    """Measure the L2 distance between two runs' last weights."""
    first, second = (checkpoint.load_params(max(run.checkpoints().items())[1], "cpu") for run in runs)
    return math.hypot(*(float((first[name] - tensor).norm()) for name, tensor in second.items()))
