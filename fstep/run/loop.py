"""The one loop. Every objective is logged, evaluated, saved and stopped here."""

import time
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from fstep.data.forest import Forest
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.objectives.interface import Objective
from fstep.parallel import Mesh
from fstep.run import evaluation, metrics
from fstep.run.config import RunConfig
from fstep.run.folder import RunFolder
from fstep.run.inputs import Inputs
from fstep.run.meter import Meter
from fstep.run.reporting import Reporter
from fstep.run.saving import Saver
from fstep.run.stopping import Stop
from fstep.run.tracking import Tracked
from fstep.state import TrainState
from fstep.step import Step, accumulate


@attrs.frozen(eq=False)
class Loop:
    config: RunConfig
    inputs: Inputs
    model: Model
    objective: Objective
    folder: RunFolder
    mesh: Mesh

    def run(self, state: TrainState, stop: Stop, trackers: Sequence[Tracked]) -> TrainState:
        """Train to the run's end, or until `stop` is due. The state that is returned has been saved."""
        config, last = self.config, self.inputs.steps
        step = accumulate(self.objective, donate=True)
        meter = Meter(config, self.inputs, self.model, state.params, self.mesh)
        stopping = state.step >= last
        reporter = Reporter(self.folder if self.mesh.rank == 0 else None, trackers, config.log.every, state.step, last)
        with reporter, Saver(config.checkpoint, self.folder, self.mesh) as saver:
            while not stopping:
                window = self.inputs.order.window(state.cursor)[0]
                state, measured, samples = self._train(step, state, saver, meter)
                if config.eval and (state.step == last or state.step % (config.eval.every or last) == 0):
                    held_out, stops = self.inputs.held_out or (), self.inputs.train.terminators
                    measured.row.update(evaluation.evaluate(self.model, self.objective, state, held_out))
                    samples = [*samples, *evaluation.answers(self.model, state.params, held_out, config.eval, stops)]
                stopping = stop.due(measured.row, window) or state.step == last
                # The row comes first: a resume drops rows beyond its checkpoint, but could not make up a missing one.
                reporter.after_step(measured, samples)
                saver.after_step(state, measured.row, stopping)
        return state

    def _train(
        self, step: Step[Forest], state: TrainState, saver: Saver, meter: Meter
    ) -> tuple[TrainState, metrics.Measured, Sequence[Any]]:
        started = time.perf_counter()
        window, cursor = self.inputs.order.window(state.cursor)
        try:
            prepared = evaluation.prepare(self.objective, state.params, window, state.key.fold("prepare"))
        except InputError:  # from a reward function, say. The state is still whole, so no step need be lost.
            if state.step:
                saver.save(state)
            raise
        updates = [self.model.microbatches(examples) for examples in prepared]
        state, own, sums = step._with_sums(state, updates, cursor)
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        seconds = time.perf_counter() - started
        batches = [batch for update in updates for batch in update if not batch.filler]
        state, standard = meter.read(state, window, batches, seconds)
        return state, metrics.measured(own, sums, prepared.metrics, standard), prepared.samples
