"""Applying a gradient. This is the only code that writes to parameters, and the only code that donates a state."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import attrs
import torch
from torch import Tensor

from fstep.core.loss_scale import LossScale
from fstep.core.reducer import Gradient, with_current_norm
from fstep.core.rng import seeded
from fstep.core.state import Cursor, LocalState, Params, TrainState, copy_tree, map_tree, working_dtype
from fstep.optim.optimizers import AdamW, Optimizer, Slots, is_elementwise
from fstep.optim.rule import Group, group_of
from fstep.optim.torch_adapter import ParamGroup, Torch


def apply(state: TrainState, gradient: Gradient, *, donate: bool = False, cursor: Cursor | None = None) -> TrainState:
    """The state one step on: clipped and updated, unless the gradient is skipped.

    Args:
        state: The state that the gradient was taken at.
        gradient: From `Step.gradient`. If you have edited its `grads`, they are clipped by their new norm.
        donate: Let the new state take over the old one's tensors. Any later use of the old one raises.
        cursor: The new state's cursor. Default: the next window of the same epoch.

    Example:
        >>> step = fstep.accumulate(lambda params, x: fstep.Sum((params["w"] * x).sum(), len(x)))
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.SGD(lr=0.5))
        >>> fstep.apply(state, step.gradient(state, [torch.tensor([4.0])])).params
        {'w': tensor(-1.)}
    """
    own = state.local()
    if {name: own.shardings[name].shape for name in own.slots} != {n: g.shape for n, g in gradient.grads.items()}:
        raise ValueError("This gradient was computed for other parameters than the state's.")
    return advance(update(state, with_current_norm(gradient, own), donate), cursor)


def advance(state: TrainState, cursor: Cursor | None) -> TrainState:
    cursor = Cursor(state.cursor.epoch, state.cursor.window + 1) if cursor is None else cursor
    return attrs.evolve(state, step=state.step + 1, cursor=cursor)


@torch.no_grad()
def update(state: TrainState, gradient: Gradient, donate: bool, spend: bool = False) -> TrainState:
    """With `spend`, nothing else holds the gradient, and it is clipped in place."""
    own, rule = state.local(), state.rule
    params, slots = (own.params, own.slots) if donate else copy_tree((own.params, own.slots))
    state = attrs.evolve(state, local=attrs.evolve(own, params=params, slots=slots))
    own.donated = donate
    if gradient.skipped:
        return state

    scale = rule.clip_norm / (gradient.norm + 1e-6) if rule.clip_norm else 1.0
    clip = torch.Tensor.mul_ if spend else torch.Tensor.mul
    with seeded(state.key.fold("optimizer", state.updates)):  # for one that rounds or projects at random
        for optimizer, parts in _staged(state.local(), _calls(state)):
            step: Callable[..., None] = optimizer.update
            grads = {name: own.ranks.split(gradient.grads[name])[0] for _, names in parts for name in names}
            if spend and type(optimizer) is AdamW and not next(iter(grads.values())).is_cpu:  # a CPU has them in cache
                step = functools.partial(optimizer.update, divisor=gradient.divisor / min(scale, 1))
            else:
                if gradient.divisor != 1:
                    torch._foreach_div_(list(grads.values()), gradient.divisor)
                grads = {name: clip(grad, scale) if scale < 1 else grad for name, grad in grads.items()}
            with ExitStack() as stack:
                groups = [
                    ParamGroup(
                        *stack.enter_context(_operands(state.local(), names, grads, is_elementwise(optimizer))),
                        rule.lr(state.step, group),
                        rule.weight_decay(group),
                    )
                    for group, names in parts
                ]
                if isinstance(optimizer, Torch):
                    optimizer.update_groups(groups)
                else:
                    step(*groups[0])
    extra = map_tree(state.extra, gradient.buffers.get) if gradient.buffers else state.extra
    loss_scale = state.loss_scale
    if gradient.loss_scale:
        loss_scale = (loss_scale or LossScale()).after_update(gradient.loss_scale)
    return attrs.evolve(state, updates=state.updates + 1, extra=extra, loss_scale=loss_scale)


@contextmanager
def _operands(
    own: LocalState, names: list[str], grads: Params, elementwise: bool
) -> Iterator[tuple[list[Tensor], list[Tensor], list[Slots]]]:
    """The params, gradients and slots as an optimizer takes them. What it writes to a copy is then taken back."""
    params = {name: own.params[name].to(working_dtype(own.params[name])) for name in names}
    grads, slots = {name: grads[name] for name in names}, {name: own.slots[name] for name in names}
    gathered = [] if elementwise else [name for name in names if own.shardings[name].is_split]
    for name in gathered:
        params[name], grads[name] = own.whole(name, params[name]), own.whole(name, grads[name].contiguous())
        slots[name] = {key: own.ranks.whole(x) if isinstance(x, Tensor) else x for key, x in slots[name].items()}
    # The fused kernels silently misread a gradient that is not contiguous.
    yield list(params.values()), [grad.contiguous() for grad in grads.values()], list(slots.values())
    for name in gathered:
        params[name], own.slots[name] = params[name][own.ranks.region(own.shardings[name])], own.cut(name, slots[name])
    for name, param in params.items():
        if param is not own.params[name]:
            own.params[name].copy_(param)


_BUCKET_ELEMENTS = {True: 2**20, False: 2**26}  # on CPU, and elsewhere
_Call = tuple[Optimizer, list[tuple[Group, list[str]]]]


def _staged(own: LocalState, calls: list[_Call]) -> Iterable[_Call]:
    named = [(call, [name for _, names in call[1] for name in names]) for call in calls]
    return own.offload.staged(own.slots, own.params, named) if own.offload else calls


def _calls(state: TrainState) -> list[_Call]:
    """Each call of an optimizer, with the names that it updates by group. Calls that gather are alike on all ranks.

    A call takes so few that a clipped gradient costs little memory, and stays in cache, unless it needs them all.
    """
    own, rule = state.local(), state.rule
    calls: dict[object, tuple[Optimizer, dict[int, tuple[Group, list[str]]]]] = {}
    elements = Counter[object]()
    for name in own.slots:
        param, group = own.params[name], group_of(name, rule.groups)
        optimizer = rule.optimizer_of(name, param.ndim)
        kind = id(group), type(optimizer)
        bucket = kind, elements[kind] // _BUCKET_ELEMENTS[param.is_cpu]
        elements[kind] += param.numel() if is_elementwise(optimizer) else math.prod(own.shardings[name].shape)
        joint = isinstance(optimizer, Torch) and optimizer.joint
        parts = calls.setdefault(id(optimizer) if joint else bucket, (optimizer, {}))[1]
        parts.setdefault(id(group), (group, []))[1].append(name)
    return [(optimizer, list(parts.values())) for optimizer, parts in calls.values()]
