"""The `[model]` and `[lora]` sections of a config. Nothing heavy is imported, so mistakes are reported at once."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, field

from fstep.errors import InputError
from fstep.settings import Name, Section, using_path

Precision = Literal["auto", "fp32", "bf16", "fp16", "fp8"]
HeadKind = Literal["lm", "reward", "value"]
Rounding = Literal["stochastic", "nearest"]
Dtype = Literal["source", "fp32", "bf16", "fp16"]
DEFAULT_RANK = 8
HELD = r"start(?:-[0-9a-f]{8})?"
"""The names of the folders in which a run holds its own copies of models."""


class ModelConfig(Section, frozen=True, kw_only=True):
    name: Name
    """A hub name, or a folder: a model, an adapter, an earlier run, or one of a run's checkpoints."""
    revision: Name | None = None
    """The hub commit, branch or tag. A run resumes on the commit that it began on. Default: main."""
    config: dict[str, Any] = field(default_factory=dict)
    """Overrides of the model's own config, such as `rope_parameters`. The export keeps them."""
    chat_template: Name | None = None
    """A Jinja file, the template's text, or a model whose template to borrow. Default: the model's own."""
    add_tokens: tuple[Name, ...] = ()
    """Tokens to add to the vocabulary. With adapters their rows train, even if they were there already."""
    eos_token: Name | None = None
    """The token that ends a completion. It is added if it is new."""
    freeze: tuple[Name, ...] = ()
    """Shell patterns for the names of weights that do not train."""
    quantize: Literal["nf4"] | None = None
    """Hold the layers' matrices in 4 bits (QLoRA). It needs `[lora]`."""
    dropout: bool | None = None
    """Whether the dropout in the model's own config is on. Default: on for sft, distill and your own, else off."""
    router_balance: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """The weight of a mixture of experts' balancing term. Default: the model's `router_aux_loss_coef`."""
    pictures: bool | None = None
    """Whether to load the towers, which pictures need. Default: if the rows have any."""
    processor: dict[str, Any] = field(default_factory=dict)
    """Options of the model's processor, such as `{ size = { longest_edge = 512 } }`. The export keeps them."""
    train_vision: Literal["projector", "all"] | None = None
    """Also train the projector, or all that pictures pass through. Default: those are frozen."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model, its teacher and its reward models. Read that code first."""


class LoraConfig(Section, frozen=True, kw_only=True):
    """An adapter's settings, which are described under each field.

    What is left out takes its default or, where the model is already an adapter, that adapter's setting.

    Example:
        >>> model, params = fstep.testing.tiny_model(lora=fstep.models.LoraConfig(rank=2, targets=("q_proj",)))
        >>> [tuple(param.shape) for param in params.values()]
        [(2, 32), (32, 2), (2, 32), (32, 2)]
    """

    rank: Annotated[int, Meta(ge=1)] | None = None
    """Default: 8."""
    alpha: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """On the adapters' inputs."""
    targets: Annotated[tuple[Name, ...], Meta(min_length=1)] | None = None
    """The ends of names, such as `q_proj` or `experts`. Default: all linear layers and experts but head and routers."""
    train: tuple[Name, ...] | None = None
    """Modules that train in full beside the adapters, such as `norm` or `lm_head`."""
    dora: bool | None = None
    """Learn each row's magnitude apart from its direction (DoRA). Default: false."""
    rslora: bool | None = None
    """Scale the update by alpha / sqrt(rank), so that high ranks learn as fast (rsLoRA). Default: false."""


class ResolvedAdapter(NamedTuple):
    """What a new adapter took for all that its config leaves open."""

    lora: LoraConfig
    token_rows: dict[str, int]
    """How many rows of each table train beside it, by the last part of the table's name."""


def check_revision(name: str, revision: str | None) -> None:
    if revision and Path(name).expanduser().is_dir():
        raise InputError(f"model.revision is for a model on the hub, and {name} is a folder. Set model.revision=null.")


def check_name(name: str, key: str) -> None:
    """Refuse what can only be a missing folder, without asking the hub."""
    with using_path(name, key):
        path = Path(name).expanduser()
        if path.is_file():
            raise InputError(f"{key}: {name} is a file. Give the folder that holds the model's config.json.")
        hub_like = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not Path(path.parts[0]).is_dir()
        may_exist = path.is_dir() or hub_like
    if not may_exist:
        raise InputError(f"{key}: there is no folder {name}. Give a model's folder, or a hub name such as owner/model.")


def check_exact(exact: bool, **is_set: bool) -> None:
    """Refuse those of these keys of `[execution]` that are set, if the run is to be exact."""
    reasons = {
        "tensor_parallel": "which adds a matmul's parts over the ranks",
        "context_parallel": "which adds a microbatch's gradient over the ranks",
        "compile": "whose kernels depend on the lengths that they met first",
        "sampling_gb": "since an exact run cuts its samples by execution.microbatch_tokens",
    }
    for key, reason in reasons.items():
        if exact and is_set.get(key):
            raise InputError(f"execution.exact cannot hold with execution.{key}, {reason}. Leave one of them out.")


def check_fp8(precision: Precision, compile: bool, packed: bool, tensor_parallel: int) -> None:
    """Refuse settings that would bypass fstep's linear maps, or make a token's FP8 scale depend on the layout."""
    conflicts = {"compile = true": compile, "packed = false": not packed, "tensor_parallel": tensor_parallel > 1}
    if precision == "fp8" and (keys := [key for key, is_set in conflicts.items() if is_set]):
        raise InputError(f'execution.precision: fp8 does not work with {keys[0]}. Leave that out, or use "bf16".')
