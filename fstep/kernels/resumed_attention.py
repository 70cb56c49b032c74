"""Attention of a later turn: each sequence's new tokens attend to its cached ones and to each other.

The queries are the forest's nodes. The keys and values have a row for each token of each sequence, and a span's
`shared` tokens are those that were cached. There is no gradient.
"""

from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.kernels.attention import Planned, Sizes, flash_candidates, triton_candidate
from fstep.kernels.choice import Op, Shapes, choose
from fstep.kernels.forest import ExampleForest, Forest
from fstep.kernels.reference import Kernel


def after(new: Any, cached: list[int]) -> Any:
    """A copy of the forest `new`, which shares nothing, with so many cached tokens before each sequence."""
    spans = (span._replace(length=n + span.length, shared=n) for span, n in zip(new.spans, cached, strict=True))
    return attrs.evolve(new, spans=tuple(spans))


def attend(forest: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    function = choose(RESUMED_ATTENTION, Shapes.of(q, Sizes.of(kernel, q, v)))
    output: Tensor = function(forest, kernel, q, k, v, planned)
    return output


def _resumed_reference(forest: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    return kernel(forest, q, k, v)


def _resumed_example(shapes: Shapes) -> tuple[Any, ...]:
    sizes = shapes.sizes
    new, cached = [70, 1, 9], [100, 65, 2]
    forest = after(ExampleForest.of(([n] * length for n, length in enumerate(new)), shapes.device), cached)
    q = shapes.random(sum(new), sizes.heads, sizes.width).detach()
    k = shapes.random(sum(new + cached), sizes.key_heads, sizes.width, name="k").detach()
    v = shapes.random(sum(new + cached), sizes.key_heads, sizes.value_width, name="v").detach()
    sinks = shapes.random(sizes.heads, dtype=torch.float32, scale=3).detach() if sizes.sinks else None
    return forest, attrs.evolve(sizes.kernel(), sinks=sinks), q, k, v, forest.planned


RESUMED_ATTENTION = Op(
    "attention of later turns",
    _resumed_reference,
    _resumed_example,
    (*flash_candidates("resume"), triton_candidate("resume")),
)
