"""Before the first step, a user's own objective is tried on a few examples, together and one at a time."""

import itertools
import warnings
from collections.abc import Iterable

import attrs
import torch

from fstep.core import totals
from fstep.core.checks.splits import dependence
from fstep.core.ranks import ALONE
from fstep.core.reducer import Turns
from fstep.core.rng import Key
from fstep.core.state import Params, TrainState
from fstep.core.sums import Context, Loss
from fstep.data.example import Example
from fstep.models.model import Model
from fstep.objectives.config import CustomConfig
from fstep.objectives.interface import Objective, updates_of
from fstep.run.config.sections import RunConfig
from fstep.run.reports.notes import note
from fstep.validation.errors import SplitWarning

_EXAMPLES = 4
_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 1e-2, "fp8": 0.2}


def warn(config: RunConfig, model: Model, objective: Objective, state: TrainState, examples: Iterable[Example]) -> None:
    """It takes no gradient and changes nothing. Every rank must call it, and all run the same microbatches."""
    if state.step or not isinstance(config.objective, CustomConfig):
        return
    window = list(itertools.islice(examples, min(_EXAMPLES, config.train.batch_size)))
    try:
        found = _compare(model, objective, state, window)
    except Exception as error:  # a real fault shows in the first step, and a lack of memory here is none
        note("note", f"the objective could not be checked for a dependence on the split: {error!r:.200}")
        return
    if found:
        warnings.warn(
            f"{config.objective.kind}: {found} The result will change with execution.microbatch_tokens and with the "
            "number of ranks. docs/own-objective.md shows how to write a loss that compares examples.",
            SplitWarning,
            stacklevel=1,
        )


def _compare(model: Model, objective: Objective, state: TrainState, window: list[Example]) -> str | None:
    params, context = _with_noisy_heads(model, state.params), Context(state.key, extra=state.extra)
    update = list(next(iter(updates_of(objective, params, window, state.key)), ()))[:_EXAMPLES]
    if len(update) < 2:
        return None

    def sums(groups: list[list[Example]]) -> Loss:
        turns = Turns([model.batch(group) for group in groups], ALONE)
        found = turns.forward(objective, params, turns.measured(objective.measure, params, context))
        return totals.unflatten(found, totals.to_host(totals.flatten(found)))

    # Rounding alone can flip a metric such as an accuracy.
    whole, parts = (attrs.evolve(sums(groups), metrics={}) for groups in ([update], [[e] for e in update]))
    return dependence(whole, parts, [1] * len(update), _TOLERANCES[model.execution.precision])


def _with_noisy_heads(model: Model, params: Params) -> Params:
    """A head of zeros gives every example the same output, which would hide the fault."""
    own = model.own_params(params).items()
    noise = {name: torch.randn(p.shape, generator=Key(0).fold(name).generator()).to(p) for name, p in own}
    return {**params, **{name: params[name] + 0.02 * noise[name] for name in noise}}
