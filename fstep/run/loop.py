"""The one loop. Every objective is logged, evaluated, saved and stopped here."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import attrs
import torch

from fstep.core.cursor import Cursor
from fstep.core.reducer import Gradient
from fstep.core.state import TrainState
from fstep.core.step import Step, accumulate
from fstep.data.batch.forest import Forest
from fstep.data.example import Example
from fstep.models.model import Model
from fstep.objectives.interface import Objective
from fstep.parallel import Mesh
from fstep.run import evaluation
from fstep.run.callbacks.logging import Reporter
from fstep.run.callbacks.saving import Saver
from fstep.run.callbacks.stopping import Stop
from fstep.run.config.sections import EvalConfig, RunConfig
from fstep.run.folder import RunFolder
from fstep.run.inputs import Inputs
from fstep.run.memory import Retry
from fstep.run.reports import metrics
from fstep.run.reports.meter import Meter
from fstep.run.reports.tracking import Tracked
from fstep.validation.errors import InputError


@attrs.frozen(eq=False)
class Loop:
    config: RunConfig
    inputs: Inputs
    model: Model
    objective: Objective
    folder: RunFolder
    mesh: Mesh
    retry: Retry

    def run(self, state: TrainState, stop: Stop, trackers: Sequence[Tracked]) -> TrainState:
        """Train to the run's end, or until `stop` is due. The state that is returned has been saved."""
        config, last = self.config, self.inputs.steps
        step = accumulate(self.objective, donate=True)
        meter = Meter(config, self.inputs, self.model, state.params, self.mesh)
        stopping = state.step >= last
        reporter = Reporter(self.folder if self.mesh.rank == 0 else None, trackers, config.log.every, state.step, last)
        with reporter, Saver(config.checkpoint, self.folder, self.mesh) as saver:
            while not stopping:
                window, cursor = self.inputs.order.window(state.cursor)
                with self._keeping(state, saver):
                    state, measured, samples = self._train(step, state, window, cursor, meter)
                if config.eval and (state.step == last or state.step % (config.eval.every or last) == 0):
                    with self._keeping(state, saver, partial(reporter.after_step, measured, samples)):
                        samples = [*samples, *self._evaluate(state, config.eval, measured.row)]
                stopping = stop.due(measured.row, window) or state.step == last
                # The row comes first: a resume drops rows beyond its checkpoint, but could not make up a missing one.
                reporter.after_step(measured, samples)
                saver.after_step(state, measured.row, stopping)
        return state

    def _train(
        self, step: Step[Forest], state: TrainState, window: list[Example], cursor: Cursor, meter: Meter
    ) -> tuple[TrainState, metrics.Measured, Sequence[Any]]:
        started, key, cut = time.perf_counter(), state.key.fold("prepare"), dict[int, list[Forest]]()

        def gradient(state: TrainState, update: Iterable[Example], index: int) -> Gradient:
            def attempt() -> Gradient:
                cut[index] = self.model.microbatches(update)
                return step._gradient(state, cut[index], index)

            return self.retry(attempt, update)

        room = self.config.objective.room
        prepared = self.retry(lambda: evaluation.prepare(self.objective, state.params, window, key), window, room)
        state, own, sums = step._with_sums(state, prepared, cursor, gradient)
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        batches = [batch for update in cut.values() for batch in update if not batch.filler]
        state, standard = meter.read(state, window, batches, time.perf_counter() - started)
        return state, metrics.measured(own, sums, prepared.metrics, standard), prepared.samples

    def _evaluate(self, state: TrainState, config: EvalConfig, row: metrics.MetricsRow) -> list[dict[str, Any]]:
        """Add the held-out metrics to `row`, and give the sample answers."""
        model, rows, stops = self.model, self.inputs.held_out or (), self.inputs.train.terminators
        room = self.config.objective.room
        with self.retry.without_gradients() as retry:
            row.update(retry(lambda: evaluation.evaluate(model, self.objective, state, rows), rows, room))
            return retry(lambda: evaluation.answers(model, state.params, rows, config, stops), rows, room)

    @contextmanager
    def _keeping(self, state: TrainState, saver: Saver, log: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Bad input, to a reward function say, costs no finished step: if `state` is still whole, it is saved."""
        try:
            yield
        except InputError as error:
            if state.step and not state._buffers.donated and not (error._lone and self.mesh.size > 1):
                log()
                saver.save(state)
            raise
