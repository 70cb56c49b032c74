"""A linear map's arithmetic on a CPU, by the run's matmul. The low-rank update is added inside its own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.core.threads import by_rows
from fstep.kernels import matmul
from fstep.kernels.cpu.elementwise import Formula, formula_of
from fstep.kernels.linear import Matrix, Update, fused_linear

_MANY_ROWS = 64


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    output: Tensor = fused_linear(_Arithmetic(weight, update), x.to(weight.cast.dtype), weight, bias, update)
    return output


class _Arithmetic:
    """A linear map's `Arithmetic` on a CPU. `low` has the scale in it."""

    chains = False
    adds_factors = False

    def __init__(self, weight: Matrix, update: Update | None) -> None:
        self._matmul = matmul.of(weight.library, weight.cast.dtype)
        self._dtype = weight.param.dtype
        self._scale = update.scale if update else 1.0
        self._mask = update.mask if update else None

    def forward(self, x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> tuple[Tensor, Any]:
        if not update:
            return _biased(self._matmul(x, weight.cast.T), bias), None

        def updated(x: Tensor, masked: Tensor) -> tuple[Tensor, Tensor]:
            low = _project(masked, update.down.cast, update.scale)
            if x.dtype == torch.float32:
                return _biased(self._matmul(x, weight.cast.T), bias).addmm_(low, update.up.cast.T), low
            # In bf16 the update comes first. Added to a product that is rounded already, a small one would be lost.
            return self._matmul(x, weight.cast.T, _biased(low @ update.up.cast.T, bias), add=True), low

        output, low = by_rows(updated, x, update.mask(x) if update.mask else x)
        return output, low

    def formula(self, x: Tensor, rows: Tensor) -> Formula:
        return formula_of(x)

    def grad_low(self, grad: Tensor, up: Tensor) -> Tensor:
        return _project(grad, up.T.contiguous(), self._scale)

    def grad_x(self, grad: Tensor, weight: Tensor, grad_low: Tensor | None, down: Tensor, later: None) -> Tensor:
        if grad_low is None:
            return self._matmul(grad, weight)
        if self._mask:
            return self._matmul(grad, weight).add_(self._mask(grad_low @ down))
        total: Tensor = by_rows(lambda grad, low: self._matmul(grad, weight).addmm_(low, down), grad, grad_low)
        return total

    def grad_weight(self, grad: Tensor, x: Tensor, total: Tensor | None) -> Tensor:
        out = torch.empty(grad.shape[1], x.shape[1]) if total is None and x.dtype != self._dtype else total
        return self._matmul(grad.T, x, out, total is not None)

    def grad_down(self, grad_low: Tensor, masked: Tensor, total: Tensor | None) -> Tensor:
        return _outer(grad_low, masked)

    def grad_up(self, grad: Tensor, low: Tensor, total: Tensor | None) -> Tensor:
        return _outer(low, grad).T.contiguous()


def _biased(output: Tensor, bias: Tensor | None) -> Tensor:
    return output if bias is None else output.add_(bias)


def add_low_rank(result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """result + scale x down' up'. It writes to `result`, which the base layer has just made and nothing else holds."""
    updated: Tensor = _Update.apply(result, x, down, up, scale)  # type: ignore[no-untyped-call]
    return updated


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        low = _project(x, down, scale)
        ctx.save_for_backward(x, low, down, up)
        ctx.scale = scale
        return result.detach().addmm_(low, up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, up = ctx.saved_tensors
        _, needs_x, needs_down, needs_up, _ = ctx.needs_input_grad
        grad_low = _project(grad, up.T.contiguous(), ctx.scale)
        grad_up = _outer(low, grad).T.contiguous() if needs_up else None
        return grad, grad_low @ down if needs_x else None, _outer(grad_low, x) if needs_down else None, grad_up, None


def _project(wide: Tensor, thin: Tensor, scale: float) -> Tensor:
    """scale wide thin'"""
    if len(wide) < _MANY_ROWS or wide.dtype != torch.float32:
        return (wide @ thin.T).mul_(scale)
    runs, rest = _by_thread(wide)
    return torch.cat([torch.bmm(thin.expand(len(runs), -1, -1), runs.mT).mT.flatten(0, 1), rest @ thin.T]).mul_(scale)


def _outer(thin: Tensor, wide: Tensor) -> Tensor:
    """thin' wide, in fp32"""
    if wide.dtype != torch.float32:
        return (thin.T @ wide).float()
    thin_runs, thin_rest = _by_thread(thin)
    runs, rest = _by_thread(wide)
    return torch.bmm(thin_runs.mT, runs).sum(0).addmm_(thin_rest.T, rest)


def _by_thread(x: Tensor) -> tuple[Tensor, Tensor]:
    """Equal runs of rows, one a thread, and the rows left over. BLAS would split so thin a product across its rank."""
    threads = torch.get_num_threads()
    rows = len(x) // threads
    return x[: threads * rows].unflatten(0, (threads, rows)), x[threads * rows :]
