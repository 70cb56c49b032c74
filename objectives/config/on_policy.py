"""The keys of grpo and ppo."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, field, structs

from fstep.objectives.config.base import LOW_RATES, ObjectiveConfig, OtherModel, Positive, Share, Weight
from fstep.objectives.rl.checks import CHECKS
from fstep.validation.errors import InputError, suggest
from fstep.validation.settings import Count, Name, Section
from fstep.validation.user_code import IN_PYTHON

POLICY_LOSSES = ("clipped", "gspo", "cispo")


def _names_function(source: str) -> bool:
    return ".py:" in source or source.endswith(".py") or source.startswith(IN_PYTHON)


class RewardEntry(Section, frozen=True, kw_only=True):
    source: Name
    """A "file.py:function"; exact_match, final_number, regex or length; or a reward model's hub name, folder or run."""
    weight: Annotated[float, Meta(ge=-1e6, le=1e6)] = 1.0
    """Its weight in the sum."""
    name: Name | None = None
    """What metrics call it. Default: the end of `source`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for a function."""

    def __post_init__(self) -> None:
        if self.options and self.is_model:
            raise InputError(f"objective.rewards: {self.source} is a model, which takes no options. Leave them out.")

    @property
    def is_function(self) -> bool:
        return _names_function(self.source)

    @property
    def is_model(self) -> bool:
        return self.source not in CHECKS and not self.is_function

    @property
    def label(self) -> str:
        """Of its model, among a run's others."""
        return f"reward {self.source}"


class PolicyOptions(ObjectiveConfig, frozen=True, kw_only=True):
    max_new_tokens: Count = 256
    """The most tokens in a completion, tool results included. Prompts are cut to leave this room."""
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
    epochs: Count = 1
    """The passes over each rollout."""
    minibatches: Count = 1
    """The updates in each pass."""
    reward_timeout: Positive = 1200.0
    """The seconds that a reward function may take for a rollout. Then the run saves and stops."""
    tools: tuple[Name, ...] = ()
    """Functions that the model may call, each a "file.py:function"."""
    environment: Name | None = None
    """A "file.py:Class", made once for each episode. Its public methods are tools."""
    max_turns: Count | None = None
    """The most turns of the model in an episode. Default: as many as fit in max_new_tokens."""
    max_result_tokens: Count | None = None
    """A tool's result is cut after this many tokens. Default: half of max_new_tokens."""
    tool_timeout: Positive = 60.0
    """The seconds that a call may take. Then the model is told that it failed."""
    tool_concurrency: Count = 64
    """The most episodes whose tools run at the same time."""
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
    default_rates = LOW_RATES
    reads = "logprobs"
    movable = ("reward_timeout", "tool_timeout", "tool_concurrency", "engine", "engine_folder", "engine_timeout")

    def __post_init__(self) -> None:
        if self.loss not in POLICY_LOSSES and not _names_function(self.loss):
            raise InputError(f"objective.loss cannot be {self.loss!r}. {suggest(self.loss, POLICY_LOSSES)}")
        if self.engine and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?", self.engine):
            raise InputError(f"objective.engine: {self.engine!r} is not a server's URL, such as http://localhost:8000.")
        if not (getattr(self, "rewards", True) or self.environment):
            raise InputError("objective.rewards is required. Add it.")
        if not (self.tools or self.environment):
            self._unused(("max_turns", "max_result_tokens", "tool_timeout", "tool_concurrency"), "without tools")
        if not self.engine:
            self._unused(("engine_folder", "engine_timeout", "engine_ratio_cap"), "without objective.engine")
        if self.loss not in POLICY_LOSSES:
            self._unused(("clip_low", "clip_high"), "by your own loss")
        if self.loss == "cispo":
            self._unused(("clip_low",), "by cispo, which has only clip_high")

    def _unused(self, keys: tuple[str, ...], why: str) -> None:
        for key in structs.fields(self):
            if key.name in keys and getattr(self, key.name) != key.default:
                raise InputError(f"objective.{key.name} is not used {why}. Leave it out.")

    @property
    def entries(self) -> list[RewardEntry]:
        """The config's `rewards`, each as a table. From Python they are passed beside the options."""
        given = getattr(self, "rewards", ())
        return [RewardEntry(source=entry) if isinstance(entry, str) else entry for entry in given]

    def models(self) -> dict[str, OtherModel]:
        return {e.label: OtherModel(e.source, "objective.rewards", "reward") for e in self.entries if e.is_model}

    def functions(self) -> dict[str, str]:
        named = {entry.source: "objective.rewards" for entry in self.entries if entry.is_function}
        named |= dict.fromkeys(self.tools, "objective.tools")
        named |= {self.environment: "objective.environment"} if self.environment else {}
        return named | ({} if self.loss in POLICY_LOSSES else {self.loss: "objective.loss"})

    def check_batch_size(self, size: int) -> None:
        if self.minibatches > size:
            raise InputError("objective.minibatches is above train.batch_size, the prompts that it cuts. Lower it.")

    def check_pictures(self) -> None:
        for key in ("tools", "environment", "engine"):
            if getattr(self, key):
                raise InputError(f"objective.{key} does not work with pictures. Leave out one or the other.")

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        return self.stop

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "stop")}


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
    """Each is a source, or a table. It may be left out where the environment has `get_reward`."""


class PpoConfig(PpoOptions, frozen=True, kw_only=True):
    rewards: tuple[Name | RewardEntry, ...]
    """Each is a source, or a table. It may be left out where the environment has `get_reward`."""
