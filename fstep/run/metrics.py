"""A step's row of metrics, and one row for several steps. docs/metrics.md defines the keys."""

import math
import re
import resource
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch

from fstep.core import sums as totals
from fstep.core.ranks import Ranks
from fstep.core.state import Params, TrainState
from fstep.core.sums import Loss, Sum
from fstep.data.batch import Forest
from fstep.data.example import Example
from fstep.data.windows import Window, sequence_lengths, total_targets
from fstep.models.flops import flops
from fstep.models.model import Model
from fstep.run.config.sections import RunConfig
from fstep.run.inputs import Inputs

MetricsRow = dict[str, Any]


class Standard(NamedTuple):
    """What every step reports, by what becomes of it over several: the latest, the sum, or the rate over them all."""

    levels: Mapping[str, float]
    counts: Mapping[str, float]
    rates: Mapping[str, float]


@attrs.frozen(eq=False)
class Measured:
    """One step's row, with what is needed to add it to other steps'."""

    row: MetricsRow
    sums: Loss
    """The objective's totals and counts."""
    counts: Mapping[str, float]
    """What simply adds up."""
    means: Mapping[str, Sum]
    """The other means, as totals and counts."""


def measured(own: MetricsRow, sums: Loss, rollout: Mapping[str, float | None], standard: Standard) -> Measured:
    """`own` and `sums` are the objective's, and `rollout` is what its `prepare` reported."""
    (levels, counts, rates), seconds = standard, standard.counts["step_seconds"]
    if taken := {*own, *rollout} & {*levels, *counts, *rates}:
        raise ValueError(f"The run itself reports {min(taken)!r}. Give your metric another name.")
    added, means = dict(counts), {name: Sum(rate * seconds, seconds) for name, rate in rates.items()}
    for name, value in rollout.items():
        if value is not None and name.endswith("_seconds"):
            added[name] = value
        elif value is not None:
            count = counts["target_tokens" if name == "kl" else "examples"]
            means[name] = Sum(value * count, count)
    return Measured({**with_perplexity(own), **rollout, **levels, **counts, **rates}, sums, added, means)


def combined(steps: Sequence[Measured]) -> MetricsRow:
    """One row for consecutive steps, as if their windows were one. A skipped step adds only its counts and time."""
    row = dict(steps[-1].row)
    if len(steps) == 1:
        return row
    applied = [step for step in steps if "skipped" not in step.row] or steps[-1:]
    sums = Loss(_added(step.sums.terms for step in applied), _added(step.sums.metrics for step in applied))
    row |= with_perplexity(totals.means(sums))
    row["grad_norm"] = max(step.row["grad_norm"] for step in applied)
    if "skipped" not in applied[-1].row:
        row.pop("skipped", None)
    row |= {name: sum(step.counts.get(name, 0) for step in steps) for name in steps[-1].counts}
    row |= {name: part.mean if part.count else None for name, part in _added(step.means for step in steps).items()}
    if spreads := [step for step in steps if {"reward", "reward_std"} <= step.means.keys()]:
        # The variance of all the rewards is that within the steps plus that between them.
        squares = [step.row["reward_std"] ** 2 + (step.row["reward"] - row["reward"]) ** 2 for step in spreads]
        sizes = [step.counts["examples"] for step in spreads]
        row["reward_std"] = math.sqrt(sum(s * n for s, n in zip(squares, sizes, strict=True)) / sum(sizes))
    return row


def with_perplexity(means: MetricsRow) -> MetricsRow:
    """From the reduced cross-entropy: a mean of perplexities would depend on the split."""
    if "cross_entropy" not in means or "perplexity" in means:
        return means
    nats = means["cross_entropy"]
    return means | {"perplexity": math.exp(nats) if nats is not None and nats < 700 else None}


def _added(parts: Iterable[Mapping[str, Sum]]) -> dict[str, Sum]:
    """Unlike microbatches, steps may differ in their names."""
    total: dict[str, Sum] = {}
    for part in parts:
        total |= {name: total.get(name, Sum(0.0, 0.0)) + value for name, value in part.items()}
    return total


# What a device can do, and how much of its memory a run has used.


# Dense TFLOP/s in 16 bits, as their makers state them. The first name that matches wins.
_PEAKS = {
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H[12]00": 989,
    "B200": 2250,
    "A100": 312,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "MI3(00|25)X": 1307,
}


def peak_flops(device: torch.device, precision: str) -> float | None:
    """The peak in 16 bits, which a run in FP8 is also measured against."""
    return known_peak(torch.cuda.get_device_name(device)) if device.type == "cuda" and precision != "fp32" else None


def known_peak(name: str) -> float | None:
    """A slice of a GPU (MIG) has only some of its peak."""
    found = (peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(rf"\b{pattern}\b", name))
    return None if "MIG" in name else next(found, None)


def free_host_memory() -> float:
    """The bytes that this host, or its container, can still give. Unlimited where the system does not say."""
    free = math.inf
    with suppress(OSError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    with suppress(OSError, ValueError, IndexError):
        group = Path("/sys/fs/cgroup")
        used = int((group / "memory.stat").read_text().partition("anon ")[2].split()[0])
        free = min(free, int((group / "memory.max").read_text()) - used)
    return free


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held: in tensors on a GPU, and resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would begin at the peak of the process that launched this one
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


# The metrics that the run itself measures, whatever the objective.


class Meter:
    def __init__(self, config: RunConfig, inputs: Inputs, model: Model, params: Params, ranks: Ranks) -> None:
        self._inputs, self._device, self._ranks, self._memory = inputs, model.device, ranks, config.log.peak_memory
        self._peak = config.log.peak_flops or peak_flops(model.device, config.execution.precision)
        self._flops = flops(model, params) if self._peak else None

    def read(
        self,
        state: TrainState,
        window: Window,
        updates: Sequence[Sequence[Example]],
        batches: Sequence[Forest],
        seconds: float,
    ) -> tuple[TrainState, Standard]:
        """For the step that led to `state`, which keeps the tokens so far. `batches` are those that this rank ran."""
        own_work = sum(map(self._flops.of, batches)) if self._flops else 0
        own_nodes = sum(len(batch.computed.tokens) for batch in batches)
        computed, work = totals.to_host(self._ranks.all_reduce_sum([own_nodes, own_work]))
        counts, devices = {**self._counts(window, updates), "computed_tokens": int(computed)}, self._ranks.size
        rates = {
            "tokens_per_second": counts["input_tokens"] / seconds,
            "target_tokens_per_second": counts["target_tokens"] / seconds,
            "tokens_per_second_per_device": counts["input_tokens"] / seconds / devices,
        }
        if self._peak:
            rates["mfu"] = work / seconds / devices / self._peak
        so_far = {"total_tokens": state.progress.get("total_tokens", 0) + counts["input_tokens"]}
        levels = {"epoch": self._inputs.windows.epochs(state.cursor), **so_far}
        if self._memory:
            levels["peak_memory_bytes"] = self._ranks.all_reduce_max(peak_memory(self._device), everyone=True)
        state = attrs.evolve(state, progress={**state.progress, **so_far})
        return state, Standard(levels, {**counts, "step_seconds": seconds}, rates)

    def _counts(self, window: Window, updates: Sequence[Sequence[Example]]) -> dict[str, int]:
        examples: Sequence[Example] = window
        # An update that is a Window has the same tokens. An example that several updates train on counts once.
        if len(updates) != 1 or not isinstance(updates[0], Window):
            examples = list({id(example): example for update in updates for example in update}.values())
        drawn = window.by_corpus()
        return {
            "examples": len(window),
            **{f"examples/{name}": count for name, count in drawn.items() if len(drawn) > 1},
            "input_tokens": int(sequence_lengths(examples)[0].sum()),
            "target_tokens": total_targets(examples),
        }
