"""The gated delta rule (Yang et al., 2024) on rows of equal length, from a given state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels.choice import Candidate, Op, Shapes

_CHUNK = 64


class Sizes(NamedTuple):
    own: Callable[..., Any]
    """transformers' code for it in plain torch, which is the reference."""
    heads: int
    width: int
    value_width: int
    normalized: bool
    by_channel: bool
    """Whether each channel of a key has a decay of its own, as in Kimi's."""


def chunk_size(steps: int) -> int:
    """A short segment would pay for a whole chunk."""
    return -(-steps // -(-steps // _CHUNK))


def _reference(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """`inputs` are q, k, v, the log of the decay, and beta, each [rows, steps, heads, ...]."""
    options = {"chunk_size": chunk_size(inputs[0].shape[1]), "use_qk_l2norm_in_kernel": sizes.normalized}
    output, after = sizes.own(*inputs, initial_state=state, output_final_state=True, **options)
    return output, after


def _example(shapes: Shapes) -> tuple[Any, ...]:
    sizes, rows = shapes.sizes, (2, 100, shapes.sizes.heads)
    q, k = (shapes.random(*rows, sizes.width, name=name, scale=sizes.width**-0.5) for name in "qk")
    g, beta = (shapes.random(*rows, dtype=torch.float32, name=name).detach() for name in ("g", "beta"))
    gates = (functional.logsigmoid(g + 3).requires_grad_(), beta.sigmoid().to(shapes.dtype).requires_grad_())
    state = shapes.random(2, sizes.heads, sizes.width, sizes.value_width, dtype=torch.float32)
    return sizes, [q, k, shapes.random(*rows, sizes.value_width), *gates], state


DELTA_RULE = Op(
    "delta rule",
    _reference,
    _example,
    (Candidate("fla", "fstep.kernels.cuda.fla:delta_rule", "cuda", (torch.bfloat16,), lambda s: not s.by_channel),),
)
