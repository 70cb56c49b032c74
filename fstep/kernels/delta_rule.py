"""The gated delta rule (Yang et al., 2024) on rows of equal length, from a given state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels.choice import HALF, Candidate, Op, Shapes
from fstep.kernels.segments import Stepped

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


def _reference(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
    """`inputs` are q, k, v, the log of the decay, and beta, each [rows, steps, heads, ...]."""
    options = {"chunk_size": chunk_size(inputs[0].shape[1]), "use_qk_l2norm_in_kernel": sizes.normalized}
    output, after = sizes.own(*inputs, initial_state=state, output_final_state=final, **options)
    return output, after


def by_chunks(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
    """For short segments, whose cost lies in the state: it meets one matmul a chunk, and is made only if it is needed.

    With G the decay summed within a chunk, the values that the chunk writes are the U of
    (I + tril(beta K K' exp(G_i - G_j), -1)) U = beta (V - exp(G) K S).
    """
    q, k, v, g, beta = (x.transpose(1, 2).flatten(0, 1).float() for x in inputs)
    if sizes.normalized:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state, size, outputs = None if state is None else state.flatten(0, 1), chunk_size(q.shape[1]), []
    chunks = list(zip(*(x.split(size, 1) for x in (q, k, v, g, beta[..., None])), strict=True))
    for number, (q, k, v, g, beta) in enumerate(chunks, 1):
        both, total, steps = torch.cat([k, q], 1), g.cumsum(1)[..., None], g.shape[1]
        decay = (total - total.mT).tril().exp().tril()
        among_keys, weights = (torch.bmm(both, k.mT).unflatten(1, (2, steps)) * decay[:, None]).unbind(1)
        if state is not None:
            known, read = (torch.bmm(both, state).unflatten(1, (2, steps)) * total.exp()[:, None]).unbind(1)
            v = v - known
        written = torch.linalg.solve_triangular(beta * among_keys, beta * v, upper=False, unitriangular=True)
        outputs.append(torch.bmm(weights, written) if state is None else torch.baddbmm(read, weights, written))
        if final or number < len(chunks):
            keys = (k * (total[:, -1:] - total).exp()).mT
            state = keys @ written if state is None else torch.baddbmm(state * total[:, -1:].exp(), keys, written)
    rows, output = (len(inputs[0]), sizes.heads), torch.cat(outputs, 1) * sizes.width**-0.5
    after = state.unflatten(0, rows) if final and state is not None else None
    return output.unflatten(0, rows).transpose(1, 2).to(inputs[0].dtype), after


def _in_fp32(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return by_chunks(sizes, inputs, state, final)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    sizes, rows = shapes.sizes, (2, 100, shapes.sizes.heads)
    q, k = (shapes.random(*rows, sizes.width, name=name, scale=sizes.width**-0.5) for name in "qk")
    g, beta = (shapes.random(*rows, dtype=torch.float32, name=name).detach() for name in ("g", "beta"))
    gates = (functional.logsigmoid(g + 3).requires_grad_(), beta.sigmoid().to(shapes.dtype).requires_grad_())
    state = shapes.random(2, sizes.heads, sizes.width, sizes.value_width, dtype=torch.float32)
    return sizes, [q, k, shapes.random(*rows, sizes.value_width), *gates], state, True


def _by_head(sizes: Sizes) -> bool:
    return not sizes.by_channel


DELTA_RULE = Op(
    "delta rule",
    _reference,
    _example,
    (
        Candidate("fla", "fstep.kernels.cuda.fla:delta_rule", "cuda", HALF, _by_head),
        Candidate("fstep", f"{__name__}:_in_fp32", "cuda", HALF, _by_head),
        Candidate("fstep", f"{__name__}:by_chunks", "cpu", (torch.float32,), _by_head),
    ),
)
