"""The `[objective]` section, with a class for each method. It imports no torch, so mistakes are reported at once."""

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from msgspec import Meta, field, structs

from fstep.data.config import Kind
from fstep.errors import InputError, suggest
from fstep.hf.config import HeadKind
from fstep.objectives.rl.checks import CHECKS
from fstep.settings import Count, Name, Section
from fstep.user_code import IN_PYTHON

if TYPE_CHECKING:
    from fstep.objectives.interface import Objective, Preview, Resources


Positive = Annotated[float, Meta(gt=0, le=1e6)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Share = Annotated[float, Meta(ge=0, le=1)]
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

POLICY_LOSSES = ("clipped", "gspo", "cispo")
_LOW_RATES = (1e-6, 1e-5)
_ENGINE_KEYS = ("engine_folder", "engine_timeout", "engine_ratio_cap")
_MOVABLE = ("reward_timeout", "tool_timeout", "tool_concurrency", "engine", "engine_folder", "engine_timeout")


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
        """The name of its file in methods/."""
        return self.kind

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return self.data_kinds

    @property
    def has_agent(self) -> bool:
        """Whether an agent writes the prompts, so that the rows say nothing of an example's form or length."""
        return False

    @property
    def room(self) -> int:
        """The tokens to leave free after a prompt."""
        return getattr(self, "max_new_tokens", None) or 0

    @property
    def keeps_reference(self) -> bool:
        """Whether the run holds the starting policy beside the one that trains."""
        return False

    @property
    def steps_ahead(self) -> int:
        """How many steps before its update a rollout begins."""
        return 0

    @property
    def samples(self) -> int:
        """How many completions it samples of each prompt, if it samples."""
        return 1

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens that end its completions, beside the model's own."""
        return ()

    def with_defaults(self) -> Self:
        """Fill in the keys whose default follows from other keys."""
        return self

    def without_engine(self) -> Self:
        """This config without its vLLM server, for a command that only looks at a run which may be using it."""
        return self

    def for_evaluation(self) -> Self:
        """This config without what only training needs, for `fstep eval`."""
        return self.without_engine()

    def _or_default(self, **defaults: object) -> Self:
        return structs.replace(self, **{key: value for key, value in defaults.items() if getattr(self, key) is None})

    def models(self) -> dict[str, OtherModel]:
        """The frozen models that it needs, by the label under which run.json holds each one's fingerprint."""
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
        objective: Objective = self._module().build(self, resources)
        return objective

    def _module(self) -> Any:
        """Import the method's code, and with it torch."""
        return importlib.import_module(f"fstep.objectives.methods.{self.method}")

    def _only_for(self, choice: str, variants_by_key: dict[str, tuple[str, ...]]) -> None:
        """Refuse a key that the chosen variant would ignore."""
        chosen = getattr(self, choice)
        for key, variants in variants_by_key.items():
            if getattr(self, key) and chosen not in variants:
                raise InputError(
                    f"objective.{key} is not used by {choice} = {chosen!r}. It is for {', '.join(variants)}."
                )


class SftConfig(ObjectiveConfig, frozen=True, kw_only=True):
    kind: str = "sft"

    reads = "cross_entropy"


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
    default_rates = _LOW_RATES
    reads = "logprobs"

    def __post_init__(self) -> None:
        smoothed = ("sigmoid", "robust", "exo_pair", "simpo")
        self._only_for("loss", {"label_smoothing": smoothed, "gamma": ("simpo",), "tau": ("discopop",)})
        if self.loss == "exo_pair" and not self.label_smoothing:
            raise InputError("objective.label_smoothing must be above 0 for exo_pair. Its authors use 0.001.")

    def with_defaults(self) -> Self:
        return self._or_default(
            sft_weight=1.0 if self.loss == "orpo" else 0.0,
            gamma=0.5 if self.loss == "simpo" else None,
            tau=0.05 if self.loss == "discopop" else None,
        )

    @property
    def keeps_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")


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
    default_rates = _LOW_RATES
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

    def with_defaults(self) -> Self:
        return self._or_default(jsd_weight=0.5 if self.divergence == "jsd" else None)


class DistillConfig(DistillOptions, frozen=True, kw_only=True):
    teacher: Annotated[str, Meta(min_length=1)]
    """A model with the student's token map: a hub name, a folder, or a finished run."""

    movable = ("teacher",)

    def models(self) -> dict[str, OtherModel]:
        return {"teacher": OtherModel(self.teacher, "objective.teacher", "lm")}


class RewardEntry(Section, frozen=True, kw_only=True):
    source: Name
    """A "file.py:function"; a built-in, such as final_number; or a reward model's hub name, folder or run."""
    weight: Annotated[float, Meta(ge=-1e6, le=1e6)] = 1.0
    """Its weight in the sum."""
    name: Name | None = None
    """What metrics call it. Default: the end of `source`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for a function."""
    split: bool = False
    """Each rank calls the function on its own prompts' groups. Default: one rank calls it on the whole rollout."""

    def __post_init__(self) -> None:
        if self.options and self.is_model:
            raise InputError(f"objective.rewards: {self.source} is a model, which takes no options. Leave them out.")
        if self.split and not self.is_function:
            raise InputError(f"objective.rewards: split is for your own functions. {self.source} always is split.")

    @property
    def is_function(self) -> bool:
        return _names_function(self.source)

    @property
    def is_model(self) -> bool:
        return self.source not in CHECKS and not self.is_function

    @property
    def metric_name(self) -> str:
        return self.name or (Path(self.source).name if self.is_model else self.source.rpartition(":")[2])

    @property
    def label(self) -> str:
        """The label of its model in `models()`."""
        return f"reward {self.source}"


class PolicyOptions(ObjectiveConfig, frozen=True, kw_only=True):
    max_new_tokens: Count = 256
    """The most tokens in a completion, with tool results, or in one answer to an agent. Prompts leave this room."""
    temperature: Positive = 1.0
    """For sampling, and for the log-probabilities of the update."""
    top_k: Annotated[int, Meta(ge=0)] = 0
    """Sample among this many likeliest tokens. 0: off."""
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """Sample among the fewest tokens that hold this probability."""
    stop: tuple[Name, ...] = ()
    """Tokens that end a completion, beside the model's own."""
    loss: Name = "clipped"
    """The policy loss: clipped, gspo, cispo, or your own "file.py:function"."""
    clip_low: Annotated[float, Meta(gt=0, le=1)] = 0.2
    """The ratio is held above 1 - clip_low."""
    clip_high: Positive | None = None
    """The ratio is held below 1 + clip_high. Default: clip_low."""
    entropy_weight: Weight = 0.0
    """The weight of a bonus for each token's entropy."""
    lag: Annotated[int, Meta(ge=0, le=1000)] = 0
    """How many rollouts are under way while the run trains. Each samples with weights that are so many steps old."""
    epochs: Count = 1
    """The passes over each rollout."""
    minibatches: Count = 1
    """The updates in each pass."""
    reward_timeout: Positive = 1200.0
    """The seconds that a reward function may take for a rollout. Then the run saves and stops."""
    tools: tuple[Name, ...] = ()
    """Functions that the model may call, each a "file.py:function"."""
    environment: Name | None = None
    """A "file.py:Class", made once for each episode. It may reply to the model, and offer its methods as tools."""
    agent: Name | None = None
    """A "file.py:function" that plays one episode through the OpenAI protocol, and may return its reward."""
    max_turns: Count | None = None
    """The most turns of the model in an episode. Default: as many as fit in max_new_tokens, or 100 for an agent."""
    max_result_tokens: Count | None = None
    """A tool's result or an environment's reply is cut after this many tokens. Default: half of max_new_tokens."""
    tool_timeout: Positive = 60.0
    """The seconds that a call may take. Then the model is told that it failed. An agent has as long between calls."""
    tool_concurrency: Count = 64
    """The most episodes whose tools run at the same time, over all ranks and rollouts. Agents count by rollout."""
    engine: Name | None = None
    """The URL of a vLLM server that does the sampling. Default: fstep samples."""
    engine_folder: Name | None = None
    """Where the weights are written for the server, which must see the same path. Default: the temporary folder."""
    engine_timeout: Positive = 600.0
    """The seconds that a request may take, and for which a failed one is tried again."""
    engine_ratio_cap: Annotated[float, Meta(ge=1, le=1e6)] = 2.0
    """A token's loss is weighted by our probability over the server's, up to this."""

    data_kinds = ("prompt",)
    dropout = False
    default_rates = _LOW_RATES
    reads = "logprobs"
    movable: ClassVar[tuple[str, ...]] = _MOVABLE

    def __post_init__(self) -> None:
        if self.loss not in POLICY_LOSSES and not _names_function(self.loss):
            raise InputError(f"objective.loss cannot be {self.loss!r}. {suggest(self.loss, POLICY_LOSSES)}")
        if self.engine and not _is_server_url(self.engine):
            raise InputError(f"objective.engine: {self.engine!r} is not a server's URL, such as http://localhost:8000.")
        if not (getattr(self, "rewards", True) or self.environment or self.agent):
            raise InputError("objective.rewards is required. Add it.")
        if self.agent:
            if not _names_function(self.agent):
                raise InputError(f'objective.agent cannot be {self.agent!r}. Give a "file.py:function".')
            self._refuse_unused(
                ("tools", "environment", "max_result_tokens"), "with an agent, which runs its own tools"
            )
        if not self.has_turns:
            self._refuse_unused(("max_turns", "max_result_tokens", "tool_timeout", "tool_concurrency"), "without tools")
        if not self.engine:
            self._refuse_unused(_ENGINE_KEYS, "without objective.engine")
        if self.loss not in POLICY_LOSSES:
            self._refuse_unused(("clip_low", "clip_high"), "by your own loss")
        if self.loss == "cispo":
            self._refuse_unused(("clip_low",), "by cispo, which has only clip_high")

    def with_defaults(self) -> Self:
        return self._or_default(
            clip_high=self.clip_low if self.loss in POLICY_LOSSES else None,
            max_turns=100 if self.agent else None,
            max_result_tokens=max(1, self.max_new_tokens // 2) if self.tools or self.environment else None,
        )

    @property
    def has_agent(self) -> bool:
        return bool(self.agent)

    @property
    def steps_ahead(self) -> int:
        return self.lag

    @property
    def has_turns(self) -> bool:
        """Whether an episode may have several turns."""
        return bool(self.tools or self.environment or self.agent)

    def without_engine(self) -> Self:
        return self._reset("engine", *_ENGINE_KEYS)

    def for_evaluation(self) -> Self:
        """Evaluation only samples and scores, so it needs no loss and no reference."""
        return structs.replace(self.without_engine(), loss="clipped", beta=0.0).with_defaults()

    def _reset(self, *keys: str) -> Self:
        return structs.replace(self, **{key.name: key.default for key in structs.fields(self) if key.name in keys})

    def _refuse_unused(self, keys: tuple[str, ...], why: str) -> None:
        for key in structs.fields(self):
            if key.name in keys and getattr(self, key.name) != key.default:
                raise InputError(f"objective.{key.name} is not used {why}. Leave it out.")

    @property
    def entries(self) -> list[RewardEntry]:
        """The config's `rewards`, each as a table. From Python they are passed beside the options."""
        rewards = getattr(self, "rewards", ())
        return [RewardEntry(source=entry) if isinstance(entry, str) else entry for entry in rewards]

    def models(self) -> dict[str, OtherModel]:
        entries = [entry for entry in self.entries if entry.is_model]
        return {entry.label: OtherModel(entry.source, "objective.rewards", "reward") for entry in entries}

    def functions(self) -> dict[str, str]:
        keys = {entry.source: "objective.rewards" for entry in self.entries if entry.is_function}
        keys |= dict.fromkeys(self.tools, "objective.tools")
        if self.environment:
            keys[self.environment] = "objective.environment"
        if self.agent:
            keys[self.agent] = "objective.agent"
        if self.loss not in POLICY_LOSSES:
            keys[self.loss] = "objective.loss"
        return keys

    def check_batch_size(self, size: int) -> None:
        if self.minibatches > size:
            raise InputError("objective.minibatches is above train.batch_size, the prompts that it cuts. Lower it.")

    def check_pictures(self) -> None:
        for key in ("tools", "environment", "agent", "engine"):
            if getattr(self, key):
                raise InputError(f"objective.{key} does not work with pictures. Leave out one or the other.")

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        return self.stop


class GrpoOptions(PolicyOptions, frozen=True, kw_only=True):
    kind: str = "grpo"
    group_size: Annotated[int, Meta(ge=2)] = 8
    """The completions of each prompt."""
    beta: Weight = 0.0
    """The weight of the KL to the starting policy."""
    normalization: Literal["token", "sequence", "constant"] = "token"
    """What the loss is divided by: all tokens (DAPO), each completion's (GRPO), or max_new_tokens (Dr. GRPO)."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What a reward is compared with, in its group."""
    scale_rewards: bool = True
    """Divide the advantages by their group's standard deviation."""
    mask_cut_off: bool = False
    """Do not train on completions that reached max_new_tokens or max_turns without stopping."""
    drop_equal_groups: bool = False
    """Leave out the groups whose rewards are all equal, from the update and from its count."""
    refill: bool = False
    """Replace the groups whose rewards are all equal by those of the next prompts."""
    max_refills: Count = 10
    """The most times that a step draws further prompts. Then it trains on the groups that it has."""
    advantage: Name | None = None
    """Your own "file.py:function", in place of the comparison with the group's mean."""

    movable = (*_MOVABLE, "max_refills")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.refill:
            self._refuse_unused(("max_refills",), "without objective.refill")
        if self.advantage:
            if not _names_function(self.advantage):
                raise InputError(f'objective.advantage cannot be {self.advantage!r}. Give a "file.py:function".')
            self._refuse_unused(("baseline", "scale_rewards"), "by your own advantage")

    def functions(self) -> dict[str, str]:
        return super().functions() | ({self.advantage: "objective.advantage"} if self.advantage else {})

    def for_evaluation(self) -> Self:
        return super().for_evaluation()._reset("advantage")  # noqa: SLF001

    @property
    def keeps_reference(self) -> bool:
        return bool(self.beta)

    @property
    def samples(self) -> int:
        return self.group_size


class PpoOptions(PolicyOptions, frozen=True, kw_only=True):
    kind: str = "ppo"
    beta: Weight = 0.05
    """The weight of the KL penalty in each token's reward."""
    gamma: Share = 1.0
    """The discount."""
    gae_lambda: Share = 0.95
    """GAE's lambda."""
    value_weight: Weight = 0.1
    """The weight of the value term."""
    value_clip: Positive = 0.2
    """How far a value may move from the one that the rollout saw."""

    head = "value"

    @property
    def keeps_reference(self) -> bool:
        return bool(self.beta)


class GrpoConfig(GrpoOptions, frozen=True, kw_only=True):
    rewards: tuple[Name | RewardEntry, ...]
    """Each is a source, or a table. It may be left out with an agent, or an environment that gives rewards."""


class PpoConfig(PpoOptions, frozen=True, kw_only=True):
    rewards: tuple[Name | RewardEntry, ...]
    """Each is a source, or a table. It may be left out with an agent, or an environment that gives rewards."""


class CustomConfig(ObjectiveConfig, frozen=True, kw_only=True):
    data: Kind | None = None
    """The kind of example that your objective takes. Default: whatever the rows are."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for your function."""

    @property
    def method(self) -> str:
        return "custom"

    @property
    def kinds(self) -> tuple[Kind, ...]:
        return (self.data,) if self.data else ("sequence", "pair", "labelled", "prompt")

    def functions(self) -> dict[str, str]:
        return {self.kind: "objective.kind"}


def _is_server_url(text: str) -> bool:
    match = re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:(?P<port>\d{1,5}))?(/[\w./-]*)?", text)
    return match is not None and int(match["port"] or 0) < 2**16  # a higher port would wrap around to another


def _names_function(source: str) -> bool:
    return ".py:" in source or source.endswith(".py") or source.startswith(IN_PYTHON)


BUILT_IN: dict[str, type[ObjectiveConfig]] = {
    "sft": SftConfig,
    "dpo": DpoConfig,
    "kto": KtoConfig,
    "reward": RewardConfig,
    "distill": DistillConfig,
    "grpo": GrpoConfig,
    "ppo": PpoConfig,
}
"""Each method's code is in methods/KIND.py, which has `build(config, resources)` and may have `check`."""
