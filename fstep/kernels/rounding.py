"""Rounding weights to the 16 bits of the matmuls, so that small updates still count.

A published weight is a number that bf16 holds exactly, and an update is often a hundredth of the gap to the next one.
Rounded to the nearest, no weight would change until its updates had added up to half a gap, so a short run would learn
little. Here the threshold lies at another place in each gap, spread evenly over the gaps. An update of a hundredth of a
gap then moves a hundredth of the weights by a whole one, which is right on average.

The threshold depends only on the weight's value. So the result is the same for any piece of a tensor, on any device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from fstep.core import threads
from fstep.kernels.choice import HALF, Candidate, Op, Shapes, choose

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
"""Of fp32's."""
SPREAD = {torch.bfloat16: 40503, torch.float16: 5063}
"""2 ** DROPPED_BITS over the golden ratio, whose multiples spread most evenly."""
_BLOCK = 2**17  # elements, which stay in a CPU's cache between the passes


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight` in `dtype`, without a graph. A number that `dtype` holds stays as it is."""
    weight = weight.detach()
    if weight.dtype != torch.float32 or dtype not in HALF or not weight.numel():
        return weight.to(dtype)
    result: Tensor = choose(ROUNDING, Shapes(weight.device, dtype))(weight.contiguous(), dtype)
    return result


@torch.no_grad()
def rounded_together(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Each of `weights` rounded, in one pass. The results share their memory."""
    return list(_unflatten_dense_tensors(rounded(_flatten_dense_tensors(weights), dtype), weights))


def with_gradient(weight: Tensor, copy: Tensor) -> Tensor:
    """`copy`, which is `weight` rounded, with a gradient that goes to `weight`."""
    joined: Tensor = _Rounded.apply(weight, copy)  # type: ignore[no-untyped-call]
    return joined


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    dropped = DROPPED_BITS[dtype]
    result = torch.empty_like(weight, dtype=dtype)
    block = _BLOCK if weight.is_cpu else weight.numel()

    def round_into(bits: Tensor, part: Tensor) -> None:
        threshold = (bits >> dropped).mul_(SPREAD[dtype]).bitwise_and_(2**dropped - 1)
        part.copy_(threshold.add_(bits).bitwise_and_(-(2**dropped)).view(torch.float32))

    threads.each(round_into, weight.view(-1).view(torch.int32).split(block), result.view(-1).split(block))
    return result


ROUNDING = Op(
    "cast",
    _rounded,
    lambda shapes: (shapes.random(37, 301, dtype=torch.float32).detach(), shapes.dtype),
    (Candidate("triton", "fstep.kernels.cuda.elementwise:rounded", "cuda", HALF),),
)
