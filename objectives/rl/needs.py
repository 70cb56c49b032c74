"""What GRPO and PPO need of their functions, rows, reward models and engine. It is checked before any weights load."""

from collections.abc import Iterable, Sequence
from typing import Any

from fstep.chat.template import ToolTemplate
from fstep.data.dataset import Dataset
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models import scratch
from fstep.models.vllm_server import Server
from fstep.objectives.config import PolicyOptions, RewardEntry
from fstep.objectives.interface import Preview
from fstep.objectives.rl import advantages, agent_player, rewards, rollout
from fstep.objectives.rl.agent_runs import Agent
from fstep.objectives.rl.calling import ALWAYS_GIVEN, Caller
from fstep.objectives.rl.checks import CHECKS
from fstep.objectives.rl.losses import TokenLoss
from fstep.objectives.rl.options import Functions
from fstep.objectives.rl.tools import Toolbox, check_chats, toolbox

_ROWS_TRIED = 1000


def check(config: PolicyOptions, preview: Preview) -> None:
    """Refuse the settings, or else the rows if `preview` has any."""
    tools = toolbox(config, preview.functions)
    agent = agent_player.check(preview.functions[config.agent], preview.tokenizer) if config.agent else None
    if preview.examples:
        _check_rows(config, preview, tools or agent)
        return
    own_reward = tools.reward_name if tools else agent.name if agent else None
    check_reward_names([entry.metric_name for entry in config.entries] + list(filter(None, [own_reward])))
    TokenLoss(config, preview.functions)
    rollout.stop_ids(preview.tokenizer, config.stop)
    if tools:
        ToolTemplate(preview.tokenizer, tools.definitions, rollout.NO_DATA, tools.responds)
    if config.engine:
        scratch.parent_folder(config.engine_folder)
        _check_server(config, preview, 1)


def _callers(config: PolicyOptions, functions: Functions) -> dict[str, Caller]:
    """The functions that are given the rows' fields, by what a message calls them."""
    callers = {
        f"objective.rewards: {entry.metric_name}": Caller(rewards.function_of(entry, functions), entry.options)
        for entry in config.entries
        if not entry.is_model
    }
    if advantage := getattr(config, "advantage", None):
        callers["objective.advantage"] = Caller(functions[advantage], given=advantages.GIVEN)
    return callers


def reward_columns(config: PolicyOptions, functions: Functions) -> set[str]:
    """The fields of the rows that the rewards and the advantage cannot be called without."""
    return {name for caller in _callers(config, functions).values() for name in caller.required_columns()}


def _check_columns(config: PolicyOptions, functions: Functions, columns: set[str]) -> None:
    """Refuse a function that needs what neither the rows nor its options give."""
    for name, caller in _callers(config, functions).items():
        has_environments = config.environment and not caller.given
        check_callable(name, caller, columns | {"environments"} if has_environments else columns)


def check_callable(name: str, caller: Caller, columns: set[str]) -> None:
    """Refuse a function that cannot be called with its options, on rows with these fields."""
    if problem := caller.why_not_callable(columns):
        given = ", ".join([*ALWAYS_GIVEN, *caller.given])
        raise InputError(
            f"{name} cannot be called ({problem}). It is given {given}, its options and the rows' fields: "
            f"{', '.join(sorted(columns - {'environments'}))}."
        )
    if caller.function in CHECKS.values():  # a user's function may ask a server, or keep state
        try:
            caller({column: [] for column in (*ALWAYS_GIVEN, *columns)}, step=0)
        except (ValueError, TypeError) as error:
            raise InputError(f"{name} cannot be used: {error}.") from None


def check_reward_names(names: Sequence[str]) -> None:
    """Refuse a run with no reward, or two of one name. `names` has the environment's too."""
    if not names:
        raise InputError("objective.rewards is required, unless the environment has a get_reward method. Add it.")
    rewards.check_names(names)


def _check_rows(config: PolicyOptions, preview: Preview, player: Toolbox | Agent | None) -> None:
    examples = preview.examples
    tried = _spread(examples)
    _check_columns(config, preview.functions, _columns(examples, reward_columns(config, preview.functions)))
    if isinstance(player, Toolbox):
        check_chats(tried)
    if player:
        for fields in dict.fromkeys(frozenset(example.fields) for example in tried):  # it gets only its own row's
            player.check_columns(set(fields))
    for entry in config.entries:
        if entry.is_model:
            _check_reward_model(entry, preview.other_tokenizers[entry.label], tried)
    if config.engine:
        longest = examples.longest if isinstance(examples, Dataset) else max(len(row.sequences[0]) for row in tried)
        _check_server(config, preview, longest)


def _spread(examples: Sequence[Example]) -> list[Example]:
    """Some examples from all over each corpus. Reading them all would hold up every start."""
    tried: list[Example] = []
    start = 0
    for size in examples.sizes if isinstance(examples, Dataset) else [len(examples)]:
        tried += examples[start : start + size : max(1, size // _ROWS_TRIED)]
        start += size
    return tried


def _columns(examples: Iterable[Example], wanted: set[str]) -> set[str]:
    """The rows' fields. It reads on until it has seen all those that are `wanted`, which may be in few rows."""
    columns: set[str] = set()
    for example in examples:
        columns.update(example.fields)
        if wanted <= columns:
            break
    return columns - {"prompt"}


def _check_reward_model(entry: RewardEntry, tokenizer: Any, examples: Iterable[Example]) -> None:
    """Refuse a reward model whose tokenizer cannot write these prompts with an answer."""
    by_roles: dict[object, Example] = {}
    for example in examples:
        prompt = example.fields.get("prompt")
        if not example.sequences[0].media:  # those are written by its processor
            by_roles.setdefault(isinstance(prompt, list) and tuple(message["role"] for message in prompt), example)
    for roles, example in by_roles.items():
        if problem := _why_not_written(tokenizer, example.fields["prompt"] if roles else None):
            raise InputError(
                f"objective.rewards: {entry.source} cannot score the prompt of {example.origin}: {problem}. Give a "
                "reward model that was trained on such prompts, or change them with data.function."
            )


def _why_not_written(tokenizer: Any, messages: list[dict[str, Any]] | None) -> str | None:
    if messages is None:
        return "it is plain text, and the model has no EOS token to end that" if tokenizer.eos_token is None else None
    if not tokenizer.chat_template:
        return "it is a conversation, and the model has no chat template"
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    try:
        tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": "Yes."}], tokenize=False)
    except Exception as error:  # a template is a program, and can fail in any way
        return f"the model's chat template refuses it ({error!s:.200})"
    return None


def _check_server(config: PolicyOptions, preview: Preview, longest_prompt: int) -> None:
    assert config.engine
    server = Server(config.engine, config.engine_timeout)
    server.check(preview.tokenizer, longest_prompt + config.max_new_tokens, config.temperature)
