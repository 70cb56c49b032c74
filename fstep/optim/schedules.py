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
        return (step + 1) / self.warmup_steps if step < self.warmup_steps else self._after_warmup(step)

    def _after_warmup(self, step: int) -> float:
        return 1.0


class Constant(_Warmup, frozen=True, tag="constant"):
    """1 after the warm-up."""


class _Decay(_Warmup, frozen=True):
    decay_steps: int
    final: float = 0.0

    def _after_warmup(self, step: int) -> float:
        progress = min(1.0, (step - self.warmup_steps) / max(1, self.decay_steps - self.warmup_steps))
        return self.final + (1 - self.final) * self._shape(progress)

    def _shape(self, progress: float) -> float:
        return 1 - progress


class Linear(_Decay, frozen=True, tag="linear"):
    """Falls in a line from 1 to `final`, which it reaches once `decay_steps` steps, warm-up included, are taken."""


class Cosine(_Decay, frozen=True, tag="cosine"):
    """As `Linear`, along half a cosine (Loshchilov and Hutter, 2017)."""

    def _shape(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
