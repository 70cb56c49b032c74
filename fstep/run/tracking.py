"""Sending reports to trackers, so that none of them can stop a run."""

import importlib
import importlib.util
import inspect
import math
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

import attrs

from fstep import user_code
from fstep.errors import InputError
from fstep.run.config.sections import TRACKERS, LogConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder
from fstep.secrets import scrub
from fstep.storage import files as atomic

Status = Literal["finished", "stopped", "failed"]


@attrs.frozen
class TrackedRun:
    """What a tracker is made from."""

    id: str
    """The same on every resume."""
    name: str
    folder: Path
    config: dict[str, Any]
    """As run.json has it: resolved, and without secrets."""
    step: int
    """The steps already taken. What was logged beyond them is about to be trained again."""


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self, status: Status) -> None: ...


Factories = Mapping[str, Callable[[TrackedRun], Tracker]]


def check(config: LogConfig) -> None:
    """Find each library and file, without importing any."""
    for name in config.trackers:
        if name not in TRACKERS:
            user_code.locate(name, "log.trackers")
        elif importlib.util.find_spec(name) is None:
            raise InputError(f"log.trackers: {name} is not installed. Install it: pip install {TRACKERS[name]}")


def factories(config: LogConfig) -> Factories:
    return {name: _built_in(name) if name in TRACKERS else _own(name) for name in config.trackers}


def _built_in(name: str) -> Callable[[TrackedRun], Tracker]:
    try:
        factory: Callable[[TrackedRun], Tracker] = importlib.import_module(f"fstep.run.trackers.{name}").Tracker
    except ImportError as error:
        raise InputError(
            f"log.trackers: {name} cannot be imported ({error}). Install it: pip install -U {TRACKERS[name]}"
        ) from error
    return factory


def _own(name: str) -> Callable[[TrackedRun], Tracker]:
    factory = user_code.load_function(name, "log.trackers")
    try:
        inspect.signature(factory).bind(None)
    except TypeError as error:
        raise InputError(f"log.trackers: {name} must take one argument, the run ({error}).") from None
    return factory


class Tracked:
    """One tracker. After a failure its reports wait, and are tried again ever more rarely: a try can take minutes."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self.name, self._tracker = name, tracker
        self._waiting: deque[tuple[int, dict[str, float]]] = deque()
        self._patience = self._pause = 0

    def log(self, row: Mapping[str, Any]) -> None:
        numbers = {k: v for k, v in row.items() if k != "step" and isinstance(v, int | float) and math.isfinite(v)}
        self._waiting.append((row["step"], numbers))
        if self._pause:
            self._pause -= 1
        else:
            self._send()

    def close(self, status: Status) -> None:
        self._send()
        try:
            self._tracker.close(status)
        except Exception as error:
            note("warning", f"the tracker {self.name} failed to close ({_cause(error)}).")

    def _send(self) -> None:
        while self._waiting:
            step, numbers = self._waiting.popleft()  # a report that fails is dropped: it may itself be the cause
            try:
                self._tracker.log(step, numbers)
            except Exception as error:
                note(
                    "warning",
                    f"the tracker {self.name} failed on step {step} ({_cause(error)}). metrics.jsonl has every step.",
                )
                self._pause, self._patience = self._patience, 2 * self._patience + 1
                return
            self._patience = 0


def start(made_by: Factories, folder: RunFolder, step: int) -> list[Tracked]:
    """A tracker that cannot start refuses a new run. A resumed run, which nobody may be watching, goes on without."""
    identity, record = folder.path / "tracker-id", folder.record
    assert record is not None
    if not step:
        identity.unlink(missing_ok=True)  # a new start may have a new recipe
    if made_by and not identity.is_file():
        atomic.write_file(identity, uuid.uuid4().hex.encode())
    started: list[Tracked] = []
    for name, factory in made_by.items():
        path = folder.path.resolve()
        try:
            tracker = factory(TrackedRun(identity.read_text().strip(), path.name, path, record.config, step))
            if not all(callable(getattr(tracker, method, None)) for method in ("log", "close")):
                raise TypeError("it must return an object with log(step, metrics) and close(status)")
        except Exception as error:
            if not step:
                for other in started:
                    other.close("failed")
                raise InputError(
                    f"log.trackers: {name} cannot start ({_cause(error)}). Mend that, or leave it out."
                ) from error
            note("warning", f"the tracker {name} cannot start ({_cause(error)}). The run goes on without it.")
        else:
            started.append(Tracked(name, tracker))
    return started


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {scrub(' '.join(str(error).split()))[:300]}"  # it may quote a server's address
