"""The `[optimizer]` section of a config."""

from typing import Annotated, Literal

from msgspec import Meta

from fstep.objectives.config import Weight
from fstep.validation.errors import InputError
from fstep.validation.settings import Count, Name, Section

BelowOne = Annotated[float, Meta(ge=0, lt=1)]


class GroupConfig(Section, frozen=True, kw_only=True):
    pattern: Name
    """A shell pattern for whole parameter names. The first group that matches wins."""
    lr: Weight | None = None
    """The group's peak rate."""
    weight_decay: Weight | None = None
    """The group's decay."""


class OptimizerConfig(Section, frozen=True, kw_only=True):
    kind: Literal["adamw", "sgd"] = "adamw"
    """The optimizer."""
    lr: Weight | None = None
    """The peak rate. Default: 2e-5, or 1e-6 for dpo, kto, grpo and ppo; ten times that with `[lora]`."""
    weight_decay: Weight = 0.0
    """On every trained weight that no group exempts."""
    clip_norm: Annotated[float, Meta(ge=0, le=1e30)] = 1.0
    """The limit on the gradient's global norm. 0: off."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """The rate's shape after the warm-up."""
    warmup_steps: Annotated[int, Meta(ge=0)] = 0
    """The rate rises in a line, to reach its peak on this step."""
    decay_steps: Count | None = None
    """The steps, warm-up included, after which the decay ends. Default: the run's first length."""
    final_lr_ratio: BelowOne = 0.0
    """Where the decay ends, as a share of the peak."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """For adamw. Default: [0.9, 0.999]."""
    eps: Annotated[float, Meta(gt=0, le=1)] | None = None
    """For adamw. Default: 1e-8."""
    moments: Literal["fp32", "bf16"] | None = None
    """For adamw: how its two moments are stored. bf16 halves their memory. Default: fp32."""
    momentum: BelowOne = 0.0
    """For sgd."""
    groups: tuple[GroupConfig, ...] = ()
    """Tables that give some parameters their own rate or decay."""

    def __post_init__(self) -> None:
        others = ("momentum",) if self.kind == "adamw" else ("betas", "eps", "moments")
        unused: dict[str, str] = dict.fromkeys(others, self.kind)
        if self.schedule == "constant":
            unused |= dict.fromkeys(("decay_steps", "final_lr_ratio"), "the constant schedule")
        for key, user in unused.items():
            if getattr(self, key):
                raise InputError(f"optimizer.{key} is not used by {user}. Leave it out.")
