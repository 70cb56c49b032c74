"""A linear map in bf16 whose weights' gradients never pass through bf16.

Autocast rounds each microbatch's gradient to bf16, widens it, and then adds it. Here the matmul writes fp32, straight
into the sum where there is one. That saves two passes over the weights, and a rounding that depends on the split.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.kernels.gradients import open_sum
from fstep.kernels.linear import Matrix, Update


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    matrices = (weight, update.down, update.up) if update else (weight,)
    held, narrow = [matrix.held for matrix in matrices], tuple(matrix.narrow for matrix in matrices)
    settings = (update.scale, update.mask) if update else (1.0, None)
    output: Tensor = _Linear.apply(x.bfloat16(), bias, narrow, settings, *held)  # type: ignore[no-untyped-call]
    return output


def add_gradient(node: Any, dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor | None:
    """The gradient `left @ right`, on its way to this node of the graph, or None once it is in that leaf's `grad`."""
    if (total := open_sum(node)) is not None:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
        return None
    return torch.mm(left, right, out_dtype=torch.float32) if dtype == torch.float32 else left @ right


class _Linear(torch.autograd.Function):
    """The update is written first and the large matmul adds to it, which hides a pass over the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, narrow: Any, settings: Any, *held: Tensor) -> Tensor:
        (weight, *factors), (scale, mask), rows = narrow, settings, x.reshape(-1, x.shape[-1])
        output = x.new_empty(*x.shape[:-1], len(weight))
        flat, low = output.view(len(rows), len(weight)), None
        if factors:
            low = (mask(rows) if mask else rows) @ factors[0].T
            _product(low, factors[1].T, bias, scale, flat).addmm_(rows, weight.T)
        else:
            _product(rows, weight.T, bias, 1.0, flat)
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[4:6]) else None, low, *narrow)
        ctx.settings, ctx.shape, ctx.dtypes = settings, x.shape, [matrix.dtype for matrix in held]
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, low, weight, *factors), (scale, mask), wanted = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad
        grad, nodes = grad.reshape(-1, len(weight)), [node for node, _ in ctx.next_functions[-len(ctx.dtypes) :]]
        by_x, pairs = None, [(grad, rows)]
        if factors:
            by_low = (grad @ factors[1]).mul_(scale)
            pairs += [(by_low, mask(rows) if mask and wanted[5] else rows), (grad, low * scale)]
            if wanted[0]:
                by_x = by_low @ factors[0]
                by_x = (mask(by_x) if mask else by_x).addmm_(grad, weight)
        elif wanted[0]:
            by_x = grad @ weight
        by_matrices = [
            add_gradient(node, dtype, left.T, right) if on else None
            for (left, right), node, dtype, on in zip(pairs, nodes, ctx.dtypes, wanted[4:], strict=True)
        ]
        by_bias = grad.sum(0, dtype=torch.float32) if wanted[1] else None
        return None if by_x is None else by_x.view(ctx.shape), by_bias, None, None, *by_matrices


def _product(left: Tensor, right: Tensor, bias: Tensor | None, scale: float, out: Tensor) -> Tensor:
    if bias is None:
        return out.addmm_(left, right, beta=0, alpha=scale)
    return torch.addmm(bias.bfloat16(), left, right, alpha=scale, out=out)
