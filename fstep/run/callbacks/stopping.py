"""Why a run stops before its end. It finishes the step and saves first, and all ranks give the same reason."""

import os
import re
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, Self

from fstep.data.example import Example
from fstep.parallel import Mesh
from fstep.run.config.sections import TrainConfig
from fstep.run.reports.console import note, say

NON_FINITE, RUN_AGAIN, INTERRUPTED = 3, os.EX_TEMPFAIL, 130
# Where ranks have different reasons, the later one counts.
_REASONS = (None, "train.max_minutes", "SIGUSR1", "SIGTERM", "SIGINT")


class Stop(ExitStack):
    """Made as the command starts. It listens for signals within its context."""

    def __init__(self, config: TrainConfig, mesh: Mesh, stop_after: int | None) -> None:
        super().__init__()
        self._config, self._mesh, self._stop_after = config, mesh, stop_after
        self._started = time.monotonic()
        self._heard = 0
        self._reason: str | None = None
        self._non_finite: list[str] = []

    def __enter__(self) -> Self:
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            self.callback(signal.signal, number, signal.signal(number, self._hear) or signal.SIG_DFL)
        return self

    def due(self, row: dict[str, Any], window: Sequence[Example]) -> bool:
        """Asked on every rank after every step, with its metrics and its examples."""
        if (skipped := row.get("skipped")) is None:
            self._non_finite.clear()
        elif skipped.startswith("non-finite"):
            self._non_finite.append(f"step {row['step']}, {skipped}: {_rows(window)}")
        limit = self._config.max_minutes
        late = limit is not None and time.monotonic() - self._started >= 60 * limit
        self._reason = _REASONS[self._mesh.all_reduce_max(max(self._heard, int(late)), everyone=True)]
        return bool(self._reason) or self._diverged() or row["step"] == self._stop_after

    def report(self, step: int, steps: int) -> int | None:
        """Say why the run stopped, and give the exit status. None if it reached its end and may export."""
        place = f"at step {step} of {steps}"
        if self._diverged():
            advice = (
                "These steps changed no weight. Look at their rows, or branch from an earlier checkpoint with a lower "
                "optimizer.lr. The same command goes on with the next rows."
            )
            head = f"{place}, by train.max_non_finite: the last {len(self._non_finite)} step(s) were not finite."
            note("stopped", "\n".join([head, *self._non_finite, advice]))
            return NON_FINITE
        if step == steps:
            return None
        if self._reason is None:
            note("stopped", f"{place}. Run it again without --stop-after to go on.")
            return 0
        note("stopped", f"{place}, by {self._reason.replace('SIGINT', 'Ctrl-C')}. Run the same command to go on.")
        return INTERRUPTED if self._reason == "SIGINT" else RUN_AGAIN

    def _diverged(self) -> bool:
        return len(self._non_finite) >= self._config.max_non_finite

    def _hear(self, number: int, _: object) -> None:
        """Schedulers and launchers repeat their signals, so only a second Ctrl-C cuts the save short."""
        self._heard = max(self._heard, _REASONS.index(signal.Signals(number).name))
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # Python's handler would wait for a kernel or a collective to end
        with suppress(RuntimeError, OSError):  # the signal may have come in the middle of a print
            say("\nStopping after this step." + " Press Ctrl-C again to leave now." * (number == signal.SIGINT))


def _rows(window: Sequence[Example]) -> str:
    """Each file once, with its lines."""
    numbers = defaultdict(set)
    for example in window:
        *before, number, after = re.split(r"(\d+)", example.origin)
        numbers["".join(before), after].add(int(number))
    return "; ".join(before + ",".join(map(str, sorted(own))) + after for (before, after), own in numbers.items())
