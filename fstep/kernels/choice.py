"""Choosing a kernel: the first that applies, and is seen to give the reference's outputs and gradients."""

import pkgutil
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fstep.core.rng import Key

Function = Callable[..., Any]
REFERENCE = "reference"
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float32: 2e-3}  # of each tensor's norm; the second leaves room for TF32
_PACKAGES = {"liger_kernel": "liger-kernel", "fla": "fla-core"}


class Shapes(NamedTuple):
    """All that the choice depends on."""

    device: torch.device
    dtype: torch.dtype
    """That of the matmuls."""
    sizes: Any = None
    """The operation's own record of widths and options. It never holds the number of tokens."""

    @classmethod
    def of(cls, x: Tensor, sizes: Any = None) -> "Shapes":
        """For a call on `x`, under the autocast that is in force."""
        return cls(x.device, torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype, sizes)

    def random(self, *shape: int, dtype: torch.dtype | None = None, name: str = "", scale: float = 1.0) -> Tensor:
        """An input for an example, whose gradient is compared. `name` tells apart those of one shape."""
        drawn = scale * torch.randn(shape, generator=Key(0).fold(name, *shape).generator())
        return drawn.to(self.device, dtype or self.dtype).requires_grad_()


@attrs.frozen
class Candidate:
    name: str
    source: str
    """"module:function". It is imported only where it applies."""
    device: str
    dtypes: tuple[torch.dtype, ...]
    takes: Callable[[Any], bool] = lambda sizes: True

    def applies(self, shapes: Shapes) -> bool:
        return shapes.device.type == self.device and shapes.dtype in self.dtypes and self.takes(shapes.sizes)


@attrs.frozen(eq=False)
class Op:
    name: str
    reference: Function
    example: Callable[[Shapes], tuple[Any, ...]]
    """Arguments on which a candidate is compared with the reference."""
    candidates: tuple[Candidate, ...]


class Choice(NamedTuple):
    name: str
    function: Function
    error: float = 0.0
    """The largest relative difference from the reference, in an output or a gradient."""


CHOICES: dict[tuple[Op, Shapes], Choice] = {}
"""Those that this process has made."""
_refused: set[tuple[str, str]] = set()


def choose(op: Op, shapes: Shapes) -> Function:
    """The kernel for such calls. It is `op.reference` where no other applies and passes."""
    if (found := CHOICES.get((op, shapes))) is None:
        found = CHOICES.setdefault((op, shapes), prove(op, shapes))
    return found.function


def fast(op: Op, shapes: Shapes) -> Function | None:
    """`choose`, for a caller that has a way of its own in place of the reference."""
    return None if (function := choose(op, shapes)) is op.reference else function


def agree(all_gather: Callable[[Any], Iterable[Any]]) -> None:
    """Give up each kernel that any rank has refused so far, so that all ranks round alike. Every rank must call it."""
    others = {(op, name) for refused in all_gather(sorted(_refused)) for op, name in refused} - _refused
    _refused.update(others)
    for op, shapes in [key for key, choice in CHOICES.items() if (key[0].name, choice.name) in others]:
        del CHOICES[op, shapes]
        choose(op, shapes)


def in_use(device: torch.device, dtype: torch.dtype) -> dict[str, list[str]]:
    """The operations of each kernel that has been chosen, but for the references."""
    found: dict[str, dict[str, None]] = {}
    for (op, shapes), choice in list(CHOICES.items()):
        if (shapes.device.type, shapes.dtype) == (device.type, dtype) and choice.name != REFERENCE:
            found.setdefault(choice.name, {})[op.name] = None
    return {name: sorted(ops) for name, ops in sorted(found.items())}


def prove(op: Op, shapes: Shapes) -> Choice:
    """What `choose` would give, without counting it as in use."""
    for candidate in op.candidates:
        if not candidate.applies(shapes) or (op.name, candidate.name) in _refused:
            continue
        try:
            function = pkgutil.resolve_name(candidate.source)
            error = _apart(difference, op, function, shapes)
            if error <= _TOLERANCES[shapes.dtype]:
                return Choice(candidate.name, function, error)
            problem = f"The {candidate.name} kernel for {op.name} is not used: it is {error:.0%} off the reference."
        except torch.OutOfMemoryError:
            raise
        except ModuleNotFoundError as missing:
            module = (missing.name or candidate.name).partition(".")[0]
            package = _PACKAGES.get(module, module)
            problem = f"{package} is not installed, so slower kernels run. To install it: pip install {package}"
        except Exception as failure:  # a compiler's errors have no common class
            cause = (str(failure).strip().splitlines() or [type(failure).__name__])[-1]
            problem = f"The {candidate.name} kernel for {op.name} is not used: {cause:.200}"
        _refused.add((op.name, candidate.name))
        warnings.warn(problem, stacklevel=1)
    return Choice(REFERENCE, op.reference)


def _apart(function: Callable[..., float], *args: Any) -> float:
    """On a new thread, out of reach of the caller's autocast, gradient mode and hooks on saved tensors."""
    with ThreadPoolExecutor(1, "fstep-kernel") as thread:
        return thread.submit(function, *args).result()


def difference(op: Op, function: Function, shapes: Shapes) -> float:
    """The largest relative difference between `function` and the reference in fp32, on the operation's example."""

    def wide(x: Tensor) -> Tensor:
        return x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    with torch.autocast(shapes.device.type, torch.bfloat16, enabled=shapes.dtype == torch.bfloat16):
        arguments = op.example(shapes)
        outputs = function(*arguments)
    widened = pytree.tree_map_only(Tensor, wide, op.example(shapes))
    found, wanted = _with_gradients(outputs, arguments), _with_gradients(op.reference(*widened), widened)
    errors = [(a.float() - b).norm() / b.norm().clamp(min=1e-20) for a, b in zip(found, wanted, strict=True)]
    return float(torch.stack(errors).detach().nan_to_num(torch.inf).max())


def _with_gradients(outputs: Any, arguments: Any) -> list[Tensor]:
    outputs = pytree.tree_leaves(outputs)
    inputs = [x for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor) and x.requires_grad]
    roots, values = [y for y in outputs if y.requires_grad], [y.detach().clone() for y in outputs]
    upstream = [torch.randn(y.shape, generator=Key(1).fold(n).generator()).to(y) for n, y in enumerate(roots)]
    # The backward of a proof may be asked for from within another backward, which holds the device's own thread.
    with torch.autograd.set_multithreading_enabled(False):
        return [*values, *(torch.autograd.grad(roots, inputs, upstream) if inputs else ())]
