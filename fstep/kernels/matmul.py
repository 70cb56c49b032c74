"""A CPU's matmul: in fp32 by BLAS or by oneDNN, in bf16 by oneDNN, and in fp16 by way of fp32.

They round differently, so the choice among them follows from the kind of processor, and never from a timing.
"""

import functools
import os
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from fstep.core import threads
from fstep.kernels.choice import Candidate, Op, Shapes, choose

Library = Literal["torch", "onednn"]

_CPU = torch.device("cpu")
_NARROWEST = 256  # a narrower model gains nothing from oneDNN
_NARROWEST_IN_BF16 = 384  # in a narrower one, the casts cost what the matmuls save
_FEW_ROWS = 384  # up to here, BLAS's threads divide the columns
_LEAST_COLUMNS = 64  # for each thread
_FEWEST_ROWS = 6  # up to here, the transposed product is faster by a quarter
_ONEDNN_ROWS = 8  # with fewer, BLAS is faster
_BLOCK = 4096  # oneDNN cannot write in place, so `out` is filled in blocks, and a head's product is never held twice
_LEAST_SHARED = 2**26  # multiplications, which repay waking a thread

# oneDNN and torch's wrapper of it each keep 1,024 kernels, one for each shape, and a kernel takes 0.6 MB. Ragged
# lengths would fill both caches, so they are cut to what a microbatch needs. Both read this at their first use.
for _cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache, "128")


class Matmul(Protocol):
    def __call__(self, left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        """left @ right, without a graph. If `out` is given, that is the result: written to, or with `add` added to."""


def of(library: Library, dtype: torch.dtype = torch.float32) -> Matmul:
    matmul = in_bf16 if dtype == torch.bfloat16 else choose(MATMUL, Shapes(_CPU, torch.float32, library))
    if dtype == torch.float16:
        matmul = functools.partial(_in_fp16, matmul)
    return functools.partial(_in_parts, matmul) if threads.are_fixed() else matmul


def _in_parts(matmul: Matmul, left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """Cut the result's longer side, for an exact run. No part's sums then depend on the threads."""
    rows, columns = len(left), right.shape[1]
    if left.numel() * columns < _LEAST_SHARED:
        return matmul(left, right, out, add)
    result = left.new_empty(rows, columns) if out is None else out
    if 4 * rows >= columns:  # rows are contiguous, so they are preferred
        threads.each(lambda part: matmul(left[part], right, result[part], add), threads.parts(rows))
    else:
        write = Tensor.add_ if add else Tensor.copy_
        parts = threads.parts(columns, max(threads.PART, columns // 16))
        threads.each(lambda part: write(result[:, part], matmul(left, right[:, part])), parts)
    return result


def fastest(width: int) -> Library:
    """The library for fp32 at this hidden size. MKL leaves an AMD processor's AVX-512 unused, and oneDNN does not."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return "onednn" if is_amd and width >= _NARROWEST and _onednn_has("avx512_f") else "torch"


def gains_from_bf16(width: int) -> bool:
    """Whether a model of this hidden size is faster in bf16 than in fp32 on this processor."""
    return width >= _NARROWEST_IN_BF16 and _onednn_has("avx512_bf16")


def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


def _onednn_has(instructions: str) -> bool:
    return has_onednn() and bool(torch.cpu.get_capabilities().get(instructions))


def reference(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    return torch.mm(left, right) if out is None else out.addmm_(left, right, beta=add)


def in_bf16(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """A `Matmul` for bf16, whose `out` may be in fp32. A CPU has no such product, so that one is rounded first."""
    if out is None or out.dtype == left.dtype:
        return reference(left, right, out, add)
    for part, out_part in zip(left.split(_BLOCK), out.split(_BLOCK), strict=True):
        (out_part.add_ if add else out_part.copy_)(part @ right)
    return out


def _in_fp16(in_fp32: Matmul, left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """A `Matmul` for fp16, which adds in fp32 as a GPU does. torch's own takes up to 40 times as long."""
    if out is not None and out.dtype == torch.float32:
        return in_fp32(left.float(), right.float(), out, add)
    product = in_fp32(left.float(), right.float())
    if out is None:
        return product.half()
    return out.add_(product) if add else out.copy_(product)


def blas(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """A `Matmul` by BLAS.

    BLAS deals the rows to its threads, and each then reads all of `right`. With few rows, as in sampling, that reading
    is most of the work, so the columns are dealt instead.
    """
    inner, columns = right.shape
    count = torch.get_num_threads()
    divisible = 1 < count <= columns // _LEAST_COLUMNS and not columns % count
    if add or len(left) > _FEW_ROWS or not divisible or right.stride() != (1, inner):
        return reference(left, right, out, add)
    lefts, rights = left.expand(count, -1, -1), right.T.view(count, -1, inner)
    parts = torch.bmm(rights, lefts.mT).mT if len(left) <= _FEWEST_ROWS else torch.bmm(lefts, rights.mT)
    return torch.cat(parts.unbind(), 1, out=out)


def onednn(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """A `Matmul` by oneDNN.

    oneDNN compiles and keeps a kernel for each shape, so it is given only a few numbers of tokens.

    Where the tokens are the rows, zeros fill them up. In a weight's gradient they are the inner axis, and BLAS takes
    the last few.
    """
    rows, inner = left.shape
    if min(rows, inner) < _ONEDNN_ROWS:
        return blas(left, right, out, add)
    if out is not None and rows > _BLOCK:
        for part, out_part in zip(left.split(_BLOCK), out.split(_BLOCK), strict=True):
            onednn(part, right, out_part, add)
        return out
    rounded = inner - inner % _step(inner)
    padding = -rows % _step(rows)
    padded = torch.cat([left[:, :rounded], left.new_zeros(padding, rounded)]) if padding else left[:, :rounded]
    if out is None:
        out = _onednn_product(padded, right[:rounded])[:rows]
    else:
        write = Tensor.add_ if add else Tensor.copy_
        for start in range(0, right.shape[1], _BLOCK):
            columns = slice(start, start + _BLOCK)
            write(out[:, columns], _onednn_product(padded, right[:rounded, columns])[:rows])
    return out.addmm_(left[:, rounded:], right[rounded:]) if rounded < inner else out


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")  # noqa: SLF001
    return product


def _step(size: int) -> int:
    """The multiple to round to. It grows with the size, but a multiple of 64, as most widths are, stays as it is."""
    power = 1 << (size.bit_length() - 1)
    return max(8, min(64, power // 8), power // 16) if size % 64 else 64


def _example(shapes: Shapes) -> tuple[Any, ...]:
    left, right, total = (shapes.random(*shape).detach() for shape in ((70, 48), (256, 48), (70, 256)))
    return left, right.T, total, True


MATMUL = Op(
    "matmul",
    reference,
    _example,
    (
        Candidate("onednn", f"{__name__}:onednn", "cpu", (torch.float32,), lambda library: library == "onednn"),
        Candidate("fstep", f"{__name__}:blas", "cpu", (torch.float32,)),
    ),
)
"""Its sizes are the `Library`."""
