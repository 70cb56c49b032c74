"""A linear map's arithmetic in 16 bits or in FP8, whose weights' gradients are never rounded to 16 bits.

Autocast rounds each microbatch's gradient to 16 bits, casts it to fp32, and then adds it. Here the matmul writes fp32,
straight into the sum where there is one. That saves two passes over the weights, and a rounding that depends on the
split.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fstep.kernels import fp8
from fstep.kernels.linear import Matrix, Update, fused_linear


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    return chained(x, weight, bias, update)[0]


def chained(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> tuple[Tensor, Tensor]:
    """The map's output, and `x` again for the next map that reads it. Nothing else may be given that second result.

    Backward then adds this map's gradient of `x` to the next one's inside the matmul, and not in a pass of its own.
    """
    output, x = fused_linear(_Arithmetic(weight, update), x.to(weight.cast.dtype), weight, bias, update)
    return output, x


class _Arithmetic:
    """A linear map's `Arithmetic` in 16 bits or in FP8.

    In 16 bits the update is written first and the large matmul adds to it, which hides a pass over the result.
    """

    chains = True
    adds_factors = True

    def __init__(self, weight: Matrix, update: Update | None) -> None:
        self._scale = update.scale if update else 1.0
        self._mask = update.mask if update else None
        self._fp8 = weight.fp8.for_backward() if weight.fp8 else None
        self._dtypes = [matrix.param.dtype for matrix in ((weight, update.down, update.up) if update else (weight,))]

    def forward(self, x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> tuple[Tensor, Any]:
        bias = None if bias is None else bias.to(x.dtype)
        if not update:
            return fp8.forward(x, weight.fp8, bias) if weight.fp8 else _product(x, weight.cast.T, bias, 1.0), None
        low = (update.mask(x) if update.mask else x) @ update.down.cast.T
        if weight.fp8:
            return fp8.forward(x, weight.fp8, bias).addmm_(low, update.up.cast.T, alpha=update.scale), low
        return _product(low, update.up.cast.T, bias, update.scale).addmm_(x, weight.cast.T), low

    def formula(self, x: Tensor, rows: Tensor) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
        return Tensor.detach, (rows,)

    def grad_low(self, grad: Tensor, up: Tensor) -> Tensor:
        return _product(grad, up, None, self._scale)

    def grad_x(self, grad: Tensor, weight: Tensor, grad_low: Tensor | None, down: Tensor, later: Any) -> Tensor:
        total: Any = None if later is None else later.view(len(grad), weight.shape[1])
        if self._fp8:
            total = _added(total, fp8.backward(grad, weight, self._fp8))
        if grad_low is not None and self._mask:
            total = _added(total, self._mask(grad_low @ down))
        elif grad_low is not None:
            total = _added_product(total, grad_low, down)
        return total if self._fp8 else _added_product(total, grad, weight)

    def grad_weight(self, grad: Tensor, x: Tensor, total: Tensor | None) -> Tensor:
        return _gradient(grad.T, x, total, self._dtypes[0])

    def grad_down(self, grad_low: Tensor, masked: Tensor, total: Tensor | None) -> Tensor:
        return _gradient(grad_low.T, masked, total, self._dtypes[1])

    def grad_up(self, grad: Tensor, low: Tensor, total: Tensor | None) -> Tensor:
        return _gradient(grad.T, low, total, self._dtypes[2], self._scale)


def _gradient(left: Tensor, right: Tensor, total: Tensor | None, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """scale left @ right, for a parameter in `dtype`."""
    if left.is_cpu:  # it has no matmul from 16 bits to fp32
        return _product(left.float(), right.float(), None, scale)
    if total is None and dtype != torch.float32:
        return _product(left, right, None, scale)
    result = left.new_empty(len(left), right.shape[1], dtype=torch.float32) if total is None else total
    torch.addmm(result, left, right, out_dtype=torch.float32, beta=int(total is not None), alpha=scale, out=result)
    return result


def _product(left: Tensor, right: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    if bias is None:
        return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)
    return torch.addmm(bias, left, right, alpha=scale)


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.add_(part)


def _added_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    return left @ right if total is None else total.addmm_(left, right)
