"""Collectives on many tensors at once, and those that autograd knows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed these two.
all_gather: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

BUCKET_BYTES = 2**25
_IN_FLIGHT = 4  # buckets, which bounds the memory of their flat copies


def all_reduce_in_buckets(tensors: Sequence[Tensor], group: Any) -> None:
    """All-reduce them in place."""
    flights: list[tuple[list[Tensor], Tensor, Any]] = []

    def land() -> None:
        bucket, flat, work = flights.pop(0)
        work.wait()
        if flat is not bucket[0]:
            for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(part.view_as(tensor))

    for bucket in _buckets(tensors):
        alone = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0] if alone else torch.cat([tensor.flatten() for tensor in bucket])
        flights.append((bucket, flat, dist.all_reduce(flat, group=group, async_op=True)))
        if len(flights) == _IN_FLIGHT:
            land()
    while flights:
        land()


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


class Gathering:
    """One all-gather of several pieces, of any dtypes, under way. `cuts` gives each one's dimension and whole size."""

    def __init__(self, pieces: Sequence[Tensor], cuts: Sequence[tuple[int, int]], group: Any) -> None:
        self.cuts, self.group, self._ranks = cuts, group, dist.get_world_size(group)
        with torch.no_grad():
            padded = [
                _padded(piece, dim, -(-size // self._ranks)) for piece, (dim, size) in zip(pieces, cuts, strict=True)
            ]
            # Each starts on a multiple of 16 bytes, so that it can be viewed as its dtype again.
            raw = [_padded(piece.flatten().view(torch.uint8), 0, -(-piece.nbytes // 16) * 16) for piece in padded]
            flat = torch.cat(raw)
        self._forms = [(piece.shape, piece.dtype, len(part)) for piece, part in zip(padded, raw, strict=True)]
        self._rows = flat.new_empty(self._ranks * len(flat))
        self._work = all_gather(self._rows, flat, group=group, async_op=True)

    def wait(self) -> list[Tensor]:
        """The whole tensors, each with a storage of its own."""
        self._work.wait()
        columns = self._rows.view(self._ranks, -1).split([width for _, _, width in self._forms], dim=1)
        wholes = []
        for rows, (shape, dtype, _), (dim, size) in zip(columns, self._forms, self.cuts, strict=True):
            parts = rows.view(dtype)[:, : math.prod(shape)].unflatten(1, shape).movedim(0, dim)
            whole = parts.clone(memory_format=torch.contiguous_format).flatten(dim, dim + 1)
            wholes.append(whole.narrow(dim, 0, size).contiguous())
        return wholes


class _Gather(torch.autograd.Function):
    """Pieces to wholes. Backward adds the ranks' gradients and gives each its pieces, in one reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, gathering: Gathering, *pieces: Tensor) -> tuple[Tensor, ...]:
        wholes, trained = gathering.wait(), ctx.needs_input_grad[1:]
        ctx.group, ctx.cuts, ctx.shapes = gathering.group, gathering.cuts, [piece.shape for piece in pieces]
        ctx.mark_non_differentiable(*(whole for whole, on in zip(wholes, trained, strict=True) if not on))
        ctx.forms = [(whole.shape, piece.dtype, whole.device) for whole, piece in zip(wholes, pieces, strict=True)]
        ctx.set_materialize_grads(False)  # or every frozen weight would get a tensor of zeros
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ranks, blocks = dist.get_world_size(ctx.group), {}
        for index in (index for index, on in enumerate(ctx.needs_input_grad[1:]) if on):
            (dim, size), (shape, dtype, device), grad = ctx.cuts[index], ctx.forms[index], grads[index]
            # Every rank sends every gradient, even that of a weight which it did not use.
            grad = torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad.to(dtype)
            blocks[index] = _padded(grad, dim, ranks * -(-size // ranks)).unflatten(dim, (ranks, -1)).movedim(dim, 0)
        rows = torch.cat([block.reshape(ranks, -1) for block in blocks.values()], dim=1)
        flat = rows.new_empty(rows.shape[1])
        reduce_scatter(flat, rows.flatten(), group=ctx.group)
        found: list[Tensor | None] = [None] * len(grads)
        for (index, block), part in zip(
            blocks.items(), flat.split([b[0].numel() for b in blocks.values()]), strict=True
        ):
            dim = ctx.cuts[index][0]
            found[index] = part.view(block.shape[1:]).narrow(dim, 0, ctx.shapes[index][dim])
        return None, *found


class _Enter(torch.autograd.Function):
    """Into a split block. Every rank has these tensors whole, and finds a part of their gradients."""

    @staticmethod
    def forward(ctx: Any, group: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flat = torch.cat([grad.flatten() for grad in grads])
        dist.all_reduce(flat, group=ctx.group)
        return None, *(part.view_as(g) for part, g in zip(flat.split([g.numel() for g in grads]), grads, strict=True))


class _Leave(torch.autograd.Function):
    """Out of a split block. Every rank has a part of the output, and needs all of its gradient."""

    @staticmethod
    def forward(ctx: Any, group: Any, part: Tensor) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


gather: Callable[..., tuple[Tensor, ...]] = _Gather.apply
enter: Callable[..., tuple[Tensor, ...]] = _Enter.apply
leave: Callable[..., Tensor] = _Leave.apply


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    if tensor.shape[dim] == size:
        return tensor
    return torch.cat(
        [tensor, tensor.new_zeros(*tensor.shape[:dim], size - tensor.shape[dim], *tensor.shape[dim + 1 :])], dim
    )
