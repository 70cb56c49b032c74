"""When a run evaluates."""

from typing import Any

import attrs

from fstep.models.model import Model
from fstep.objectives.interface import Objective
from fstep.run import evaluation
from fstep.run.callbacks.interface import Findings, StepInfo
from fstep.run.config.sections import RunConfig
from fstep.run.inputs import Inputs
from fstep.run.memory import Retry
from fstep.validation.errors import InputError


@attrs.frozen(eq=False)
class Evaluator:
    _config: RunConfig
    _inputs: Inputs
    _model: Model
    _objective: Objective
    _retry: Retry

    def __call__(self, info: StepInfo) -> Findings | None:
        config, rows, last = self._config.eval, self._inputs.held_out, self._inputs.steps
        if not config or rows is None or (info.step != last and info.step % (config.every or last)):
            return None
        model, state, room, stops = self._model, info.state, self._config.objective.room, self._inputs.train.terminators
        # Recomputation cannot help here, so a retry is not to offer it. What it lowers is for this evaluation alone.
        how = attrs.evolve(info.model.execution, recompute=True)
        metrics: dict[str, Any] = {}
        try:
            metrics, how = self._retry(
                lambda: evaluation.evaluate(model, self._objective, state, rows), how, rows, room
            )
            samples, _ = self._retry(
                lambda: evaluation.answers(model, state.params, rows, config, stops), how, rows, room
            )
        except InputError as error:
            if error.only_this_rank and model.ranks.size > 1:
                raise
            return Findings(metrics=metrics, evaluated=bool(metrics), error=error)
        return Findings(metrics=metrics, samples=samples, evaluated=True)
