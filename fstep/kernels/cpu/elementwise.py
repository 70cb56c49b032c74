"""The norm, the rotation and the gate, in few passes over memory and with few tensors kept for backward.

The norm and the gate note on their output the `Formula` that made it, which takes one or two passes over what is kept
anyway. A linear map that needs that output for its weight's gradient saves the formula's inputs in its place.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.core.threads import by_rows
from fstep.kernels.choice import matmul_dtype
from fstep.kernels.elementwise import ACTIVATIONS

_DERIVATIVES: dict[str, Any] = {
    "silu": torch.ops.aten.silu_backward.grad_input,
    "gelu": functools.partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
}


class Formula(NamedTuple):
    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def computed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which remembers how it was made."""
    output = function(*inputs)
    if not output.is_inference():
        vars(output)["fstep_formula"] = Formula(function, inputs), output._version
    return output


def formula_of(x: Tensor) -> Formula:
    """The formula noted on `x`. If there is none, or `x` has been written to since, it just keeps `x`."""
    formula, version = vars(x).get("fstep_formula", (None, None))
    return formula if formula and version == x._version else Formula(Tensor.detach, (x,))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The RMS norm in fp32, rounded once for all the matmuls that read it."""
    dtype = matmul_dtype(x)
    x = x.float()
    if not torch.is_grad_enabled():
        return (x * _inverse_rms(x, eps)).mul_(weight).to(dtype)
    output: Tensor = _RmsNorm.apply(x, weight, eps, dtype)  # type: ignore[no-untyped-call]
    return output


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    """The RMS norm with its backward.

    torch has no fused one for CPU. Its gradient is LayerNorm's at a mean of 0, without the mean's own part.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        scale = _inverse_rms(x, eps)
        unit = x * scale
        ctx.save_for_backward(unit.to(dtype), weight, scale)
        # In bf16 the output and `unit` together take the room that `unit` alone does in fp32.
        return computed(torch.mul, unit, weight) if dtype == unit.dtype else unit.mul_(weight).to(dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        unit, weight, scale = ctx.saved_tensors
        grad = grad.float().contiguous()
        unit = unit.float()
        scale = scale.contiguous()
        needed = [True, ctx.needs_input_grad[1], False]
        grad_unit, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, unit, weight.shape, torch.zeros_like(scale), torch.ones_like(scale), weight, None, needed
        )
        mean_part = (grad @ weight)[..., None] * scale / len(weight)
        return torch.addcmul(mean_part, grad_unit, scale, out=grad_unit), grad_weight, None, None


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    rotation = _Rotation.apply if torch.is_grad_enabled() else _rotated
    cos, sin = cos[:, None], sin[:, None, :, : sin.shape[-1] // 2]
    return rotation(q, cos, sin, 1), rotation(k, cos, sin, 1)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """Rotate `x`. The result lies in memory as `x` does, node after node, which is how attention takes it."""
    if x.dtype != torch.float32:  # rounded once
        return _rotated(x.float(), cos.float(), sin.float(), direction).to(x.dtype)
    half = sin.shape[-1]
    if 2 * half == x.shape[-1]:
        rotated = x * cos
    else:
        rotated = x.clone()
        rotated[..., : 2 * half] *= cos
    rotated[..., :half].addcmul_(x[..., half : 2 * half], sin, value=-direction)
    rotated[..., half : 2 * half].addcmul_(x[..., :half], sin, value=direction)
    return rotated


class _Rotation(torch.autograd.Function):
    """The rotation, whose gradient is the rotation backwards."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.direction = direction
        return _rotated(x, cos, sin, direction)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grad, cos, sin, -ctx.direction), None, None, None


def gelu(x: Tensor) -> Tensor:
    """GELU's tanh approximation.

    (1 + tanh u) / 2 is sigmoid(2 u), and torch's sigmoid is several times as fast as its tanh.
    """
    slope = 2 * math.sqrt(2 / math.pi)
    return torch.addcmul(x.new_full((), slope), x, x, value=0.044715 * slope).mul_(x).sigmoid_().mul_(x)


def gate(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _gated(activation, gate, up)
    output: Tensor = _Gate.apply(activation, gate, up)  # type: ignore[no-untyped-call]
    return output


def _gated(activation: str, gate: Tensor, up: Tensor) -> Tensor:
    activate = gelu if activation == "gelu" else ACTIVATIONS[activation]
    output: Tensor = by_rows(lambda gate, up: activate(gate).mul_(up), gate, up)
    return output


class _Gate(torch.autograd.Function):
    """activation(gate) up. It keeps only its two inputs, where autograd would keep the activation and the product."""

    @staticmethod
    def forward(ctx: Any, activation: str, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return computed(functools.partial(_gated, activation), gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        def differentiate(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
            grad_gate = grad * up
            _DERIVATIVES[ctx.activation](grad_gate, gate, grad_input=grad_gate)
            return grad_gate, _gated(ctx.activation, gate, grad)

        grad_gate, grad_up = by_rows(differentiate, grad, *ctx.saved_tensors)
        return None, grad_gate, grad_up
