"""The update: clip the gradient, run the optimizer, and make the new state.

This is the only code that writes to parameters, and the only code that donates a state.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core import threads
from fstep.core.loss_scale import LossScale
from fstep.core.reducer import Gradient, with_current_norm
from fstep.core.rng import Key, rounded_at_random, seeded
from fstep.core.state import Cursor, Params, TrainState, copy_tree, map_tree, working_dtype
from fstep.optim.optimizers import SGD, AdamW, Muon, Optimizer, Slots, is_elementwise
from fstep.optim.rule import Group, group_of
from fstep.optim.torch_adapter import ParamGroup, Torch

_BUCKET_ELEMENTS = {True: 2**20, False: 2**26}
"""About how many elements one call of an optimizer takes, by whether they are on the CPU."""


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
    local = state.local()
    shapes = {name: grad.shape for name, grad in gradient.grads.items()}
    if shapes != {name: local.shardings[name].shape for name in local.slots}:
        raise ValueError("This gradient was computed for other parameters than the state's.")
    return advance(update(state, with_current_norm(gradient, local), donate), cursor)


@torch.no_grad()
def update(state: TrainState, gradient: Gradient, donate: bool, overwrite_grads: bool = False) -> TrainState:
    """Make one update, unless the gradient is skipped. With `overwrite_grads`, the gradient may be overwritten."""
    state = _writable(state, donate)
    if gradient.skipped:
        return state

    # Clip. Only the factor is computed here: each part of the gradient is multiplied as the optimizer comes to it.
    limit = state.rule.clip_norm
    clip = min(limit / (gradient.norm + 1e-6), 1.0) if limit else 1.0

    # The optimizer, a few parameters at a time. It is seeded, for one that rounds or projects at random.
    with seeded(state.key.fold("optimizer", state.updates)):
        optimize = functools.partial(_optimize, state, gradient=gradient, clip=clip, overwrite_grads=overwrite_grads)
        if _calls_are_independent(state):
            threads.each(optimize, _calls(state))
        else:
            for call in _calls(state):
                optimize(call)

    # The new state.
    extra = map_tree(state.extra, gradient.buffers.get) if gradient.buffers else state.extra
    loss_scale = state.loss_scale
    if gradient.loss_scale:
        loss_scale = (loss_scale or LossScale()).after_update(gradient.loss_scale)
    return attrs.evolve(state, updates=state.updates + 1, extra=extra, loss_scale=loss_scale)


def advance(state: TrainState, cursor: Cursor | None) -> TrainState:
    """End the step, and move to `cursor` or to the epoch's next window."""
    cursor = Cursor(state.cursor.epoch, state.cursor.window + 1) if cursor is None else cursor
    return attrs.evolve(state, step=state.step + 1, cursor=cursor)


def _writable(state: TrainState, donate: bool) -> TrainState:
    """The state with tensors that nothing else uses: its own if it is donated, and else copies."""
    old = state.local()
    parts = old.params, old.slots, state.extra
    params, slots, extra = parts if donate else copy_tree(parts)
    new = attrs.evolve(old, params=params, slots=slots)
    old.donated = donate
    return attrs.evolve(state, local=new, extra=extra)


class _Call(NamedTuple):
    """One call of an optimizer."""

    optimizer: Optimizer
    groups: dict[int, tuple[Group, list[str]]]
    """The names of the params that it updates, by the identity of their group."""

    @property
    def names(self) -> list[str]:
        return [name for _, names in self.groups.values() for name in names]


def _calls(state: TrainState) -> Iterable[_Call]:
    """Divide the params among calls. Those that gather are alike on all ranks, and offloaded slots arrive for each.

    A call takes so few that a clipped gradient costs little memory, and stays in cache, unless it needs them all.
    """
    local = state.local()
    calls: dict[object, _Call] = {}
    elements = Counter[object]()
    for name in local.slots:
        param = local.params[name]
        group = group_of(name, state.rule.groups)
        optimizer = state.rule.optimizer_of(name, param.ndim)
        kind = id(group), type(optimizer)
        bucket = kind, elements[kind] // _BUCKET_ELEMENTS[param.is_cpu]
        elements[kind] += param.numel() if is_elementwise(optimizer) else math.prod(local.shardings[name].shape)
        needs_all = isinstance(optimizer, Torch) and optimizer.joint
        call = calls.setdefault(id(optimizer) if needs_all else bucket, _Call(optimizer, {}))
        call.groups.setdefault(id(group), (group, []))[1].append(name)
    if local.offload:
        return local.offload.staged(local.slots, local.params, [(call, call.names) for call in calls.values()])
    return calls.values()


def _calls_are_independent(state: TrainState) -> bool:
    """Whether they may run at once on a CPU: each is of a built-in optimizer, and waits for no other rank."""
    local = state.local()

    def is_independent(name: str) -> bool:
        kind = type(state.rule.optimizer_of(name, local.params[name].ndim))
        return local.params[name].is_cpu and (kind in (AdamW, SGD) or (kind is Muon and local.ranks.size == 1))

    return threads.are_fixed() and not local.offload and all(map(is_independent, local.slots))


def _optimize(state: TrainState, call: _Call, gradient: Gradient, clip: float, overwrite_grads: bool) -> None:
    """Divide and clip the gradients of one call, and have its optimizer write to the state's tensors."""
    local = state.local()
    optimizer = call.optimizer
    step: Callable[..., None] = optimizer.update
    grads = {name: local.ranks.split(gradient.grads[name])[0] for name in call.names}
    # On a GPU, AdamW does both in its own pass. A CPU has the gradients in cache anyway.
    if overwrite_grads and type(optimizer) is AdamW and not next(iter(grads.values())).is_cpu:
        step = functools.partial(optimizer.update, divisor=gradient.divisor / clip)
    else:
        if gradient.divisor != 1:
            torch._foreach_div_(list(grads.values()), gradient.divisor)
        if clip < 1:
            grads = {name: grad.mul_(clip) if overwrite_grads else grad.mul(clip) for name, grad in grads.items()}

    with ExitStack() as stack:
        groups = []
        for group, names in call.groups.values():
            operands = stack.enter_context(_operands(state, names, grads, is_elementwise(optimizer)))
            groups.append(ParamGroup(*operands, state.rule.lr(state.step, group), state.rule.weight_decay(group)))
        if isinstance(optimizer, Torch):
            optimizer.update_groups(groups)
        else:
            step(*groups[0])


@contextmanager
def _operands(
    state: TrainState, names: list[str], grads: Params, elementwise: bool
) -> Iterator[tuple[list[Tensor], list[Tensor], list[Slots]]]:
    """Give the params, gradients and slots as an optimizer takes them. What it writes to a copy is then taken back."""
    local = state.local()
    params = {name: local.params[name].to(working_dtype(local.params[name])) for name in names}
    # The fused kernels silently misread a gradient that is not contiguous.
    grads = {name: grads[name].contiguous() for name in names}
    slots = {name: local.slots[name] for name in names}
    gathered = [] if elementwise else [name for name in names if local.shardings[name].is_split]
    for name in gathered:
        params[name] = local.whole(name, params[name])
        grads[name] = local.whole(name, grads[name]).contiguous()
        slots[name] = {key: local.ranks.whole(x) if isinstance(x, Tensor) else x for key, x in slots[name].items()}
    with ExitStack() as stack:
        operands = [(params[name], grads[name], slots[name]) for name in names]
        if elementwise and local.ranks.exact:
            operands = [stack.enter_context(_in_whole_vectors(*each)) for each in operands]
        yield [each[0] for each in operands], [each[1] for each in operands], [each[2] for each in operands]
    for name in gathered:
        params[name] = params[name][local.ranks.region(local.shardings[name])]
        local.slots[name] = local.split_slots(name, slots[name])
    for name, param in params.items():
        stored = local.params[name]
        if param is not stored:
            stored.copy_(param)
        if param.dtype != stored.dtype:  # to round to the nearest would undo every small update
            key = Key(state.seed).fold("rounding", state.updates, name)
            stored.copy_(rounded_at_random(stored, param - stored, key))


@contextmanager
def _in_whole_vectors(param: Tensor, grad: Tensor, slots: Slots) -> Iterator[tuple[Tensor, Tensor, Slots]]:
    """Give a piece to an elementwise optimizer as flat copies that are padded to whole vectors, if it needs that.

    A CPU's kernel computes the elements after its last whole vector by other code, which rounds otherwise. Which
    elements those are depends on the piece.
    """
    padding = -param.numel() % threads.VECTOR
    if not (padding and param.ndim and param.is_cpu):
        yield param, grad, slots
        return

    def padded(x: Any) -> Any:
        is_piece = isinstance(x, Tensor) and x.shape == param.shape
        return torch.cat([x.flatten(), x.new_zeros(padding)]) if is_piece else x

    def cut(x: Any) -> Any:
        is_padded = isinstance(x, Tensor) and x.shape == flat.shape
        return x[:-padding].view(param.shape).clone() if is_padded else x

    flat = padded(param)
    flat_slots = {key: padded(slot) for key, slot in slots.items()}
    yield flat, padded(grad), flat_slots
    param.copy_(cut(flat))
    slots.update({key: cut(slot) for key, slot in flat_slots.items()})
