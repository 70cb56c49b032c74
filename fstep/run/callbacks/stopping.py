"""Why a run stops before its end. It finishes the step and saves first, and all ranks give the same reason."""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fstep.core.ranks import Ranks
from fstep.data.example import Example
from fstep.run.callbacks.interface import Control, StepInfo
from fstep.run.config.sections import TrainConfig
from fstep.run.diagnosis.attribution import PendingUpdate
from fstep.run.reports.notes import note
from fstep.validation.waiting import StoppedError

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
