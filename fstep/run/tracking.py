"""Trackers: TensorBoard, W&B, MLflow and the user's own. Reports reach them so that none can stop a run.

A tracker gets what `public` lists, and gathers nothing itself. A library is imported only when a config names it.
"""

import importlib.util
import inspect
import json
import logging
import math
import os
import pkgutil
import re
import shlex
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

import attrs

from fstep import extras, user_code
from fstep.errors import InputError, one_line
from fstep.run import public
from fstep.run.config.sections import TRACKERS, LogConfig, RunConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder
from fstep.secrets import scrub
from fstep.storage import files

Status = Literal["finished", "stopped", "failed"]
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
_WANDB_GATHERS_NOTHING: dict[str, Any] = {
    "console": "off",
    "x_disable_meta": True,  # the command line, the working directory and the user's name
    "host": "",
    "program": "fstep",
    "disable_git": True,
    "save_code": False,
    "disable_code": True,
    "x_save_requirements": False,
    "sagemaker_disable": True,  # it would add the job's settings to the config
}


@attrs.frozen
class TrackedRun:
    """What a tracker is made from."""

    id: str
    """The same on every resume."""
    name: str
    """Made of the id, or with `log.names` the folder's."""
    folder: Path
    config: dict[str, Any]
    """Resolved, with its paths and free text hidden, apart from `log.project`."""
    step: int
    """The steps already taken. What was logged beyond them is about to be trained again."""


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self, status: Status) -> None: ...


Factory = Callable[[TrackedRun], Tracker]
Factories = Mapping[str, Factory]


def check(config: LogConfig) -> None:
    """Check that each tracker's library or file is there, without importing any."""
    for name in config.trackers:
        if name not in TRACKERS:
            user_code.locate(name, "log.trackers")
        elif importlib.util.find_spec(name) is None:
            raise InputError(extras.needs(f"log.trackers: {name}", name))


def factories(config: LogConfig) -> Factories:
    """Import what makes each tracker, so that a broken library or file is refused before the weights load."""
    return {name: _built_in(name) if name in TRACKERS else _users(name) for name in config.trackers}


def _built_in(name: str) -> Factory:
    factory, needed = _BUILT_IN[name]
    for variable, value in _NO_TELEMETRY.items():
        os.environ.setdefault(variable, value)
    try:
        pkgutil.resolve_name(needed)
    except (ImportError, AttributeError) as error:  # an old version may lack the name
        advice = f"Install it: pip install -U {extras.PACKAGES[name]}"
        raise InputError(f"log.trackers: {name} cannot be imported ({error}). {advice}") from error
    return factory


def _users(name: str) -> Factory:
    factory = user_code.load_function(name, "log.trackers")
    try:
        inspect.signature(factory).bind(None)
    except TypeError as error:
        raise InputError(f"log.trackers: {name} must take one argument, the run ({error}).") from None
    return factory


def start(made_by: Factories, folder: RunFolder, step: int) -> list["Tracked"]:
    """Start the trackers. One that fails refuses a new run; a resume, which nobody may be watching, goes on without."""
    record = folder.record
    assert record is not None
    path = folder.path.resolve()
    id_file = folder.path / "tracker-id"
    if not step:
        id_file.unlink(missing_ok=True)  # a new start may have a new recipe
    if not made_by:
        return []
    if not id_file.is_file():
        files.write_file(id_file, uuid.uuid4().hex.encode())
    run_id = id_file.read_text().strip()
    config = record.plan.config
    run_name = one_line(path.name) if config.log.names else f"fstep-{run_id[:8]}"
    if not config.log.names:
        note("tracker", f"the run is {run_name}, and its sets and rewards are numbered. log.names=true sends names.")
    recipe = public.recipe(record)
    recipe["log"]["project"] = config.log.project  # it says where the reports go
    started: list[Tracked] = []
    for name, factory in made_by.items():
        try:
            tracker = factory(TrackedRun(run_id, run_name, path, recipe, step))
            if not all(callable(getattr(tracker, method, None)) for method in ("log", "close")):
                raise TypeError("it must return an object with log(step, metrics) and close(status)")
            started.append(Tracked(name, tracker, config))
        except Exception as error:
            failure = f"{name} cannot start ({_cause(error)})."
            if not step:
                for other in started:
                    other.close("failed")
                raise InputError(f"log.trackers: {failure} Mend that, or leave it out.") from error
            note("warning", f"the tracker {failure} The run goes on without it.")
    return started


class Tracked:
    """Guards a tracker. After a failure its reports wait, and are tried ever more rarely: a try can take minutes."""

    def __init__(self, name: str, tracker: Tracker, config: RunConfig) -> None:
        self.name = name
        self._config = config
        self._tracker = tracker
        self._waiting: deque[tuple[int, dict[str, float]]] = deque()
        self._pause = 0  # the reports until the next try
        self._next_pause = 0

    def log(self, row: Mapping[str, Any]) -> None:
        keys = row if self._config.log.names else public.metric_names(row, self._config)
        pairs = zip(map(one_line, keys), row.values(), strict=True)
        numbers = {key: value for key, value in pairs if isinstance(value, int | float) and math.isfinite(value)}
        del numbers["step"]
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
                failure = f"failed on step {step} ({_cause(error)})"
                note("warning", f"the tracker {self.name} {failure}. metrics.jsonl has every step.")
                self._pause = self._next_pause
                self._next_pause = 2 * self._next_pause + 1
                return
            self._next_pause = 0


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {scrub(' '.join(str(error).split()))[:300]}"  # it may quote a server's address


class _TensorBoard:
    """TensorBoard, in the run's own folder. `SummaryWriter` would name its file after the host."""

    def __init__(self, run: TrackedRun) -> None:
        from torch.utils.tensorboard import RecordWriter, summary

        path = run.folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        path.parent.mkdir(exist_ok=True)
        self._writer: Any = RecordWriter(path.open("wb"))
        self._write(0, file_version="brain.Event:2")
        # Readers drop what earlier files hold from this step on.
        self._write(run.step + 1 if run.step else 0, session_log={"status": "START"})
        self._write(run.step, summary=summary.text("config", f"```json\n{json.dumps(run.config, indent=2)}\n```"))
        note("tracker", f"tensorboard --logdir {shlex.quote(str(run.folder))}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        scalars = [{"tag": name, "simple_value": float(value)} for name, value in metrics.items()]
        self._write(step, summary={"value": scalars})

    def close(self, status: Status) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

        self._writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self._writer.flush()  # or a crash could lose steps that a checkpoint covers


class _Wandb:
    """Weights & Biases. Its own environment variables choose the account, the server and offline mode.

    Its client holds reports for some seconds, and loses them if the process is killed. So they are also kept in a
    journal until it has closed, and a resume sends again those that it may lack.
    """

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        self._journal = run.folder / "wandb" / f"journal-{run.id}.jsonl"
        self._journal.parent.mkdir(exist_ok=True)
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            name=os.environ.get("WANDB_NAME", run.name),
            project=run.config["log"]["project"] or os.environ.get("WANDB_PROJECT", "fstep"),
            dir=run.folder,
            config=run.config,
            allow_val_change=True,
            settings=wandb.Settings(silent=True, **_WANDB_GATHERS_NOTHING),
        )
        lines = self._journal.read_bytes().split(b"\n")[:-1] if self._journal.is_file() else []
        closed_at, *reports = list(map(json.loads, lines)) or [-1]
        # Its history only grows. Steps that it already has are trained again to the same numbers.
        self._last_step = max(closed_at, self._run.step - 1)
        self._begin_journal()
        for step, metrics in reports:
            if step <= run.step:
                self.log(step, metrics)
        where = f"offline, in {self._run.settings.sync_dir}" if self._run.offline else f"at {self._run.url}"
        note("tracker", f"wandb, {where}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step > self._last_step:
            with self._journal.open("a") as stream:
                stream.write(json.dumps([step, dict(metrics)]) + "\n")
            self._run.log(dict(metrics), step=step, commit=True)
            self._last_step = step

    def close(self, status: Status) -> None:
        self._run.finish(exit_code=int(status == "failed"))
        self._begin_journal()

    def _begin_journal(self) -> None:
        """Empty the journal, but for a first line with the last step that W&B is known to have."""
        files.write_file(self._journal, f"{self._last_step}\n".encode())


class _Mlflow:
    """MLflow, at `MLFLOW_TRACKING_URI` or else in its default local store."""

    def __init__(self, run: TrackedRun) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        logging.getLogger("mlflow").setLevel(logging.ERROR)
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        client = self._client = MlflowClient()
        project = run.config["log"]["project"] or os.environ.get("MLFLOW_EXPERIMENT_NAME", "fstep")
        known = client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else client.create_experiment(project)
        earlier = client.search_runs([experiment], f"tags.fstep_id = '{run.id}'")
        entry = earlier[0] if earlier else client.create_run(experiment, tags={"fstep_id": run.id}, run_name=run.name)
        self._id = entry.info.run_id
        client.update_run(self._id, status="RUNNING")
        # A parameter cannot change, so what a resume changed becomes a tag.
        stored = entry.data.params
        settings = dict(_mlflow_params(run.config))
        params = [Param(key, value) for key, value in settings.items() if key not in stored]
        tags = [RunTag(f"resumed.{key}", value) for key, value in settings.items() if stored.get(key, value) != value]
        client.log_batch(self._id, params=params, tags=tags)
        # Nor can a metric be removed. Steps that it already has are trained again to the same numbers.
        self._last_step = max((point.step for point in client.get_metric_history(self._id, "epoch")), default=-1)
        note("tracker", f"mlflow, run {self._id} of the experiment {project}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        if step > self._last_step or (step and "epoch" not in metrics):  # the latter is an evaluation that came late
            now = int(time.time() * 1000)
            self._client.log_batch(self._id, [Metric(_mlflow_key(name), metrics[name], now, step) for name in metrics])

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, "KILLED" if status == "stopped" else status.upper())


def _mlflow_params(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _mlflow_params(value, f"{prefix}{key}.")
        else:
            yield _mlflow_key(prefix + key), (value if isinstance(value, str) else json.dumps(value))[:6000]


def _mlflow_key(name: str) -> str:
    """Spell what MLflow refuses by its code, so that two names stay two. It also refuses an irregular path."""
    return re.sub(r"[^\w./ -]|^[./]|/(?=[./]|$)", lambda match: f"_{ord(match[0]):x}", name)


_BUILT_IN: dict[str, tuple[Factory, str]] = {
    "tensorboard": (_TensorBoard, "torch.utils.tensorboard:RecordWriter"),
    "wandb": (_Wandb, "wandb:"),
    "mlflow": (_Mlflow, "mlflow:MlflowClient"),
}
"""Each built-in tracker, and what it will import."""
