"""Why a run stops before its end. It finishes the step and saves first."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from fstep.data.example import Example
from fstep.parallel import Mesh
from fstep.run.config import TrainConfig
from fstep.run.console import note, say


class Stop(ExitStack):
    """Made as the command starts. It listens for signals within its context."""

    def __init__(self, config: TrainConfig, mesh: Mesh, stop_after: int | None) -> None:
        super().__init__()
        self._config, self._mesh, self._stop_after = config, mesh, stop_after

    def __enter__(self) -> Self:
        self._signals = self.enter_context(stop_signals())
        return self

    def due(self, row: dict[str, Any], window: Sequence[Example]) -> bool:
        """Asked on every rank after every step, with its metrics and its examples."""
        return bool(self._mesh.most(len(self._signals), everyone=True)) or row["step"] == self._stop_after

    def report(self, step: int, steps: int) -> int | None:
        """Say why the run stopped, and give the exit status. None if it reached its end and may export."""
        if step == steps:
            return None
        number = self._mesh.most(max(self._signals, default=0), everyone=True)
        how = "the same command" if number else "it again without --stop-after"
        note("stopped", f"at step {step} of {steps}. Run {how} to go on.")
        return 128 + number if number else 0


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collects the first Ctrl-C or SIGTERM, so that the step can finish and be saved. A second one acts at once."""
    received: list[int] = []

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def remember(number: int, _: object) -> None:
        received.append(number)
        restore()
        say("\nStopping after this step. Press Ctrl-C again to leave now.")

    before = {number: signal.signal(number, remember) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        restore()
