"""A low-rank update, added inside its matmul."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_MANY_ROWS = 64


def add_low_rank(result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """result + scale x down' up'. It writes to `result`, which the base layer has just made and nothing else holds."""
    updated: Tensor = _Update.apply(result, x, down, up, scale)  # type: ignore[no-untyped-call]
    return updated


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        low = project(x, down).mul_(scale)
        ctx.save_for_backward(x, low, down, up)
        ctx.scale = scale
        return result.detach().addmm_(low, up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, down, up), wanted = ctx.saved_tensors, ctx.needs_input_grad
        by_low = project(grad, up.T.contiguous()).mul_(ctx.scale)
        by_up = outer(low, grad).T.contiguous() if wanted[3] else None
        return grad, by_low @ down if wanted[1] else None, outer(by_low, x) if wanted[2] else None, by_up, None


def _dealt(x: Tensor) -> tuple[Tensor, Tensor]:
    """Equal runs of rows, one a thread, and the rows left over. BLAS would split so thin a product across its rank."""
    threads = torch.get_num_threads()
    each = len(x) // threads
    return x[: threads * each].unflatten(0, (threads, each)), x[threads * each :]


def project(wide: Tensor, thin: Tensor) -> Tensor:
    """wide thin'"""
    if len(wide) < _MANY_ROWS:
        return wide @ thin.T
    runs, rest = _dealt(wide)
    return torch.cat([torch.bmm(thin.expand(len(runs), -1, -1), runs.mT).mT.flatten(0, 1), rest @ thin.T])


def outer(thin: Tensor, wide: Tensor) -> Tensor:
    """thin' wide"""
    (thin_runs, thin_rest), (runs, rest) = _dealt(thin), _dealt(wide)
    return torch.bmm(thin_runs.mT, runs).sum(0).addmm_(thin_rest.T, rest)
