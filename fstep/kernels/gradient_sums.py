"""Adding a weight's gradient straight into its leaf's `grad`, which holds the sum over the microbatches.

Autograd would first hold the term as a tensor of the weight's size, and then add it in a pass of its own.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional


def accumulated(node: Any, product: Callable[..., Tensor], *operands: Tensor | None) -> Tensor | None:
    """A matrix's gradient on its way to this node of the graph, or None if `product` added it to that leaf's `grad`."""
    total = _open_sum(node)
    grad = product(*operands, total)
    return None if grad is total else grad


def handed_over(node: Any, grad: Tensor | None) -> Tensor | None:
    """Add `grad` to the sum at this node now and return None, or else return `grad`. It may become that sum.

    Autograd would hold a tied head's gradient back until the embedding's has come too, at the end of backward.
    """
    leaf = _open_leaf(node)
    if leaf is None or grad is None or torch._C._autograd._get_current_graph_task_keep_graph():
        return grad
    leaf.grad = grad if leaf.grad is None else leaf.grad.add_(grad)
    return None


def embedding(tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """`functional.embedding` on a CPU. Backward touches only the rows of `tokens`, where there is a sum to add to."""
    rows: Tensor = _Embedding.apply(weight, tokens, padding)  # type: ignore[no-untyped-call]
    return rows


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.shape = weight.shape
        ctx.padding = padding
        return functional.embedding(tokens, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        def add_rows(total: Tensor | None) -> Tensor:
            tokens = ctx.saved_tensors[0].flatten()
            rows = grad.flatten(0, -2)
            if ctx.padding is not None:
                rows = rows.masked_fill((tokens == ctx.padding)[:, None], 0)
            return (grad.new_zeros(ctx.shape) if total is None else total).index_add_(0, tokens, rows)

        return accumulated(ctx.next_functions[0][0], add_rows), None, None


def _open_sum(node: Any) -> Tensor | None:
    leaf = _open_leaf(node)
    return None if leaf is None else leaf.grad


def _open_leaf(node: Any) -> Tensor | None:
    """The leaf at this node, if this backward would add to its `grad` in fp32 and no hook would see the term."""
    leaf: Tensor | None = getattr(node, "variable", None)
    if leaf is not None and leaf.grad_dtype == torch.float32 and not leaf._backward_hooks:
        with contextlib.suppress(RuntimeError):  # as under torch.autograd.grad, which adds to nothing
            return leaf if torch._C._will_engine_execute_node(node) else None
    return None
