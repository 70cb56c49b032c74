"""Scoring a rollout, with functions of TRL's signature and with reward models."""

import asyncio
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

from fstep.core.state import Params
from fstep.data.example import Example, Tokens
from fstep.models.model import Model
from fstep.objectives.config import PolicyOptions, RewardEntry
from fstep.objectives.interface import Preview, Resources
from fstep.objectives.rl.checks import CHECKS
from fstep.objectives.rl.rollout import Rollout, for_each_sequence
from fstep.validation.errors import InputError

Scores = list[float | None]
_GIVEN = ("prompts", "completions", "completion_ids")


@attrs.frozen(eq=False)
class Reward:
    """One of a policy's rewards, with its weight.

    Args:
        source: A `function(prompts, completions, **columns)`, which returns a number for each completion, or None
            where it does not apply; or a reward model with its params.
        weight: Its weight in the sum.
        name: What metrics call it. Default: the function's name.
        options: Further keyword arguments for a function.

    Example:
        >>> def says(completions, word):
        ...     return [float(word in text) for text in completions]
        >>> fstep.objectives.Reward(says, weight=0.5, options={"word": "please"}).weight
        0.5
    """

    source: Callable[..., Any] | tuple[Model, Params]
    weight: float = 1.0
    name: str | None = None
    options: Mapping[str, Any] = attrs.field(factory=dict)

    @property
    def label(self) -> str:
        return self.name or str(getattr(self.source, "__name__", "model"))


def configured(config: PolicyOptions, resources: Resources) -> list[Reward]:
    """The rewards that a config names."""
    return [
        Reward(resources.others[entry.label], entry.weight, entry.name or Path(entry.source).name)
        if entry.is_model
        else _function_reward(entry, resources.functions)
        for entry in config.entries
    ]


def check_rewards(config: PolicyOptions, preview: Preview) -> None:
    columns = {name for example in preview.examples[:1000] for name in example.fields} - {"prompt"}
    for entry in config.entries if preview.examples else ():
        if not entry.is_model:
            _check_columns(_function_reward(entry, preview.functions), columns)


def _function_reward(entry: RewardEntry, functions: Mapping[str, Callable[..., Any]]) -> Reward:
    source = CHECKS.get(entry.source) or functions[entry.source]
    return Reward(source, entry.weight, entry.name or entry.source.rpartition(":")[2], entry.options)


def as_rewards(given: Iterable[Reward | Callable[..., Any]]) -> list[Reward]:
    rewards = [reward if isinstance(reward, Reward) else Reward(reward) for reward in given]
    labels = [reward.label for reward in rewards]
    if not labels or len(set(labels)) < len(labels):
        raise InputError(f"objective.rewards needs one or more rewards, each with its own name, not {labels}.")
    return rewards


def _check_columns(reward: Reward, columns: Iterable[str]) -> None:
    """Refuse a function that needs what neither the rows nor its options give."""
    if isinstance(reward.source, tuple):
        return
    arguments = _accepted(reward.source, dict.fromkeys((*_GIVEN, *columns))) | dict(reward.options)
    try:
        inspect.signature(reward.source).bind(**arguments)
    except TypeError as error:
        raise InputError(
            f"objective.rewards: {reward.label} cannot be called ({error}). It is given prompts, completions, its "
            f"options and the rows' fields: {', '.join(sorted(columns))}."
        ) from None


def score(rewards: Sequence[Reward], model: Model, rollout: Rollout) -> dict[str, Scores]:
    """Each reward as "reward/NAME", and their weighted sum as "reward", which is None only where none applies."""
    examples, ranks = rollout.examples, model.ranks
    ids = [rollout.completion(index) for index in range(len(examples))]
    texts = model.tokenizer.batch_decode(ids, skip_special_tokens=True)
    prompts = [example.fields.get("prompt") for example in examples]
    chats = zip(prompts, texts, strict=True)
    columns: dict[str, list[Any]] = {
        name: [e.fields.get(name) for e in examples] for e in examples for name in e.fields if name != "prompt"
    }
    columns |= {
        "prompts": prompts,
        "completions": [[{"role": "assistant", "content": t}] if isinstance(p, list) else t for p, t in chats],
        "completion_ids": ids,
    }
    parts: dict[str, Scores] = {}
    for reward in rewards:
        if isinstance(reward.source, tuple):
            parts[f"reward/{reward.label}"] = _from_model(*reward.source, prompts, columns["completions"])
            continue
        # One rank sees the whole rollout, so that a function which compares completions does not see the layout.
        try:
            found: Scores | str = _from_function(reward, columns, examples) if ranks.rank == 0 else []
        except InputError as error:
            found = str(error)
        if isinstance(found := ranks.all_gather_json(found)[0], str):
            raise InputError(found)
        parts[f"reward/{reward.label}"] = found
    weighted = [
        [r.weight * v for r, v in zip(rewards, row, strict=True) if v is not None]
        for row in zip(*parts.values(), strict=True)
    ]
    return {"reward": [sum(row) if row else None for row in weighted], **parts}


def _accepted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _awaited(coroutine: Any) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(1) as thread:  # this thread's own loop is busy with us, as in a notebook
        return thread.submit(asyncio.run, coroutine).result()


def _from_function(reward: Reward, columns: dict[str, list[Any]], examples: list[Example]) -> Scores:
    function = reward.source
    assert not isinstance(function, tuple)

    def call(rows: slice) -> Any:
        arguments = _accepted(function, {name: values[rows] for name, values in columns.items()})
        result = function(**arguments | dict(reward.options))
        return _awaited(result) if inspect.iscoroutine(result) else result

    def fault(what: str, row: int | None) -> InputError:
        origins = examples[row].origin if row is not None else f"the window that begins with {examples[0].origin}"
        return InputError(
            f"The reward {reward.label} {what}, on {origins}. Mend it, and run the same command to go on."
        )

    def fails(row: int) -> bool:
        try:
            call(slice(row, row + 1))
        except Exception:
            return True
        return False

    try:
        result = call(slice(None))
    except Exception as error:
        raise fault(f"raised {error!r}", next(filter(fails, range(len(examples))), None)) from error
    if not hasattr(result, "__len__") or len(result) != len(examples):
        returned = f"{len(result)} values" if hasattr(result, "__len__") else repr(result)
        raise fault(f"returned {returned} for {len(examples)} completions", None)
    for row, value in enumerate(result):
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise fault(f"returned {value!r}, not a finite number or None", row)
    return [None if value is None else float(value) for value in result]


def _from_model(model: Model, params: Params, prompts: list[Any], completions: list[Any]) -> Scores:
    """Encoded as its training pairs were. What exceeds its context keeps its end."""
    tokenizer = model.tokenizer
    examples: list[Example] = []
    for prompt, completion in zip(prompts, completions, strict=True):
        if isinstance(prompt, list):
            ids = tokenizer.apply_chat_template(prompt + completion, return_dict=False)
        else:
            ids = [
                *tokenizer.encode(prompt),
                *tokenizer.encode(completion, add_special_tokens=False),
                tokenizer.eos_token_id,
            ]
        ids = ids[-(model.info.context_length or len(ids)) :]
        examples.append(Example((Tokens(ids, [0] * len(ids)),), id=len(examples)))
    return for_each_sequence(model, examples, lambda batch: model(params, batch).scores().unbind())
