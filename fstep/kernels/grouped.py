"""Linear maps with a low-rank update, one for each group of rows, as the experts of a mixture have."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels.choice import Candidate, Op, Shapes, choose
from fstep.kernels.cpu.linear import looped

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
    """`x` holds `counts[g]` rows of each group in turn, and `weight` is [groups, inputs, outputs]. It is frozen.

    The matmuls are in the dtype of `x`.
    """
    if update:
        update = update._replace(down=update.down.to(x.dtype), up=update.up.to(x.dtype))
    aligned = not any(size % _ALIGNMENT for size in weight.shape[1:])
    result: Tensor = choose(GROUPED, Shapes(x.device, x.dtype, aligned))(x, counts, weight, update)
    return result


def _in_turn(x: Tensor, counts: Tensor, weight: Tensor, update: Update | None) -> Tensor:
    return looped(x, counts.tolist(), weight, *(update or ()))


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
    counts, weight = torch.tensor([5, 0, 19, 8], device=shapes.device), shapes.random(4, 24, 16).detach().mT
    return shapes.random(32, 16), counts, weight, Update(shapes.random(4, 3, 16), shapes.random(4, 3, 24))


GROUPED = Op(
    "experts", _in_turn, _example, (Candidate("torch", f"{__name__}:at_once", "cuda", (torch.bfloat16,), bool),)
)
"""Its sizes say whether the weight's rows are aligned."""
