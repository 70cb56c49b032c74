"""One step of any objective: a window, its updates and its metrics. The next window is made ready meanwhile."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple, Self

import attrs
import torch

from fstep.core.reducer import Gradient
from fstep.core.state import Cursor, TrainState
from fstep.core.step import accumulate
from fstep.data import buffers as position
from fstep.data.batch import Forest
from fstep.data.example import Example
from fstep.data.processor import Processed
from fstep.data.windows import Place, Read, Team, Window
from fstep.models.batcher import Batcher, Microbatches, Shares
from fstep.models.model import Model
from fstep.objectives.interface import Objective, sole_update, updates_of
from fstep.parallel.mesh import side_gather
from fstep.run import metrics
from fstep.run.callbacks import StepInfo
from fstep.run.diagnosis import PendingUpdate
from fstep.run.inputs import Inputs
from fstep.run.memory import Retry
from fstep.run.metrics import Meter


class Ready(NamedTuple):
    window: Window
    following: Place
    shares: Shares | None
    """Its forests, where they do not depend on the weights."""
    pixels: Sequence[Processed] = ()
    """Those of its pictures. While they are held, the model need not decode them."""


def place_of(state: TrainState) -> Place:
    """Where the state's next window lies."""
    return Place(state.cursor, (state.extra or {}).get(position.KEY))


def make_ready(read: Read, place: Place, batcher: Batcher, budget: int, objective: Objective | None = None) -> Ready:
    """It needs no device."""
    window, following = read(place)
    if (update := sole_update(objective, window) if objective else window) is None:
        list(window)  # `prepare` will read all of it
        return Ready(window, following, None)
    shares = batcher(update, budget)
    shares.build(shares.ranks.data_rank)
    return Ready(window, following, shares)


class Loop(ExitStack):
    """`room` is the tokens that the objective may sample for an example."""

    def __init__(
        self, inputs: Inputs, model: Model, objective: Objective, retry: Retry, meter: Meter, room: int
    ) -> None:
        super().__init__()
        self._inputs, self._model, self._objective, self._retry = inputs, model, objective, retry
        self._meter, self._room = meter, room
        self._step = accumulate(objective, donate=True)
        self._execution = model.execution
        self._ahead: dict[Cursor, Future[Ready]] = {}

    def __enter__(self) -> Self:
        ranks = self._model.ranks
        team = Team(ranks.rank, ranks.size, self.enter_context(side_gather(ranks)))
        self._windows = self.enter_context(self._inputs.windows.reading(team))
        self._thread = self.enter_context(ThreadPoolExecutor(1, "fstep-window"))
        return self

    def step(self, state: TrainState, watch: Callable[[PendingUpdate], None] | None = None) -> StepInfo:
        """It takes over `state`'s tensors. `watch` sees each update before it is applied."""
        started, key, ran = time.perf_counter(), state.key.fold("prepare"), list[Forest]()
        window, following, ready, _pixels = self._next_window(state)

        def gradient(state: TrainState, update: Iterable[Example], index: int) -> Gradient:
            def attempt() -> tuple[Gradient, Shares]:
                budget = self._model.execution.microbatch_tokens
                shares = ready if ready and ready.budget == budget else self._model.batcher(update, budget)
                return self._step.gradient_of_update(state, Microbatches(shares), index), shares

            (found, shares), self._execution = self._retry(attempt, self._execution, update)
            ran.extend(shares.build(shares.ranks.data_rank))
            if watch and isinstance(update, Sequence) and update:
                seen = PendingUpdate(self._model, self._objective, state, index, update, found)
                self._retry(lambda: watch(seen), self._execution, update)
            return found

        prepared, self._execution = self._retry(
            lambda: updates_of(self._objective, state.params, window, key), self._execution, window, self._room
        )
        state, own, sums = self._step.with_sums(state, prepared, following.cursor, gradient)
        if following.position is not None:
            state = attrs.evolve(state, extra=(state.extra or {}) | {position.KEY: following.position})
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        state, standard = self._meter.read(state, window, prepared.updates, ran, time.perf_counter() - started)
        measured = metrics.measured(own, sums, prepared.metrics, standard)
        model = attrs.evolve(self._model, execution=self._execution)
        return StepInfo(state.step, measured.row, state, model, measured, window, prepared.samples)

    def _next_window(self, state: TrainState) -> Ready:
        budget, ahead = self._execution.microbatch_tokens, self._ahead.pop(state.cursor, None)
        ready = ahead.result() if ahead else self._read(place_of(state), budget)
        if state.step + 1 < self._inputs.steps:
            self._ahead[ready.following.cursor] = self._thread.submit(self._read, ready.following, budget)
        return ready

    def _read(self, place: Place, budget: int) -> Ready:
        ready, ranks = make_ready(self._windows, place, self._model.batcher, budget, self._objective), self._model.ranks
        if (vision := self._model.capabilities.vision) is None:
            return ready
        if ready.shares:
            own = [example for batch in ready.shares.build(ranks.data_rank) for example in batch.examples]
        else:  # the prompts that this rank will sample from
            own = list(ready.window)[ranks.data_rank :: ranks.data_size]
        return ready._replace(pixels=vision.processor.ahead(own))
