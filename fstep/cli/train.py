"""`fstep train`: a run, with its progress on the screen and its end as an exit status."""

import os
import signal

from fstep.run import announcement, setup
from fstep.run import recovery as signals
from fstep.run.callbacks import DIVERGED, STOP_AFTER, Stopper
from fstep.run.config.sections import RunConfig
from fstep.run.console import ProgressBar, note
from fstep.run.given import Given
from fstep.run.preflight import Preflight, preflight
from fstep.run.run import Run

_STATUS: dict[str | None, int] = {DIVERGED: 3, STOP_AFTER: 0, "SIGINT": 130}
"""Any other reason asks to be run again."""


def train(config: RunConfig, stop_after: int | None) -> int:
    mesh = setup.make_mesh(config.execution)
    stopper = Stopper(config.train, mesh, stop_after)
    with preflight(config, mesh, Given(), stop_after) as ready:
        status = _train(ready, stopper, stop_after)
    mesh.close()
    return status


def _train(ready: Preflight, stopper: Stopper, stop_after: int | None) -> int:
    if ready.finished:
        announcement.already_finished(ready)
        return 0
    if stop_after is not None and stop_after <= ready.done and stop_after < ready.inputs.steps:
        note("stopped", f"this run is already at step {ready.done}. Leave out --stop-after to go on.")
        return 0
    announcement.describe_data(ready)
    run = Run(ready)
    run.begin()
    with signals.listening(stopper, signal.SIG_DFL):  # Python's handler would wait for a kernel or a collective to end
        for _ in run.steps(stopper, bar=ProgressBar(ready.done, ready.inputs.steps)):
            pass
    return 0 if run.finish(stopper) else _STATUS.get(stopper.reason, os.EX_TEMPFAIL)
