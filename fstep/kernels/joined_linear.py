"""Linear maps that read one input, as one product, for many calls on a few rows of a CPU without gradients.

With few rows the time goes to reading the weights. oneDNN reads them twice as fast in its own order as in torch's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels.choice import Candidate, Op, Shapes, fast
from fstep.kernels.linear import Matrix, Update
from fstep.kernels.matmul import has_onednn

Product = Callable[[Tensor], Tensor]

_USUAL_ROWS = 32  # the order is chosen for this many, and serves any
_THIN = 32  # up to this rank, a call of oneDNN costs more than the whole product by BLAS


class Map(NamedTuple):
    weight: Matrix
    bias: Tensor | None
    update: Update | None


def joined(maps: Sequence[Map]) -> Product:
    """A function that gives the outputs of all `maps` side by side. It holds its own copy of the weights.

    Updates are not merged into the weights, where 16 bits would round a small one away. Their `down`s are further
    rows of the large product, and their `up`s are the blocks of a small one.
    """
    weights = [weight.cast for weight, _, _ in maps]
    downs = [update.down.cast for _, _, update in maps if update]
    matrix = torch.cat([*weights, *downs]) if len(weights) + len(downs) > 1 else weights[0]
    widths = [sum(map(len, weights)), sum(map(len, downs))]
    biases = None
    if any(bias is not None for _, bias, _ in maps):
        parts = [weight.cast.new_zeros(len(weight.cast)) if bias is None else bias for weight, bias, _ in maps]
        biases = functional.pad(torch.cat(parts).to(matrix.dtype), (0, widths[1]))
    large = _product(matrix, biases)
    if not downs:
        return large
    ups = [update.scale * update.up.cast.float() if update else weight.cast[:, :0] for weight, _, update in maps]
    blocks = torch.block_diag(*ups)
    small = _in_fp32(blocks) if widths[1] <= _THIN else _product(blocks.to(matrix.dtype), None)

    def adapted(x: Tensor) -> Tensor:
        output, low = large(x).split_with_sizes(widths, 1)
        return output.add_(small(low))

    return adapted


def _in_fp32(weight: Tensor) -> Product:
    columns = weight.float().T.contiguous()
    return lambda x: x.float().mm(columns)


def _product(weight: Tensor, bias: Tensor | None) -> Product:
    if fast(REORDERED, Shapes(weight.device, weight.dtype)):
        return _reordered(weight, bias)
    return functools.partial(functional.linear, weight=weight, bias=bias)


def _reordered(weight: Tensor, bias: Tensor | None) -> Product:
    ordered = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)  # noqa: SLF001
    linear = torch.ops.mkldnn._linear_pointwise.default  # noqa: SLF001
    return lambda x: linear(x, ordered, bias, "none", [], "")


def reordered_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _reordered(weight, bias)(x)


def _has_bf16(device: torch.device) -> bool:
    return has_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # noqa: SLF001


REORDERED = Op(
    "linear for few rows",
    functional.linear,
    lambda shapes: tuple(shapes.random(*shape).detach() for shape in ((4, 64), (72, 64), (72,))),
    (
        Candidate("onednn", f"{__name__}:reordered_linear", "cpu", (torch.float32,), runs_on=lambda _: has_onednn()),
        Candidate("onednn", f"{__name__}:reordered_linear", "cpu", (torch.bfloat16,), runs_on=_has_bf16),
    ),
)
