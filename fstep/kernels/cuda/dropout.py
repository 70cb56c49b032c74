"""Keyed dropout in one pass, with the masks of `fstep.core.rng.drop`. Backward draws the mask again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fstep.core import rng
from fstep.kernels.cuda.launching import launch
from fstep.kernels.dropout import Mask

_ROWS, _COLUMNS = 32, 256


def drop(x: Tensor, mask: Mask) -> Tensor:
    dropped: Tensor = _Dropout.apply(x, mask)  # type: ignore[no-untyped-call]
    return dropped


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        ctx.mask, x = mask, x.contiguous()
        output, rows, width = torch.empty_like(x), mask.rows.numel(), x.shape[-1]
        seeds = (mask.key.fold(axis).seed for axis in ("row", "column"))
        settings = mask.first_column, rng.threshold(mask.p), 1 / (1 - mask.p) if mask.p < 1 else 0.0
        grid = triton.cdiv(rows, _ROWS), triton.cdiv(width, _COLUMNS)
        launch(_drop, grid, x, output, mask.rows.contiguous(), rows, width, *seeds, *settings, _ROWS, _COLUMNS)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return drop(grad, ctx.mask), None


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _combine(seed, ids):
    return _mix(_mix(ids.to(tl.uint64) + 0x9E3779B97F4A7C15) + tl.cast(seed, tl.uint64)).to(tl.uint32)


# fmt: off
@triton.jit(do_not_specialize=["rows", "row_seed", "column_seed", "first_column", "threshold"])
def _drop(
    x, output, ids, rows, width, row_seed, column_seed, first_column, threshold, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    i, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    bits = _combine(row_seed, tl.load(ids + i, i < rows, 0))[:, None] ^ _combine(column_seed, j + first_column)[None, :]
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    at, real = i[:, None].to(tl.int64) * width + j[None, :], (i[:, None] < rows) & (j[None, :] < width)
    kept = tl.where(bits.to(tl.int32, bitcast=True) >= threshold, tl.load(x + at, real).to(tl.float32) * scale, 0.0)
    tl.store(output + at, kept.to(output.dtype.element_ty), real)
# fmt: on
