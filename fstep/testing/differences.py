"""A term's gradient against finite differences of its value."""

import itertools
import re
from collections.abc import Iterable

import torch

from fstep.core import loss_call
from fstep.core.buffers import Ledger
from fstep.core.state import Params
from fstep.testing.case import Case, noisy

_STEPS = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4)
_TOLERANCE = 0.02


def mismatch(case: Case) -> str | None:
    """The first term whose value moves otherwise than its gradient says. The first pass's statistics are held fixed."""
    params, context, batch = case.state.params, case.context(), case.collate(case.window)
    # DoRA takes the norms of its factors' product as constants, so the gradient of those factors is not the value's.
    dora = any("lora_magnitude_vector" in name for name in params)
    zeros = {name: torch.zeros_like(p) for name, p in params.items() if not (dora and re.search(r"lora_[AB]\.", name))}

    def value(name: str, direction: Params, step: float) -> float:
        moved = {**params, **{key: params[key] + step * direction[key] for key in direction}}
        return float(case.call(moved, batch, context).terms[name].total)

    for name, term in case.call(params, batch, context).terms.items():
        if name in case.detached:
            continue
        grads = zeros | {key: grad for key, grad in _gradient(case, name).items() if key in zeros}
        norm = _dot(grads, grads) ** 0.5
        # Along the gradient a wrong size shows. A random direction shows a part that is missing altogether.
        directions = [{key: grad / norm for key, grad in grads.items()}] if norm else []
        for direction in (*directions, noisy(zeros, 1.0, seed=1), noisy(zeros, 1.0, seed=2)):
            slope, rounding = _dot(grads, direction), 2e-6 * max(abs(float(term.total)), 0.1 * float(term.count))
            slopes = ((h, (value(name, direction, h) - value(name, direction, -h)) / (2 * h)) for h in _STEPS)
            if (found := _contradiction(slopes, slope, norm, rounding)) is not None:
                return (
                    f"The gradient of the term {name!r} is not that of its value: along one direction it is "
                    f"{slope:.4g}, and finite differences give {found:.4g}. Look for .detach(), .item(), no_grad or "
                    f"an entropy from with_entropy. If you stop a gradient on purpose, pass detached=[{name!r}]."
                )
    return None


def _gradient(case: Case, name: str) -> Params:
    leaves = {key: param.detach().requires_grad_() for key, param in case.state.params.items()}
    with Ledger(case.state.extra).opened():
        loss = loss_call.call(case.loss_fn, leaves, case.collate(case.window), case.context(), 0)
    total = loss_call.as_loss(loss).terms[name].total
    if isinstance(total, torch.Tensor) and total.requires_grad:
        total.backward()
    return {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}


def _contradiction(slopes: Iterable[tuple[float, float]], slope: float, norm: float, rounding: float) -> float | None:
    """A long step meets curvature and kinks, and a short one rounding. So it takes two that agree with each other."""
    verdict = None
    for (_, longer), (step, found) in itertools.pairwise(slopes):
        error, allowed = abs(found - slope), _TOLERANCE * max(norm, abs(slope), abs(found))
        if error <= allowed:
            return None
        if error > allowed + rounding / step and abs(found - longer) < 0.1 * error:
            verdict = found
    return verdict


def _dot(first: Params, second: Params) -> float:
    return sum(float((first[name].double() * second[name].double()).sum()) for name in first)
