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


class _Flights:
    """All-reduces in place, of which a few are under way at once."""

    def __init__(self, group: Any) -> None:
        self._group, self._flying = group, list[tuple[list[Tensor], Tensor, Any]]()

    def send(self, bucket: list[Tensor]) -> None:
        alone = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0] if alone else torch.cat([tensor.flatten() for tensor in bucket])
        self._flying.append((bucket, flat, dist.all_reduce(flat, group=self._group, async_op=True)))
        self.land(_IN_FLIGHT - 1)

    def land(self, but: int = 0) -> None:
        while len(self._flying) > but:
            bucket, flat, work = self._flying.pop(0)
            work.wait()
            if flat is not bucket[0]:
                for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
                    tensor.copy_(part.view_as(tensor))


def all_reduce_in_buckets(tensors: Sequence[Tensor], group: Any) -> None:
    """All-reduce them in place."""
    flights = _Flights(group)
    for bucket in _buckets(tensors):
        flights.send(bucket)
    flights.land()


def all_reduce_as_ready(leaves: Sequence[Tensor], group: Any) -> Callable[[], None]:
    """All-reduce their gradients during the next backward, the last bucket first. The result finishes the work.

    A bucket waits for those before it, so the order is the same on a rank whose backward misses some leaves.
    """
    flights, waiting, pending = _Flights(group), list(_buckets(leaves)), {id(leaf) for leaf in leaves}
    fresh = {id(leaf) for leaf in leaves if leaf.grad is None}

    def gradient(leaf: Tensor) -> Tensor:
        if leaf.grad is None:
            leaf.grad = torch.zeros_like(leaf, dtype=leaf.grad_dtype)
        elif id(leaf) in fresh:  # it may be a view of a gradient that backward still needs
            leaf.grad = leaf.grad.clone()
        return leaf.grad

    def arrived(*ids: int) -> None:
        pending.difference_update(ids)
        while waiting and pending.isdisjoint(map(id, waiting[-1])):
            flights.send([gradient(leaf) for leaf in waiting.pop()])

    # A hook on the leaf itself would miss a gradient that a kernel has added in place.
    nodes = {id(leaf): torch.autograd.graph.get_gradient_edge(leaf).node for leaf in leaves}
    hooks = [node.register_hook(lambda *_, own=own: arrived(own)) for own, node in nodes.items()]

    def finish() -> None:
        for hook in hooks:
            hook.remove()
        arrived(*nodes)
        flights.land()

    return finish


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + _bytes(tensor) > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += _bytes(tensor)
    if bucket:
        yield bucket


def _bytes(tensor: Tensor) -> int:
    """A leaf counts as its gradient does, which is at least fp32."""
    return tensor.numel() * max(tensor.itemsize, 4)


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


class _Depart(torch.autograd.Function):
    """It marks where pieces were sent for, a layer before they are used. Its backward waits for their gradients.

    Autograd runs later nodes first, so that layer's backward comes between the reduce-scatter's start and this wait.
    """

    @staticmethod
    def forward(ctx: Any, returning: list[Any], *pieces: Tensor) -> tuple[Tensor, ...]:
        ctx.returning, views = returning, tuple(piece.view_as(piece) for piece in pieces)
        ctx.mark_non_differentiable(*(view for view, on in zip(views, ctx.needs_input_grad[1:], strict=True) if not on))
        ctx.set_materialize_grads(False)
        return views

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.returning.pop().wait()
        return None, *grads


class _Gather(torch.autograd.Function):
    """Pieces to wholes. Backward adds the ranks' gradients and gives each its pieces, in one reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, sent: tuple[Gathering, list[Any]], *pieces: Tensor) -> tuple[Tensor, ...]:
        gathering, ctx.returning = sent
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
        ctx.returning.append(reduce_scatter(flat, rows.flatten(), group=ctx.group, async_op=True))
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


def gather(gathering: Gathering, pieces: Sequence[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """Call it as the gathering starts. The result waits, and gives wholes whose gradients go back to `pieces`."""
    returning: list[Any] = []
    sent = _Depart.apply(returning, *pieces)  # type: ignore[no-untyped-call]
    return lambda: _Gather.apply((gathering, returning), *sent)  # type: ignore[no-untyped-call]


enter: Callable[..., tuple[Tensor, ...]] = _Enter.apply
leave: Callable[..., Tensor] = _Leave.apply


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    if tensor.shape[dim] == size:
        return tensor
    return torch.cat(
        [tensor, tensor.new_zeros(*tensor.shape[:dim], size - tensor.shape[dim], *tensor.shape[dim + 1 :])], dim
    )


# The one collective of context parallelism. `fstep.data.split` deals the nodes, and the mixers gather them.
#
# Every rank of a context group computes the same whole loss, so the gradient is the mean of theirs.


def all_gather_rows(group: Any, rows: Tensor) -> Tensor:
    """Every rank's rows, of which each has equally many. Backward adds the ranks' gradients, in fp32."""
    whole: Tensor = _AllGather.apply(group, rows)  # type: ignore[no-untyped-call]
    return whole


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, rows: Tensor) -> Tensor:
        ctx.group, ctx.shape = group, rows.shape
        whole = rows.new_empty(dist.get_world_size(group) * len(rows), *rows.shape[1:])
        all_gather(whole, rows.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        own = grad.new_empty(ctx.shape, dtype=torch.float32)
        reduce_scatter(own, grad.float().contiguous(), group=ctx.group)
        return None, own
