"""Where a step's metrics go: each to `metrics.jsonl`, and `log.every` of them together to the console and trackers."""

from collections.abc import Sequence
from typing import Any, Self

from fstep.run.folder import RunFolder
from fstep.run.reports import console, metrics
from fstep.run.reports.tracking import Status, Tracked


class Reporter:
    """`folder` is None on every rank but the first."""

    def __init__(self, folder: RunFolder | None, trackers: Sequence[Tracked], every: int, done: int, last: int) -> None:
        self._folder, self._trackers, self._every, self._done, self._last = folder, trackers, every, done, last
        self._interval: list[metrics.Measured] = []
        self._progress = console.ProgressBar(done, last)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._report()
        self._progress.close()
        status: Status = "failed" if failure else "finished" if self._done == self._last else "stopped"
        for tracker in self._trackers:
            tracker.close(status)

    def after_step(self, step: metrics.Measured, samples: Sequence[Any]) -> None:
        self._done = step.row["step"]
        if self._folder:
            self._folder.log("metrics", step.row)
            for sample in samples:
                self._folder.log("samples", {"step": self._done, **sample})
        self._interval.append(step)
        self._progress.tick(step.row)
        if self._done % self._every == 0 or any(key.startswith("eval/") for key in step.row):
            self._report()
        console.show_answers([sample for sample in samples if sample.get("held_out")])

    def _report(self) -> None:
        if self._interval:
            row, self._interval = metrics.combined(self._interval), []
            self._progress.show(row)
            for tracker in self._trackers:
                tracker.log(row)
