"""Linear maps with a low-rank update, one for each group of rows, as the experts of a mixture have."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fstep.kernels.choice import Candidate, Op, Shapes, choose

_ALIGNMENT = 8  # grouped_mm takes rows whose length is a multiple of 16 bytes


class Update(NamedTuple):
    """Each group adds x down' up to its output."""

    down: Tensor
    """[groups, rank, inputs]"""
    up: Tensor
    """[groups, rank, outputs], with the scale in it."""
    mask: Tensor | None = None
    """Dropout's factor for each value of x."""


def grouped_linear(x: Tensor, counts: Tensor, weight: Tensor, update: Update | None) -> Tensor:
    """Multiply each group of rows by its own weight, in the dtype of `x`.

    `x` holds `counts[g]` rows of each group in turn. `weight` is [groups, inputs, outputs].
    """
    if update:
        update = update._replace(down=update.down.to(x.dtype), up=update.up.to(x.dtype))
    aligned = not any(size % _ALIGNMENT for size in weight.shape[1:])
    kernel = choose(GROUPED, Shapes(x.device, x.dtype, aligned)) if len(x) else looped
    result: Tensor = kernel(x, counts, weight, update)
    return result


def looped(x: Tensor, counts: Tensor, weight: Tensor, update: Update | None) -> Tensor:
    """A group at a time. Each low-rank update is added while its group's rows are in the cache."""
    down, up, mask = update or (None, None, None)
    if not (x.is_cpu and x.dtype == torch.bfloat16):
        result: Tensor = _Looped.apply(x, counts.tolist(), weight, down, up, mask)  # type: ignore[no-untyped-call]
        return result

    # oneDNN would build kernels for each group's size, so rows of zeros fill the groups up to a few sizes.
    sizes = list(map(_rounded_up, counts.tolist()))
    filling = torch.tensor(sizes) - counts
    places = torch.arange(len(x)) + (filling.cumsum(0) - filling).repeat_interleave(counts)

    def filled(rows: Tensor) -> Tensor:
        return rows.new_zeros(sum(sizes), rows.shape[1]).index_copy_(0, places, rows)

    mask = None if mask is None else filled(mask)
    result = _Looped.apply(filled(x), sizes, weight, down, up, mask)  # type: ignore[no-untyped-call]
    return result.index_select(0, places)


def _rounded_up(count: int) -> int:
    """The least of 0, 1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384 and so on that holds `count`."""
    if count <= 2:
        return count
    power = 1 << (count - 1).bit_length()
    return 3 * power // 4 if power > 64 and count <= 3 * power // 4 else power


class _Looped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], weight: Tensor, down: Any, up: Any, mask: Any) -> Tensor:
        result = x.new_empty(len(x), weight.shape[2])
        low = None if down is None else x.new_empty(len(x), down.shape[1])
        for group, (rows, output, low_rows, kept) in _groups(counts, x, result, low, mask):
            if low is not None:  # first, since a small update would be lost on a product that is rounded already
                torch.mm(rows if kept is None else rows * kept, down[group].T, out=low_rows)
                torch.mm(low_rows, up[group], out=output)
            output.addmm_(rows, weight[group].to(x.dtype), beta=int(low is not None))
        ctx.save_for_backward(x if low is not None or ctx.needs_input_grad[2] else None, weight, low, down, up, mask)
        ctx.counts = counts
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, low, down, up, mask = ctx.saved_tensors
        grad_x = grad.new_empty(len(grad), weight.shape[1]) if ctx.needs_input_grad[0] else None
        grad_down, grad_up = (None, None) if low is None else (down.new_zeros(down.shape), up.new_zeros(up.shape))
        grad_weight = torch.empty_like(weight, dtype=grad.dtype) if ctx.needs_input_grad[2] else None
        for group, count in enumerate(ctx.counts):
            if grad_weight is not None and not count:
                grad_weight[group].zero_()
        for group, (upstream, grad_rows, rows, low_rows, kept) in _groups(ctx.counts, grad, grad_x, x, low, mask):
            if grad_weight is not None:
                torch.mm(rows.T, upstream, out=grad_weight[group])
            if grad_rows is not None:
                torch.mm(upstream, weight[group].T.to(grad.dtype), out=grad_rows)
            if grad_down is None or grad_up is None:
                continue
            grad_low = upstream @ up[group].T
            torch.mm(low_rows.T, upstream, out=grad_up[group])
            torch.mm(grad_low.T, rows if kept is None else rows * kept, out=grad_down[group])
            if grad_rows is not None and kept is None:
                grad_rows.addmm_(grad_low, down[group])
            elif grad_rows is not None:
                grad_rows.addcmul_(grad_low @ down[group], kept)
        return grad_x, None, grad_weight, grad_down, grad_up, None


def _groups(counts: list[int], *tensors: Tensor | None) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each group that has rows, with its rows of every tensor."""
    sizes = {group: count for group, count in enumerate(counts) if count}
    parts = ([None] * len(sizes) if x is None else x.split_with_sizes([*sizes.values()]) for x in tensors)
    return zip(sizes, zip(*parts, strict=True), strict=True)


def at_once(x: Tensor, counts: Tensor, weight: Tensor, update: Update | None) -> Tensor:
    """By torch's grouped matmul, for which the host need not know the counts."""
    ends = counts.cumsum(0, dtype=torch.int32)
    result = functional.grouped_mm(x, weight.to(x.dtype), offs=ends)
    if update is None:
        return result
    down, up = (functional.pad(factor, (0, 0, 0, -factor.shape[1] % _ALIGNMENT)).contiguous() for factor in update[:2])
    low = functional.grouped_mm(x if update.mask is None else x * update.mask, down.mT, offs=ends)
    return result + functional.grouped_mm(low, up, offs=ends)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    """One group has no rows."""
    counts = torch.tensor([5, 0, 19, 8], device=shapes.device)
    weight = shapes.random(4, 24, 16).mT
    return shapes.random(32, 16), counts, weight, Update(shapes.random(4, 3, 16), shapes.random(4, 3, 24))


GROUPED = Op("experts", looped, _example, (Candidate("torch", f"{__name__}:at_once", "cuda", (torch.bfloat16,), bool),))
"""Its sizes say whether the weight's rows are aligned."""
