"""All that a run can read and check before any weights load."""

import inspect
from collections.abc import Callable
from typing import Any

import attrs

from fstep import data, functions
from fstep.data.dataset import Dataset
from fstep.errors import InputError
from fstep.models.source import Source, open_source
from fstep.objectives.config import CustomConfig, DistillConfig
from fstep.objectives.distillation import check_token_maps
from fstep.run import origin
from fstep.run.config import RunConfig
from fstep.run.parsing import eval_data


@attrs.frozen(eq=False)
class Inputs:
    source: Source
    teacher: Source | None
    factory: Callable[..., Any] | None
    """The user's objective."""
    train: Dataset
    held_out: Dataset | None
    order: data.Order
    steps: int


def read_inputs(config: RunConfig) -> Inputs:
    source, teacher, factory = origin.open_model(config), None, None
    if isinstance(config.objective, DistillConfig):
        teacher = open_source(config.objective.teacher, "objective.teacher")
        check_token_maps(source.tokenizer, teacher.tokenizer)
    if isinstance(config.objective, CustomConfig):
        factory = _factory(config.objective)

    context = min((model.context_length for model in (source, teacher) if model and model.context_length), default=None)
    train = data.load(config.data, source.tokenizer, kinds=config.objective.kinds, context_length=context)
    held_out = None
    if rows := eval_data(config):
        held_out = data.load(rows, source.tokenizer, kinds=(train.kind,), context_length=context, key="eval.path")
    elif config.eval and config.eval.fraction:
        train, held_out = train.split(config.eval.fraction, config.seed)
    if train.chat_template:
        source.tokenizer.chat_template = train.chat_template  # the export must render as training did

    order = data.Order(
        train,
        config.train.batch_size,
        seed=config.seed,
        shuffle=config.data.shuffle,
        max_steps_per_epoch=config.train.max_steps_per_epoch,
    )
    steps = config.train.steps or (config.train.epochs or 1) * order.steps_per_epoch
    return Inputs(source, teacher, factory, train, held_out, order, steps)


def factory_arguments(factory: Callable[..., Any], config: CustomConfig, reference: object) -> dict[str, Any]:
    """A function that names `reference` gets the starting params."""
    wanted = "reference" in inspect.signature(factory).parameters
    return {**config.options, **({"reference": reference} if wanted else {})}


def _factory(config: CustomConfig) -> Callable[..., Any]:
    factory = functions.load_function(config.kind, "objective.kind")
    try:
        inspect.signature(factory).bind(None, **factory_arguments(factory, config, None))
    except TypeError as error:
        raise InputError(
            f"objective.kind: {config.kind} cannot be called with the model and objective.options ({error}). Write "
            "it as function(model, **options), returning the loss function."
        ) from None
    return factory
