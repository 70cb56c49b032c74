"""The training loop of every objective: the next window, its gradient, the update, and then the callbacks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import attrs
import torch

from fstep.core.reducer import Gradient
from fstep.core.state import Params, TrainState
from fstep.core.step import accumulate, summary
from fstep.core.sums import Context
from fstep.core.update import update
from fstep.data.batch import Forest
from fstep.data.example import Example
from fstep.data.windows import Window
from fstep.models.batcher import Microbatches, Shares
from fstep.models.model import Model
from fstep.objectives.interface import Objective, Updates, with_extra_of
from fstep.run import metrics
from fstep.run.callbacks import Callback, StepInfo
from fstep.run.console import note
from fstep.run.diagnosis import PendingUpdate
from fstep.run.inputs import Inputs
from fstep.run.memory import Retry
from fstep.run.supply import Supply

Watch = Callable[[PendingUpdate], None]
"""Sees each update before it is applied."""


class Loop(ExitStack):
    """Trains `state`, step by step. Within its context, what the next steps need is prepared ahead.

    Args:
        state: The state to begin from. Each step takes over its tensors, and replaces it.
        inputs: The run's data.
        model: The model, with the plan's settings.
        objective: What to train.
        retry: Runs work again, in smaller parts, if memory runs out.
        meter: Measures tokens, time and memory.
        room: The tokens that the objective may sample for an example.
    """

    def __init__(
        self,
        state: TrainState,
        inputs: Inputs,
        model: Model,
        objective: Objective,
        retry: Retry,
        meter: metrics.Meter,
        room: int,
    ) -> None:
        super().__init__()
        self.state = state
        self._model = model
        self._objective = objective
        self._step = accumulate(self._loss, measure=objective.measure) if objective.lag else accumulate(objective)
        self._retry = retry
        self._meter = meter
        self._room = room
        self._execution = model.execution  # a retry may lower it
        self._said_idle = False
        self._supply = Supply(state, inputs, model, objective, self._fitted, lambda: self._execution.microbatch_tokens)

    def __enter__(self) -> Self:
        self.enter_context(self._supply)
        return self

    def steps(
        self, callbacks: Sequence[Callback], watch: Watch, guard: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[StepInfo]:
        """Take steps until a callback asks to stop, and yield each once the callbacks have seen it.

        Each step runs inside `guard()`, which saves the last state if it fails.
        """
        while True:
            with guard():
                info = self.step(watch)
            for callback in callbacks:
                info = info.after(callback(info))
            if info.error:
                raise info.error
            yield info
            if info.stop:
                return

    def step(self, watch: Watch | None = None) -> StepInfo:
        """Train on the next window."""
        started = time.perf_counter()

        # For most objectives the window is the one update. GRPO and PPO sample here, and may make several.
        updates, window, read, _ = self._supply.take(self.state)
        state = with_extra_of(updates, self.state, self._objective.lag)
        gradients: list[Gradient] = []
        forests: list[Forest] = []
        for index, examples in enumerate(list(updates) or [[]]):  # with no update, the step is logged as skipped
            gradient, shares = self._gradient(state, examples, index, read.shares)
            if watch and isinstance(examples, Sequence) and examples:
                self._show(watch, PendingUpdate(self._model, self._objective, state, index, examples, gradient))
            state = update(state, gradient, donate=True, overwrite_grads=True)
            gradient = attrs.evolve(gradient, grads={})  # frees them before the next update's are computed
            gradients.append(gradient)
            if examples and shares.idle and not self._said_idle:
                self._said_idle = True
                _say_idle(shares)
            forests += shares.build(shares.ranks.data_rank)

        row, sums = summary(self.state, gradients)
        state = self._supply.moved_on(state)
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        state, standard = self._meter.read(state, window, updates.updates, forests, time.perf_counter() - started)
        measured = metrics.measured(row, sums, updates.metrics, standard)
        self.state = state
        model = attrs.evolve(self._model, execution=self._execution)
        return StepInfo(state.step, measured.row, state, model, measured, window, updates.samples)

    def _fitted(self, prepare: Callable[[], Updates], window: Window) -> Updates:
        before = self._execution
        updates, execution = self._retry(prepare, before, window, self._room)
        if execution != before:  # meanwhile, another step's retry may have lowered it
            self._execution = execution
        return updates

    def _loss(self, params: Params, batch: Forest, context: Context) -> Any:
        """The objective's loss. The rollouts under way go on first, so that none waits for a whole update."""
        self._supply.tasks.advance()
        return self._objective(params, batch, context)

    def _gradient(
        self, state: TrainState, examples: Iterable[Example], index: int, packed: Shares | None
    ) -> tuple[Gradient, Shares]:
        """Cut the examples into microbatches, unless they are `packed` already, and run the reducer on them."""

        def attempt() -> tuple[Gradient, Shares]:
            budget = self._model.execution.microbatch_tokens  # within a retry, the model has the lowered one
            shares = packed if packed and packed.budget == budget else self._model.batcher(examples, budget)
            return self._step.gradient_of_update(state, Microbatches(shares), index), shares

        result, self._execution = self._retry(attempt, self._execution, examples)
        return result

    def _show(self, watch: Watch, pending: PendingUpdate) -> None:
        self._retry(lambda: watch(pending), self._execution, pending.examples)


def _say_idle(shares: Shares) -> None:
    budget = shares.busy_budget()
    remedy = f"execution.microbatch_tokens={budget}" if budget else "a larger train.batch_size"
    note(
        "note",
        f"{shares.idle} of {shares.ranks.data_size} ranks are idle in this step, since an exact run deals whole "
        f"microbatches. A new run would use them all with {remedy}, and would have other bits.",
    )
