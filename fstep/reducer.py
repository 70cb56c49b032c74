"""The one reducer: adds sums and gradients over microbatches, and divides once. It only reads the state."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep import passes
from fstep.state import Params, TrainState, working_dtype
from fstep.sums import Context, Loss, Sum

Function = Callable[..., Any]


@attrs.frozen(eq=False)
class Gradient:
    """One update's gradient, before clipping."""

    grads: Params
    norm: float
    _sums: Loss = attrs.field(repr=False)

    @property
    def skipped(self) -> str | None:
        """Why this gradient makes no update, if it makes none."""
        if not any(term.count for term in self._sums.terms.values()):
            return "no targets"
        if not math.isfinite(self.norm):
            return "non-finite gradient"
        return None if means(self._sums)["loss"] is not None else "non-finite loss"

    @property
    def metrics(self) -> dict[str, Any]:
        skipped = self.skipped
        norm = self.norm if math.isfinite(self.norm) and skipped != "no targets" else None
        return {**means(self._sums), "grad_norm": norm, **({"skipped": skipped} if skipped else {})}


def gradient(
    loss_fn: Function, measure: Function | None, state: TrainState, batches: Sequence[object], context: Context
) -> Gradient:
    params = state.params
    leaves = {name: params[name].detach().requires_grad_() for name in state.opt_state}
    for leaf in leaves.values():
        leaf.grad_dtype = working_dtype(leaf)
    context = attrs.evolve(context, stats=first_pass(measure, params, batches, context))
    counts: dict[str, Tensor | float] = {}
    parts = []
    with torch.enable_grad():
        for index, batch in enumerate(batches):
            loss = passes.as_loss(passes.call(loss_fn, params | leaves, batch, context, index))
            parts.append(_detached(loss))
            # With one term the division can come last. With several, each needs its count before backward.
            if len(loss.terms) > 1 and not counts:
                counts = _counts(parts[0], lambda: _forward(loss_fn, params, batches, context, start=1), context.stats)
            _backward(loss, counts)
    sums = add(parts)
    grads = {n: torch.zeros_like(p, dtype=working_dtype(p)) if p.grad is None else p.grad for n, p in leaves.items()}
    if len(sums.terms) == 1:
        (term,) = sums.terms.values()
        scale = Sum(1.0, term.count).mean
        for grad in grads.values():
            grad.mul_(scale)
    sums, (norm, *expected) = _read(sums, [_norm(grads.values()), *counts.values()])
    for name, count in zip(counts, expected, strict=True):
        if not math.isclose(count, sums.terms[name].count, rel_tol=1e-6):
            raise ValueError(
                f"The term {name!r} counted {sums.terms[name].count:g}, but the first pass over the window counted "
                f"{count:g}. measure and the loss function must take their counts from the same mask."
            )
    return Gradient(grads, norm, sums)


def evaluate(
    loss_fn: Function, measure: Function | None, params: Params, batches: Sequence[object], context: Context
) -> Loss:
    """The reduced sums, with no gradient."""
    context = attrs.evolve(context, stats=first_pass(measure, params, batches, context))
    return _read(add(_forward(loss_fn, params, batches, context)), [])[0]


def add(losses: Sequence[Loss]) -> Loss:
    return Loss(_add([loss.terms for loss in losses]), _add([loss.metrics for loss in losses]))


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


@torch.no_grad()
def first_pass(measure: Function | None, params: Params, batches: Sequence[object], context: Context) -> dict[str, Sum]:
    if measure is None:
        return {}
    results = [passes.as_stats(passes.call(measure, params, b, context, i)) for i, b in enumerate(batches)]
    return _add([_widened(result) for result in results])


@torch.no_grad()
def _forward(
    loss_fn: Function, params: Params, batches: Sequence[object], context: Context, start: int = 0
) -> list[Loss]:
    indices = range(start, len(batches))
    return [_detached(passes.as_loss(passes.call(loss_fn, params, batches[i], context, i))) for i in indices]


def _counts(first: Loss, rest: Callable[[], list[Loss]], stats: Mapping[str, Sum]) -> dict[str, Tensor | float]:
    """Each term's count over the window: from `measure` where it gave them all, else by running the loss function."""
    known = stats if first.terms.keys() <= stats.keys() else add([first, *rest()]).terms
    return {name: known[name].count for name in first.terms}


def _backward(loss: Loss, counts: Mapping[str, Tensor | float]) -> None:
    totals = [
        Sum(term.total, counts.get(name, 1)).mean
        for name, term in loss.terms.items()
        if isinstance(term.total, Tensor) and term.total.requires_grad
    ]
    if totals:
        torch.autograd.backward(totals)  # type: ignore[arg-type]
    elif any(term.count and term.total for term in loss.terms.values()):
        raise ValueError(
            "The loss does not depend on params. Compute it from the params argument, not from a module's own "
            "weights (see fstep.functional), and do not detach it or call .item() on it."
        )


def _detached(loss: Loss) -> Loss:
    return Loss(_widened(loss.terms), _widened(loss.metrics))


def _widened(sums: Mapping[str, Sum]) -> dict[str, Sum]:
    """Sums are added in float64, which holds counts exactly."""

    def widen(value: Tensor | float) -> Tensor | float:
        return value.detach().double() if isinstance(value, Tensor) else float(value)

    return {name: Sum(widen(part.total), widen(part.count)) for name, part in sums.items()}


def _add(parts: Sequence[Mapping[str, Sum]]) -> dict[str, Sum]:
    total = dict(parts[0]) if parts else {}
    for part in parts[1:]:
        if part.keys() != total.keys():
            raise ValueError(
                f"One microbatch returned {sorted(total)} and another {sorted(part)}. Return the same names every "
                "time, with Sum(0, 0) where there is nothing to count."
            )
        total = {name: total[name] + part[name] for name in total}
    return total


def _norm(grads: Iterable[Tensor]) -> Tensor:
    # Row by row, then in float64: one fp32 pass over millions of elements loses digits on CPU.
    rows = [torch.linalg.vector_norm(grad, dim=-1).flatten() if grad.ndim > 1 else grad.flatten() for grad in grads]
    norm: Tensor = torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64)
    return norm


def _read(sums: Loss, others: list[Tensor | float]) -> tuple[Loss, list[float]]:
    """Bring everything to the host in one transfer."""
    parts = [*sums.terms.values(), *sums.metrics.values()]
    values = [value for part in parts for value in (part.total, part.count)] + others
    remote = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    fetched = iter(torch.stack(remote).tolist() if remote else [])
    host = (next(fetched) if isinstance(value, Tensor) and not value.is_cpu else float(value) for value in values)
    terms, metrics = ({name: Sum(next(host), next(host)) for name in group} for group in (sums.terms, sums.metrics))
    return Loss(terms, metrics), list(host)
