"""Schedules: the factor on the learning rate, as a function of the steps already taken."""

import math
from collections.abc import Callable

import msgspec

Schedule = Callable[[int], float]


class _Warmup(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind", forbid_unknown_fields=True):
    """Rises linearly to reach 1 on step `warmup_steps`. The first step has a rate above 0, so it is not wasted."""

    warmup_steps: int = 0

    def __post_init__(self) -> None:
        if self.warmup_steps < 0:
            raise ValueError(f"warmup_steps must be 0 or more, not {self.warmup_steps}.")

    def __call__(self, step: int) -> float:
        """The factor on the learning rate at `step`, which counts from 0."""
        return (step + 1) / self.warmup_steps if step < self.warmup_steps else self._after_warmup(step)

    def _after_warmup(self, step: int) -> float:
        return 1.0


class Constant(_Warmup, frozen=True, tag="constant"):
    """A factor of 1 after the warm-up.

    Args:
        warmup_steps: The factor rises in a line, to reach 1 on this step.

    Example:
        >>> [fstep.optim.Constant(warmup_steps=2)(step) for step in range(3)]
        [0.5, 1.0, 1.0]
    """


class _Decay(_Warmup, frozen=True):
    decay_steps: int
    final: float = 0.0

    @property
    def _start(self) -> int:
        """The step after which the factor falls."""
        return self.warmup_steps

    def _after_warmup(self, step: int) -> float:
        progress = min(1.0, max(0, step - self._start) / max(1, self.decay_steps - self._start))
        return self.final + (1 - self.final) * self._shape(progress)

    def _shape(self, progress: float) -> float:
        return 1 - progress


class Linear(_Decay, frozen=True, tag="linear"):
    """A factor that falls in a line after the warm-up.

    Args:
        decay_steps: The steps, warm-up included, after which the factor is `final`.
        final: The factor from then on.
        warmup_steps: The factor rises in a line, to reach 1 on this step.

    Example:
        >>> [fstep.optim.Linear(4)(step) for step in range(5)]
        [1.0, 0.75, 0.5, 0.25, 0.0]
    """


class Cosine(_Decay, frozen=True, tag="cosine"):
    """A factor that falls along half a cosine after the warm-up (Loshchilov and Hutter, 2017).

    Args:
        decay_steps: The steps, warm-up included, after which the factor is `final`.
        final: The factor from then on.
        warmup_steps: The factor rises in a line, to reach 1 on this step.

    Example:
        >>> [round(fstep.optim.Cosine(3)(step), 2) for step in range(4)]
        [1.0, 0.75, 0.25, 0.0]
    """

    def _shape(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class WarmupStableDecay(_Decay, frozen=True, kw_only=True, tag="wsd"):
    """A factor that stays at 1 after the warm-up, and falls in a line over the last steps (Hu et al., 2024).

    Args:
        decay_steps: The steps, warm-up included, after which the factor is `final`.
        final: The factor from then on.
        warmup_steps: The factor rises in a line, to reach 1 on this step.
        cooldown_steps: How many of the last steps the fall takes. It never begins before the warm-up ends.

    Example:
        >>> [fstep.optim.WarmupStableDecay(6, warmup_steps=2, cooldown_steps=2)(step) for step in range(7)]
        [0.5, 1.0, 1.0, 1.0, 1.0, 0.5, 0.0]
    """

    cooldown_steps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cooldown_steps < 1:
            raise ValueError(f"cooldown_steps must be 1 or more, not {self.cooldown_steps}.")

    @property
    def _start(self) -> int:
        return max(self.warmup_steps, self.decay_steps - self.cooldown_steps)
