"""The one loop. Every objective is logged, evaluated, saved and stopped here."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from fstep import checkpoint
from fstep.data.example import Example
from fstep.data.forest import Forest
from fstep.models.model import Model
from fstep.objectives.interface import Objective
from fstep.parallel import Mesh
from fstep.run.config import RunConfig
from fstep.run.console import Progress
from fstep.run.folder import RunFolder
from fstep.run.inputs import Inputs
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

    def run(self, state: TrainState, should_stop: Callable[[TrainState], bool]) -> TrainState:
        """Train to the run's end, or until `should_stop`. The state that is returned has been saved."""
        config, last = self.config, self.inputs.steps
        step = accumulate(self.objective, donate=True)
        stopping = state.step >= last
        with Progress(state.step, last) as progress:
            while not stopping:
                state, row = self._train(step, state)
                if config.eval and (state.step == last or state.step % (config.eval.every or last) == 0):
                    row |= self._evaluate(step, state)
                stopping = state.step == last or should_stop(state)
                saving = stopping or state.step % config.checkpoint.every == 0
                # The row comes first: a resume drops rows beyond its checkpoint, but could not make up a missing one.
                if self.mesh.rank == 0:
                    self.folder.log(row, sync=saving)
                progress.show(row)
                if saving:
                    checkpoint.save(state, self.folder.checkpoint(state.step))
                    if self.mesh.rank == 0:
                        self.folder.prune(config.checkpoint.keep)
        return state

    def _train(self, step: Step[Forest], state: TrainState) -> tuple[TrainState, dict[str, Any]]:
        started = time.perf_counter()
        window, cursor = self.inputs.order.window(state.cursor)
        updates = [self._cut(part) for part in self.objective.prepare(state.params, window, state.key.fold("prepare"))]
        state, metrics = step.several(state, updates, cursor=cursor)
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        seconds = time.perf_counter() - started
        counts = self._counts(window, [batch for batches in updates for batch in batches])
        standard = counts | {"step_seconds": seconds, "tokens_per_second": counts["input_tokens"] / seconds}
        if taken := metrics.keys() & standard.keys():
            raise ValueError(f"The run itself reports {min(taken)!r}. Give your metric another name.")
        return state, metrics | standard

    def _evaluate(self, step: Step[Forest], state: TrainState) -> dict[str, Any]:
        """The whole held-out set is one window."""
        parts = self.objective.prepare(state.params, list(self.inputs.held_out or ()), None)
        metrics = step.evaluate(state, [batch for part in parts for batch in self._cut(part)])
        return {f"eval/{name}": value for name, value in metrics.items()}

    def _cut(self, examples: Sequence[Example]) -> list[Forest]:
        assert self.config.execution.microbatch_tokens is not None
        return self.model.microbatches(examples, self.config.execution.microbatch_tokens)

    def _counts(self, window: Sequence[Example], batches: list[Forest]) -> dict[str, int]:
        counts = {
            "examples": len(window),
            "input_tokens": sum(len(batch.paths) for batch in batches),
            "target_tokens": sum(len(batch.targets) for batch in batches),
            "computed_tokens": sum(len(batch.tokens) for batch in batches),
        }
        corpora, drawn = self.inputs.train.corpora, Counter(example.corpus for example in window)
        return counts | {f"examples/{name}": drawn[name] for name in corpora if len(corpora) > 1}
