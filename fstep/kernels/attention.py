"""Attention over a forest. Tensors are [nodes, heads, width]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.data.batch.forest import Forest, forest
from fstep.data.example import Example, Tokens
from fstep.kernels.choice import Candidate, Op, Shapes, choose
from fstep.kernels.cpu import tiles
from fstep.kernels.reference import Kernel

Planned = Callable[..., Any]
"""`planned(plan, *settings)` is `plan(forest, *settings)`, which several layers may share."""


class Sizes(NamedTuple):
    heads: int
    key_heads: int
    width: int
    value_width: int
    windowed: bool = False
    capped: bool = False
    sinks: bool = False
    dropout: bool = False
    short: bool = False

    @classmethod
    def of(cls, kernel: Kernel, q: Tensor, v: Tensor, short: bool = False) -> "Sizes":
        options = bool(kernel.window), bool(kernel.softcap), kernel.sinks is not None, bool(kernel.key)
        return cls(q.shape[1], v.shape[1], q.shape[2], v.shape[2], *options, short)

    def kernel(self) -> Kernel:
        """For an example: the window and the cap are small enough to bite."""
        return Kernel(self.width**-0.5, 150 if self.windowed else None, 2.0 if self.capped else None)

    @property
    def fits_triton(self) -> bool:
        return not self.dropout and max(self.width, self.value_width) <= 256


def attend(batch: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    short = q.is_cpu and max(span.length for span in batch.spans) <= tiles.LONGEST
    function = choose(ATTENTION, Shapes.of(q, Sizes.of(kernel, q, v, short)))
    output: Tensor = function(batch, kernel, q, k, v, kernel.sinks, planned)
    return output


def _reference(batch: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, _: Any) -> Tensor:
    return attrs.evolve(kernel, sinks=sinks)(batch, q, k, v)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    """Branches, a sequence inside another, and a stranger between them. On a GPU they span several tiles."""
    sizes, unit = shapes.sizes, 3 if shapes.sizes.short else 30
    rows = [range(10 * unit), range(900, 900 + unit), [*range(9 * unit), *range(500, 503 + 2 * unit)], range(unit)]
    batch = forest([Example(tuple(Tokens([*ids], [0] * len(ids)) for ids in rows))]).to(shapes.device)
    q = shapes.random(len(batch.tokens), sizes.heads, sizes.width, name="q")
    k = shapes.random(len(batch.tokens), sizes.key_heads, sizes.width, name="k")
    v = shapes.random(len(batch.tokens), sizes.key_heads, sizes.value_width, name="v")
    sinks = shapes.random(sizes.heads, dtype=torch.float32, scale=3) if sizes.sinks else None
    kernel = attrs.evolve(sizes.kernel(), window=5 * unit if sizes.windowed else None)
    return batch, kernel, q, k, v, sinks, lambda plan, *settings: plan(batch, *settings)


def _fits_tiles(sizes: Sizes) -> bool:
    return sizes.short and not (sizes.capped or sizes.sinks or sizes.dropout)


ATTENTION = Op(
    "attention",
    _reference,
    _example,
    (
        Candidate("fstep", "fstep.kernels.cpu.tiles:attention", "cpu", (torch.float32,), _fits_tiles),
        Candidate("triton", "fstep.kernels.cuda.attention:attend", "cuda", (torch.bfloat16,), lambda s: s.fits_triton),
    ),
)
