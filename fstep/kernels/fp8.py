"""Matmuls in FP8, by torchao's recipe `rowwise_with_gw_hp`.

Each token has a scale of its own, and a weight's gradient is taken in bf16. So no token's rounding depends on which
others share its microbatch, as it would under torchao's other recipes.

torchao's own layer is not used, since it is fast only when compiled, and casts each weight again for each microbatch.
"""

from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.kernels.choice import Candidate, Op, Shapes, choose

ELEMENT = torch.float8_e4m3fn


class Codes(NamedTuple):
    """A matrix that equals `values * scales`."""

    values: Tensor
    scales: Tensor
    """[rows, 1]. Each is a power of two."""


@attrs.define(eq=False)
class Weight:
    """A weight's codes, for as long as it does not change."""

    by_row: Codes | None
    kept: bool = True
    """Whether they may stay for backward. Those of a weight that is gathered or dequantized for each use may not."""
    transposed: Codes | None = None
    """With one scale for the whole matrix. The first backward makes them."""

    def for_backward(self) -> "Weight":
        return self if self.kept else Weight(None)


def has_fp8(device: torch.device) -> bool:
    """Whether this GPU multiplies in `ELEMENT`. AMD's MI300 has another format."""
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def suits(weight: Tensor) -> bool:
    """Whether to multiply this weight in FP8: it is a large one. A router's or a gate's few outputs stay in bf16."""
    outputs, inputs = weight.shape
    return outputs % 16 == inputs % 16 == 0 and 8 * outputs >= inputs


def quantized(x: Tensor) -> Codes:
    """`x` in FP8, with a scale for each row."""
    return Codes(*choose(CAST, Shapes(x.device, x.dtype))(x))


def forward(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """x weight' + bias"""
    output: Tensor = choose(MATMUL, Shapes(x.device, x.dtype))(quantized(x), weight.by_row, True)
    return output if bias is None else output.add_(bias)


def backward(grad: Tensor, matrix: Tensor, weight: Weight) -> Tensor:
    """grad matrix, where `weight` holds the codes of `matrix`."""
    if weight.transposed is None:
        scale = (weight.by_row or quantized(matrix)).scales.amax()
        values = (matrix / scale).T.to(ELEMENT, memory_format=torch.contiguous_format)
        weight.transposed = Codes(values, scale.repeat(len(values), 1))
    output: Tensor = choose(MATMUL, Shapes(grad.device, grad.dtype))(quantized(grad), weight.transposed, False)
    return output


def _cast(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scale is the least power of two that brings it within the range."""
    largest = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12)
    scales = (torch.frexp(torch.finfo(ELEMENT).max / largest).exponent - 1).neg().exp2()
    return (x / scales).to(ELEMENT, memory_format=torch.contiguous_format), scales


def _cast_example(shapes: Shapes) -> tuple[Any, ...]:
    magnitudes = torch.logspace(-3, 3, 7, base=3, device=shapes.device)[:, None]
    return ((shapes.random(7, 2064).detach() * magnitudes).to(shapes.dtype),)


CAST = Op(
    "FP8 cast",
    _cast,
    _cast_example,
    (Candidate("triton", "fstep.kernels.cuda.elementwise:cast", "cuda", (torch.bfloat16,)),),
)


def _matmul(left: Codes, right: Codes, fast: bool) -> Tensor:
    with torch.autocast(left.values.device.type, enabled=False):
        return (left.values.float() @ right.values.float().T * left.scales * right.scales.T).bfloat16()


def scaled_matmul(left: Codes, right: Codes, fast: bool) -> Tensor:
    """With `fast`, the tensor cores add in fewer bits. torchao allows that in forward only."""
    operands = left.values, right.values.T, left.scales, right.scales.T
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=fast)


def _matmul_example(shapes: Shapes) -> tuple[Any, ...]:
    return *(Codes(*_cast(shapes.random(rows, 64).detach())) for rows in (19, 48)), True


MATMUL = Op(
    "FP8 matmul",
    _matmul,
    _matmul_example,
    (Candidate("torch", f"{__name__}:scaled_matmul", "cuda", (torch.bfloat16,)),),
)
"""left right', in bf16."""
