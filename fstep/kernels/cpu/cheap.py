"""Tensors that backward computes again, since they take one or two passes over what is kept anyway.

A kernel notes the formula on its output. A linear map that needs that output for its weight's gradient saves the
formula's inputs in its place.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Formula(NamedTuple):
    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]


def computed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which remembers how it was made."""
    output = function(*inputs)
    if not output.is_inference():
        vars(output)["fstep_formula"] = Formula(function, inputs), output._version
    return output


def formula_of(x: Tensor) -> Formula:
    """The noted one, unless `x` has been written to since."""
    formula, version = vars(x).get("fstep_formula", (None, None))
    return formula if formula and version == x._version else Formula(Tensor.detach, (x,))
