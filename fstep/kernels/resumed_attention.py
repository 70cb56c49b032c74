"""Attention of a later turn: each sequence's new tokens attend to its cached ones and to each other.

The queries are the forest's nodes. The keys and values have a row for each token of each sequence, and a span's
`shared` tokens are those that were cached. There is no gradient.
"""

from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.data.batch import Forest, Span, forest
from fstep.data.example import Example, Tokens
from fstep.kernels.attention import Planned, Sizes, flash_candidates, triton_candidate
from fstep.kernels.choice import Op, Shapes, choose
from fstep.kernels.reference import Kernel


def after(new: Forest, cached: list[int]) -> Forest:
    """`new`, which shares nothing, with so many cached tokens before each sequence."""
    spans = tuple(Span(before + span.length, before, 0) for span, before in zip(new.spans, cached, strict=True))
    return attrs.evolve(new, spans=spans)


def attend(batch: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    function = choose(RESUMED_ATTENTION, Shapes.of(q, Sizes.of(kernel, q, v)))
    output: Tensor = function(batch, kernel, q, k, v, planned)
    return output


def _reference(batch: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    return kernel(batch, q, k, v)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    sizes, new, cached = shapes.sizes, [70, 1, 9], [100, 65, 2]
    examples = [Example((Tokens([0] * length, [0] * length),)) for length in new]
    batch = after(forest(examples, sharing="none").to(shapes.device), cached)
    q = shapes.random(sum(new), sizes.heads, sizes.width).detach()
    k = shapes.random(sum(new + cached), sizes.key_heads, sizes.width, name="k").detach()
    v = shapes.random(sum(new + cached), sizes.key_heads, sizes.value_width, name="v").detach()
    sinks = shapes.random(sizes.heads, dtype=torch.float32, scale=3).detach() if sizes.sinks else None
    return batch, attrs.evolve(sizes.kernel(), sinks=sinks), q, k, v, lambda plan, *settings: plan(batch, *settings)


RESUMED_ATTENTION = Op(
    "attention of later turns", _reference, _example, (*flash_candidates("resume"), triton_candidate("resume"))
)
