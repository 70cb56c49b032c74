"""Applying a gradient: the only place that writes to parameters, and the only donor."""

import functools
from collections import defaultdict
from collections.abc import Callable

import attrs
import torch

from fstep.core.copying import copy_tree
from fstep.core.cursor import Cursor
from fstep.core.reducer import Gradient
from fstep.core.state import TrainState, working_dtype
from fstep.optim.optimizers import AdamW
from fstep.optim.rule import Group, group_of


def apply(state: TrainState, gradient: Gradient, *, donate: bool = False, cursor: Cursor | None = None) -> TrainState:
    """The state one step on: clipped and updated, unless the gradient is skipped.

    Args:
        state: The state that the gradient was taken at.
        gradient: From `Step.gradient`.
        donate: Let the new state take over the old one's tensors. Any later use of the old one raises.
        cursor: The new state's cursor. Default: the next window of the same epoch.

    Example:
        >>> step = fstep.accumulate(lambda params, x: fstep.Sum((params["w"] * x).sum(), len(x)))
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.SGD(lr=0.5))
        >>> fstep.apply(state, step.gradient(state, [torch.tensor([4.0])])).params
        {'w': tensor(-1.)}
    """
    return advance(update(state, gradient, donate), cursor)


def advance(state: TrainState, cursor: Cursor | None) -> TrainState:
    cursor = Cursor(state.cursor.epoch, state.cursor.window + 1) if cursor is None else cursor
    return attrs.evolve(state, step=state.step + 1, cursor=cursor)


@torch.no_grad()
def update(state: TrainState, gradient: Gradient, donate: bool, spend: bool = False) -> TrainState:
    """With `spend`, nothing else holds the gradient, and it is clipped in place."""
    own, rule = state.local(), state.rule
    if {name: own.shardings[name].shape for name in own.slots} != {n: g.shape for n, g in gradient.grads.items()}:
        raise ValueError("This gradient was computed for other parameters than the state's.")
    params, slots = (own.params, own.slots) if donate else copy_tree((own.params, own.slots))
    state = attrs.evolve(state, buffers=attrs.evolve(own, params=params, slots=slots))
    own.donated = donate
    if gradient.skipped:
        return state

    scale = rule.clip_norm / (gradient.norm + 1e-6) if rule.clip_norm else 1.0
    clip = torch.Tensor.mul_ if spend else torch.Tensor.mul
    for group, names in _buckets(state):
        grads = [own.ranks.split(gradient.grads[name])[0] for name in names]
        step: Callable[..., None] = rule.optimizer.update
        if spend and type(rule.optimizer) is AdamW and not grads[0].is_cpu:  # a CPU has the bucket in its cache
            step = functools.partial(rule.optimizer.update, divisor=gradient.divisor / min(scale, 1))
        else:
            if gradient.divisor != 1:
                torch._foreach_div_(grads, gradient.divisor)
            grads = [clip(grad, scale) if scale < 1 else grad for grad in grads]
        # The fused kernels silently misread a gradient that is not contiguous.
        grads = [grad.contiguous() for grad in grads]
        working = [params[name].to(working_dtype(params[name])) for name in names]
        step(working, grads, [slots[name] for name in names], rule.lr(state.step, group), rule.weight_decay(group))
        for name, param in zip(names, working, strict=True):
            if param is not params[name]:
                params[name].copy_(param)
    return attrs.evolve(state, updates=state.updates + 1)


_BUCKET_ELEMENTS = {True: 2**20, False: 2**26}  # on CPU, and elsewhere


def _buckets(state: TrainState) -> list[tuple[Group, list[str]]]:
    """Trained names by group, in runs small enough that a clipped gradient costs little memory, and stays in cache."""
    buckets: dict[tuple[Group, int], list[str]] = defaultdict(list)
    params, elements = state.local().params, 0
    for name in state.local().slots:
        buckets[group_of(name, state.rule.groups), elements // _BUCKET_ELEMENTS[params[name].is_cpu]].append(name)
        elements += params[name].numel()
    return [(group, names) for (group, _), names in buckets.items()]
