"""The options of GRPO and PPO, from a config or from Python, and what can be refused before any weights load."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from msgspec.structs import asdict
from torch import Tensor

from fstep import settings, user_code
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.vllm import Server
from fstep.objectives.config import POLICY_LOSSES, PolicyOptions
from fstep.objectives.interface import Preview, Resources
from fstep.objectives.rl import losses, rewards, rollout
from fstep.objectives.rl.episodes import ToolTemplate
from fstep.objectives.rl.tools import Toolbox

Options = TypeVar("Options", bound=PolicyOptions)
Functions = Mapping[str, Callable[..., Any]]


class PolicyKeywords(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    stop: Sequence[str]
    loss: str | Callable[..., Tensor]
    clip_low: float
    clip_high: float | None
    epochs: int
    minibatches: int
    reward_timeout: float
    tools: Sequence[str | Callable[..., Any]]
    environment: str | Callable[..., Any] | None
    max_turns: int | None
    max_result_tokens: int | None
    tool_timeout: float
    tool_concurrency: int
    engine: str | None
    engine_folder: str | None
    engine_timeout: float
    engine_ratio_cap: float


def configure(options: Mapping[str, Any], kind: type[Options]) -> tuple[Options, Functions]:
    """The options with a name in place of each function, as a config has them, and the functions by those names."""
    functions: dict[str, Callable[..., Any]] = {}

    def named(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [named(item) for item in value]
        if not callable(value):
            return value
        functions[name := f"{user_code.name_of(value)} {len(functions)}"] = value
        return name

    config = settings.convert({key: named(value) for key, value in options.items()}, kind, "objective.").with_defaults()
    files = {name: key for name, key in config.functions().items() if name not in functions}
    return config, functions | user_code.load_functions(files)


def keywords(config: PolicyOptions, resources: Resources) -> dict[str, Any]:
    """The inverse: what a run passes to `grpo` or `ppo`."""
    functions, options = resources.functions, asdict(config)
    return options | {
        "rewards": rewards.configured(config, resources),
        "data": resources.data_config,
        "tools": [functions[name] for name in config.tools],
        "environment": config.environment and functions[config.environment],
        "loss": functions.get(config.loss, config.loss),
    }


def check_options(config: PolicyOptions, preview: Preview) -> None:
    examples, toolbox = preview.examples[:1000], toolbox_of(config, preview.functions)
    columns = {name for example in examples for name in example.fields}
    if not config.entries and not (toolbox and toolbox.reward_name):
        raise InputError("objective.rewards is required, unless the environment has a get_reward method. Add it.")
    if config.loss not in POLICY_LOSSES:
        losses.check_own(preview.functions[config.loss])
    if config.engine:
        longest = max((len(example.sequences[0]) for example in examples), default=1)
        Server(config.engine, config.engine_timeout).check(preview.tokenizer, longest + config.max_new_tokens)
    if examples:
        rewards.check_columns(config, preview.functions, columns - {"prompt"})
    if toolbox and examples:
        check_chats(examples)
        toolbox.check_columns(columns)
    elif toolbox:
        ToolTemplate(preview.tokenizer, toolbox.definitions, rollout.NO_DATA)


def toolbox_of(config: PolicyOptions, functions: Functions) -> Toolbox | None:
    environment = functions[config.environment] if config.environment else None
    return Toolbox([functions[name] for name in config.tools], environment) if config.tools or environment else None


def check_chats(examples: Iterable[Example]) -> None:
    if plain := next((e for e in examples if not isinstance(e.fields.get("prompt"), list)), None):
        raise InputError(
            f"Tools need a conversation, and the prompt of {plain.origin} is plain text. Set data.chat = true."
        )
