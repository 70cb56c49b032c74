"""`fstep train`: a run, with its progress on the screen and its end as an exit status."""

import os
import signal

from fstep.run import announcement, run, setup
from fstep.run.callbacks import DIVERGED, STOP_AFTER, Stopper
from fstep.run.console import note
from fstep.run.preflight import Preflight, preflight
from fstep.run.request import Request

_STATUS: dict[str | None, int] = {DIVERGED: 3, STOP_AFTER: 0, "SIGINT": 130}
"""The exit status, by the reason for a stop. Any other reason gives EX_TEMPFAIL, which asks to be run again."""


def train(request: Request, stop_after: int | None) -> int:
    mesh = setup.make_mesh(request.config.execution)
    stopper = Stopper(request.config.train, mesh, stop_after)
    with mesh.process_settings, preflight(request, mesh, stop_after) as ready:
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
    # Python's own handler of a second Ctrl-C would wait for a kernel or a collective to end.
    outcome = run.train(ready, stopper, second_interrupt=signal.SIG_DFL)
    return 0 if outcome.run.finish(stopper) else _STATUS.get(stopper.reason, os.EX_TEMPFAIL)
