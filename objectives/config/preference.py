"""The keys of dpo, kto and reward."""

from typing import Annotated, Literal

from msgspec import Meta

from fstep.objectives.config.base import LOW_RATES, ObjectiveConfig, Positive, Weight
from fstep.validation.errors import InputError

DpoLoss = Literal[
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
]


class DpoConfig(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "dpo"
    loss: DpoLoss = "sigmoid"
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
    default_rates = LOW_RATES
    reads = "logprobs"

    def __post_init__(self) -> None:
        smoothed = ("sigmoid", "robust", "exo_pair", "simpo")
        self._only_for("loss", {"label_smoothing": smoothed, "gamma": ("simpo",), "tau": ("discopop",)})
        if self.loss == "exo_pair" and not self.label_smoothing:
            raise InputError("objective.label_smoothing must be above 0 for exo_pair. Its authors use 0.001.")

    @property
    def reference_free(self) -> bool:
        return self.loss in ("simpo", "orpo")

    @property
    def keeps_reference(self) -> bool:
        return not self.reference_free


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
    default_rates = LOW_RATES
    reads = "logprobs"

    @property
    def keeps_reference(self) -> bool:
        return True

    def check_batch_size(self, size: int) -> None:
        if size == 1:
            raise InputError("train.batch_size must be 2 or more for kto: its baseline mixes the examples of a step.")


class RewardConfig(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "reward"
    center_weight: Weight = 0.0
    """The weight of (chosen + rejected)^2, which keeps the scores near 0."""

    data_kinds = ("pair",)
    dropout = False
    head = "reward"
