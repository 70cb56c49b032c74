"""The keywords that the on-policy pieces take from Python, and how they become a config."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from torch import Tensor

from fstep import settings, user_code
from fstep.core.state import Params
from fstep.errors import InputError, suggest
from fstep.objectives.config import PolicyOptions

Functions = Mapping[str, Callable[..., Any]]
Options = TypeVar("Options", bound=PolicyOptions)


class ActorKeywords(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    stop: Sequence[str]
    tools: Sequence[str | Callable[..., Any]]
    environment: str | Callable[..., Any] | None
    agent: str | Callable[..., Any] | None
    max_turns: int | None
    max_result_tokens: int | None
    tool_timeout: float
    tool_concurrency: int
    engine: str | None
    engine_folder: str | None
    engine_timeout: float


class LossKeywords(TypedDict, total=False):
    loss: str | Callable[..., Tensor]
    clip_low: float
    clip_high: float | None
    entropy_weight: float


class PolicyKeywords(ActorKeywords, LossKeywords, total=False):
    epochs: int
    minibatches: int
    lag: int
    reward_timeout: float
    engine_ratio_cap: float


def refuse_others(options: Mapping[str, Any], keywords: type, piece: str) -> None:
    """Refuse a key of `[objective]` that belongs to another piece."""
    if unknown := options.keys() - keywords.__annotations__.keys():
        raise InputError(f"{piece} takes no {min(unknown)}. {suggest(min(unknown), keywords.__annotations__)}")


def configure(options: Mapping[str, Any], kind: type[Options], reference: Params | None) -> tuple[Options, Functions]:
    """Turn keywords into a config, which names its functions, and the functions by name."""
    functions: dict[str, Callable[..., Any]] = {}

    def named(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [named(item) for item in value]
        if not callable(value):
            return value
        name = f"{user_code.name_of(value)} {len(functions)}"
        functions[name] = value
        return name

    config = settings.convert({key: named(value) for key, value in options.items()}, kind, "objective.").with_defaults()
    in_files = {name: key for name, key in config.functions().items() if name not in functions}
    functions |= user_code.load_functions(in_files)
    if (reference is not None) != config.keeps_reference:
        raise InputError(f"{config.kind} takes a reference exactly where beta is above 0.")
    return config, functions
