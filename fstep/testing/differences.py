"""A term's gradient against finite differences of its value."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable

import torch

from fstep.core import loss_call
from fstep.core.buffers import BufferLedger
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

    for name in [name for name in case.call(params, batch, context).terms if name not in case.detached]:
        grads = zeros | {key: grad for key, grad in _gradient(case, name).items() if key in zeros}
        if found := _disagreement(functools.partial(value, name), grads):
            return (
                f"The gradient of the term {name!r} is not that of its value: along one direction it is "
                f"{found[0]:.4g}, and finite differences give {found[1]:.4g}. Look for .detach(), .item(), no_grad or "
                f"an entropy from with_entropy. If you stop a gradient on purpose, pass detached=[{name!r}]."
            )
    return None


def _disagreement(value: Callable[[Params, float], float], grads: Params) -> tuple[float, float] | None:
    """A slope by the gradient and by finite differences, where they differ.

    Along the gradient a wrong size shows. A random direction shows a part that is missing altogether.
    """
    norm, zeros = _dot(grads, grads) ** 0.5, {key: torch.zeros_like(grad) for key, grad in grads.items()}
    drawn = [noisy(zeros, 1.0, seed) for seed in (1, 2)]
    centre = value(zeros, 0)
    # Over so short a step the value is a line, but for its rounding.
    rounding = 2e-6 * abs(centre) + 2 * max(abs(value(d, 2e-5) + value(d, -2e-5) - 2 * centre) for d in drawn)
    along = [{key: grad / norm for key, grad in grads.items()}] if norm else []
    for direction in (*along, *drawn):
        slope = _dot(grads, direction)
        slopes = ((h, (value(direction, h) - value(direction, -h)) / (2 * h)) for h in _STEPS)
        if (found := _contradiction(slopes, slope, norm, rounding)) is not None:
            # A policy's ratio to itself, exp(logprobs - logprobs.detach()), is a gradient with a constant value.
            is_surrogate = bool(along) and direction is along[0] and abs(found) < 0.1 * slope
            return None if is_surrogate else (slope, found)
    return None


def _gradient(case: Case, name: str) -> Params:
    leaves = {key: param.detach().requires_grad_() for key, param in case.state.params.items()}
    with BufferLedger(case.state.extra).opened():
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
