"""The keys of sft and distill."""

from typing import Annotated, Literal

from msgspec import Meta

from fstep.data.config import Kind
from fstep.objectives.config.base import ObjectiveConfig, OtherModel, Positive, Weight
from fstep.validation.errors import InputError
from fstep.validation.settings import Count


class SftConfig(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "sft"

    reads = "cross_entropy"


class DistillOptions(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "distill"
    divergence: Literal["forward_kl", "reverse_kl", "jsd"] = "forward_kl"
    """forward_kl is the expectation, under the teacher, of log(teacher / student)."""
    jsd_weight: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The teacher's share of the mixture in jsd. Default: 0.5."""
    temperature: Positive = 1.0
    """Both models' logits are divided by it."""
    sft_weight: Weight = 0.0
    """The weight of cross-entropy on the targets, added to the divergence."""
    max_new_tokens: Count | None = None
    """Given, it is on-policy: the rows are prompts, and the student samples this much at `temperature`."""

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return ("prompt",) if self.max_new_tokens else ("sequence",)

    def __post_init__(self) -> None:
        if self.max_new_tokens and self.sft_weight:
            raise InputError("objective.sft_weight has no targets to train on when the student samples. Leave it out.")
        self._only_for("divergence", {"jsd_weight": ("jsd",)})


class DistillConfig(DistillOptions, frozen=True, kw_only=True):
    teacher: Annotated[str, Meta(min_length=1)]
    """A model with the student's token map: a hub name, a folder, or a finished run."""

    movable = ("teacher",)

    def models(self) -> dict[str, OtherModel]:
        return {"teacher": OtherModel(self.teacher, "objective.teacher", "lm")}
