"""Derivatives beyond one ordinary backward: second ones, and `torch.func`'s transforms."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is running. Neither can pass a hand-written backward."""
    return bool(torch._C._are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0


def recomputed(value: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`value`, which is `function(*inputs)` found in a cheaper way. Backward calls `function` only where it must.

    That is for a second derivative, or for any derivative if `value` has no graph.
    """
    joined: Tensor = _Recomputed.apply(value, function, *inputs)  # type: ignore[no-untyped-call]
    return joined


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        twice, (has_graph, _, *wanted) = torch.is_grad_enabled(), ctx.needs_input_grad
        function = ctx.function
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.function  # as with saved tensors: it may hold a whole head, gathered
        if has_graph and not twice:
            return upstream, None, *[None] * len(wanted)
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in ctx.saved_tensors]  # so that the gradient of one does not run into another
            asked = [x for x, on in zip(inputs, wanted, strict=True) if on]
            grads = iter(torch.autograd.grad(function(*inputs), asked, upstream, create_graph=twice, allow_unused=True))
        return None, None, *(next(grads) if on else None for on in wanted)


def leaves_under(roots: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors whose `grad` a backward from `roots` would fill."""
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(root).node for root in roots if root.requires_grad]
    seen = {None, *waiting}
    while waiting:
        node = waiting.pop()
        if not (edges := node.next_functions) and hasattr(node, "variable"):
            yield node.variable
        for earlier, _ in edges:
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


# While the reducer runs, no parameter changes. So what is derived from one, such as a bf16 copy, can be kept.


Copies = MutableMapping[Tensor, Any]
_COPIES: ContextVar[Copies | None] = ContextVar("copies", default=None)


def copies() -> Copies:
    """Those of the block that is running. Outside one, the caller gets a table of its own."""
    found = _COPIES.get()
    return cast(Copies, WeakIdKeyDictionary()) if found is None else found


@contextmanager
def params_held_constant() -> Iterator[None]:
    """A tensor's version cannot stand in for this: the fused optimizers do not raise it."""
    token = _COPIES.set(table := cast(Copies, WeakIdKeyDictionary()))
    try:
        yield
    finally:
        _COPIES.reset(token)
        table.clear()
