"""What a run has done so far: its logged rows, the steps it skipped, whether it still improves, and its export."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from fstep.errors import InputError
from fstep.run.config.sections import CheckpointConfig, RunConfig
from fstep.run.folder import RunFolder
from fstep.run.record import Record

_MAIN_METRICS = {
    "sft": ("loss",),
    "distill": ("loss",),
    "dpo": ("loss", "reward/accuracy", "reward/margin"),
    "kto": ("loss", "reward/chosen", "reward/rejected"),
    "reward": ("loss", "reward/accuracy", "reward/margin"),
    "grpo": ("reward", "completion_length", "entropy"),
    "ppo": ("reward", "kl", "loss/value"),
}


def read(folder: RunFolder) -> list[dict[str, Any]]:
    """Read the rows of `metrics.jsonl`. An unfinished last line is left out, since a run may be writing it."""
    path = folder.path / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
        elif line.strip():
            raise InputError(f"{folder.shown(path)}:{number} is not a row of metrics. Remove that line.")
    return rows


def by_step(folder: RunFolder, step: int) -> dict[int, dict[str, Any]]:
    """Read each step's metrics, in a run that must have reached `step`."""
    logged = {row["step"]: row for row in read(folder) if row["step"]}
    if step not in logged:
        advice = f"Its log ends at step {max(logged)}. Choose an earlier one." if logged else "Train it first."
        raise InputError(f"{folder.shown()} never reached step {step}. {advice}")
    return logged


def skipped_steps(folder: RunFolder, last: float = math.inf) -> str | None:
    """Say how many of the steps up to `last` changed no weight, and why. None if all of them trained."""
    try:
        rows = [row for row in read(folder) if 0 < row["step"] <= last]
    except InputError:  # a damaged log is no reason to withhold the weights
        return None
    reasons = [str(row["skipped"]) for row in rows if "skipped" in row]
    counts = Counter("were not finite" if reason.startswith("non-finite") else "had no targets" for reason in reasons)
    if not counts:
        return None
    causes = ", and ".join(f"{count:,} of {len(rows):,} steps {cause}" for cause, count in counts.items())
    return f"{causes}. They changed no weight, so only {len(rows) - len(reasons):,} trained."


def main_metrics(config: RunConfig | None, rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those of the logged metrics that a run of this objective is judged by."""
    of_objective = _MAIN_METRICS.get(config.objective.method if config else "", ("loss", "reward"))
    names = [f"{prefix}{name}" for name in of_objective for prefix in ("", "eval/")]
    if config and config.eval:
        names += [*(f"eval/score/{entry.metric_name}" for entry in config.eval.entries), config.checkpoint.metric or ""]
    logged = {key for row in rows for key in row}
    return [name for name in dict.fromkeys(names) if name in logged]


def ranking(config: RunConfig, rows: Sequence[Mapping[str, Any]]) -> CheckpointConfig:
    """What ranks a run's evaluations: its own choice, or else its first score, its reward or its loss."""
    if config.checkpoint.metric:
        return config.checkpoint
    scores = [f"eval/score/{entry.metric_name}" for entry in config.eval.entries] if config.eval else []
    rising = next((key for key in (*scores, "eval/reward") if any(key in row for row in rows)), None)
    return CheckpointConfig(highest=rising) if rising else CheckpointConfig(lowest="eval/loss")


def best_row(config: RunConfig, rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """The row of the best evaluation after step 0, if there is one."""
    by_step = {row["step"]: row for row in rows if row["step"]}
    return by_step.get(ranking(config, rows).best(by_step))


def labels(names: Sequence[str]) -> list[str]:
    """Label each run by its path, less the folders that they all share."""
    paths = [Path(os.path.abspath(Path(name).expanduser())) for name in names]  # noqa: PTH100 (a link keeps its name)
    if len(set(paths)) < len(paths):
        raise InputError("A run is given twice. Give each once.")
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


class Patience:
    """Counts evaluations since the last gain. A resume goes on from the logged `rows`, which never lag a checkpoint."""

    def __init__(self, config: RunConfig, rows: Iterable[Mapping[str, Any]]) -> None:
        self.metric = config.checkpoint.metric or ""
        self.waited = 0
        self._score = config.checkpoint.score
        self._config = config.eval
        self._best = math.inf
        for row in rows:
            self.see(row)

    @property
    def exhausted(self) -> bool:
        return bool(self._config and self._config.patience and self.waited >= self._config.patience)

    def see(self, row: Mapping[str, Any]) -> None:
        """Count the row's evaluation, if it has one. That of step 0 has no checkpoint, so it does not compete."""
        if self._config and self.metric in row and row["step"]:
            if self._score(row) < self._best - self._config.min_delta:
                self._best = self._score(row)
                self.waited = 0
            else:
                self.waited += 1


def export_record(config: RunConfig, steps: int, step: int) -> dict[str, Any]:
    """Describe, for run.json, the export of `step` in a run of at most `steps`."""
    record = {"step": step, **msgspec.to_builtins(config.export)}
    if config.eval and config.eval.patience:
        record["ends"] = [steps, config.eval.patience, config.eval.min_delta]
    return record


def is_exported(config: RunConfig, steps: int, past: Record | None) -> bool:
    """Whether the run has written the export that this config asks for."""
    if not (past and past.exported):
        return False
    step = past.exported.get("step", 0) if "ends" in past.exported else steps
    wanted = export_record(config, steps, step)
    # auto leaves the dtype open, so an export in the base's own is not written again on that account.
    return past.exported == wanted or (wanted["dtype"] == "auto" and past.exported == wanted | {"dtype": "source"})
