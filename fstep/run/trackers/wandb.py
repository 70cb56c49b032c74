"""Weights & Biases. Its own environment variables choose the account, the server and offline mode.

Its client holds reports for some seconds, and loses them if the process is killed. So they are also kept in a journal
until it has closed, and a resume sends again those that it may lack.
"""

import json
import os
from collections.abc import Mapping

import wandb

from fstep.run.console import note
from fstep.run.tracking import Status, TrackedRun
from fstep.storage import files as atomic


class Tracker:
    def __init__(self, run: TrackedRun) -> None:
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
            # The machine's description would hold the command line, and so any secret in an override.
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
        )
        lines = self._journal.read_bytes().split(b"\n")[:-1] if self._journal.is_file() else []
        closed_at, *reports = list(map(json.loads, lines)) or [-1]
        # Its history only grows. Steps that it already has are trained again to the same numbers.
        self._last = max(closed_at, self._run.step - 1)
        self._begin_journal()
        for step, metrics in reports:
            if step <= run.step:
                self.log(step, metrics)
        place = self._run.settings.sync_dir
        note("tracker", f"wandb, offline, in {place}" if self._run.offline else f"wandb, at {self._run.url}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step > self._last:
            with self._journal.open("a") as stream:
                stream.write(json.dumps([step, dict(metrics)]) + "\n")
            self._run.log(dict(metrics), step=step, commit=True)
            self._last = step

    def close(self, status: Status) -> None:
        self._run.finish(exit_code=int(status == "failed"))
        self._begin_journal()

    def _begin_journal(self) -> None:
        """Its first line is the last step that W&B is known to have."""
        atomic.write_file(self._journal, f"{self._last}\n".encode())
