"""A step's row of metrics, and one row for several steps. docs/metrics.md defines the keys."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from fstep.core import totals
from fstep.core.sums import Loss, Sum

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
