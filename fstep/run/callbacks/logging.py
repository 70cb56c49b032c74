"""Where a step's metrics go: each to `metrics.jsonl`, and `log.every` of them together to the screen and trackers."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from fstep.run.callbacks.interface import Findings, StepInfo
from fstep.run.folder import RunFolder
from fstep.run.reports import metrics
from fstep.run.reports.console import ProgressBar
from fstep.run.reports.notes import show_answers
from fstep.run.reports.tracking import Status, Tracked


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
