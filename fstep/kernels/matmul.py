"""The fp32 matmul of a CPU, by BLAS or by oneDNN. Which is faster depends on the processor, so a run times both."""

import time
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

from fstep.kernels.choice import Candidate, Op, Shapes, choose, prove

Library = Literal["torch", "onednn"]

_CPU = torch.device("cpu")
_NARROWEST = 256  # a narrower model gains nothing from oneDNN
_WIDEST = 1024  # a wider one would make the trial long
_GAIN = 1.15  # well above the noise of the trial, so that one machine makes one choice
_FEW_ROWS = 384  # up to here, BLAS's threads divide the columns
_LEAST_COLUMNS = 64  # for each thread
_FEWEST_ROWS = 6  # up to here, the transposed product is faster by a quarter
_ONEDNN_ROWS = 8  # with fewer, BLAS is faster
_BLOCK = 4096  # oneDNN cannot write in place, so `out` is filled in blocks, and a head's product is never held twice


class Matmul(Protocol):
    def __call__(self, left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        """left @ right, without a graph. If `out` is given, that is the result: written to, or with `add` added to."""


def of(library: Library) -> Matmul:
    return choose(MATMUL, Shapes(_CPU, torch.float32, library))


def fastest(width: int) -> Library:
    """The library for a model of this width on this CPU, by a trial of about a quarter of a second."""
    if width < _NARROWEST or not torch.backends.mkldnn.is_available():
        return "torch"
    times = seconds(min(width, _WIDEST))
    return "onednn" if times["torch"] > _GAIN * times["onednn"] else "torch"


def seconds(width: int, rows: int = 600, rounds: int = 5) -> dict[Library, float]:
    """The least time that each library took for the three matmuls of a linear layer. They take turns."""
    x, weight, grad = (torch.ones(shape) for shape in ((rows, width), (2 * width, width), (rows, 2 * width)))
    libraries: tuple[Library, ...] = get_args(Library)
    kernels = {library: prove(MATMUL, Shapes(_CPU, torch.float32, library)).function for library in libraries}
    least = dict.fromkeys(libraries, torch.inf)
    for library in libraries * rounds:
        matmul = kernels[library]
        started = time.perf_counter()
        matmul(x, weight.T), matmul(grad, weight), matmul(grad.T, x)
        least[library] = min(least[library], time.perf_counter() - started)
    return least


def reference(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    return torch.mm(left, right) if out is None else out.addmm_(left, right, beta=add)


def blas(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """BLAS deals the rows to its threads, and each then reads all of `right`. With few rows, as in sampling, that
    reading is most of the work, so the columns are dealt instead."""
    inner, columns = right.shape
    threads = torch.get_num_threads()
    divisible = 1 < threads <= columns // _LEAST_COLUMNS and not columns % threads
    if add or len(left) > _FEW_ROWS or not divisible or right.stride() != (1, inner):
        return reference(left, right, out, add)
    lefts, rights = left.expand(threads, -1, -1), right.T.view(threads, -1, inner)
    parts = torch.bmm(rights, lefts.mT).mT if len(left) <= _FEWEST_ROWS else torch.bmm(lefts, rights.mT)
    return torch.cat(parts.unbind(), 1, out=out)


def onednn(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """oneDNN compiles and keeps a kernel for each shape, so it is given only a few numbers of tokens.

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
