"""What a callback is given after each step, and what it may ask for."""

import inspect
import itertools
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import attrs

from fstep.core.ranks import Ranks
from fstep.core.state import TrainState
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.execution import Execution
from fstep.models.model import Model
from fstep.objectives.interface import Objective
from fstep.run import evaluation, metrics
from fstep.run.config.sections import RunConfig, TrainConfig
from fstep.run.console import ProgressBar, note, show_answers
from fstep.run.diagnosis import PendingUpdate
from fstep.run.folder import RunFolder
from fstep.run.inputs import Inputs
from fstep.run.memory import Retry
from fstep.run.metrics import Measured
from fstep.run.tracking import Status, Tracked
from fstep.user_code import StoppedError


def _flag(value: object) -> bool:
    return bool(value)


@attrs.frozen(kw_only=True)
class Control:
    """What a callback may return. A `stop` or a `save` on any rank holds for all.

    Args:
        stop: Save and stop after this step. Training again goes on from there.
        save: Write a checkpoint of this step.
        metrics: Numbers to add to the step's row, for `metrics.jsonl` and the trackers.

    Example:
        >>> fstep.models.export(*fstep.testing.tiny_model(), "tiny")
        >>> config = {"output": "run", "model": {"name": "tiny"}, "train": {"batch_size": 4}}
        >>> rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(12)]
        >>> result = fstep.train(config, data=rows, callbacks=[lambda info: fstep.Control(stop=info.step == 2)])
        >>> result.state.step, result.finished
        (2, False)
    """

    stop: bool = attrs.field(default=False, converter=_flag)
    save: bool = attrs.field(default=False, converter=_flag)
    metrics: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Findings(Control):
    """What only the built-in callbacks return."""

    samples: Sequence[Mapping[str, Any]] = ()
    evaluated: bool = False
    error: BaseException | None = None
    """The run raises it once the step is logged and saved. Every rank must have one, or none."""


@attrs.frozen(eq=False)
class StepInfo:
    """What a callback is given, after a step and its evaluation, and before it is logged and saved.

    Attributes:
        step: The steps taken so far.
        metrics: The step's row, with the `eval/` metrics if it evaluated.
        state: The state after the step. The next step reuses its tensors, so clone those that you keep.
        model: The model that `state.params` belong to.

    Example:
        >>> fstep.models.export(*fstep.testing.tiny_model(), "tiny")
        >>> config = {"output": "run", "model": {"name": "tiny"}, "train": {"batch_size": 4}}
        >>> rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(12)]
        >>> result = fstep.train(config, data=rows, callbacks=[lambda info: print(info.step, info.metrics["examples"])])
        1 4
        2 4
        3 4
    """

    step: int
    metrics: Mapping[str, Any]
    state: TrainState
    model: Model = attrs.field(repr=False)
    # The rest is for the built-in callbacks.
    measured: Measured = attrs.field(repr=False)
    window: Sequence[Example] = attrs.field(default=(), repr=False)
    samples: Sequence[Mapping[str, Any]] = attrs.field(default=(), repr=False)
    evaluated: bool = attrs.field(default=False, repr=False)
    stop: bool = attrs.field(default=False, repr=False)
    save: bool = attrs.field(default=False, repr=False)
    error: BaseException | None = attrs.field(default=None, repr=False)

    def after(self, control: Control | None) -> "StepInfo":
        """What the next callback is given."""
        if control is None:
            return self
        found = control if isinstance(control, Findings) else Findings()
        return attrs.evolve(
            self,
            metrics={**self.metrics, **control.metrics},
            samples=[*self.samples, *found.samples],
            evaluated=self.evaluated or found.evaluated,
            stop=self.stop or control.stop or found.error is not None,
            save=self.save or control.save,
            error=self.error or found.error,
        )


Callback = Callable[[StepInfo], Control | None]


# When a run evaluates.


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


# Where a step's metrics go: each to `metrics.jsonl`, and `log.every` of them together to the screen and trackers.


class Logger:
    """`folder` is None on every rank but the first. `done` steps were taken before."""

    def __init__(
        self,
        folder: RunFolder | None,
        trackers: Sequence[Tracked],
        bar: ProgressBar | None,
        every: int,
        done: int,
    ) -> None:
        self._folder, self._trackers, self._bar = folder, trackers, bar
        self._every, self._done = every, done
        self.ended = False
        """Whether the run has reached its end, which the trackers are told."""
        self._interval: list[metrics.Measured] = []
        self._added: dict[str, Any] = {}
        """The latest of each metric that a callback gave in this interval."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._report()
        if self._bar:
            self._bar.close()
        status: Status = "failed" if failure else "finished" if self.ended else "stopped"
        for tracker in self._trackers:
            tracker.close(status)

    def __call__(self, info: StepInfo) -> None:
        if info.step == self._done:
            return
        self._done = info.step
        if self._folder:
            self._folder.log("metrics", info.metrics)
        self._interval.append(info.measured)
        self._added |= {name: value for name, value in info.metrics.items() if name not in info.measured.row}
        if self._bar:
            self._bar.tick(info.metrics)
        if info.step % self._every == 0 or any(name.startswith("eval/") for name in info.metrics):
            self._report()
        self._samples(info.samples)

    def add(self, evaluation: Findings) -> None:
        """An evaluation of the state that this command began with."""
        row = {"step": self._done, **evaluation.metrics}
        if self._folder:
            self._folder.amend(row)
        self._show(row)
        self._samples(evaluation.samples)

    def _samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        for sample in samples:
            if self._folder:
                self._folder.log("samples", {"step": self._done, **sample})
        show_answers([sample for sample in samples if sample.get("held_out")])

    def _report(self) -> None:
        if self._interval:
            row, self._interval, self._added = metrics.combined(self._interval) | self._added, [], {}
            self._show(row)

    def _show(self, row: Mapping[str, Any]) -> None:
        if self._bar:
            self._bar.show(row)
        for tracker in self._trackers:
            tracker.log(row)


# Why a run stops before its end. It finishes the step and saves first, and all ranks give the same reason.


# Where ranks have different reasons, the later one counts.
_OUTSIDE = (None, "train.max_minutes", "SIGHUP", "SIGUSR1", "SIGTERM", "SIGINT")
DIVERGED, STOP_AFTER, CALLBACK = "train.max_non_finite", "--stop-after", "a callback"
_NAMED = 3


class Stopper:
    """Made as the run starts, since `train.max_minutes` counts from then."""

    def __init__(self, config: TrainConfig, ranks: Ranks, stop_after: int | None = None) -> None:
        self._config, self._ranks, self._stop_after = config, ranks, stop_after
        self._started = time.monotonic()
        self._heard = 0
        self._non_finite: list[str] = []
        self._faulty: list[Example] = []
        self.reason: str | None = None
        """Why it would stop after the latest step."""
        self.gave_up = False

    def hear(self, signal: str) -> None:
        """Stop after the step under way. It may be called on one rank alone."""
        self._heard = max(self._heard, _OUTSIDE.index(signal))

    @contextmanager
    def giving_up(self) -> Iterator[None]:
        """A signal does not wait for a step in which the user's code hangs. Every rank then leaves the block."""
        try:
            yield
        except StoppedError:
            self.gave_up, self.reason = True, _OUTSIDE[self._ranks.all_reduce_max(self._heard, everyone=True)]

    def look_for_faults(self, update: PendingUpdate) -> None:
        """It costs nothing unless the update is not finite."""
        self._faulty += [update.examples[at] for at in itertools.islice(update.at_fault(), _NAMED + 1)]

    def __call__(self, info: StepInfo) -> Control:
        if (skipped := info.metrics.get("skipped")) is None:
            self._non_finite.clear()
        elif skipped.startswith("non-finite"):
            self._non_finite.append(f"step {info.step}, {skipped}: {_blame(self._faulty, info.window)}")
            note("warning", self._non_finite[-1])
        self._faulty = []
        limit = self._config.max_minutes
        late = limit is not None and time.monotonic() - self._started >= 60 * limit
        outside = _OUTSIDE[self._ranks.all_reduce_max(max(self._heard, int(late)), everyone=True)]
        diverged = len(self._non_finite) >= self._config.max_non_finite
        asked = CALLBACK if info.stop else STOP_AFTER if info.step == self._stop_after else None
        self.reason = DIVERGED if diverged else outside or asked
        return Control(stop=self.reason is not None)

    def explain(self, step: int, steps: int) -> str:
        """Why the run stopped, and how it goes on."""
        place = f"at step {step} of {steps}"
        place += ", without waiting for a reward, a tool or the engine" * self.gave_up
        if self.reason == DIVERGED:
            advice = (
                "These steps changed no weight. Look at their rows, or branch from an earlier checkpoint with a lower "
                "optimizer.lr. The same command goes on with the next rows."
            )
            head = f"{place}, by {DIVERGED}: the last {len(self._non_finite)} step(s) were not finite."
            return "\n".join([head, *self._non_finite, advice])
        if self.reason == STOP_AFTER:
            return f"{place}. Run it again without --stop-after to go on."
        if self.reason == CALLBACK:
            return f"{place}, by {CALLBACK}. Train again to go on, or take these weights with fstep export."
        return f"{place}, by {str(self.reason).replace('SIGINT', 'Ctrl-C')}. Run the same command to go on."


def _blame(faulty: Sequence[Example], window: Sequence[Example]) -> str:
    if not faulty:
        return f"no one row is at fault in {_rows(window)}"
    if not all(example.origin for example in faulty):  # an objective's `prepare` has made them
        return f"at fault is an example that was made from {_rows(window)}"
    return f"at fault is {_rows(faulty[:_NAMED])}" + ", and others" * (len(faulty) > _NAMED)


def _rows(window: Sequence[Example]) -> str:
    """Each file once, with its lines."""
    numbers = defaultdict[tuple[str, str], set[int]](set)
    for example in window:
        *before, after = re.split(r"(\d+)", example.origin)
        numbers["".join(before[:-1]), after].update(map(int, before[-1:]))
    return "; ".join(before + ",".join(map(str, sorted(own))) + after for (before, after), own in numbers.items())


# The user's callbacks. What one of them asks for, on any rank, holds for all.


def listed(callbacks: Iterable[Callback]) -> list[Callback]:
    """Refuse what could only fail after the first step."""
    if not isinstance(callbacks, Iterable):
        raise InputError("callbacks must be a list of functions. For one, pass [callback].")
    found = list(callbacks)
    for callback in found:
        try:
            inspect.signature(callback).bind(None)
            if inspect.iscoroutinefunction(callback):
                raise TypeError("it is async")
        except TypeError as error:
            raise InputError(
                f"callbacks: {_name(callback)} cannot be called with the step's info ({error}). Write it as "
                "function(info), returning None or a fstep.Control."
            ) from None
        except ValueError:  # a built-in, such as print, may have no signature
            continue
    return found


class UserCallbacks:
    """Every rank makes one. Each may have other callbacks, or none."""

    def __init__(self, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        self._callbacks, self._ranks = callbacks, ranks
        self._anywhere = ranks.all_reduce_max(len(callbacks), everyone=True) > 0

    def __call__(self, info: StepInfo) -> Findings | None:
        if not self._anywhere:
            return None
        seen, error = info, None
        try:
            for callback in self._callbacks:
                control = callback(attrs.evolve(seen, metrics=dict(seen.metrics)))
                seen = seen.after(_checked(control, callback, seen))
        except BaseException as raised:  # even sys.exit waits for the save
            error = raised
        added = {name: value for name, value in seen.metrics.items() if name not in info.metrics}
        asked = self._ranks.all_gather_json([seen.stop, seen.save, added, error and f"{error!r:.300}"])
        stops, saves, metrics, errors = zip(*asked, strict=True)
        if error is None and (failed := [(rank, text) for rank, text in enumerate(errors) if text]):
            error = InputError("A callback on rank {} raised {}. The run is saved.".format(*failed[0]))
        first = {name: value for own in reversed(metrics) for name, value in own.items()}
        return Findings(stop=any(stops), save=any(saves), metrics=first, error=error)


def _checked(control: object, callback: Callback, info: StepInfo) -> Control | None:
    if control is None:
        return None
    if not isinstance(control, Control) or not isinstance(control.metrics, Mapping):
        raise InputError(
            f"The callback {_name(callback)} returned {control!r:.60}. Return None, or "
            "fstep.Control(stop=..., save=..., metrics={...})."
        )
    metrics = {}
    for name, value in control.metrics.items():
        where = f"The callback {_name(callback)} reports {name!r}"
        if not isinstance(name, str) or name in info.metrics or name == "skipped":
            raise InputError(f"{where}, which is taken or is not text. Give your metric another name.")
        number = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(number, int | float | None):
            raise InputError(f"{where} as {value!r:.60}. A metric is one number, or None.")
        metrics[name] = None if isinstance(number, float) and not math.isfinite(number) else number
    return attrs.evolve(control, metrics=metrics)


def _name(callback: object) -> str:
    return str(getattr(callback, "__name__", type(callback).__name__))
