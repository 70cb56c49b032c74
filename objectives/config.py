"""The `[objective]` section, one Struct a kind. Nothing heavy is imported, so mistakes are reported at once."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, field

from fstep.errors import InputError
from fstep.settings import Section

Positive = Annotated[float, Meta(gt=0, le=1e6)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Kind = Literal["sequence", "pair", "labelled", "prompt"]


class ObjectiveConfig(Section, frozen=True, kw_only=True):
    kind: str
    """sft, dpo, kto, reward, distill, or your own "file.py:function"."""

    data_kinds: ClassVar[tuple[Kind, ...]] = ("sequence",)
    dropout: ClassVar[bool] = True
    reward_head: ClassVar[bool] = False

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return self.data_kinds

    def _only_for(self, choice: str, users: dict[str, tuple[str, ...]]) -> None:
        """Refuse a key that the chosen variant would ignore."""
        chosen = getattr(self, choice)
        for key, variants in users.items():
            if getattr(self, key) and chosen not in variants:
                raise InputError(
                    f"objective.{key} is not used by {choice} = {chosen!r}. It is for {', '.join(variants)}."
                )


class SftConfig(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "sft"


class DpoConfig(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "dpo"
    loss: Literal[
        "sigmoid",
        "hinge",
        "ipo",
        "robust",
        "sigmoid_norm",
        "exo_pair",
        "nca_pair",
        "bco_pair",
        "sppo_hard",
        "apo_zero",
        "apo_down",
        "discopop",
        "simpo",
        "orpo",
    ] = "sigmoid"
    """The variant."""
    beta: Positive = 0.1
    """The scale of the rewards; for orpo, the weight of the odds-ratio term."""
    label_smoothing: Annotated[float, Meta(ge=0, lt=0.5)] = 0.0
    """The share of labels taken to be flipped. For sigmoid, robust and simpo; exo_pair needs it above 0."""
    sft_weight: Weight | None = None
    """The weight of cross-entropy on the chosen side, counted in tokens. Default: 1 for orpo, else 0."""
    gamma: Weight | None = None
    """simpo's target margin. Default: 0.5."""
    tau: Positive | None = None
    """discopop's temperature. Default: 0.05."""

    data_kinds = ("pair",)
    dropout = False

    def __post_init__(self) -> None:
        smoothed = ("sigmoid", "robust", "exo_pair", "simpo")
        self._only_for("loss", {"label_smoothing": smoothed, "gamma": ("simpo",), "tau": ("discopop",)})
        if self.loss == "exo_pair" and not self.label_smoothing:
            raise InputError("objective.label_smoothing must be above 0 for exo_pair. Its authors use 0.001.")

    @property
    def reference_free(self) -> bool:
        return self.loss in ("simpo", "orpo")


class KtoConfig(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "kto"
    beta: Positive = 0.1
    """The scale of the rewards."""
    desirable_weight: Weight = 1.0
    """The weight of examples labelled true."""
    undesirable_weight: Weight = 1.0
    """The weight of examples labelled false."""

    data_kinds = ("labelled",)
    dropout = False


class RewardConfig(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "reward"
    center_weight: Weight = 0.0
    """The weight of (chosen + rejected)^2, which keeps the scores near 0."""

    data_kinds = ("pair",)
    dropout = False
    reward_head = True


class DistillOptions(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "distill"
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """forward_kl is KL(teacher || student)."""
    jsd_weight: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The teacher's share of the mixture in jsd. Default: 0.5."""
    temperature: Positive = 1.0
    """Both models' logits are divided by it."""
    sft_weight: Weight = 0.0
    """The weight of cross-entropy on the targets, added to the divergence."""

    def __post_init__(self) -> None:
        self._only_for("divergence", {"jsd_weight": ("jsd",)})


class DistillConfig(DistillOptions, frozen=True, kw_only=True):
    teacher: Annotated[str, Meta(min_length=1)]
    """A model with the student's token map: a hub name, a folder, or a finished run."""


class CustomConfig(ObjectiveConfig, frozen=True, kw_only=True):
    data: Kind | None = None
    """The kind of example that your objective takes. Default: whatever the rows are."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for your function."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.data,) if self.data else ("sequence", "pair", "labelled", "prompt")


BUILT_IN: dict[str, type[ObjectiveConfig]] = {
    "sft": SftConfig,
    "dpo": DpoConfig,
    "kto": KtoConfig,
    "reward": RewardConfig,
    "distill": DistillConfig,
}
