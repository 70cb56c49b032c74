"""Grouped linear maps, a group at a time. Each low-rank update is added while its group's rows are in the cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def looped(
    x: Tensor,
    counts: list[int],
    weight: Tensor,
    down: Tensor | None = None,
    up: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """See `kernels.grouped.grouped_linear`."""
    result: Tensor = _Looped.apply(x, counts, weight, down, up, mask)  # type: ignore[no-untyped-call]
    return result


class _Looped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], weight: Tensor, down: Any, up: Any, mask: Any) -> Tensor:
        result = x.new_empty(len(x), weight.shape[2])
        low = None if down is None else x.new_empty(len(x), down.shape[1])
        for group, (rows, output, thin, kept) in _groups(counts, x, result, low, mask):
            torch.mm(rows, weight[group].to(x.dtype), out=output)
            if low is not None:
                torch.mm(rows if kept is None else rows * kept, down[group].T, out=thin)
                output.addmm_(thin, up[group])
        ctx.save_for_backward(None if low is None else x, weight, low, down, up, mask)
        ctx.counts = counts
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, low, down, up, mask = ctx.saved_tensors
        by_x = grad.new_empty(len(grad), weight.shape[1]) if ctx.needs_input_grad[0] else None
        by_down, by_up = (None, None) if low is None else (down.new_zeros(down.shape), up.new_zeros(up.shape))
        for group, (by_output, by_rows, rows, thin, kept) in _groups(ctx.counts, grad, by_x, x, low, mask):
            if by_rows is not None:
                torch.mm(by_output, weight[group].T.to(grad.dtype), out=by_rows)
            if by_down is None or by_up is None:
                continue
            by_thin = by_output @ up[group].T
            torch.mm(thin.T, by_output, out=by_up[group])
            torch.mm(by_thin.T, rows if kept is None else rows * kept, out=by_down[group])
            if by_rows is not None and kept is None:
                by_rows.addmm_(by_thin, down[group])
            elif by_rows is not None:
                by_rows.addcmul_(by_thin @ down[group], kept)
        return by_x, None, None, by_down, by_up, None


def _groups(counts: list[int], *tensors: Tensor | None) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each group that has rows, with its rows of every tensor."""
    groups, sizes = [group for group, count in enumerate(counts) if count], [count for count in counts if count]
    parts = ([None] * len(sizes) if tensor is None else tensor.split_with_sizes(sizes) for tensor in tensors)
    return zip(groups, zip(*parts, strict=True), strict=True)
