"""Warnings about what looks as if it trains and does not: a tensor outside params, and a term without a gradient."""

import warnings
import weakref
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from fstep.core.copying import tensors_in
from fstep.core.derivatives import leaves_under
from fstep.core.sums import Loss


class StrayWarning(UserWarning):
    """It has a class of its own so that the test kit can make it an error."""


class Strays:
    """The tensors outside params that get a gradient.

    One that the loss function made itself, such as the input of a gradient penalty, dies with its graph and is no
    mistake. So they are only watched, and judged when the graphs are gone.
    """

    def __init__(self, params: Iterable[Tensor], step: int) -> None:
        self._params, self._found = {id(param) for param in params}, list[weakref.ref[Tensor]]()
        self._parameters: list[Tensor] = []  # these are meant to train, wherever they were made
        self._looking = step < 8 or not step % 32  # walking a large graph takes milliseconds

    def look(self, loss: Loss, batch: object) -> None:
        if self._looking:
            leaves = leaves_under(term.total for term in loss.terms.values() if isinstance(term.total, Tensor))
            if strays := [leaf for leaf in leaves if id(leaf) not in self._params]:
                inputs = {id(tensor) for _, tensor in tensors_in(batch)}
                self._found += [weakref.ref(leaf) for leaf in strays if id(leaf) not in inputs]
                self._parameters += [leaf for leaf in strays if isinstance(leaf, nn.Parameter)]

    def warn(self) -> None:
        alive = {id(leaf): list(leaf.shape) for found in self._found if (leaf := found()) is not None}
        if shapes := list(alive.values()):
            which = f"A tensor of shape {shapes[0]}" + f" (and {len(shapes) - 1} more)" * (len(shapes) > 1)
            warnings.warn(
                f"{which} gets a gradient but is not in params, so it does not train and is not saved. Add it to the "
                "params of fstep.init, or of fstep.objectives.objective(..., params=), and read it from there. If it "
                "is meant to stay fixed, detach it.",
                StrayWarning,
                stacklevel=2,
            )


def has_gradient(total: Tensor | float) -> bool:
    return isinstance(total, Tensor) and total.requires_grad


def warn_of_constant_terms(sums: Loss, trained: Mapping[str, float]) -> None:
    """`trained` has, for each term, the number of ranks on which it had a gradient."""
    for name, term in sums.terms.items():
        if term.total and term.count and not trained[name]:
            warnings.warn(
                f"The term {name!r} has no gradient, so it is logged and trains nothing. Compute it from params "
                "without detaching it, or move it to the metrics.",
                stacklevel=2,
            )
