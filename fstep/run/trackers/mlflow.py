"""MLflow, at `MLFLOW_TRACKING_URI` or else in its default local store."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from fstep.run.console import note
from fstep.run.tracking import Status, TrackedRun

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class Tracker:
    def __init__(self, run: TrackedRun) -> None:
        logging.getLogger("mlflow").setLevel(logging.ERROR)
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        client = self._client = MlflowClient()
        project = run.config["log"]["project"] or os.environ.get("MLFLOW_EXPERIMENT_NAME", "fstep")
        known = client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else client.create_experiment(project)
        found = client.search_runs([experiment], f"tags.fstep_id = '{run.id}'")
        own = found[0] if found else client.create_run(experiment, tags={"fstep_id": run.id}, run_name=run.name)
        self._id, first = own.info.run_id, own.data.params
        client.update_run(self._id, status="RUNNING")
        # A parameter cannot change, so what a resume changed becomes a tag.
        settings = dict(_flat(run.config))
        params = [Param(key, value) for key, value in settings.items() if key not in first]
        tags = [RunTag(f"resumed.{key}", value) for key, value in settings.items() if first.get(key, value) != value]
        client.log_batch(self._id, params=params, tags=tags)
        # Nor can a metric be removed. Steps that it already has are trained again to the same numbers.
        self._last = max((point.step for point in client.get_metric_history(self._id, "epoch")), default=-1)
        note("tracker", f"mlflow, run {self._id} of the experiment {project}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step > self._last or (step and "epoch" not in metrics):  # the latter is an evaluation that came late
            now = int(time.time() * 1000)
            self._client.log_batch(self._id, [Metric(_key(name), value, now, step) for name, value in metrics.items()])

    def close(self, status: Status) -> None:
        self._client.set_terminated(self._id, _STATUS[status])


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield _key(prefix + key), (value if isinstance(value, str) else json.dumps(value))[:6000]


def _key(name: str) -> str:
    """MLflow refuses other characters, and a corpus or a reward may have any name."""
    return re.sub(r"[^\w./ -]", "_", name)
