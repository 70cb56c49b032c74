"""Adding up sums: over microbatches, over ranks, and onto the host."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core.sums import Loss, Sum

Value = Tensor | float


def detached(sums: Mapping[str, Sum], own: bool = True) -> dict[str, Sum]:
    """In float64, which holds counts exactly. A microbatch that is not this rank's `own` adds nothing."""

    def widen(value: Value) -> Value:
        if isinstance(value, Tensor):
            return value.detach().double() if own else torch.zeros_like(value, dtype=torch.float64)
        return float(value) if own else 0.0

    return {name: Sum(widen(part.total), widen(part.count)) for name, part in sums.items()}


def add_named(parts: Iterable[Mapping[str, Sum]]) -> dict[str, Sum]:
    """Each part is added as it comes, since a statistic may be a large tensor."""
    total = dict(next(parts := iter(parts), {}))
    for part in parts:
        if part.keys() != total.keys():
            raise ValueError(
                f"One microbatch returned {sorted(total)} and another {sorted(part)}. Return the same names every "
                "time, with Sum(0, 0) where there is nothing to count."
            )
        total = {name: total[name] + part[name] for name in total}
    return total


def add(losses: Sequence[Loss]) -> Loss:
    return Loss(add_named([loss.terms for loss in losses]), add_named([loss.metrics for loss in losses]))


def means(sums: Loss) -> dict[str, Any]:
    """The metrics of reduced sums. What is undefined or not finite is None, never 0."""
    terms = {f"loss/{name}": term for name, term in sums.terms.items()}
    counted = [term.mean for term in terms.values() if term.count]
    named = {
        "loss": Sum(sum(counted), bool(counted)),
        **(terms if len(terms) > 1 else {}),
        **sums.metrics,
    }
    return {name: part.mean if part.count and math.isfinite(part.mean) else None for name, part in named.items()}


def flatten(sums: Loss) -> list[Value]:
    """In the order of the names, which is the same on every rank."""
    parts = [group[name] for group in (sums.terms, sums.metrics) for name in sorted(group)]
    return [value for part in parts for value in (part.total, part.count)]


def unflatten(like: Loss, values: Iterator[Any]) -> Loss:
    groups = []
    for group in (like.terms, like.metrics):
        found = {name: Sum(next(values), next(values)) for name in sorted(group)}
        groups.append({name: found[name] for name in group})
    return Loss(*groups)


def to_host(values: Sequence[Value]) -> Iterator[float]:
    """In one transfer."""
    remote = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    fetched = iter(torch.stack(remote).tolist() if remote else [])
    return (next(fetched) if isinstance(value, Tensor) and not value.is_cpu else float(value) for value in values)
