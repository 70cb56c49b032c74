"""The fp32 matmul of a CPU. Which library's is faster depends on the processor, so a run measures that once."""

import time
from collections import defaultdict
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

from fstep.kernels.choice import Candidate, Op, Shapes, choose, prove

Library = Literal["torch", "onednn"]

_NARROWEST, _WIDEST = 256, 1024  # a narrower model gains nothing, and a wider one would make the trial long
_GAIN = 1.15  # well above the noise of the trial, so that one machine makes one choice


class Matmul(Protocol):
    def __call__(self, left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
        """left @ right, without a graph. It is written to `out` if that is given, or with `add` added to it."""


def reference(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    return torch.mm(left, right) if out is None else out.addmm_(left, right, beta=add)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    left, right, total = (shapes.random(*shape).detach() for shape in ((70, 48), (256, 48), (70, 256)))
    return left, right.T, total, True


MATMUL = Op(
    "matmul",
    reference,
    _example,
    (
        Candidate("onednn", "fstep.kernels.cpu.linear:onednn", "cpu", (torch.float32,), lambda name: name == "onednn"),
        Candidate("fstep", "fstep.kernels.cpu.linear:blas", "cpu", (torch.float32,)),
    ),
)
"""Its sizes are the `Library`."""

_CPU = torch.device("cpu")


def of(library: Library) -> Matmul:
    return choose(MATMUL, Shapes(_CPU, torch.float32, library))


def fastest(width: int) -> Library:
    """For a model of this width on this CPU, by a trial of about a quarter of a second."""
    if width < _NARROWEST or not torch.backends.mkldnn.is_available():
        return "torch"
    taken = seconds(min(width, _WIDEST))
    return "onednn" if taken["torch"] > _GAIN * taken["onednn"] else "torch"


def seconds(width: int, rows: int = 600, rounds: int = 5) -> dict[Library, float]:
    """The least time that each library took for the three matmuls of a linear layer. They take turns."""
    x, weight, grad = (torch.ones(shape) for shape in ((rows, width), (2 * width, width), (rows, 2 * width)))
    libraries: tuple[Library, ...] = get_args(Library)
    kernels = {library: prove(MATMUL, Shapes(_CPU, torch.float32, library)).function for library in libraries}
    found = defaultdict[Library, list[float]](list)
    for library in libraries * rounds:
        matmul, started = kernels[library], time.perf_counter()
        matmul(x, weight.T), matmul(grad, weight), matmul(grad.T, x)
        found[library].append(time.perf_counter() - started)
    return {library: min(times) for library, times in found.items()}
