"""A linear map in fp32, with or without a low-rank update, by the run's matmul."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.kernels import matmul
from fstep.kernels.cpu import elementwise as cheap
from fstep.kernels.gradients import open_sum
from fstep.kernels.linear import Matrix, Update

# A low-rank update, added inside its matmul.


_MANY_ROWS = 64


def add_low_rank(result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """result + scale x down' up'. It writes to `result`, which the base layer has just made and nothing else holds."""
    updated: Tensor = _Update.apply(result, x, down, up, scale)  # type: ignore[no-untyped-call]
    return updated


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        low = project(x, down).mul_(scale)
        ctx.save_for_backward(x, low, down, up)
        ctx.scale = scale
        return result.detach().addmm_(low, up.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, down, up), wanted = ctx.saved_tensors, ctx.needs_input_grad
        by_low = project(grad, up.T.contiguous()).mul_(ctx.scale)
        by_up = outer(low, grad).T.contiguous() if wanted[3] else None
        return grad, by_low @ down if wanted[1] else None, outer(by_low, x) if wanted[2] else None, by_up, None


def _dealt(x: Tensor) -> tuple[Tensor, Tensor]:
    """Equal runs of rows, one a thread, and the rows left over. BLAS would split so thin a product across its rank."""
    threads = torch.get_num_threads()
    each = len(x) // threads
    return x[: threads * each].unflatten(0, (threads, each)), x[threads * each :]


def project(wide: Tensor, thin: Tensor) -> Tensor:
    """wide thin'"""
    if len(wide) < _MANY_ROWS:
        return wide @ thin.T
    runs, rest = _dealt(wide)
    return torch.cat([torch.bmm(thin.expand(len(runs), -1, -1), runs.mT).mT.flatten(0, 1), rest @ thin.T])


def outer(thin: Tensor, wide: Tensor) -> Tensor:
    """thin' wide"""
    (thin_runs, thin_rest), (runs, rest) = _dealt(thin), _dealt(wide)
    return torch.bmm(thin_runs.mT, runs).sum(0).addmm_(thin_rest.T, rest)


# left @ right in fp32, by torch's BLAS library or by oneDNN.


_FEW_ROWS, _LEAST_COLUMNS = 384, 64
_FEWEST_ROWS = 6  # up to here, the transposed product is faster by a quarter
_ONEDNN_ROWS = 8  # with fewer, BLAS is faster
_BLOCK = 4096  # oneDNN cannot write in place, so `out` is filled in blocks, and a head's product is never held twice


def blas(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """BLAS deals the rows to its threads, and each then reads all of `right`. With few rows, as in sampling, that
    reading is most of the work, so the columns are dealt instead."""
    (inner, columns), threads = right.shape, torch.get_num_threads()
    dealt = 1 < threads <= columns // _LEAST_COLUMNS and not columns % threads
    if add or len(left) > _FEW_ROWS or not dealt or right.stride() != (1, inner):
        return matmul.reference(left, right, out, add)
    lefts, rights = left.expand(threads, -1, -1), right.T.view(threads, -1, inner)
    parts = torch.bmm(rights, lefts.mT).mT if len(left) <= _FEWEST_ROWS else torch.bmm(lefts, rights.mT)
    return torch.cat(parts.unbind(), 1, out=out)


def onednn(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """oneDNN compiles and keeps a kernel for each shape, so it is given only a few numbers of tokens.

    Where the tokens are the rows, zeros fill them up. In a weight's gradient they are the inner axis, and BLAS takes
    the last few.
    """
    (rows, inner), columns = left.shape, right.shape[1]
    if min(rows, inner) < _ONEDNN_ROWS:
        return blas(left, right, out, add)
    if out is not None and rows > _BLOCK:
        for part, room in zip(left.split(_BLOCK), out.split(_BLOCK), strict=True):
            onednn(part, right, room, add)
        return out
    most, filling = inner - inner % _step(inner), -rows % _step(rows)
    filled = torch.cat([left[:, :most], left.new_zeros(filling, most)]) if filling else left[:, :most]
    if out is None:
        out = _product(filled, right[:most])[:rows]
    else:
        for start in range(0, columns, _BLOCK):
            at = slice(start, start + _BLOCK)
            (out[:, at].add_ if add else out[:, at].copy_)(_product(filled, right[:most, at])[:rows])
    return out.addmm_(left[:, most:], right[most:]) if most < inner else out


def _product(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")  # noqa: SLF001
    return product


def _step(size: int) -> int:
    """The multiple to round to. It grows with the size, but a multiple of 64, as most widths are, stays as it is."""
    power = 1 << (size.bit_length() - 1)
    return max(8, min(64, power // 8), power // 16) if size % 64 else 64


# Grouped linear maps, a group at a time. Each low-rank update is added while its group's rows are in the cache.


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


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    if not torch.is_grad_enabled():
        return _forward(x, weight, bias, update)[0]
    held = (weight.held, update.down.held, update.up.held) if update else (weight.held,)
    output: Tensor = _Linear.apply(x, bias, (weight, update), *held)  # type: ignore[no-untyped-call]
    return output


def _forward(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> tuple[Tensor, Tensor | None]:
    rows, low = x.reshape(-1, x.shape[-1]), None
    output = matmul.of(weight.library)(rows, weight.narrow.T)
    if bias is not None:
        output += bias
    if update:
        low = project(update.mask(rows) if update.mask else rows, update.down.narrow).mul_(update.scale)
        output.addmm_(low, update.up.narrow.T)
    # Autograd would forbid writing to a view that a Function returns, as some models do to their queries.
    return output.view(*x.shape[:-1], output.shape[1]).detach(), low


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, given: tuple[Matrix, Update | None], *held: Tensor) -> Tensor:
        weight, update = given
        output, low = _forward(x, weight, bias, update)
        ctx.again, inputs = cheap.formula_of(x) if any(ctx.needs_input_grad[3:5]) else (None, ())
        factors = (update.down.narrow, update.up.narrow) if update else (None, None)
        ctx.save_for_backward(weight.narrow, *factors, low, *inputs)
        ctx.scale, ctx.mask = (update.scale, update.mask) if update else (1.0, None)
        ctx.matmul, ctx.shape = matmul.of(weight.library), x.shape
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, down, up, low, *inputs), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad, masked = grad.reshape(-1, len(weight)), ctx.mask or Tensor.detach
        by_x, by_weight = ctx.matmul(grad, weight) if wanted[0] else None, None
        rows: Any = ctx.again(*inputs).reshape(-1, weight.shape[1]) if ctx.again else None
        if wanted[3]:
            total = open_sum(ctx.next_functions[-1 if low is None else -3][0])
            product = ctx.matmul(grad.T, rows, total, total is not None)
            by_weight = product if total is None else None
        by_factors: tuple[Tensor | None, ...] = ()
        if low is not None:
            by_low = project(grad, up.T.contiguous()).mul_(ctx.scale)
            by_down = outer(by_low, masked(rows)) if wanted[4] else None
            by_factors = by_down, outer(low, grad).T.contiguous() if wanted[5] else None
            if by_x is not None:
                by_x.add_(masked(by_low @ down)) if ctx.mask else by_x.addmm_(by_low, down)
        by_bias = grad.sum(0) if wanted[1] else None
        return None if by_x is None else by_x.view(ctx.shape), by_bias, None, by_weight, *by_factors
