"""What happens after each step: a callback is given a `StepInfo`, and may answer with a `Control`.

The built-in callbacks follow in the order that they are called: evaluation, the user's own, stopping and logging.
"""

import inspect
import itertools
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import attrs

from fstep.core.ranks import Ranks
from fstep.core.read_only import ReadOnlyDict
from fstep.core.state import TrainState
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.execution import Execution
from fstep.models.model import Model
from fstep.objectives.interface import Objective
from fstep.run import evaluation
from fstep.run.config.sections import RunConfig, TrainConfig
from fstep.run.console import ProgressBar, note, show_answers
from fstep.run.diagnosis import PendingUpdate
from fstep.run.folder import RunFolder
from fstep.run.inputs import Inputs
from fstep.run.memory import Retry
from fstep.run.metrics import Measured, combined
from fstep.run.tracking import Status, Tracked
from fstep.waiting import StoppedError

DIVERGED = "train.max_non_finite"
STOP_AFTER = "--stop-after"
CALLBACK = "a callback"
_OUTSIDE_REASONS = (None, "train.max_minutes", "SIGHUP", "SIGUSR1", "SIGTERM", "SIGINT")
"""The other reasons to stop. Where ranks have different ones, the later in this list counts."""
_MOST_BLAMED = 3  # the examples that a non-finite step names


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
    """A `Control` with more, which only the built-in callbacks return."""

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
        state: The state after the step. The next step takes it over, but leaves you the tensors that you keep.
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
        """Add what a callback returned, for the next one to see."""
        if control is None:
            return self
        findings = control if isinstance(control, Findings) else Findings()
        return attrs.evolve(
            self,
            metrics={**self.metrics, **control.metrics},
            samples=[*self.samples, *findings.samples],
            evaluated=self.evaluated or findings.evaluated,
            stop=self.stop or control.stop or findings.error is not None,
            save=self.save or control.save,
            error=self.error or findings.error,
        )


Callback = Callable[[StepInfo], Control | None]


@attrs.frozen(eq=False)
class Evaluator:
    """Evaluates on the held-out rows, every `eval.every` steps and after the last."""

    _config: RunConfig
    _inputs: Inputs
    _model: Model
    _objective: Objective
    _retry: Retry

    def __call__(self, info: StepInfo) -> Findings | None:
        return self.evaluate(info.state, info.model.execution) if self.is_due(info.step) else None

    def is_due(self, step: int) -> bool:
        config = self._config.eval
        if not config:
            return False
        if step == 0:
            return config.has_baseline
        return step == self._inputs.steps or step % self._inputs.interval(config.every or self._inputs.steps) == 0

    def evaluate(self, state: TrainState, execution: Execution) -> Findings:
        config = self._config.eval
        rows = self._inputs.held_out
        assert config and rows is not None
        measure = partial(evaluation.evaluate, self._model, self._objective, state, rows)
        answer = partial(evaluation.answers, self._model, state.params, rows, config, self._inputs.train.terminators)
        # Recomputation cannot help here, so a retry is not to offer it. What it lowers is for this evaluation alone.
        execution = attrs.evolve(execution, recompute=True)
        metrics, execution = self._retry(measure, execution, rows, self._config.objective.room)
        if exam := self._inputs.exam:
            score = partial(exam.scores, self._model, self._objective, state)
            metrics |= self._retry(score, execution, rows, exam.max_new_tokens)[0]
        samples, _ = self._retry(answer, execution, rows, self._config.objective.room)
        return Findings(metrics=metrics, samples=samples, evaluated=True)


class _ShownMetrics(ReadOnlyDict[str, Any]):
    advice = "info.metrics is read-only. To add a metric, return fstep.Control(metrics={name: value})."


class UserCallbacks:
    """Calls the user's callbacks. Each rank may have other ones, or none, and what one asks for holds for all."""

    def __init__(self, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        self._callbacks = callbacks
        self._ranks = ranks
        self._on_any_rank = ranks.all_reduce_max(len(callbacks), everyone=True) > 0

    def __call__(self, info: StepInfo) -> Findings | None:
        if not self._on_any_rank:
            return None
        seen = info
        error = None
        try:
            for callback in self._callbacks:
                with seen.state.local().lent():
                    control = callback(attrs.evolve(seen, metrics=_ShownMetrics(seen.metrics)))
                seen = seen.after(_checked(control, callback, seen))
        except BaseException as raised:  # even sys.exit waits for the save
            error = raised
        added = {name: value for name, value in seen.metrics.items() if name not in info.metrics}
        by_rank = self._ranks.all_gather_json([seen.stop, seen.save, added, error and f"{error!r:.300}"])
        stops, saves, rows, errors = zip(*by_rank, strict=True)
        for rank, text in enumerate(errors):
            if text and error is None:
                error = InputError(f"A callback on rank {rank} raised {text}. The run is saved.")
        metrics = {name: value for row in reversed(rows) for name, value in row.items()}  # the lowest rank's counts
        return Findings(stop=any(stops), save=any(saves), metrics=metrics, error=error)


def listed(callbacks: Iterable[Callback]) -> list[Callback]:
    """List the user's callbacks, and refuse now what could only fail after the first step."""
    if not isinstance(callbacks, Iterable):
        raise InputError("callbacks must be a list of functions. For one, pass [callback].")
    callbacks = list(callbacks)
    for callback in callbacks:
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
    return callbacks


def _checked(control: object, callback: Callback, info: StepInfo) -> Control | None:
    """Check what a user's callback returned, and make its metrics plain numbers."""
    if control is None:
        return None
    if not isinstance(control, Control) or not isinstance(control.metrics, Mapping):
        advice = "Return None, or fstep.Control(stop=..., save=..., metrics={...})."
        raise InputError(f"The callback {_name(callback)} returned {control!r:.60}. {advice}")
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


class Stopper:
    """Stops a run before its end, once the step is finished and saved. All ranks give the same reason."""

    def __init__(self, config: TrainConfig, ranks: Ranks, stop_after: int | None = None) -> None:
        self._config = config
        self._ranks = ranks
        self._stop_after = stop_after
        self._started = time.monotonic()  # train.max_minutes counts from here, so it is made as the run starts
        self._heard = 0  # an index into _OUTSIDE_REASONS
        self._non_finite: list[str] = []
        self._faulty: list[Example] = []
        self.reason: str | None = None
        """Why it would stop after the latest step."""
        self.gave_up = False

    def __call__(self, info: StepInfo) -> Control:
        skipped = info.metrics.get("skipped")
        if skipped is None:
            self._non_finite.clear()
        elif skipped.startswith("non-finite"):
            self._non_finite.append(f"step {info.step}, {skipped}: {_blame(self._faulty, info.window)}")
            note("warning", self._non_finite[-1])
        self._faulty = []
        limit = self._config.max_minutes
        self.reason = self._outside_reason(is_late=limit is not None and time.monotonic() - self._started >= 60 * limit)
        if len(self._non_finite) >= self._config.max_non_finite:
            self.reason = DIVERGED
        elif info.stop:
            self.reason = self.reason or CALLBACK
        elif info.step == self._stop_after:
            self.reason = self.reason or STOP_AFTER
        return Control(stop=self.reason is not None)

    def hear(self, signal: str) -> None:
        """Stop after the step under way. It may be called on one rank alone."""
        self._heard = max(self._heard, _OUTSIDE_REASONS.index(signal))

    def _outside_reason(self, is_late: bool = False) -> str | None:
        return _OUTSIDE_REASONS[self._ranks.all_reduce_max(max(self._heard, int(is_late)), everyone=True)]

    @contextmanager
    def giving_up(self) -> Iterator[None]:
        """Leave the block, on every rank, if a signal has made the run give up the step or the evaluation under way."""
        try:
            yield
        except StoppedError:
            self.reason = self._outside_reason()
            self.gave_up = True

    def look_for_faults(self, update: PendingUpdate) -> None:
        """Note which examples make an update non-finite. It costs nothing for one that is finite."""
        self._faulty += [update.examples[index] for index in itertools.islice(update.at_fault(), _MOST_BLAMED + 1)]

    def explain(self, step: int, steps: int) -> str:
        """Say why the run stopped, and how it goes on."""
        when = f"at step {step} of {steps}"
        when += ", without waiting for a reward, a tool or the engine" if self.gave_up else ""
        if self.reason == DIVERGED:
            head = f"{when}, by {DIVERGED}: the last {len(self._non_finite)} step(s) were not finite."
            advice = (
                "These steps changed no weight. Look at their rows, or branch from an earlier checkpoint with a lower "
                "optimizer.lr. The same command goes on with the next rows."
            )
            return "\n".join([head, *self._non_finite, advice])
        if self.reason == STOP_AFTER:
            return f"{when}. Run it again without --stop-after to go on."
        if self.reason == CALLBACK:
            return f"{when}, by {CALLBACK}. Train again to go on, or take these weights with fstep export."
        return f"{when}, by {'Ctrl-C' if self.reason == 'SIGINT' else self.reason}. Run the same command to go on."


def _blame(faulty: Sequence[Example], window: Sequence[Example]) -> str:
    if not faulty:
        return f"no one row is at fault in {_origins(window)}"
    if not all(example.origin for example in faulty):  # an objective's `prepare` has made them
        return f"at fault is an example that was made from {_origins(window)}"
    return f"at fault is {_origins(faulty[:_MOST_BLAMED])}{', and others' if len(faulty) > _MOST_BLAMED else ''}"


def _origins(examples: Sequence[Example]) -> str:
    """Name the examples' rows, with each file once: "a.jsonl:3,7; b.jsonl:1"."""
    numbers = defaultdict[tuple[str, str], set[int]](set)
    for example in examples:
        *before, after = re.split(r"(\d+)", example.origin)  # the row's number is the last, if there is any
        numbers["".join(before[:-1]), after].update(map(int, before[-1:]))
    return "; ".join(before + ",".join(map(str, sorted(rows))) + after for (before, after), rows in numbers.items())


@attrs.define(eq=False, slots=False)
class Logger:
    """Writes each step to `metrics.jsonl`, and reports `log.every` steps together to the screen and the trackers."""

    _folder: RunFolder | None  # None on every rank but the first
    _trackers: Sequence[Tracked]
    _bar: ProgressBar | None
    _every: int
    _done: int  # the last step that was logged, or taken before this command
    ended: bool = attrs.field(default=False, init=False)
    """Whether the run has reached its end, which the trackers are told."""
    _interval: list[Measured] = attrs.field(factory=list, init=False)
    _added: dict[str, Any] = attrs.field(factory=dict, init=False)
    """The latest of each metric that a callback gave in this interval."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._report_interval()
        if self._bar:
            self._bar.close()
        status: Status = "finished" if self.ended else "stopped"
        for tracker in self._trackers:
            tracker.close("failed" if failure else status)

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
            self._report_interval()
        self._log_samples(info.samples)

    def add(self, findings: Findings) -> None:
        """Log an evaluation of the state that this command began with."""
        row = {"step": self._done, **findings.metrics}
        if self._folder:
            self._folder.amend(row)
        self._report(row)
        self._log_samples(findings.samples)

    def _log_samples(self, samples: Sequence[Mapping[str, Any]]) -> None:
        if self._folder:
            for sample in samples:
                self._folder.log("samples", {"step": self._done, **sample})
        show_answers([sample for sample in samples if sample.get("held_out")])

    def _report_interval(self) -> None:
        if self._interval:
            row = combined(self._interval) | self._added
            self._interval.clear()
            self._added.clear()
            self._report(row)

    def _report(self, row: Mapping[str, Any]) -> None:
        if self._bar:
            self._bar.show(row)
        for tracker in self._trackers:
            tracker.log(row)
