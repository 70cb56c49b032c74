"""When a run evaluates."""

import attrs

from fstep.core.state import TrainState
from fstep.models.execution import Execution
from fstep.models.model import Model
from fstep.objectives.interface import Objective
from fstep.run import evaluation
from fstep.run.callbacks.interface import Findings, StepInfo
from fstep.run.config.sections import RunConfig
from fstep.run.preflight.inputs import Inputs
from fstep.run.recovery.memory import Retry


@attrs.frozen(eq=False)
class Evaluator:
    _config: RunConfig
    _inputs: Inputs
    _model: Model
    _objective: Objective
    _retry: Retry

    def __call__(self, info: StepInfo) -> Findings | None:
        return self.evaluate(info.state, info.model.execution) if self.is_due(info.step) else None

    def is_due(self, step: int) -> bool:
        config, last = self._config.eval, self._inputs.steps
        if not config:
            return False
        return step == last or step % (config.every or last) == 0 if step else config.at_start

    def evaluate(self, state: TrainState, execution: Execution) -> Findings:
        config, rows, model, room = self._config.eval, self._inputs.held_out, self._model, self._config.objective.room
        assert config and rows is not None
        # Recomputation cannot help here, so a retry is not to offer it. What it lowers is for this evaluation alone.
        how, stops = attrs.evolve(execution, recompute=True), self._inputs.train.terminators
        metrics, how = self._retry(lambda: evaluation.evaluate(model, self._objective, state, rows), how, rows, room)
        samples, _ = self._retry(lambda: evaluation.answers(model, state.params, rows, config, stops), how, rows, room)
        return Findings(metrics=metrics, samples=samples, evaluated=True)
