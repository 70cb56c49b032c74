"""The RMS norm in Triton, together with the residual addition before it.

Between layers the hidden states are fp32, and matmuls take 16 bits. So apart, each norm would come with an addition and
a cast in forward, and with an addition and two casts in backward. Here each direction is one pass.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.kernels.choice import matmul_dtype
from fstep.kernels.cuda.launching import launch, padded

_TILE = 2048  # the elements that a program takes at once, if its rows are narrower
_PROGRAMS = 1024  # in backward. Each adds up its own part of the weight's gradient.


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
    """Of hidden states in fp32 it saves the normalized rows in 16 bits, and of others the rows themselves."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype, tracked: bool
    ) -> tuple[Tensor, Tensor]:
        tiling, rows = _tiling(len(weight)), x.numel() // len(weight)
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
            ctx.mark_non_differentiable(total := total.detach())
        return output, total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, later: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, scales, weight = ctx.saved_tensors
        tiling, rows = _tiling(len(weight)), len(scales)
        grad = torch.zeros_like(saved) if grad is None else grad.contiguous()
        later = None if later is None else later.contiguous()
        by_x, by_branch = (dtype and torch.empty_like(saved, dtype=dtype) for dtype in ctx.dtypes)
        programs = min(triton.cdiv(rows, tiling["ROWS"]), _PROGRAMS)
        parts = scales.new_empty(programs, len(weight)) if ctx.needs_input_grad[2] else None
        tensors = grad, later, saved, scales, weight, by_x, by_branch, parts
        launch(_by_rows, (programs,), *tensors, rows, ctx.normalized, **tiling)
        return by_x, by_branch, None if parts is None else parts.sum(0), None, None, None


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
    grad, later, saved, scales, weight, by_x, by_branch, parts, rows,
    NORMALIZED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
):
    """`later` is the gradient that the sum has from its other uses."""
    j = tl.arange(0, BLOCK)
    weights = tl.load(weight + j, j < WIDTH, 0.0)[None, :]
    by_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        i = start + tl.arange(0, ROWS)
        at, real = i[:, None].to(tl.int64) * WIDTH + j[None, :], (i[:, None] < rows) & (j[None, :] < WIDTH)
        upstream, units = tl.load(grad + at, real, 0.0).to(tl.float32), tl.load(saved + at, real, 0.0).to(tl.float32)
        scale = tl.load(scales + i, i < rows, 0.0)[:, None]
        found = tl.zeros([ROWS, BLOCK], tl.float32) if later is None else tl.load(later + at, real, 0.0).to(tl.float32)
        if not NORMALIZED:
            units *= scale
        by_weight += upstream * units
        by_units = upstream * weights
        found += (by_units - units * (tl.sum(by_units * units, 1) / WIDTH)[:, None]) * scale
        tl.store(by_x + at, found.to(by_x.dtype.element_ty), real)
        if by_branch is not None:
            tl.store(by_branch + at, found.to(by_branch.dtype.element_ty), real)
    if parts is not None:
        tl.store(parts + tl.program_id(0) * WIDTH + j, tl.sum(by_weight, 0), j < WIDTH)
# fmt: on
