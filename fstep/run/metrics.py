"""Measuring a step: its row of metrics, one row for several, and the machine's limits. docs/metrics.md has the keys."""

import math
import re
import resource
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
import torch

from fstep.core.ranks import Ranks
from fstep.core.state import Params, TrainState
from fstep.core.sums import Loss, Sum, means, to_host
from fstep.data.batch import Forest
from fstep.data.example import Example
from fstep.data.windows import Window, sequence_lengths, total_targets
from fstep.models.model import Model, flops
from fstep.run.config.sections import RunConfig

if TYPE_CHECKING:
    from fstep.run.inputs import Inputs

MetricsRow = dict[str, Any]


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


class Standard(NamedTuple):
    """The metrics that every step has, by what a report over several takes: the latest, the sum, or the mean rate."""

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


class Meter:
    """Measures a step's tokens, speed and memory, whatever the objective."""

    def __init__(self, config: RunConfig, inputs: "Inputs", model: Model, params: Params, ranks: Ranks) -> None:
        self._windows = inputs.windows
        self._device = model.device
        self._ranks = ranks
        self._logs_memory = config.log.peak_memory
        self._peak_flops = config.log.peak_flops
        if not self._peak_flops and model.device.type == "cuda" and config.execution.precision != "fp32":
            self._peak_flops = known_peak(torch.cuda.get_device_name(model.device))  # FP8 is measured against it too
        self._flops = flops(model, params) if self._peak_flops else None

    def read(
        self,
        state: TrainState,
        window: Window,
        updates: Sequence[Sequence[Example]],
        batches: Sequence[Forest],
        seconds: float,
    ) -> tuple[TrainState, Standard]:
        """Measure the step that led to `state`, and add its tokens to the state's total. This rank ran `batches`."""
        local_flops = sum(map(self._flops.of, batches)) if self._flops else 0
        local_tokens = sum(len(batch.computed.tokens) for batch in batches)
        computed_tokens, step_flops = to_host(self._ranks.all_reduce_sum([local_tokens, local_flops]))
        counts = {**_count_tokens(window, updates), "computed_tokens": int(computed_tokens)}
        rates = {
            "tokens_per_second": counts["input_tokens"] / seconds,
            "target_tokens_per_second": counts["target_tokens"] / seconds,
            "tokens_per_second_per_device": counts["input_tokens"] / seconds / self._ranks.size,
        }
        if self._peak_flops:
            rates["mfu"] = step_flops / seconds / self._ranks.size / self._peak_flops
        total_tokens = state.progress.get("total_tokens", 0) + counts["input_tokens"]
        levels = {"epoch": self._windows.epochs(state.cursor), "total_tokens": total_tokens}
        if self._logs_memory:
            levels["peak_memory_bytes"] = self._ranks.all_reduce_max(peak_memory(self._device), everyone=True)
        state = attrs.evolve(state, progress={**state.progress, "total_tokens": total_tokens})
        return state, Standard(levels, {**counts, "step_seconds": seconds}, rates)


def _count_tokens(window: Window, updates: Sequence[Sequence[Example]]) -> dict[str, int]:
    examples: Sequence[Example] = window
    # An update that is a Window has the same tokens. An example that several updates train on counts once.
    if len(updates) != 1 or not isinstance(updates[0], Window):
        examples = list({id(example): example for update in updates for example in update}.values())
    by_corpus = window.by_corpus()
    return {
        "examples": len(window),
        **{f"examples/{name}": count for name, count in by_corpus.items() if len(by_corpus) > 1},
        "input_tokens": int(sequence_lengths(examples)[0].sum()),
        "target_tokens": total_targets(examples),
    }


def measured(row: MetricsRow, sums: Loss, rollout: Mapping[str, float | None], standard: Standard) -> Measured:
    """Join a step's metrics: the objective's `row` and `sums`, the `rollout` of its `prepare`, and the meter's."""
    levels, counts, rates = standard
    if taken := {*row, *rollout} & {*levels, *counts, *rates}:
        raise ValueError(f"The run itself reports {min(taken)!r}. Give your metric another name.")
    added = dict(counts)
    averaged = {name: Sum(rate * counts["step_seconds"], counts["step_seconds"]) for name, rate in rates.items()}
    for name, value in rollout.items():
        if value is not None and name.endswith("_seconds"):
            added[name] = value
        elif value is not None:
            count = counts["target_tokens" if name == "kl" else "examples"]
            averaged[name] = Sum(value * count, count)
    return Measured({**with_perplexity(row), **rollout, **levels, **counts, **rates}, sums, added, averaged)


def combined(steps: Sequence[Measured]) -> MetricsRow:
    """Make one row of consecutive steps, as if their windows were one. A skipped step adds only its counts and time."""
    row = dict(steps[-1].row)
    if len(steps) == 1:
        return row
    applied = [step for step in steps if "skipped" not in step.row] or steps[-1:]
    sums = Loss(_add(step.sums.terms for step in applied), _add(step.sums.metrics for step in applied))
    row |= with_perplexity(means(sums))
    row["grad_norm"] = max(step.row["grad_norm"] for step in applied)
    if "skipped" not in applied[-1].row:
        row.pop("skipped", None)
    row |= {name: sum(step.counts.get(name, 0) for step in steps) for name in steps[-1].counts}
    row |= {name: part.mean if part.count else None for name, part in _add(step.means for step in steps).items()}
    if rollouts := [step for step in steps if {"reward", "reward_std"} <= step.means.keys()]:
        # The variance of all the rewards is that within the steps plus that between them.
        squares = [step.row["reward_std"] ** 2 + (step.row["reward"] - row["reward"]) ** 2 for step in rollouts]
        sizes = [step.counts["examples"] for step in rollouts]
        total = sum(square * size for square, size in zip(squares, sizes, strict=True))
        row["reward_std"] = math.sqrt(total / sum(sizes))
    return row


def with_perplexity(row: MetricsRow) -> MetricsRow:
    """Add the perplexity of the row's cross-entropy. A mean of perplexities would depend on the split."""
    if "cross_entropy" not in row or "perplexity" in row:
        return row
    nats = row["cross_entropy"]
    return row | {"perplexity": math.exp(nats) if nats is not None and nats < 700 else None}


def _add(parts: Iterable[Mapping[str, Sum]]) -> dict[str, Sum]:
    """Add the sums of several steps, by name. Unlike microbatches, steps may differ in their names."""
    total: dict[str, Sum] = {}
    for part in parts:
        total |= {name: total.get(name, Sum(0.0, 0.0)) + value for name, value in part.items()}
    return total


def known_peak(name: str) -> float | None:
    """Look up a GPU's peak FLOPs a second, by its name. A slice of one (MIG) has only some, so it is unknown."""
    matches = (peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(rf"\b{pattern}\b", name))
    return None if "MIG" in name else next(matches, None)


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
