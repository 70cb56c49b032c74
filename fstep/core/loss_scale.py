"""Loss scaling, which keeps gradients within fp16's range (Micikevicius et al., 2018).

The reducer multiplies the loss by the scale before backward, and the update divides the gradient by it. A gradient that
overflows is computed again at a lower scale, so no window is skipped.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

import attrs

from fstep.core.ranks import Ranks
from fstep.errors import InputError

if TYPE_CHECKING:
    from fstep.core.reducer import Gradient

_FIRST = 2.0**10
"""The reducer scales a total and not a mean, so a token's gradient starts near 1 whatever the batch size."""
_LOWEST = 2.0**-32
_HIGHEST = 2.0**24
_DOUBLES_AFTER = 500  # updates
_RUNNING: ContextVar["Attempt | None"] = ContextVar("attempt", default=None)


@attrs.frozen
class LossScale:
    value: float = attrs.field(default=_FIRST, validator=attrs.validators.gt(0))
    updates: int = 0
    """How many have been made at this value."""

    def lowered(self) -> "LossScale | None":
        """The scale to try after an overflow, or None if this is the lowest."""
        if self.value <= _LOWEST:
            return None
        return LossScale(self.value / (4 if self.value > 1 else 16))

    def after_update(self, used: "LossScale") -> "LossScale":
        """The next update's scale. It falls by one step at most, so that one outlier does not leave it low for long."""
        if used.value < self.value:
            return LossScale(self.value / 4)
        if self.updates + 1 < _DOUBLES_AFTER:
            return LossScale(self.value, self.updates + 1)
        return LossScale(min(2 * self.value, _HIGHEST))


@attrs.define
class Attempt:
    """One try at a gradient, as the reducer and the models that it calls both see it."""

    scale: LossScale | None = None
    overflows: list[str] | None = None
    """If it is a list, models add the name of each layer that turns finite values into others."""
    needs_scale: bool = False
    """A model sets it when it computes in fp16."""


def without_overflow(compute: Callable[[Attempt], "Gradient"], scale: LossScale | None, ranks: Ranks) -> "Gradient":
    """Compute a gradient, and in fp16 compute it again at a lower loss scale for as long as it overflows.

    All ranks see the same norm and loss, so they all make the same attempts.
    """
    attempt = Attempt(scale)
    while True:
        token = _RUNNING.set(attempt)
        try:
            gradient = compute(attempt)
        finally:
            _RUNNING.reset(token)
        if attempt.needs_scale and not attempt.scale:
            attempt = Attempt(LossScale())
        elif not attempt.scale or gradient.skipped in (None, "no targets"):
            return gradient
        elif gradient.metrics["loss"] is not None and (lower := attempt.scale.lowered()):
            attempt = Attempt(lower)
        elif attempt.overflows is None:  # no scale helps, so look for the cause
            attempt = Attempt(attempt.scale, overflows=[])
        elif layers := [name for names in ranks.all_gather_json(attempt.overflows) for name in names]:
            raise overflow_error(layers[0])
        else:
            return gradient  # fp16 is not the cause, and the update is skipped as in any precision
        del gradient


def running() -> Attempt | None:
    """The attempt that is under way, or None outside the reducer."""
    return _RUNNING.get()


def factor() -> float:
    """What the reducer will multiply the loss by, for code that takes a gradient before backward."""
    attempt = running()
    return attempt.scale.value if attempt and attempt.scale else 1.0


def overflow_error(part: str) -> InputError:
    return InputError(
        f'{part} overflows fp16, and no loss scale can help. Use the precision "fp32", or "bf16" on a GPU that has it.'
    )
