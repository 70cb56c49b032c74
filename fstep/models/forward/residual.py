"""Putting off a layer's residual additions, so that each is made by the norm that follows it.

The layer's own code runs, with a `Residual` for its hidden states. That can only be added to and given to a fused norm,
so a layer that does anything else with it raises. The probe tries it, and leaves such a model its tensors.
"""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor


@attrs.define(eq=False)
class Residual:
    """The hidden states `base + branch`."""

    base: Tensor
    branch: Tensor | None = None

    def __add__(self, branch: Tensor) -> "Residual":
        return Residual(self.tensor(), branch)

    __radd__ = __add__

    def tensor(self) -> Tensor:
        if self.branch is not None:
            self.base = self.base + self.branch
            self.branch = None
        return self.base

    def normalized(self, add_norm: Callable[..., tuple[Tensor, Tensor]], weight: Tensor, eps: float) -> Tensor:
        """The norm's output. Later uses take the kernel's sum, so that their gradient reaches its backward."""
        output, self.base = add_norm(self.base, self.branch, weight, eps)
        self.branch = None
        return output


def deferring(layer: Callable[[tuple[Any, ...]], Any], args: tuple[Any, ...]) -> Any:
    """`layer(args)`, whose first argument and first result are the hidden states."""
    output = layer((Residual(args[0]), *args[1:]))
    return (output[0].tensor(), *output[1:]) if isinstance(output, tuple) else output.tensor()
