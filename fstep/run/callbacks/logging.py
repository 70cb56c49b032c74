"""Where a step's metrics go: each to `metrics.jsonl`, and `log.every` of them together to the screen and trackers."""

from collections.abc import Sequence
from typing import Any, Self

from fstep.run.callbacks.interface import StepInfo
from fstep.run.folder import RunFolder
from fstep.run.reports import metrics
from fstep.run.reports.console import ProgressBar
from fstep.run.reports.notes import show_answers
from fstep.run.reports.tracking import Status, Tracked


class Logger:
    """`folder` is None on every rank but the first. `done` steps of `last` were taken before."""

    def __init__(
        self,
        folder: RunFolder | None,
        trackers: Sequence[Tracked],
        bar: ProgressBar | None,
        every: int,
        done: int,
        last: int,
    ) -> None:
        self._folder, self._trackers, self._bar = folder, trackers, bar
        self._every, self._done, self._last = every, done, last
        self._interval: list[metrics.Measured] = []
        self._added: dict[str, Any] = {}
        """The latest of each metric that a callback gave in this interval."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._report()
        if self._bar:
            self._bar.close()
        status: Status = "failed" if failure else "finished" if self._done == self._last else "stopped"
        for tracker in self._trackers:
            tracker.close(status)

    def __call__(self, info: StepInfo) -> None:
        self._done = info.step
        if self._folder:
            self._folder.log("metrics", info.metrics)
            for sample in info.samples:
                self._folder.log("samples", {"step": info.step, **sample})
        self._interval.append(info.measured)
        self._added |= {name: value for name, value in info.metrics.items() if name not in info.measured.row}
        if self._bar:
            self._bar.tick(info.metrics)
        if info.step % self._every == 0 or any(name.startswith("eval/") for name in info.metrics):
            self._report()
        show_answers([sample for sample in info.samples if sample.get("held_out")])

    def _report(self) -> None:
        if self._interval:
            row, self._interval, self._added = metrics.combined(self._interval) | self._added, [], {}
            if self._bar:
                self._bar.show(row)
            for tracker in self._trackers:
                tracker.log(row)
