"""The user's own objective: a function that takes the model and returns a loss function."""

import inspect
from collections.abc import Callable
from typing import Any

from fstep.core import checks
from fstep.errors import InputError
from fstep.objectives.config import CustomConfig
from fstep.objectives.interface import Objective, Preview, Resources


def check(config: CustomConfig, preview: Preview) -> None:
    factory = preview.functions[config.kind]
    try:
        inspect.signature(factory).bind(None, **_arguments(factory, config, None))
    except TypeError as error:
        raise InputError(
            f"objective.kind: {config.kind} cannot be called with the model and objective.options ({error}). Write "
            "it as function(model, **options), returning the loss function."
        ) from None


def build(config: CustomConfig, resources: Resources) -> Objective:
    factory = resources.functions[config.kind]
    loss_fn = factory(resources.model, **_arguments(factory, config, resources.start))
    if isinstance(loss_fn, Objective):
        return loss_fn
    if not callable(loss_fn):
        raise InputError(
            f"objective.kind: {config.kind} returned a {type(loss_fn).__name__}. Return the loss function."
        )
    if resources.model_config.router_balance:
        raise InputError(
            f"model.router_balance: {config.kind} must return fstep.objectives.objective(...) to be balanced."
        )
    return Objective(checks.with_context(loss_fn), getattr(loss_fn, "measure", None))


def _arguments(factory: Callable[..., Any], config: CustomConfig, reference: object) -> dict[str, Any]:
    """The function's keyword arguments. One that names `reference` also gets the starting params."""
    if "reference" in inspect.signature(factory).parameters:
        return {**config.options, "reference": reference}
    return config.options
