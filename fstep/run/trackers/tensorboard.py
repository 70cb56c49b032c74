"""TensorBoard, in the run's own folder."""

import json
from collections.abc import Mapping

from torch.utils.tensorboard import SummaryWriter

from fstep.run.console import note
from fstep.run.tracking import Status, TrackedRun


class Tracker:
    def __init__(self, run: TrackedRun) -> None:
        # Readers drop what earlier files hold from `purge_step` on.
        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.step and run.step + 1)
        self._writer.add_text("config", f"```json\n{json.dumps(run.config, indent=2)}\n```", run.step)
        note("tracker", f"tensorboard --logdir {run.folder}")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # or a crash could lose steps that a checkpoint covers

    def close(self, status: Status) -> None:
        self._writer.close()
