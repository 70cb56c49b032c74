"""A linear map in fp32, with or without a low-rank update, by the run's matmul."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.kernels import matmul
from fstep.kernels.cpu import cheap
from fstep.kernels.cpu.low_rank import outer, project
from fstep.kernels.gradients import open_sum
from fstep.kernels.linear import Matrix, Update


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    if not torch.is_grad_enabled():
        return _forward(x, weight, bias, update)[0]
    held = (weight.held, update.down.held, update.up.held) if update else (weight.held,)
    output: Tensor = _Linear.apply(x, bias, (weight, update), *held)  # type: ignore[no-untyped-call]
    return output


def _forward(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> tuple[Tensor, Tensor | None]:
    rows, low = x.reshape(-1, x.shape[-1]), None
    output = matmul.of(weight.library)(rows, weight.narrow.T)
    if bias is not None:
        output += bias
    if update:
        low = project(update.mask(rows) if update.mask else rows, update.down.narrow).mul_(update.scale)
        output.addmm_(low, update.up.narrow.T)
    # Autograd would forbid writing to a view that a Function returns, as some models do to their queries.
    return output.view(*x.shape[:-1], output.shape[1]).detach(), low


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, given: tuple[Matrix, Update | None], *held: Tensor) -> Tensor:
        weight, update = given
        output, low = _forward(x, weight, bias, update)
        ctx.again, inputs = cheap.formula_of(x) if any(ctx.needs_input_grad[3:5]) else (None, ())
        factors = (update.down.narrow, update.up.narrow) if update else (None, None)
        ctx.save_for_backward(weight.narrow, *factors, low, *inputs)
        ctx.scale, ctx.mask = (update.scale, update.mask) if update else (1.0, None)
        ctx.matmul, ctx.shape = matmul.of(weight.library), x.shape
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, down, up, low, *inputs), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad, masked = grad.reshape(-1, len(weight)), ctx.mask or Tensor.detach
        by_x, by_weight = ctx.matmul(grad, weight) if wanted[0] else None, None
        rows: Any = ctx.again(*inputs).reshape(-1, weight.shape[1]) if ctx.again else None
        if wanted[3]:
            total = open_sum(ctx.next_functions[-1 if low is None else -3][0])
            product = ctx.matmul(grad.T, rows, total, total is not None)
            by_weight = product if total is None else None
        by_factors: tuple[Tensor | None, ...] = ()
        if low is not None:
            by_low = project(grad, up.T.contiguous()).mul_(ctx.scale)
            by_down = outer(by_low, masked(rows)) if wanted[4] else None
            by_factors = by_down, outer(low, grad).T.contiguous() if wanted[5] else None
            if by_x is not None:
                by_x.add_(masked(by_low @ down)) if ctx.mask else by_x.addmm_(by_low, down)
        by_bias = grad.sum(0) if wanted[1] else None
        return None if by_x is None else by_x.view(ctx.shape), by_bias, None, by_weight, *by_factors
