"""The one loop. Every objective is logged, evaluated, saved and stopped here."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from fstep.data.example import Example
from fstep.data.forest import Forest
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.objectives.interface import Objective, Updates
from fstep.parallel import Mesh
from fstep.rng import Key
from fstep.run.config import RunConfig
from fstep.run.console import Progress
from fstep.run.folder import RunFolder
from fstep.run.inputs import Inputs
from fstep.run.saving import Saver
from fstep.run.stopping import Stop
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

    def run(self, state: TrainState, stop: Stop) -> TrainState:
        """Train to the run's end, or until `stop` is due. The state that is returned has been saved."""
        config, last = self.config, self.inputs.steps
        step = accumulate(self.objective, donate=True)
        stopping = state.step >= last
        with Progress(state.step, last) as progress, Saver(config.checkpoint, self.folder, self.mesh) as saver:
            while not stopping:
                window = self.inputs.order.window(state.cursor)[0]
                state, row, samples = self._train(step, state, saver)
                if config.eval and (state.step == last or state.step % (config.eval.every or last) == 0):
                    row |= self._evaluate(step, state)
                stopping = stop.due(row, window) or state.step == last
                # The row comes first: a resume drops rows beyond its checkpoint, but could not make up a missing one.
                if self.mesh.rank == 0:
                    self.folder.log("metrics", row)
                    for sample in samples:
                        self.folder.log("samples", {"step": state.step, **sample})
                progress.show(row)
                saver.after_step(state, row, stopping)
        return state

    def _train(
        self, step: Step[Forest], state: TrainState, saver: Saver
    ) -> tuple[TrainState, dict[str, Any], Sequence[Any]]:
        started = time.perf_counter()
        window, cursor = self.inputs.order.window(state.cursor)
        try:
            prepared = self._prepare(state, window, state.key.fold("prepare"))
        except InputError:  # from a reward function, say. The state is still whole, so no step need be lost.
            if state.step:
                saver.save(state)
            raise
        updates = [self.model.microbatches(examples) for examples in prepared]
        state, metrics = step.several(state, updates, cursor=cursor)
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        seconds = time.perf_counter() - started
        counts = self._counts(window, [batch for batches in updates for batch in batches if not batch.filler])
        standard = counts | {"step_seconds": seconds, "tokens_per_second": counts["input_tokens"] / seconds}
        if taken := metrics.keys() & standard.keys():
            raise ValueError(f"The run itself reports {min(taken)!r}. Give your metric another name.")
        return state, {**metrics, **prepared.metrics, **standard}, prepared.samples

    def _evaluate(self, step: Step[Forest], state: TrainState) -> dict[str, Any]:
        """The whole held-out set is one window. An objective that prepares no update from it has no loss."""
        prepared = self._prepare(state, list(self.inputs.held_out or ()), None)
        batches = [batch for examples in prepared for batch in self.model.microbatches(examples)]
        metrics = {**(step.evaluate(state, batches) if batches else {}), **prepared.metrics}
        return {f"eval/{name}": value for name, value in metrics.items()}

    def _prepare(self, state: TrainState, window: list[Example], key: Key | None) -> Updates:
        prepared = self.objective.prepare(state.params, window, key)
        return prepared if isinstance(prepared, Updates) else Updates(list(prepared))

    def _counts(self, window: Sequence[Example], batches: list[Forest]) -> dict[str, int]:
        # An example that several updates train on counts once.
        examples = {id(example): example for batch in batches for example in batch.examples}.values()
        sequences = [tokens for example in examples for tokens in example.sequences]
        counts = {
            "examples": len(window),
            "input_tokens": sum(map(len, sequences)),
            "target_tokens": sum(len(tokens.targets) for tokens in sequences),
            "computed_tokens": sum(len(batch.tokens) for batch in batches),
        }
        corpora, drawn = self.inputs.train.corpora, Counter(example.corpus for example in window)
        return counts | {f"examples/{name}": drawn[name] for name in corpora if len(corpora) > 1}
