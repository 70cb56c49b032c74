"""Casting rows to FP8 in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fstep.kernels.cuda.launching import launch, padded
from fstep.kernels.fp8 import ELEMENT


def cast(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    values = torch.empty_like(x, dtype=ELEMENT)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    block = padded(x.shape[1])
    largest = torch.finfo(values.dtype).max
    launch(_to_fp8, (len(x),), x, values, scales, largest, x.shape[1], block, num_warps=min(16, max(4, block // 1024)))
    return values, scales


@triton.jit
def _to_fp8(x, values, scales, largest, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    numbers = tl.load(x + row * WIDTH + j, j < WIDTH, 0.0).to(tl.float32)
    factor = tl.div_rn(largest, tl.maximum(tl.max(tl.abs(numbers)), 1e-12))
    factor = (factor.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)  # down to a power of two
    tl.store(values + row * WIDTH + j, (numbers * factor).to(values.dtype.element_ty), j < WIDTH)
    tl.store(scales + row, tl.div_rn(1.0, factor))
