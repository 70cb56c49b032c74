"""What each step trains on: its window, and the updates that the objective's `prepare` makes of that.

A thread reads each window ahead. With a lag of k, `prepare` also runs ahead, as a task: before step n trains, that of
step n + k begins, from a copy of the weights. The state keeps those copies and the windows' places, and nothing of the
tasks themselves, so a resume simply begins them again.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple, Self

import attrs

from fstep.core import tasks
from fstep.core.rng import Key
from fstep.core.state import Cursor, Params, Past, TrainState, copy_tree
from fstep.core.update import advance
from fstep.data import buffers, windows
from fstep.data.example import Example
from fstep.data.processor import Processed
from fstep.data.windows import Place, Read, Window
from fstep.errors import InputError
from fstep.models.batcher import Batcher, Shares
from fstep.models.model import Model
from fstep.objectives.interface import Objective, PrepareContext, Updates, sole_update, updates_of
from fstep.parallel.mesh import side_group
from fstep.run.inputs import Inputs

Fitted = Callable[[Callable[[], Updates], Window], Updates]
"""Runs the `prepare` of a window, and again if memory runs out."""
_DRAWN = "drawn"
_LATER_PLACES = "later_places"


class ReadWindow(NamedTuple):
    """A window, with all that can be done for it before its step begins."""

    window: Window
    following: Place
    """Where the next window lies: its cursor and, in a stream, its position."""
    shares: Shares | None = None
    """Its examples, dealt to the ranks and cut into microbatches, if they do not depend on the weights."""
    pixels: Sequence[Processed] = ()
    """Its decoded pictures. While they are held, the model need not decode them again."""


class Supplied(NamedTuple):
    updates: Updates
    window: Window
    """With any rows that `prepare` has drawn."""
    read: ReadWindow
    drawn_to: Place | None
    """The place after those rows."""


class Supply(ExitStack):
    """Supplies the steps from `state` on, in order.

    Args:
        state: The state to begin from.
        inputs: The run's data.
        model: The model.
        objective: Whose `prepare` makes the updates.
        fitted: What runs it.
        budget: Gives the tokens that a microbatch may have by now.
    """

    def __init__(
        self,
        state: TrainState,
        inputs: Inputs,
        model: Model,
        objective: Objective,
        fitted: Fitted,
        budget: Callable[[], int],
    ) -> None:
        super().__init__()
        self._inputs = inputs
        self._model = model
        self._objective = objective
        self._fitted = fitted
        self._budget = budget
        self._places = _places_of(state)
        """Those of the windows that steps have been given, and last that of the first row which none has."""
        self._past = list(state.past)
        self._begun = deque[tasks.Task[Supplied]]()
        self._reads: dict[Cursor, Future[ReadWindow]] = {}

    def __enter__(self) -> Self:
        group = self.enter_context(side_group(self._model.ranks))  # the ranks share the tokenizing of a stream
        self._windows = self.enter_context(self._inputs.windows.reading(group))
        self._thread = self.enter_context(ThreadPoolExecutor(1, "fstep-window"))
        self.tasks = self.enter_context(tasks.Tasks(self._model.ranks.group))
        return self

    def take(self, state: TrainState) -> Supplied:
        """Prepare the updates of the step from `state`, or wait for those that were begun ahead."""
        if self._objective.lag:
            self._run_ahead(state)
            supplied = self.tasks.result(self._begun.popleft())
        else:
            read = self._deal(0, state.step)
            supplied = self._prepare(read, state.params, state.key, PrepareContext(state.step, state.extra))
        if supplied.drawn_to:
            self._places[-1] = supplied.drawn_to
        del self._places[0]
        return supplied

    def moved_on(self, state: TrainState) -> TrainState:
        """End the step that was taken. The state gets all that a resume needs for the steps after it."""
        first, *later = self._places
        self._past = [past for past in self._past if past.step > state.step - self._objective.lag]
        stored = {
            buffers.KEY: first.position,
            _DRAWN: first.drawn,
            _LATER_PLACES: [[list(cursor), position, drawn] for cursor, position, drawn in later],
        }
        progress = {key: value for key, value in state.progress.items() if key not in stored}
        progress |= {key: value for key, value in stored.items() if value}
        return advance(attrs.evolve(state, progress=progress, past=tuple(self._past)), first.cursor)

    def _run_ahead(self, state: TrainState) -> None:
        """Begin the tasks of this step and of the `lag` steps after it, as far as they have not begun."""
        lag = self._objective.lag
        local = state.local()
        self._past.append(Past(state.step, copy_tree(local.params), state.extra))
        end = max(state.step + 1, min(state.step + 1 + lag, self._inputs.steps))
        for step in range(state.step + len(self._begun), state.step + 1 + lag):
            try:
                read = self._deal(step - state.step, step)
            except InputError:
                if self._begun:  # it is raised again for the step that needs these rows
                    return
                raise
            if step >= end:  # it still has its window, so that `draw` gives the same rows if the run is extended
                continue
            past = next(past for past in self._past if past.step >= step - lag)
            key = attrs.evolve(state, step=step).key
            context = PrepareContext(step, past.extra, lag=step - past.step)
            prepare = functools.partial(self._prepare, read, local.joined(past.pieces), key, context)
            self._begun.append(self.tasks.start(prepare))

    def _prepare(self, read: ReadWindow, params: Params, key: Key, context: PrepareContext) -> Supplied:
        drawn: list[tuple[Window, Place]] = []

        def draw(count: int) -> list[Example]:
            if not isinstance(count, int) or count < 0:
                raise InputError(f"context.draw takes a number of rows, not {count!r}.")
            if not count:
                return []
            tasks.until_due()  # so that timing does not decide which step gets which rows
            drawn.append(self._draw(drawn[-1][1] if drawn else self._places[-1], count, context.step))
            return list(drawn[-1][0])

        def attempt() -> Updates:
            drawn.clear()
            drawing = attrs.evolve(context, draw=draw)
            return updates_of(self._objective, params, read.window, key.fold("prepare"), drawing)

        updates = self._fitted(attempt, read.window)
        window = Window.joined([read.window, *(part for part, _ in drawn)])
        return Supplied(updates, window, read, drawn[-1][1] if drawn else None)

    def _deal(self, index: int, step: int) -> ReadWindow:
        """Read the window of `step`, which is `index` steps from now."""
        place = self._places[index]
        reads: list[ReadWindow] = []

        def read() -> None:
            if place.drawn:
                reads.append(ReadWindow(*self._draw(place, self._inputs.batch_size, step)))
            else:
                reads.append(self._window_at(place, step))

        if index:  # a fault that lies ahead is put off, so all ranks must know of it
            self._model.ranks.group.from_each_rank(read)
        else:
            read()
        if index + 1 == len(self._places):
            self._places.append(reads[0].following)
        return reads[0]

    def _draw(self, place: Place, count: int, step: int) -> tuple[Window, Place]:
        return windows.draw(lambda at: self._window_at(at, step)[:2], place, count)

    def _window_at(self, place: Place, step: int) -> ReadWindow:
        """Take the window that the thread has read, and set the thread to read the one after it."""
        self._reads = {cursor: read for cursor, read in self._reads.items() if cursor >= place.cursor}
        read = self._reading(place).result() if self._reads else self._read(place, self._budget())
        if step + 1 < self._inputs.steps:
            self._reading(read.following)
        return read

    def _reading(self, place: Place) -> Future[ReadWindow]:
        if place.cursor not in self._reads:
            self._reads[place.cursor] = self._thread.submit(self._read, place, self._budget())
        return self._reads[place.cursor]

    def _read(self, place: Place, budget: int) -> ReadWindow:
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


def read_window(
    read: Read, place: Place, batcher: Batcher, budget: int, objective: Objective | None = None
) -> ReadWindow:
    """Read the window at `place`, and pack this rank's share of it on the CPU."""
    window, following = read(place)
    examples = sole_update(objective, window) if objective else window
    if examples is None:
        list(window)  # `prepare` will read all of it
        return ReadWindow(window, following)
    shares = batcher(examples, budget)
    shares.build(shares.ranks.data_rank)
    return ReadWindow(window, following, shares)


def _places_of(state: TrainState) -> list[Place]:
    first = Place(state.cursor, state.progress.get(buffers.KEY), state.progress.get(_DRAWN, 0))
    return [first, *(Place(Cursor(*cursor), *rest) for cursor, *rest in state.progress.get(_LATER_PLACES, ()))]
