"""The sections of a run's config, and last the whole. Nothing heavy is imported, so mistakes are reported at once."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from msgspec import Meta, field
from msgspec.structs import replace

from fstep.data.config import Corpus, DataConfig
from fstep.errors import InputError, suggest
from fstep.hf.config import LoraConfig, ModelConfig, Precision, Rounding, check_exact, check_fp8
from fstep.objectives.config import ObjectiveConfig, RewardEntry, Weight
from fstep.objectives.rl.checks import CHECKS
from fstep.settings import Count, Name, Section

BelowOne = Annotated[float, Meta(ge=0, lt=1)]
Minutes = Annotated[float, Meta(gt=0, le=1e6)]
Chosen = TypeVar("Chosen", bound=ObjectiveConfig)

IN_MEMORY = "<in memory>"
"""What stands for a path, where the rows or the model were passed to `fstep.train` themselves."""
TRACKERS = ("tensorboard", "wandb", "mlflow")
"""The built-in trackers. Each is also the name of its library's module, and of its extra."""
SPLIT_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 1e-2, "fp8": 0.2}
"""For each precision, how far rounding may move a metric when the same examples are split in another way."""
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

    def with_defaults(self) -> Self:
        """Fill in the keys that this kind of optimizer takes."""
        takes = KINDS.get(self.kind or "", ())
        defaults = {"betas": (0.9, 0.999), "eps": 1e-8, "moments": "fp32", "adjust_lr": "match_rms_adamw"}
        if self.kind == "muon":
            defaults["momentum"] = 0.95
        return replace(self, **{key: getattr(self, key) or value for key, value in defaults.items() if key in takes})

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
    """The steps, warm-up included, after which the decay ends. Default: the run's length."""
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

    def with_defaults(self) -> Self:
        return replace(
            super().with_defaults(),
            groups=tuple(group.with_defaults() for group in self.groups),
            cooldown_ratio=self.cooldown_ratio or (0.2 if self.schedule == "wsd" else None),
        )

    @property
    def needs_length(self) -> bool:
        """Whether the schedule depends on `decay_steps`."""
        return self.schedule != "constant" or bool(self.warmup_ratio)

    def functions(self) -> dict[str, str]:
        """Return the user's own optimizers, each with the key that names it."""
        named = {group.kind: "optimizer.groups.kind" for group in self.groups} | {self.kind: "optimizer.kind"}
        return {kind: key for kind, key in named.items() if kind and kind not in KINDS}


class TrainConfig(Section, frozen=True, kw_only=True):
    batch_size: Count = 8
    """The examples in one update, over all ranks. An epoch's last window may be short."""
    epochs: Count | Annotated[float, Meta(ge=1e-6, le=1e9)] | None = None
    """The run's length. A fraction is rounded up to whole steps. Default: 1."""
    steps: Count | None = None
    """The run's length, in place of `epochs`."""
    max_steps_per_epoch: Count | None = None
    """The rest of each epoch is left out."""
    max_minutes: Minutes | None = None
    """Save and stop once this command has run so long. Running it again goes on."""
    max_non_finite: Count = 5
    """Stop after so many steps in a row whose loss or gradient is not finite."""

    def __post_init__(self) -> None:
        if self.epochs and self.steps:
            raise InputError("train.epochs and train.steps both set the run's length. Keep one.")


class EvalConfig(Section, frozen=True, kw_only=True):
    path: Name | Corpus | Annotated[list[Name | Corpus], Meta(min_length=1)] | None = None
    """Held-out rows, read with the settings of `[data]`."""
    fraction: Annotated[float, Meta(gt=0, lt=1)] | None = None
    """The share of `data.path` to hold out, in place of `path`."""
    every: Count | Literal["epoch"] | None = None
    """The steps between evaluations, or "epoch". The last step always evaluates."""
    at_start: bool | None = None
    """Also evaluate before the first step, as step 0, so that a gain has a baseline. Default: only with `scores`."""
    patience: Count | None = None
    """End the run after so many evaluations without a gain in `checkpoint.lowest` or `highest`, and export the best."""
    min_delta: Annotated[float, Meta(ge=0, le=1e30)] = 0.0
    """What an evaluation must gain on the last such gain, to count as one for `patience`."""
    samples: Annotated[int, Meta(ge=0)] = 0
    """Each evaluation also answers the first so many held-out prompts, greedily, into `samples.jsonl`."""
    scores: tuple[Name | RewardEntry, ...] = ()
    """Functions, named as in `objective.rewards`, that judge a greedy answer to every held-out prompt."""
    max_new_tokens: Count | None = None
    """The most tokens in one of those answers. Default: 64, or 256 with `scores`."""

    def __post_init__(self) -> None:
        if self.max_new_tokens and not (self.samples or self.scores):
            raise InputError("eval.max_new_tokens is only for answers. Set eval.samples or scores, or leave it out.")
        names = [entry.metric_name for entry in self.entries]
        for entry in self.entries:
            if entry.is_model:
                advice = suggest(entry.source, CHECKS)
                raise InputError(f'eval.scores: {entry.source!r} is no built-in and no "file.py:function". {advice}')
            if entry.weight != 1:
                raise InputError(f"eval.scores: each stands alone, so {entry.metric_name} has no weight. Leave it out.")
            if names.count(entry.metric_name) > 1:
                raise InputError(f"eval.scores: two are called {entry.metric_name}. Give each its own name.")
        if self.min_delta and not self.patience:
            raise InputError("eval.min_delta is only for early stopping. Set eval.patience, or leave it out.")
        if self.patience and not self.every:
            raise InputError("eval.patience counts evaluations, and there is only one, at the end. Set eval.every.")
        if (self.path is None) == (self.fraction is None):
            raise InputError("[eval] needs its rows from one of eval.path and eval.fraction. Give exactly one.")

    @property
    def entries(self) -> list[RewardEntry]:
        return [RewardEntry(source=entry) if isinstance(entry, str) else entry for entry in self.scores]

    @property
    def has_baseline(self) -> bool:
        return bool(self.scores) if self.at_start is None else self.at_start

    def functions(self) -> dict[str, str]:
        return {entry.source: "eval.scores" for entry in self.entries if entry.is_function}


class LogConfig(Section, frozen=True, kw_only=True):
    every: Count = 1
    """The steps that one report to the console and the trackers covers. `metrics.jsonl` has every step."""
    trackers: tuple[Name, ...] = ()
    """Any of tensorboard, wandb, mlflow, and your own "file.py:function"."""
    project: Name | None = None
    """The W&B project or MLflow experiment. Default: `WANDB_PROJECT` or `MLFLOW_EXPERIMENT_NAME`, else fstep."""
    names: bool = False
    """Whether the trackers get the names of the run's folder, its sets and its rewards, in place of numbers."""
    peak_memory: bool = False
    """Also log `peak_memory_bytes`."""
    peak_flops: Annotated[float, Meta(ge=1e6, le=1e30)] | None = None
    """One device's peak FLOPs a second, such as 312e12, for `mfu`. Default: known for common GPUs."""

    def __post_init__(self) -> None:
        for name in self.trackers:
            if name not in TRACKERS and ".py" not in name:
                raise InputError(
                    f'log.trackers cannot hold {name!r}. {suggest(name, TRACKERS)} Your own is "file.py:function".'
                )
            if self.trackers.count(name) > 1:
                raise InputError(f"log.trackers has {name} twice. Keep one.")
        if self.project and set(self.trackers) <= {"tensorboard"}:
            raise InputError("log.project is for wandb and mlflow. Add one to log.trackers, or leave it out.")


class CheckpointConfig(Section, frozen=True, kw_only=True):
    every: Count | Literal["epoch"] = 100
    """The steps between checkpoints, or "epoch". A run also saves when it stops or ends."""
    keep: Count = 2
    """How many of the latest to keep."""
    minutes: Minutes | None = None
    """Also save when the last checkpoint is this old."""
    background: bool = True
    """Write from a copy in host memory while training goes on. False needs no room for that copy."""
    lowest: Name | None = None
    """Also keep the checkpoint at which this metric, such as `eval/loss`, was lowest."""
    highest: Name | None = None
    """The same for a metric that should rise, such as `eval/reward`."""

    def __post_init__(self) -> None:
        if self.lowest and self.highest:
            raise InputError("checkpoint.lowest and checkpoint.highest both choose the best checkpoint. Keep one.")

    @property
    def metric(self) -> str | None:
        """The metric that chooses the best checkpoint."""
        return self.lowest or self.highest

    def score(self, metrics: Mapping[str, Any]) -> float:
        """Rank an evaluation by that metric: lower is better, and one without a value is infinite."""
        value = metrics.get(self.metric or "")
        if not isinstance(value, int | float):
            return math.inf
        return -value if self.highest else value

    def best(self, evaluations: Mapping[int, Mapping[str, Any]]) -> int | None:
        """Return the step of the best evaluation, if any has the metric. Of equals, it is the first."""
        score, step = min(((self.score(row), step) for step, row in evaluations.items()), default=(math.inf, 0))
        return step if score < math.inf else None


class ExportConfig(Section, frozen=True, kw_only=True):
    dtype: Literal["auto", "source", "fp32", "bf16", "fp16"] = "auto"
    """source is the base's dtype, and fp32 for an adapter. auto widens that if the export's check asks for it."""
    merge: bool = False
    """With `[lora]`: write the whole model with the adapter added in."""
    shard_size: Annotated[str, Meta(pattern=r"^[1-9]\d*[KMG]B$")] = "5GB"
    """The largest file of a whole model's weights, such as 500MB."""
    rounding: Rounding = "stochastic"
    """How trained weights are rounded to 16 bits. nearest loses an update that is under half a step."""


class ExecutionConfig(Section, frozen=True, kw_only=True):
    microbatch_tokens: Count | None = None
    """The most positions that the model runs at once. Default: from the model and the memory."""
    sampling_gb: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    """The memory, in GB, that sets how many samples are drawn at once. Default: most of what the run leaves free."""
    precision: Precision = "auto"
    """The dtype of matmuls. auto is bf16 on a GPU or a CPU that gains from it, fp16 on an older GPU, and else fp32."""
    matmul: Literal["auto", "torch", "onednn"] = "auto"
    """The library for fp32 matmuls on a CPU. auto is onednn on an AMD processor with AVX-512, and else torch."""
    recompute: bool | Literal["auto"] = "auto"
    """Whether backward computes each layer again, to save memory. auto: if the longest example needs it."""
    chunked: bool | Literal["auto"] = "auto"
    """Whether an example over the budget runs in chunks. auto: if you set the budget, or the longest does not fit."""
    offload: bool = False
    """On a GPU, keep what is not in use in host memory. With it, recompute's auto is true."""
    packed: bool = True
    """False runs the model's own forward, a sequence at a time."""
    device: Annotated[str, Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """auto, cpu, cuda or cuda:N."""
    deterministic: bool = False
    """Use only deterministic kernels. On CUDA, a bit-for-bit resume needs it."""
    exact: bool = False
    """Give the same bits on any number of ranks and threads, sharded or not. It implies `deterministic`."""
    shard: bool = False
    """Split weights, gradients and optimizer state among the data-parallel ranks."""
    shard_group: Count | None = None
    """Shard among so many neighbouring ranks, such as one host's, and replicate across such groups."""
    tensor_parallel: Count = 1
    """The ranks that split each attention and MLP block."""
    context_parallel: Count = 1
    """The ranks that split one microbatch's tokens. Each runs up to `microbatch_tokens` of them at once."""
    expert_parallel: Count = 1
    """The ranks among which each layer's experts are divided. Tokens then travel to their experts."""
    compile: bool = False
    """Compile each layer with `torch.compile`."""

    def __post_init__(self) -> None:
        check_fp8(self.precision, self.compile, self.packed, self.tensor_parallel)
        splits = {"tensor_parallel": self.tensor_parallel > 1, "context_parallel": self.context_parallel > 1}
        check_exact(self.exact, compile=self.compile, sampling_gb=bool(self.sampling_gb), **splits)

    @property
    def splits(self) -> dict[str, Any]:
        """The keys that divide the work among ranks, as a `Mesh` takes them."""
        keys = "shard", "shard_group", "tensor_parallel", "context_parallel", "expert_parallel"
        return {key: getattr(self, key) for key in keys}

    @property
    def fewest_ranks(self) -> int:
        return self.tensor_parallel * math.lcm(self.shard_group or 1, self.context_parallel, self.expert_parallel)


class Config(Section, Generic[Chosen], frozen=True, kw_only=True):
    output: Name
    """The run's folder, or its URL in an object store."""
    seed: Annotated[int, Meta(ge=0, lt=2**62)] = 0
    """For the order of the data, dropout, and new weights."""
    model: ModelConfig
    lora: LoraConfig | None = None
    data: DataConfig
    objective: Chosen
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig | None = None
    log: LogConfig = field(default_factory=LogConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)

    def __post_init__(self) -> None:
        for key, used in (("export.merge", self.export.merge), ("model.quantize", self.model.quantize)):
            if used and self.lora is None:
                raise InputError(f"{key} needs an adapter. Add a [lora] section, or leave it out.")
        if self.lora and not self.export.merge and self.export.shard_size != ExportConfig().shard_size:
            raise InputError("export.shard_size is for a whole model. Set export.merge = true, or leave it out.")
        best = self.checkpoint.metric
        if best and not (self.eval and best.startswith("eval/")):
            raise InputError(f"checkpoint: {best} must be a metric such as eval/loss, of a run with an [eval] section.")
        if self.eval and self.eval.patience and not best:
            raise InputError('eval.patience needs a metric to watch. Set checkpoint.lowest = "eval/loss", or highest.')
        if self.eval:
            self._check_answers(self.eval)
        self.objective.check_batch_size(self.train.batch_size)
        if self.execution.exact and self.objective != self.objective.without_engine():
            raise InputError(
                "execution.exact cannot hold with objective.engine, whose samples depend on how it batches them. "
                "Leave one of them out."
            )
        if self.data.stream:
            self._check_stream()

    def _check_answers(self, config: EvalConfig) -> None:
        if self.objective.head == "reward" and (config.samples or config.scores):
            key = "samples" if config.samples else "scores"
            raise InputError(f"eval.{key}: a reward model writes no text. Leave it out.")
        if config.scores and getattr(self.objective, "has_turns", False):
            raise InputError(
                "eval.scores judges one answer, and this run's evaluation plays whole episodes. Add the function to "
                "objective.rewards with weight = 0, and it is logged as eval/reward/NAME."
            )
        known = [f"eval/score/{entry.metric_name}" for entry in config.entries]
        if (best := self.checkpoint.metric or "").startswith("eval/score/") and best not in known:
            raise InputError(f"checkpoint: {best} is not one of eval.scores. {suggest(best, known)}")

    def _check_stream(self) -> None:
        if not self.train.steps:
            raise InputError("data.stream needs train.steps, since the length of an epoch is not known. Set it.")
        if "epoch" in (self.checkpoint.every, self.eval and self.eval.every):
            raise InputError('every = "epoch" is not for a stream, whose length is not known. Give a number of steps.')
        if self.train.max_steps_per_epoch:
            raise InputError("train.max_steps_per_epoch is not for a stream, which leaves no row out. Remove it.")
        if self.eval and self.eval.fraction:
            raise InputError("eval.fraction needs every row, and data.stream reads them as it goes. Give eval.path.")


RunConfig = Config[ObjectiveConfig]
