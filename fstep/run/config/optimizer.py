"""The `[optimizer]` section of a config."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from fstep.objectives.config import Weight
from fstep.validation.errors import InputError, suggest
from fstep.validation.settings import Count, Name, Section

BelowOne = Annotated[float, Meta(ge=0, lt=1)]
KINDS = {
    "adamw": ("betas", "eps", "moments"),
    "sgd": ("momentum",),
    "muon": ("momentum", "adjust_lr", "betas", "eps"),
}
"""Each built-in optimizer, and the keys that it takes."""


class OptimizerKeys(Section, frozen=True, kw_only=True):
    """The keys that the section and its groups have in common."""

    kind: Name | None = None
    """The group's own optimizer, as in `optimizer.kind`. It inherits only the section's rate and decay."""
    lr: Weight | None = None
    """The group's peak rate."""
    weight_decay: Weight | None = None
    """The group's decay."""
    betas: tuple[BelowOne, BelowOne] | None = None
    """For adamw, and for the weights that muon leaves to it. Default: [0.9, 0.999]."""
    eps: Annotated[float, Meta(gt=0, le=1)] | None = None
    """For adamw, and for the weights that muon leaves to it. Default: 1e-8."""
    moments: Literal["fp32", "bf16", "8bit"] | None = None
    """For adamw: how its two moments are stored. They take 8 bytes a weight, 4 in bf16 and 2 in 8bit. Default: fp32."""
    momentum: BelowOne = 0.0
    """For sgd and muon. Muon always has momentum, so there 0 stands for 0.95."""
    adjust_lr: Literal["match_rms_adamw", "original"] | None = None
    """For muon: how a matrix's shape scales its update. Default: match_rms_adamw, with which AdamW's rates suit it."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for your own optimizer."""

    def _check(self, table: str) -> None:
        """Refuse an unknown kind, and the keys that this one would ignore."""
        kind = self.kind
        if kind and kind not in KINDS and ".py" not in kind:
            raise InputError(f'{table}.kind cannot be {kind!r}. {suggest(kind, KINDS)} Your own is "file.py:function".')
        used = KINDS.get(kind, ("options",)) if kind else ()
        for key in ("betas", "eps", "moments", "momentum", "adjust_lr", "options"):
            if getattr(self, key) and key not in used:
                advice = f"Give it in {table}.options" if "options" in used else "Leave it out"
                raise InputError(f"{table}.{key} is not used by {kind or 'a group without a kind'}. {advice}.")
        for key in self.options.keys() & {"lr", "weight_decay"}:
            raise InputError(f"{table}.options.{key} has a key of its own. Set {table}.{key}.")


class GroupConfig(OptimizerKeys, frozen=True, kw_only=True):
    pattern: Name
    """A shell pattern for whole parameter names. The first group that matches wins."""

    def __post_init__(self) -> None:
        self._check("optimizer.groups")


class OptimizerConfig(OptimizerKeys, frozen=True, kw_only=True):
    kind: Name = "adamw"
    """adamw, sgd, muon, or your own "file.py:function"."""
    lr: Weight | None = None
    """The peak rate. Default: 2e-5, or 1e-6 for dpo, kto, grpo and ppo; ten times that with `[lora]`."""
    weight_decay: Weight = 0.0
    """On every trained weight that no group exempts."""
    clip_norm: Annotated[float, Meta(ge=0, le=1e30)] = 1.0
    """The limit on the gradient's global norm. 0: off."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """The rate's shape after the warm-up. wsd stays at the peak, and falls in a line over the last steps."""
    warmup_steps: Annotated[int, Meta(ge=0)] = 0
    """The rate rises in a line, to reach its peak on this step."""
    warmup_ratio: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """The warm-up as a share of `decay_steps`, rounded up, in place of `warmup_steps`."""
    decay_steps: Count | None = None
    """The steps, warm-up included, after which the decay ends. Default: the run's first length."""
    cooldown_ratio: Annotated[float, Meta(gt=0, le=1)] | None = None
    """For wsd: the share of `decay_steps` over which the rate falls, rounded up. Default: 0.2."""
    final_lr_ratio: BelowOne = 0.0
    """Where the decay ends, as a share of the peak."""
    groups: tuple[GroupConfig, ...] = ()
    """Tables that give some parameters their own rate, decay or optimizer."""

    def __post_init__(self) -> None:
        self._check("optimizer")
        if self.warmup_steps and self.warmup_ratio:
            raise InputError("optimizer.warmup_steps and optimizer.warmup_ratio both set the warm-up. Keep one.")
        used = {
            "decay_steps": self.needs_length,
            "final_lr_ratio": self.schedule != "constant",
            "cooldown_ratio": self.schedule == "wsd",
        }
        for key in used:
            if getattr(self, key) and not used[key]:
                raise InputError(f"optimizer.{key} is not used by the {self.schedule} schedule. Leave it out.")

    @property
    def needs_length(self) -> bool:
        """Whether the schedule depends on `decay_steps`."""
        return self.schedule != "constant" or bool(self.warmup_ratio)

    def functions(self) -> dict[str, str]:
        """The user's functions, each with the key that names it."""
        named = {group.kind: "optimizer.groups.kind" for group in self.groups} | {self.kind: "optimizer.kind"}
        return {kind: key for kind, key in named.items() if kind and kind not in KINDS}
