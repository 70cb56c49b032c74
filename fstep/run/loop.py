"""The training loop of every objective: the next window, its gradient, the update, and then the callbacks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Self

import attrs
import torch

from fstep.core.reducer import Gradient
from fstep.core.state import Cursor, TrainState
from fstep.core.step import accumulate, summary
from fstep.core.update import advance, update
from fstep.data import buffers
from fstep.data.batch import Forest
from fstep.data.example import Example
from fstep.data.processor import Processed
from fstep.data.windows import Place, Read, Window
from fstep.models.batcher import Batcher, Microbatches, Shares
from fstep.models.model import Model
from fstep.objectives.interface import Objective, Updates, sole_update, updates_of
from fstep.parallel.mesh import side_group
from fstep.run import metrics
from fstep.run.callbacks import Callback, StepInfo
from fstep.run.console import note
from fstep.run.diagnosis import PendingUpdate
from fstep.run.inputs import Inputs
from fstep.run.memory import Retry

Watch = Callable[[PendingUpdate], None]
"""Sees each update before it is applied."""


class Loop(ExitStack):
    """Trains `state`, step by step. Within its context, a thread reads each window while the step before it runs.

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
        self._inputs = inputs
        self._model = model
        self._objective = objective
        self._step = accumulate(objective)
        self._retry = retry
        self._meter = meter
        self._room = room
        self._execution = model.execution  # a retry may lower it
        self._said_idle = False
        self._ahead: dict[Cursor, Future[ReadWindow]] = {}

    def __enter__(self) -> Self:
        group = self.enter_context(side_group(self._model.ranks))  # the ranks share the tokenizing of a stream
        self._windows = self.enter_context(self._inputs.windows.reading(group))
        self._thread = self.enter_context(ThreadPoolExecutor(1, "fstep-window"))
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
        state = self.state
        read = self._next_window()

        # For most objectives the window is the one update. GRPO and PPO sample here, and may make several.
        updates = self._prepare(read.window)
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
        state = _moved_to(state, read.following)
        if self._model.device.type == "cuda":
            torch.cuda.synchronize(self._model.device)
        state, standard = self._meter.read(state, read.window, updates.updates, forests, time.perf_counter() - started)
        measured = metrics.measured(row, sums, updates.metrics, standard)
        self.state = state
        model = attrs.evolve(self._model, execution=self._execution)
        return StepInfo(state.step, measured.row, state, model, measured, read.window, updates.samples)

    def _next_window(self) -> "ReadWindow":
        """Take the window that the thread has read, and set the thread to read the one after it."""
        state, budget = self.state, self._execution.microbatch_tokens
        ahead = self._ahead.pop(state.cursor, None)
        read = ahead.result() if ahead else self._read(Place(state.cursor, state.progress.get(buffers.KEY)), budget)
        if state.step + 1 < self._inputs.steps:
            self._ahead[read.following.cursor] = self._thread.submit(self._read, read.following, budget)
        return read

    def _prepare(self, window: Window) -> Updates:
        """Have the objective turn the window into the examples of each update."""
        params, key = self.state.params, self.state.key.fold("prepare")
        updates, self._execution = self._retry(
            lambda: updates_of(self._objective, params, window, key), self._execution, window, self._room
        )
        return updates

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

    def _read(self, place: Place, budget: int) -> "ReadWindow":
        """Read a window, and decode this rank's pictures."""
        ranks = self._model.ranks
        read = read_window(self._windows, place, self._model.batcher, budget, self._objective)
        if (vision := self._model.capabilities.vision) is None:
            return read
        if read.shares:
            examples = [example for forest in read.shares.build(ranks.data_rank) for example in forest.examples]
        else:  # the prompts that this rank will sample from
            examples = list(read.window)[ranks.data_rank :: ranks.data_size]
        return read._replace(pixels=vision.processor.ahead(examples))


class ReadWindow(NamedTuple):
    """A window, with all that can be done for it before its step begins."""

    window: Window
    following: Place
    """Where the next window lies: its cursor and, in a stream, its position."""
    shares: Shares | None
    """Its examples, dealt to the ranks and cut into microbatches, if they do not depend on the weights."""
    pixels: Sequence[Processed] = ()
    """Its decoded pictures. While they are held, the model need not decode them again."""


def read_window(
    read: Read, place: Place, batcher: Batcher, budget: int, objective: Objective | None = None
) -> ReadWindow:
    """Read the window at `place`, and pack this rank's share of it on the CPU."""
    window, following = read(place)
    examples = sole_update(objective, window) if objective else window
    if examples is None:
        list(window)  # `prepare` will read all of it
        return ReadWindow(window, following, None)
    shares = batcher(examples, budget)
    shares.build(shares.ranks.data_rank)
    return ReadWindow(window, following, shares)


def _say_idle(shares: Shares) -> None:
    budget = shares.busy_budget()
    remedy = f"execution.microbatch_tokens={budget}" if budget else "a larger train.batch_size"
    note(
        "note",
        f"{shares.idle} of {shares.ranks.data_size} ranks are idle in this step, since an exact run deals whole "
        f"microbatches. A new run would use them all with {remedy}, and would have other bits.",
    )


def _moved_to(state: TrainState, place: Place) -> TrainState:
    """End the step: the state's next window is the one at `place`."""
    if place.position is not None:
        state = attrs.evolve(state, progress={**state.progress, buffers.KEY: place.position})
    return advance(state, place.cursor)
