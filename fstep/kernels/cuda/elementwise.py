"""Triton kernels that make one pass: the RMS norm with the residual addition before it, dropout, and the casts.

Between layers the hidden states are fp32, and matmuls take 16 bits. So apart, each norm would come with an addition and
a cast in forward, and with an addition and two casts in backward. Here each direction is one pass.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.core import rng
from fstep.kernels import rounding
from fstep.kernels.choice import matmul_dtype
from fstep.kernels.cuda import launch, padded
from fstep.kernels.elementwise import Mask
from fstep.kernels.fp8 import ELEMENT

_TILE = 2048  # the elements that a program takes at once, if its rows are narrower
_PROGRAMS = 1024  # in backward. Each adds up its own part of the weight's gradient.
_DROP_TILE = 32, 256  # rows and columns


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_norm(x, None, weight, eps)[0]


def add_norm(x: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    branch = None if branch is None else branch.contiguous()
    settings = eps, matmul_dtype(x), torch.is_grad_enabled()
    results: tuple[Tensor, Tensor] = _Norm.apply(x.contiguous(), branch, weight, *settings)  # type: ignore[no-untyped-call]
    return results


def _tiling(width: int) -> dict[str, int]:
    block = padded(width)
    return {"WIDTH": width, "BLOCK": block, "ROWS": max(1, _TILE // block), "num_warps": min(16, max(4, block // 512))}


class _Norm(torch.autograd.Function):
    """The residual addition and the RMS norm.

    Of hidden states in fp32 it saves the normalized rows in 16 bits, and of others the rows themselves.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, tracked: bool
    ) -> tuple[Tensor, Tensor]:
        tiling = _tiling(len(weight))
        rows = x.numel() // len(weight)
        output = torch.empty_like(x, dtype=dtype)
        total = x if branch is None else torch.empty_like(x)
        units = torch.empty_like(output) if tracked and x.dtype != dtype else None
        scales = x.new_empty(rows, dtype=torch.float32)
        tensors = x, branch, weight, total, output, units, scales
        launch(_normalize, (triton.cdiv(rows, tiling["ROWS"]),), *tensors, rows, eps, **tiling)
        ctx.save_for_backward(total if units is None else units, scales, weight)
        ctx.set_materialize_grads(False)
        ctx.normalized = units is not None
        ctx.dtypes = x.dtype, None if branch is None else branch.dtype
        if not any(ctx.needs_input_grad[:2]):
            total = total.detach()
            ctx.mark_non_differentiable(total)
        return output, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, later: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, scales, weight = ctx.saved_tensors
        tiling = _tiling(len(weight))
        rows = len(scales)
        grad = torch.zeros_like(saved) if grad is None else grad.contiguous()
        later = None if later is None else later.contiguous()
        grad_x, grad_branch = (dtype and torch.empty_like(saved, dtype=dtype) for dtype in ctx.dtypes)
        programs = min(triton.cdiv(rows, tiling["ROWS"]), _PROGRAMS)
        parts = scales.new_empty(programs, len(weight)) if ctx.needs_input_grad[2] else None
        tensors = grad, later, saved, scales, weight, grad_x, grad_branch, parts
        launch(_by_rows, (programs,), *tensors, rows, ctx.normalized, **tiling)
        return grad_x, grad_branch, None if parts is None else parts.sum(0), None, None, None


# fmt: off
@triton.jit(do_not_specialize=["rows"])
def _normalize(
    x, branch, weight, total, output, units, scales, rows, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    i, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    at, real = i[:, None].to(tl.int64) * WIDTH + j[None, :], (i[:, None] < rows) & (j[None, :] < WIDTH)
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    if branch is not None:
        values += tl.load(branch + at, real, 0.0).to(tl.float32)
        tl.store(total + at, values.to(total.dtype.element_ty), real)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    tl.store(scales + i, scale, i < rows)
    values *= scale[:, None]
    if units is not None:
        tl.store(units + at, values.to(units.dtype.element_ty), real)
    values *= tl.load(weight + j, j < WIDTH, 0.0)[None, :]
    tl.store(output + at, values.to(output.dtype.element_ty), real)


@triton.jit(do_not_specialize=["rows"])
def _by_rows(
    grad, later, saved, scales, weight, grad_x, grad_branch, parts, rows,
    NORMALIZED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """The norm's backward. `later` is the gradient that the sum has from its other uses."""
    j = tl.arange(0, BLOCK)
    weights = tl.load(weight + j, j < WIDTH, 0.0)[None, :]
    grad_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        i = start + tl.arange(0, ROWS)
        at, real = i[:, None].to(tl.int64) * WIDTH + j[None, :], (i[:, None] < rows) & (j[None, :] < WIDTH)
        upstream, units = tl.load(grad + at, real, 0.0).to(tl.float32), tl.load(saved + at, real, 0.0).to(tl.float32)
        scale = tl.load(scales + i, i < rows, 0.0)[:, None]
        dx = tl.zeros([ROWS, BLOCK], tl.float32) if later is None else tl.load(later + at, real, 0.0).to(tl.float32)
        if not NORMALIZED:
            units *= scale
        grad_weight += upstream * units
        grad_units = upstream * weights
        dx += (grad_units - units * (tl.sum(grad_units * units, 1) / WIDTH)[:, None]) * scale
        tl.store(grad_x + at, dx.to(grad_x.dtype.element_ty), real)
        if grad_branch is not None:
            tl.store(grad_branch + at, dx.to(grad_branch.dtype.element_ty), real)
    if parts is not None:
        tl.store(parts + tl.program_id(0) * WIDTH + j, tl.sum(grad_weight, 0), j < WIDTH)
# fmt: on


def drop(x: Tensor, mask: Mask) -> Tensor:
    """Keyed dropout, with the masks of `fstep.core.rng.drop`. Backward draws the mask again."""
    dropped: Tensor = _Dropout.apply(x, mask)  # type: ignore[no-untyped-call]
    return dropped


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        ctx.mask = mask
        x = x.contiguous()
        output = torch.empty_like(x)
        rows, width = mask.rows.numel(), x.shape[-1]
        seeds = seeds_of(mask.key)
        settings = mask.first_column, rng.threshold(mask.p), 1 / (1 - mask.p) if mask.p < 1 else 0.0
        grid = triton.cdiv(rows, _DROP_TILE[0]), triton.cdiv(width, _DROP_TILE[1])
        launch(_drop, grid, x, output, mask.rows.contiguous(), rows, width, *seeds, *settings, *_DROP_TILE)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return drop(grad, ctx.mask), None


def seeds_of(key: rng.Key) -> tuple[int, int]:
    """The seeds of `random_bits` for its rows and its columns."""
    return key.fold("row").seed, key.fold("column").seed


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _combine(seed, ids):
    return _mix(_mix(ids.to(tl.uint64) + 0x9E3779B97F4A7C15) + tl.cast(seed, tl.uint64)).to(tl.uint32)


@triton.jit
def random_bits(row_seed, rows, column_seed, columns):
    """Those of `fstep.core.rng`. The ids are broadcast against each other."""
    bits = _combine(row_seed, rows) ^ _combine(column_seed, columns)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits.to(tl.int32, bitcast=True)


# fmt: off
@triton.jit(do_not_specialize=["rows", "row_seed", "column_seed", "first_column", "threshold"])
def _drop(
    x, output, ids, rows, width, row_seed, column_seed, first_column, threshold, scale,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    i, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    bits = random_bits(row_seed, tl.load(ids + i, i < rows, 0)[:, None], column_seed, (j + first_column)[None, :])
    at, real = i[:, None].to(tl.int64) * width + j[None, :], (i[:, None] < rows) & (j[None, :] < width)
    kept = tl.where(bits >= threshold, tl.load(x + at, real).to(tl.float32) * scale, 0.0)
    tl.store(output + at, kept.to(output.dtype.element_ty), real)
# fmt: on


def rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The bits of `fstep.kernels.rounding`."""
    result = torch.empty_like(weight, dtype=dtype)
    settings = rounding.DROPPED_BITS[dtype], rounding.SPREAD[dtype], _TILE
    launch(_round, (triton.cdiv(weight.numel(), _TILE),), weight, result, weight.numel(), *settings)
    return result


@triton.jit
def _round(weight, result, size, DROPPED: tl.constexpr, SPREAD: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(weight + at, at < size)
    bits = values.to(tl.int32, bitcast=True)
    bits = (bits + ((bits >> DROPPED) * SPREAD & 2**DROPPED - 1)) & -(2**DROPPED)
    values = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)  # a GPU's NaN would wrap to zero
    tl.store(result + at, values.to(result.dtype.element_ty), at < size)


def cast(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of `x` in FP8, and their scales."""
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
