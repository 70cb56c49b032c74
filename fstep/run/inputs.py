"""All that a run can read and check before any weights load."""

import inspect
from collections.abc import Callable
from typing import Any

import attrs

from fstep import data
from fstep.data.store.dataset import Dataset
from fstep.models.loading.pretrained import Pretrained, open_pretrained
from fstep.objectives.config import CustomConfig, DistillConfig, reward_entries
from fstep.objectives.methods.distill import check_token_maps
from fstep.objectives.rl import rewards
from fstep.run import origin
from fstep.run.config.parsing import eval_data
from fstep.run.config.sections import RunConfig
from fstep.validation import user_code
from fstep.validation.errors import InputError


@attrs.frozen(eq=False)
class Inputs:
    source: Pretrained
    others: dict[str, Pretrained]
    """The teacher, and each reward model under "reward NAME"."""
    factory: Callable[..., Any] | None
    """The user's objective."""
    train: Dataset
    held_out: Dataset | None
    order: data.Order
    steps: int


def read_inputs(config: RunConfig, key: str = "data.path") -> Inputs:
    """`key` is what messages call `config.data.path`."""
    source, chosen = origin.open_model(config), config.objective
    factory = _factory(chosen) if isinstance(chosen, CustomConfig) else None
    entries = reward_entries(chosen)
    checks = [rewards.function_reward(entry) for entry in entries if not entry.is_model]
    others = {
        f"reward {entry.source}": _reward_model(entry.source, source.trust) for entry in entries if entry.is_model
    }
    if isinstance(chosen, DistillConfig):
        others["teacher"] = open_pretrained(chosen.teacher, "objective.teacher", trust=source.trust)
        check_token_maps(source.tokenizer, others["teacher"].tokenizer)

    context = _context([source, others.get("teacher", source)], chosen.room, config.data.max_length)
    train = data.load(config.data, source.tokenizer, kinds=config.objective.kinds, context_length=context, key=key)
    held_out = None
    if rows := eval_data(config):
        held_out = data.load(rows, source.tokenizer, kinds=(train.kind,), context_length=context, key="eval.path")
    elif config.eval and config.eval.fraction:
        train, held_out = train.split(config.eval.fraction, config.seed)
    for check in checks:
        rewards.check_columns(check, {name for example in train[:1000] for name in example.fields} - {"prompt"})

    order = data.Order(
        train,
        config.train.batch_size,
        seed=config.seed,
        shuffle=config.data.shuffle,
        max_steps_per_epoch=config.train.max_steps_per_epoch,
    )
    steps = config.train.steps or (config.train.epochs or 1) * order.steps_per_epoch
    return Inputs(source, others, factory, train, held_out, order, steps)


def factory_arguments(factory: Callable[..., Any], config: CustomConfig, reference: object) -> dict[str, Any]:
    """A function that names `reference` gets the starting params."""
    wanted = "reference" in inspect.signature(factory).parameters
    return {**config.options, **({"reference": reference} if wanted else {})}


def _context(models: list[Pretrained], room: int, max_length: int | None) -> int | None:
    """The most tokens that a row may have."""
    context = min((model.context_length for model in models if model.context_length), default=None)
    if context and room and room + (max_length or 2) > context:
        raise InputError(
            f"objective.max_new_tokens is {room:,}, which leaves no room for prompts of {max_length or 2:,} tokens "
            f"in a context of {context:,}. Lower it{', or data.max_length' if max_length else ''}."
        )
    return context and context - room


def _reward_model(name: str, trust: bool) -> Pretrained:
    source = open_pretrained(name, "objective.rewards", trust=trust)
    if not source.scores:
        raise InputError(f'objective.rewards: {name} is not a reward model. Train one with objective.kind = "reward".')
    return source


def _factory(config: CustomConfig) -> Callable[..., Any]:
    factory = user_code.load_function(config.kind, "objective.kind")
    try:
        inspect.signature(factory).bind(None, **factory_arguments(factory, config, None))
    except TypeError as error:
        raise InputError(
            f"objective.kind: {config.kind} cannot be called with the model and objective.options ({error}). Write "
            "it as function(model, **options), returning the loss function."
        ) from None
    return factory
