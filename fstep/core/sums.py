"""What a loss function is given and what it returns. It never divides: the reducer does, once."""

from collections.abc import Mapping
from typing import Any

from attrs import field, frozen
from torch import Tensor

from fstep.core.rng import Key


@frozen(eq=False)
class Sum:
    """A total, and the count of the things in it. Take both from the same mask.

    Sums add across microbatches, and `weight * Sum(total, count)` weighs the total.
    """

    total: Tensor | float
    count: Tensor | float

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.total + other.total, self.count + other.count)

    def __mul__(self, weight: float) -> "Sum":
        return Sum(self.total * weight, self.count)

    __rmul__ = __mul__

    @property
    def mean(self) -> Tensor | float:
        """The total over the count, and 0 where nothing was counted. For `context.stats`, which are already reduced."""
        return self.total / (self.count + (self.count == 0))


@frozen(eq=False)
class Loss:
    """Several terms, each divided by its own count and then added, and metrics that carry no gradient.

    Every microbatch must return the same names.
    """

    terms: Mapping[str, Sum]
    metrics: Mapping[str, Sum] = field(factory=dict)


@frozen(eq=False)
class Context:
    """The optional third argument of a loss function. It is the same for every microbatch of an update."""

    key: Key | None = None
    """The update's randomness. None in evaluation, which turns dropout off."""
    stats: Mapping[str, Sum] = field(factory=dict)
    """What `measure` returned, added over the whole update."""
    extra: Any = None
    """The state's `extra`."""
    step: int = 0
    """The steps already taken."""
