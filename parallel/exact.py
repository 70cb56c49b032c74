"""The collectives and the settings of an exact run. `fstep.core.ordered` says how its sums are made.

Each rank adds up one flat part of every gradient. The piece that a rank holds is cut among the ranks that hold copies
of it: all of them for a replicated weight, and none but itself for one that is sharded over all.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fstep.core import threads
from fstep.core.ranks import Region
from fstep.kernels import backends, choice
from fstep.parallel import collectives


def settings(device: torch.device) -> ExitStack:
    """Make this process's arithmetic depend on neither its threads nor a timing, until the result is closed."""
    stack = ExitStack()
    stack.enter_context(threads.fixed())
    if device.type == "cuda":
        stack.enter_context(backends.deterministic())
        stack.enter_context(choice.untimed())
    return stack


def exchange(grads: dict[str, Tensor], pieces: Mapping[str, Sequence[Region]]) -> Iterator[dict[str, Tensor]]:
    """Give every rank its part of all ranks' `grads`, as [ranks, part], a bucket at a time. It empties `grads`.

    `pieces` has the regions that the first ranks hold of each, which the further ranks repeat.
    """
    ranks = dist.get_world_size()
    for names in _buckets(grads):
        blocks = [_by_owner(grads.pop(name), pieces[name], ranks) for name in names]
        widths = [block.shape[1] for block in blocks]
        sent = torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0].contiguous()
        del blocks
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        yield dict(zip(names, received.split(widths, 1), strict=True))


def gather(parts: dict[str, Tensor], shapes: Mapping[str, Sequence[int]], group: Any) -> dict[str, Tensor]:
    """Join the `parts` that `group` has of each piece into a tensor of its shape. It empties `parts`."""
    copies = 1 if group is None else dist.get_world_size(group)
    joined = {}
    for names in _buckets(parts) if copies > 1 else ():
        widths = [len(parts[name]) for name in names]
        own = torch.cat([parts.pop(name) for name in names])
        rows = own.new_empty(copies * len(own))
        collectives.all_gather(rows, own, group=group)
        for name, columns in zip(names, rows.view(copies, -1).split(widths, 1), strict=True):
            joined[name] = columns.flatten()
    return {name: flat[: math.prod(shapes[name])].view(tuple(shapes[name])) for name, flat in (parts | joined).items()}


def _by_owner(grad: Tensor, regions: Sequence[Region], ranks: int) -> Tensor:
    """[ranks, part], padded with zeros. Neighbouring ranks hold different pieces."""
    pieces = len(regions)
    copies = ranks // pieces
    first = grad[regions[0]]  # none is larger
    if first.numel() * pieces == grad.numel() and first.shape[1:] == grad.shape[1:]:
        flat = grad.reshape(pieces, first.numel())
    else:
        flat = torch.stack([collectives.padded(grad[region].flatten(), 0, first.numel()) for region in regions])
    part = -(-flat.shape[1] // copies)
    return collectives.padded(flat, 1, copies * part).view(pieces, copies, part).transpose(0, 1).reshape(ranks, part)


def _buckets(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names, in groups of one dtype. They hold on to no tensor."""
    buckets: list[list[str]] = []
    size, dtype = 0, None
    for name, tensor in tensors.items():
        if tensor.dtype != dtype or size + tensor.nbytes > collectives.BUCKET_BYTES:
            buckets.append([])
            size, dtype = 0, tensor.dtype
        buckets[-1].append(name)
        size += tensor.nbytes
    return buckets


def with_gradients(values: Sequence[Tensor], leaves: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """`values`, whose gradients go to `leaves` once all their uses have added up."""
    return _apply(values, *leaves) if leaves else ()


class _Fetched(torch.autograd.Function):
    """Backward gives zeros for a weight that was not used, so that every rank completes the same leaves."""

    @staticmethod
    def forward(ctx: Any, values: Sequence[Tensor], *leaves: Tensor) -> tuple[Tensor, ...]:
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grads


_apply: Callable[..., tuple[Tensor, ...]] = _Fetched.apply
