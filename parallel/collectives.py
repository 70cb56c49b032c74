"""Collectives on many tensors at once, and those that autograd knows.

Data parallelism all-reduces gradients in buckets, and sharding gathers a layer's weights. Tensor parallelism enters and
leaves a split block, context parallelism gathers rows, and expert parallelism sends them from all to all.
"""

import itertools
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
    """All-reduce the tensors in place."""
    reductions = _AllReduces(group)
    for bucket in _buckets(tensors):
        reductions.start(bucket)
    reductions.wait()


def all_reduce_as_ready(leaves: Sequence[Tensor], group: Any) -> Callable[[], None]:
    """All-reduce their gradients during the next backward, the last bucket first. Return a function that finishes it.

    A bucket waits for those before it, so the order is the same on a rank whose backward misses some leaves.
    """
    reductions = _AllReduces(group)
    waiting = list(_buckets(leaves))
    pending = {id(leaf) for leaf in leaves}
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
            reductions.start([gradient(leaf) for leaf in waiting.pop()])

    # A hook on the leaf itself would miss a gradient that a kernel has added in place.
    nodes = {id(leaf): torch.autograd.graph.get_gradient_edge(leaf).node for leaf in leaves}
    hooks = [node.register_hook(lambda *_, leaf_id=leaf_id: arrived(leaf_id)) for leaf_id, node in nodes.items()]

    def finish() -> None:
        for hook in hooks:
            hook.remove()
        arrived(*nodes)
        reductions.wait()

    return finish


class _AllReduces:
    """All-reduces in place, of which a few are under way at once."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._running: list[tuple[list[Tensor], Tensor, Any]] = []

    def start(self, bucket: list[Tensor]) -> None:
        alone = len(bucket) == 1 and bucket[0].is_contiguous()
        flat = bucket[0] if alone else concatenated(bucket)
        self._running.append((bucket, flat, dist.all_reduce(flat, group=self._group, async_op=True)))
        self.wait(until_left=_IN_FLIGHT - 1)

    def wait(self, until_left: int = 0) -> None:
        while len(self._running) > until_left:
            bucket, flat, work = self._running.pop(0)
            work.wait()
            if flat is not bucket[0]:
                for tensor, part in zip(bucket, split_like(flat, bucket), strict=True):
                    tensor.copy_(part)


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        nbytes = tensor.numel() * max(tensor.itemsize, 4)  # a leaf counts as its gradient does, which is at least fp32
        if bucket and size + nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += nbytes
    if bucket:
        yield bucket


def concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `concatenated`, as views."""
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def gather(gathering: "Gathering", pieces: Sequence[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """Join a gathering to autograd as it starts. The result waits, and gives wholes whose gradients go to `pieces`."""
    scattering: list[Any] = []
    sent = _Depart.apply(scattering, *pieces)  # type: ignore[no-untyped-call]
    return lambda: _Gather.apply((gathering, scattering), *sent)  # type: ignore[no-untyped-call]


class Gathering:
    """One all-gather of several pieces, of any dtypes, under way. `cuts` gives each one's dimension and whole size."""

    def __init__(self, pieces: Sequence[Tensor], cuts: Sequence[tuple[int, int]], group: Any) -> None:
        self.cuts = cuts
        self.group = group
        self._ranks = ranks = dist.get_world_size(group)
        with torch.no_grad():
            filled = [padded(piece, dim, -(-size // ranks)) for piece, (dim, size) in zip(pieces, cuts, strict=True)]
            # Each starts on a multiple of 16 bytes, so that it can be viewed as its dtype again.
            raw = [padded(piece.flatten().view(torch.uint8), 0, -(-piece.nbytes // 16) * 16) for piece in filled]
            flat = torch.cat(raw)
        self._forms = [(piece.shape, piece.dtype, len(part)) for piece, part in zip(filled, raw, strict=True)]
        self._rows = flat.new_empty(ranks * len(flat))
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
    """Marks where pieces were sent for, a layer before they are used. Its backward waits for their gradients.

    Autograd runs later nodes first, so that layer's backward comes between the reduce-scatter's start and this wait.
    """

    @staticmethod
    def forward(ctx: Any, scattering: list[Any], *pieces: Tensor) -> tuple[Tensor, ...]:
        ctx.scattering = scattering
        return _outputs(ctx, [piece.view_as(piece) for piece in pieces])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.scattering.pop().wait()
        return None, *grads


class _Gather(torch.autograd.Function):
    """Pieces to wholes. Backward adds the ranks' gradients and gives each its pieces, in one reduce-scatter."""

    @staticmethod
    def forward(ctx: Any, sent: tuple[Gathering, list[Any]], *pieces: Tensor) -> tuple[Tensor, ...]:
        gathering, ctx.scattering = sent
        wholes = gathering.wait()
        ctx.group, ctx.cuts = gathering.group, gathering.cuts
        ctx.shapes = [piece.shape for piece in pieces]
        ctx.forms = [(whole.shape, piece.dtype, whole.device) for whole, piece in zip(wholes, pieces, strict=True)]
        return _outputs(ctx, wholes)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ranks = dist.get_world_size(ctx.group)
        blocks = {}
        for index, grad in itertools.compress(enumerate(grads), ctx.needs_input_grad[1:]):
            dim, size = ctx.cuts[index]
            shape, dtype, device = ctx.forms[index]
            # Every rank sends every gradient, even that of a weight which it did not use.
            grad = torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad.to(dtype)
            blocks[index] = padded(grad, dim, ranks * -(-size // ranks)).unflatten(dim, (ranks, -1)).movedim(dim, 0)
        rows = torch.cat([block.reshape(ranks, -1) for block in blocks.values()], dim=1)
        flat = rows.new_empty(rows.shape[1])
        ctx.scattering.append(reduce_scatter(flat, rows.flatten(), group=ctx.group, async_op=True))
        pieces: list[Tensor | None] = [None] * len(grads)
        for index, part in zip(blocks, split_like(flat, [block[0] for block in blocks.values()]), strict=True):
            dim = ctx.cuts[index][0]
            pieces[index] = part.narrow(dim, 0, ctx.shapes[index][dim])
        return None, *pieces


def _outputs(ctx: Any, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Return one tensor for each piece, with a gradient only if that piece needs one."""
    trained = ctx.needs_input_grad[1:]
    ctx.mark_non_differentiable(*(tensor for tensor, trains in zip(tensors, trained, strict=True) if not trains))
    ctx.set_materialize_grads(False)  # or every frozen weight would get a tensor of zeros
    return tuple(tensors)


def padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    if tensor.shape[dim] == size:
        return tensor
    zeros = tensor.new_zeros(*tensor.shape[:dim], size - tensor.shape[dim], *tensor.shape[dim + 1 :])
    return torch.cat([tensor, zeros], dim)


class _Enter(torch.autograd.Function):
    """Into a split block. Every rank has these tensors whole, and finds a part of their gradients."""

    @staticmethod
    def forward(ctx: Any, group: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.group = group
        return tuple(tensor.view_as(tensor) for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flat = concatenated(grads)
        dist.all_reduce(flat, group=ctx.group)
        return None, *split_like(flat, grads)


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


class _AllGatherRows(torch.autograd.Function):
    """Every rank's rows, of which each has equally many. Backward adds the ranks' gradients, in fp32.

    Every rank of a context group computes the same whole loss, so the reducer takes the mean of their gradients.
    """

    @staticmethod
    def forward(ctx: Any, group: Any, rows: Tensor) -> Tensor:
        ctx.group = group
        ctx.shape = rows.shape
        whole = rows.new_empty(dist.get_world_size(group) * len(rows), *rows.shape[1:])
        all_gather(whole, rows.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        piece = grad.new_empty(ctx.shape, dtype=torch.float32)
        reduce_scatter(piece, grad.float().contiguous(), group=ctx.group)
        return None, piece


class _AllToAll(torch.autograd.Function):
    """Each tensor's rows, so many `sent` to each rank and so many `received`. Gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, group: Any, sent: list[int], received: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.way_back = group, received, sent
        # A layer that is recomputed, or whose weights are gathered again, does that for its first saved tensor. With
        # one here, all ranks do so on the same side of this exchange, whatever else their own tokens made them save.
        ctx.save_for_backward(tensors[0].new_empty(0))
        arrived = _exchanged(group, sent, received, tensors)
        ctx.mark_non_differentiable(*(x for x, on in zip(arrived, ctx.needs_input_grad[3:], strict=True) if not on))
        return tuple(arrived)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        needed = ctx.needs_input_grad[3:]
        group, sent, received = ctx.way_back
        returned = iter(_exchanged(group, sent, received, list(itertools.compress(grads, needed))))
        return None, None, None, *(next(returned) if on else None for on in needed)


def _exchanged(group: Any, sent: list[int], received: list[int], tensors: Sequence[Tensor]) -> list[Tensor]:
    leaving = [x.contiguous() for x in tensors]
    arrived = [x.new_empty(sum(received), *x.shape[1:]) for x in tensors]
    pairs = zip(arrived, leaving, strict=True)
    for work in [dist.all_to_all_single(new, old, received, sent, group, async_op=True) for new, old in pairs]:
        work.wait()
    return arrived


all_to_all: Callable[..., tuple[Tensor, ...]] = _AllToAll.apply
enter: Callable[..., tuple[Tensor, ...]] = _Enter.apply
leave: Callable[..., Tensor] = _Leave.apply
all_gather_rows: Callable[..., Tensor] = _AllGatherRows.apply
