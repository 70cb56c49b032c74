"""What fstep needs of autograd beyond one ordinary backward pass.

That is second derivatives, `torch.func`'s transforms, the leaves of a graph, and tensors that are derived from the
params and kept between microbatches.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Copies = MutableMapping[Tensor, Any]
"""What has been derived from each parameter, such as its bf16 copy."""
_COPIES: ContextVar[Copies | None] = ContextVar("copies", default=None)


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is running. Neither can pass a hand-written backward."""
    return bool(torch._C._are_functorch_transforms_active()) or torch.autograd.forward_ad._current_level >= 0


def recomputed(value: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Give `value` the derivatives of `function(*inputs)`, of which it is a cheaper computation.

    Backward calls `function` only for a second derivative, or for any derivative if `value` has no graph.
    """
    return cast(Tensor, _Recomputed.apply(value, function, *inputs))  # type: ignore[no-untyped-call]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        twice = torch.is_grad_enabled()
        has_graph, _, *needed = ctx.needs_input_grad
        function = ctx.function
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.function  # as with saved tensors: it may hold a whole head, gathered
        if has_graph and not twice:
            return upstream, None, *[None] * len(needed)
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in ctx.saved_tensors]  # so that the gradient of one does not run into another
            asked = list(itertools.compress(inputs, needed))
            grads = iter(torch.autograd.grad(function(*inputs), asked, upstream, create_graph=twice, allow_unused=True))
        return None, None, *(next(grads) if is_needed else None for is_needed in needed)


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


@contextmanager
def params_held_constant() -> Iterator[None]:
    """Promise that no parameter changes in this block, so that `copies` can keep what is derived from them.

    A tensor's version cannot stand in for this: the fused optimizers do not raise it.
    """
    table = cast(Copies, WeakIdKeyDictionary())
    token = _COPIES.set(table)
    try:
        yield
    finally:
        _COPIES.reset(token)
        table.clear()


def copies() -> Copies:
    """The table of the `params_held_constant` block that is running. Outside one, it is a new table."""
    table = _COPIES.get()
    return cast(Copies, WeakIdKeyDictionary()) if table is None else table
