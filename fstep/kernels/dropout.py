"""Keyed dropout on rows of features."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core import rng
from fstep.kernels.choice import HALF, Candidate, Op, Shapes, choose


class Mask(NamedTuple):
    p: float
    key: rng.Key
    rows: Tensor
    """Each row's id."""
    first_column: int = 0

    def __call__(self, x: Tensor) -> Tensor:
        dropped: Tensor = choose(DROPOUT, Shapes(x.device, x.dtype))(x, self)
        return dropped


def _reference(x: Tensor, mask: Mask) -> Tensor:
    return rng.drop(x, mask.p, mask.key, mask.rows, torch.arange(x.shape[-1], device=x.device) + mask.first_column)


def example_mask(shapes: Shapes, rows: int) -> Mask:
    return Mask(0.3, rng.Key(0), rng.combine(0, torch.arange(rows)).to(shapes.device), 7)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    return shapes.random(19, 304), example_mask(shapes, 19)


DROPOUT = Op(
    "dropout",
    _reference,
    _example,
    (Candidate("triton", "fstep.kernels.cuda.dropout:drop", "cuda", (*HALF, torch.float32)),),
)
