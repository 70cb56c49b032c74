"""`fstep verify`: a few steps of the user's own recipe, cut in several ways, and how far their results lie apart."""

import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import msgspec
import torch

from fstep.core.ranks import find_device
from fstep.errors import InputError
from fstep.run import history
from fstep.run.config.sections import ExecutionConfig, LogConfig, RunConfig
from fstep.run.folder import RunFolder
from fstep.storage import checkpoint

TOLERANCES = {"fp32": (1e-3, 3e-2), "bf16": (5e-2, 0.5), "fp16": (1e-2, 0.5), "fp8": (0.2, 0.7)}
"""Of the metrics, and of the weights' movement: Adam makes a whole step of the rounding of a gradient near 0."""
_DISCRETE = ("accuracy", "clip_fraction")  # one near tie moves these by a whole example
_LAYOUT_METRICS = ("loss_scale", "computed_tokens", "_seconds", "_per_second", "_per_device", "mfu")
_DERIVED = ("perplexity",)  # cross_entropy is compared; the exponential would only magnify its rounding
_ROW = "{:<34}{:>10}{:>11}{:>10}{:>10}  {}"


@attrs.frozen
class Trial:
    name: str
    ranks: int = 1
    execution: dict[str, Any] = attrs.field(factory=dict)
    resumed: bool = False


def verify(config: RunConfig, steps: int, ranks: int | None) -> int:
    """Print the table. The status is 0 if every trial that could run agrees with the first, else 1."""
    first, *others = _trials(config, ranks, steps)
    with tempfile.TemporaryDirectory(prefix="fstep-verify-") as scratch:
        recipe, baseline = Path(scratch, "config.json"), RunFolder(Path(scratch, "baseline"))
        recipe.write_bytes(msgspec.json.encode(msgspec.structs.replace(config, log=LogConfig())))  # no trackers
        if problem := _run(first, recipe, baseline, steps):
            raise InputError(f"The recipe does not run as it is: {problem[1]}")
        record = baseline.record
        assert record is not None
        (tolerance, drift), failed, refused = TOLERANCES[record.plan.config.execution.precision], 0, 0
        others.insert(1, _in_chunks(first, baseline))
        unmoved = RunFolder(Path(scratch, "unmoved"))
        _run(first, recipe, unmoved, 1, 'optimizer={"kind": "sgd", "lr": 0}')  # the user's own may refuse that rate
        movement = _distance(unmoved, baseline)
        shutil.rmtree(unmoved.path)
        print(f"The largest relative difference over {max(baseline.checkpoints())} steps, from the run {first.name}:")
        print(_ROW.format("", "loss", "grad_norm", "metrics", "weights", ""), flush=True)
        for trial in others:
            with tempfile.TemporaryDirectory(dir=scratch) as output:
                folder = RunFolder(Path(output))
                if problem := _run(trial, recipe, folder, steps):
                    cells, verdict = [""] * 4, ": ".join(problem)
                else:
                    gaps = [*_differences(folder, baseline), _distance(folder, baseline) / (movement or 1.0)]
                    exact = trial.resumed and not config.execution.compile
                    agrees = not any(gaps) if exact else max(gaps[:-1]) <= tolerance and gaps[-1] <= drift
                    cells, verdict = [f"{gap:.0e}" if gap else "0" for gap in gaps], "same" if agrees else "DIFFERENT"
            failed += verdict.startswith(("DIFFERENT", "FAILED"))
            refused += verdict.startswith("refused")
            print(_ROW.format(trial.name, *cells, verdict), flush=True)
    if failed:
        print(f"FAILED: {failed} of {len(others)} trials. For your own objective, fstep.testing.check names the cause.")
    else:
        print(f"PASSED: {len(others) - refused} trials give one result" + f"; {refused} could not run." * bool(refused))
    return int(bool(failed))


def _trials(config: RunConfig, ranks: int | None, steps: int) -> Iterator[Trial]:
    """The config's own layout comes first, since the model may fit no other."""
    asked = config.execution
    room = torch.cuda.device_count() if find_device(asked.device).type == "cuda" else 2
    ranks = ranks or max(min(2, room), asked.fewest_ranks)
    own = ranks if asked.shard or asked.fewest_ranks > 1 else 1
    yield Trial("as configured", own)
    yield Trial("one example a microbatch", own, {"microbatch_tokens": 1, "recompute": True, "chunked": False})
    yield Trial("the plain path" if asked.packed else "the packed path", own, {"packed": not asked.packed})
    if steps > 1:
        yield Trial("stopped and resumed", own, resumed=True)
    layouts: dict[str, tuple[int, dict[str, Any]]] = {"one process": (1, {})}
    if ranks > 1:
        layouts |= {
            f"{ranks} ranks, replicated": (ranks, {}),
            f"{ranks} ranks, sharded": (ranks, {"shard": True}),
            f"{ranks} ranks, tensor parallel": (ranks, {"tensor_parallel": ranks}),
            f"{ranks} ranks, context parallel": (ranks, {"context_parallel": ranks}),
        }
    if ranks > 2 and ranks % 2 == 0:
        layouts[f"{ranks // 2} sharded x 2 tensor parallel"] = ranks, {"shard": True, "tensor_parallel": 2}
        layouts[f"{ranks // 2} sharded x 2 context parallel"] = ranks, {"shard": True, "context_parallel": 2}
        layouts[f"2 copies, sharded {ranks // 2} ways"] = ranks, {"shard_group": ranks // 2}
    for name, (size, keys) in layouts.items():
        if (size, splits := ExecutionConfig(**keys).splits) != (own, asked.splits):
            yield Trial(name, size, splits)


def _in_chunks(first: Trial, baseline: RunFolder) -> Trial:
    """With a budget that cuts a typical example in three, and with offload."""
    record, row = baseline.record, next(row for row in history.read(baseline) if row["step"])
    assert record is not None
    config = record.plan.config
    third = row["computed_tokens"] // (3 * config.train.batch_size * config.execution.context_parallel)
    budget = max(1, min(third, (config.execution.microbatch_tokens or 0) // 2))
    return Trial(
        "in chunks, with offload", first.ranks, {"microbatch_tokens": budget, "chunked": True, "offload": True}
    )


def _run(trial: Trial, recipe: Path, folder: RunFolder, steps: int, *changes: str) -> tuple[str, str] | None:
    """What went wrong, if anything: a layout that fstep refuses is no failure."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={trial.ranks}",
    ]
    keys = [f"execution.{key}={json.dumps(value)}" for key, value in trial.execution.items()]
    command = [
        sys.executable,
        *(launcher if trial.ranks > 1 else ()),
        "-m",
        "fstep",
        "train",
        str(recipe),
        *keys,
        *changes,
    ]
    for stop in (1, steps) if trial.resumed else (steps,):
        arguments = [f"output={folder.path}", "execution.deterministic=true", f"--stop-after={stop}"]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
        if done.returncode:
            lines = done.stderr.splitlines() or [f"status {done.returncode}"]
            if refusal := next((line for line in lines if line.startswith("error: ")), None):
                unable = not (folder.path / "run.json").is_file() or "out of memory" in refusal.lower()
                return "refused" if unable else "FAILED", refusal.removeprefix("error: ")
            return "FAILED", next((line for line in lines if "Error: " in line), lines[-1])
    return None


def _differences(found: RunFolder, wanted: RunFolder) -> list[float]:
    """In the loss, the gradient's norm, and the other metrics."""
    gaps = dict.fromkeys(("loss", "grad_norm", "metrics"), 0.0)
    for ours, theirs in zip(history.read(found), history.read(wanted), strict=True):
        for key in (key for key in ours | theirs if not key.endswith(_LAYOUT_METRICS + _DERIVED + _DISCRETE)):
            column = key if key in gaps else "metrics"
            # A metric such as a margin may be near 0 by cancellation, so below 1 its difference is absolute.
            gaps[column] = max(gaps[column], _gap(ours.get(key), theirs.get(key), floor=float(column == "metrics")))
    return list(gaps.values())


def _distance(*runs: RunFolder) -> float:
    """Between their last weights."""
    first, second = (checkpoint.load_params(max(run.checkpoints().items())[1], "cpu") for run in runs)
    return math.hypot(*(float((first[name] - tensor).norm()) for name, tensor in second.items()))


def _gap(found: Any, wanted: Any, floor: float) -> float:
    if found == wanted:
        return 0.0
    numbers = all(isinstance(value, int | float) for value in (found, wanted))
    return abs(found - wanted) / max(abs(found), abs(wanted), floor) if numbers else math.inf
