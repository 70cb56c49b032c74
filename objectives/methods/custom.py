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
    made = factory(resources.model, **_arguments(factory, config, resources.start))
    if isinstance(made, Objective):
        return made
    if not callable(made):
        raise InputError(f"objective.kind: {config.kind} returned a {type(made).__name__}. Return the loss function.")
    if resources.model_config.router_balance:
        raise InputError(
            f"model.router_balance: {config.kind} must return fstep.objectives.objective(...) to be balanced."
        )
    return Objective(checks.with_context(made), getattr(made, "measure", None))


def _arguments(factory: Callable[..., Any], config: CustomConfig, reference: object) -> dict[str, Any]:
    """A function that names `reference` gets the starting params."""
    wanted = "reference" in inspect.signature(factory).parameters
    return {**config.options, **({"reference": reference} if wanted else {})}
