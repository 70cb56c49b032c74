"""What every method's config tells a run."""

import importlib
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta

from fstep.data.config import Kind
from fstep.models.config import HeadKind
from fstep.validation.errors import InputError
from fstep.validation.settings import Section

if TYPE_CHECKING:
    from fstep.objectives.interface import Objective, Preview, Resources

Positive = Annotated[float, Meta(gt=0, le=1e6)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Share = Annotated[float, Meta(ge=0, le=1)]


LOW_RATES = (1e-6, 1e-5)


class OtherModel(NamedTuple):
    """A frozen model that an objective needs."""

    name: str
    key: str
    """The config key that names it."""
    head: HeadKind


class ObjectiveConfig(Section, frozen=True, kw_only=True):
    """A method's keys, and what it needs of a run. The run knows a method only through this class."""

    kind: str
    """sft, dpo, kto, reward, distill, grpo, ppo, or your own "file.py:function"."""

    data_kinds: ClassVar[tuple[Kind, ...]] = ("sequence",)
    dropout: ClassVar[bool] = True
    head: ClassVar[HeadKind] = "lm"
    default_rates: ClassVar[tuple[float, float]] = (2e-5, 2e-4)  # for all weights, and for an adapter
    movable: ClassVar[tuple[str, ...]] = ()  # keys that a resume may change, such as where a model lies
    reads: ClassVar[Literal["cross_entropy", "logprobs", "logits"]] = "logits"  # of the head, for the memory's estimate

    @property
    def method(self) -> str:
        """Its file in methods/."""
        return self.kind

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return self.data_kinds

    @property
    def room(self) -> int:
        """The tokens to leave free after a prompt."""
        return getattr(self, "max_new_tokens", None) or 0

    @property
    def keeps_reference(self) -> bool:
        """Whether the run holds the starting policy beside the one that trains."""
        return False

    @property
    def samples(self) -> int:
        """The completions that it samples of each prompt, if it samples."""
        return 1

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """Those that end its completions, beside the model's own."""
        return ()

    def models(self) -> dict[str, OtherModel]:
        """By the label under which run.json holds each one's fingerprint."""
        return {}

    def functions(self) -> dict[str, str]:
        """The user's functions, each with the key that names it."""
        return {}

    def check_batch_size(self, size: int) -> None:
        """Refuse a `train.batch_size` that the method cannot use."""

    def check_pictures(self) -> None:
        """Refuse the keys that do not work with pictures."""

    def check(self, preview: "Preview") -> None:
        """Refuse what the method's own `check` can find before any weights load."""
        if check := getattr(self._module(), "check", None):
            check(self, preview)

    def build(self, resources: "Resources") -> "Objective":
        built: Objective = self._module().build(self, resources)
        return built

    def _module(self) -> Any:
        """It imports torch."""
        return importlib.import_module(f"fstep.objectives.methods.{self.method}")

    def _only_for(self, choice: str, users: dict[str, tuple[str, ...]]) -> None:
        """Refuse a key that the chosen variant would ignore."""
        chosen = getattr(self, choice)
        for key, variants in users.items():
            if getattr(self, key) and chosen not in variants:
                raise InputError(
                    f"objective.{key} is not used by {choice} = {chosen!r}. It is for {', '.join(variants)}."
                )
