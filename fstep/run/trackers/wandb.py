"""Weights & Biases. Its own environment variables choose the account, the server and offline mode."""

import os
from collections.abc import Mapping

import wandb

from fstep.run.console import note
from fstep.run.tracking import Run, Status


class Tracker:
    def __init__(self, run: Run) -> None:
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            name=os.environ.get("WANDB_NAME", run.name),
            project=run.config["log"]["project"] or os.environ.get("WANDB_PROJECT", "fstep"),
            dir=os.environ.get("WANDB_DIR", run.folder),
            config=run.config,
            allow_val_change=True,
            # The machine's description would hold the command line, and so any secret in an override.
            settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
        )
        # Its history only grows. Steps that it already has are trained again to the same numbers.
        self._next = self._run.step
        place = self._run.settings.sync_dir
        note("tracker", f"wandb, offline. To upload: wandb sync {place}" if self._run.offline else self._run.url)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if step >= self._next:
            self._run.log(dict(metrics), step=step, commit=True)

    def close(self, status: Status) -> None:
        self._run.finish(exit_code=int(status == "failed"))
