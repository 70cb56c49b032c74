"""A linear map in 16 bits or in FP8, whose weights' gradients are never rounded to 16 bits.

Autocast rounds each microbatch's gradient to 16 bits, widens it, and then adds it. Here the matmul writes fp32,
straight into the sum where there is one. That saves two passes over the weights, and a rounding that depends on the
split.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.kernels import fp8
from fstep.kernels.gradients import open_sum
from fstep.kernels.linear import Matrix, Update


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    return chained(x, weight, bias, update)[0]


def chained(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> tuple[Tensor, Tensor]:
    """The map's output, and `x` again for the next map that reads it. Nothing else may be given that second result.

    Backward then adds this map's gradient of `x` to the next one's inside the matmul, and not in a pass of its own.
    """
    matrices = (weight, update.down, update.up) if update else (weight,)
    held = [matrix.held for matrix in matrices]
    narrow = tuple(matrix.narrow for matrix in matrices)
    settings = (update.scale, update.mask, weight.fp8) if update else (1.0, None, weight.fp8)
    results: tuple[Tensor, Tensor] = _Linear.apply(x.to(weight.narrow.dtype), bias, narrow, settings, *held)  # type: ignore[no-untyped-call]
    return results


def add_gradient(node: Any, dtype: torch.dtype, left: Tensor, right: Tensor) -> Tensor | None:
    """The gradient `left @ right`, on its way to this node of the graph, or None once it is in that leaf's `grad`."""
    if left.is_cpu:  # it has no matmul from 16 bits to fp32
        return left.float() @ right.float()
    if (total := open_sum(node)) is not None:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
        return None
    return torch.mm(left, right, out_dtype=torch.float32) if dtype == torch.float32 else left @ right


class _Linear(torch.autograd.Function):
    """In 16 bits the update is written first and the large matmul adds to it, which hides a pass over the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, narrow: Any, settings: Any, *held: Tensor) -> Any:
        weight, *factors = narrow
        scale, mask, codes = settings
        rows = x.reshape(-1, x.shape[-1])
        bias = None if bias is None else bias.to(x.dtype)
        low = (mask(rows) if mask else rows) @ factors[0].T if factors else None
        if codes:
            output = fp8.forward(rows, codes, bias)
            if low is not None:
                output.addmm_(low, factors[1].T, alpha=scale)
        elif low is not None:
            output = _product(low, factors[1].T, bias, scale).addmm_(rows, weight.T)
        else:
            output = _product(rows, weight.T, bias, 1.0)
        ctx.save_for_backward(rows if any(ctx.needs_input_grad[4:6]) else None, low, *narrow)
        ctx.set_materialize_grads(False)
        ctx.scale, ctx.mask = scale, mask
        ctx.fp8 = codes and codes.for_backward()
        ctx.shape = x.shape
        ctx.dtypes = [matrix.dtype for matrix in held]
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(x := x.detach())
        # Detached, it is no view, which a model could not change in place.
        return output.view(*x.shape[:-1], len(weight)).detach(), x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, later: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad
        if grad is None:
            return later, *[None] * (len(wanted) - 1)
        rows, low, weight, *factors = ctx.saved_tensors
        grad = grad.reshape(-1, len(weight))
        by_x = None if later is None else later.view(len(grad), weight.shape[1])
        if wanted[0] and ctx.fp8:
            by_x = _added(by_x, fp8.backward(grad, weight, ctx.fp8))
        pairs = [(grad, rows)]
        if factors:
            by_low = _product(grad, factors[1], None, ctx.scale)
            pairs += [(by_low, ctx.mask(rows) if ctx.mask and wanted[5] else rows), (grad, low * ctx.scale)]
            if wanted[0] and ctx.mask:
                by_x = _added(by_x, ctx.mask(by_low @ factors[0]))
            elif wanted[0]:
                by_x = _added_product(by_x, by_low, factors[0])
        if wanted[0] and not ctx.fp8:
            by_x = _added_product(by_x, grad, weight)
        nodes = [node for node, _ in ctx.next_functions[-len(ctx.dtypes) :]]
        by_matrices = [
            add_gradient(node, dtype, left.T, right) if on else None
            for (left, right), node, dtype, on in zip(pairs, nodes, ctx.dtypes, wanted[4:], strict=True)
        ]
        by_bias = grad.sum(0, dtype=torch.float32) if wanted[1] else None
        return None if by_x is None else by_x.view(ctx.shape), by_bias, None, None, *by_matrices


def _product(left: Tensor, right: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    if bias is None:
        return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)
    return torch.addmm(bias, left, right, alpha=scale)


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.add_(part)


def _added_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left @ right if total is None else total.addmm_(left, right)
