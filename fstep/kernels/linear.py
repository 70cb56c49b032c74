"""Linear maps, with or without a low-rank update."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels.choice import HALF, Candidate, Op, Shapes
from fstep.kernels.elementwise import DROPOUT, Mask, example_mask
from fstep.kernels.fp8 import Weight as Fp8Weight
from fstep.kernels.matmul import Library


class Matrix(NamedTuple):
    held: Tensor
    """It gets the gradient, in its own dtype."""
    narrow: Tensor
    """The same in the dtype of the matmuls, without a graph."""
    library: Library = "torch"
    """Whose matmul multiplies it, in fp32 on a CPU."""
    fp8: Fp8Weight | None = None
    """Its codes, if it is multiplied in FP8."""


class Update(NamedTuple):
    """scale mask(x) down' up'"""

    down: Matrix
    up: Matrix
    scale: float
    mask: Mask | None = None


def example_matrix(shapes: Shapes, rows: int, columns: int) -> Matrix:
    held = shapes.random(rows, columns, dtype=torch.float32, scale=columns**-0.5)
    return Matrix(held, held.detach().to(shapes.dtype))


def _add_low_rank(result: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return torch.addmm(result, x @ down.T, up.T, alpha=scale)


def _low_rank_example(shapes: Shapes) -> tuple[Any, ...]:
    return shapes.random(9, 24).detach(), shapes.random(9, 16), shapes.random(4, 16), shapes.random(24, 4), 0.5


LOW_RANK = Op(
    "adapter",
    _add_low_rank,
    _low_rank_example,
    (Candidate("fstep", "fstep.kernels.cpu.linear:add_low_rank", "cpu", (torch.float32,)),),
)
"""The update alone, added to the result of a layer of any kind. It may write to that result."""


def _linear(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    result = functional.linear(x, weight.held, bias)
    if update is None:
        return result
    dropped = DROPOUT.reference(x, update.mask) if update.mask else x
    return result + update.scale * dropped @ update.down.held.T @ update.up.held.T


def _linear_example(shapes: Shapes) -> tuple[Any, ...]:
    update = Update(example_matrix(shapes, 8, 32), example_matrix(shapes, 48, 8), 0.5, example_mask(shapes, 19))
    bias = shapes.random(48, dtype=torch.float32)
    return shapes.random(1, 19, 32), example_matrix(shapes, 48, 32), bias, update if shapes.sizes else None


LINEAR = Op(
    "linear",
    _linear,
    _linear_example,
    (
        Candidate("fstep", "fstep.kernels.cpu.linear:linear", "cpu", (torch.float32,)),
        Candidate("torch", "fstep.kernels.mixed_linear:linear", "cuda", HALF),
    ),
)
"""Its sizes say whether there is an update."""
