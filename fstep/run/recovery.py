"""Saving after an error on any rank.

The other ranks are then stuck in a collective that will never end, with their state still whole. So each has a thread
that watches the job's key-value store for a call for help, and saves from there.
"""

import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from fstep import user_code as waiting
from fstep.core.state import TrainState
from fstep.parallel import Mesh
from fstep.run.callbacks import Stopper
from fstep.run.console import note, say

_POLL_SECONDS, _PATIENCE_SECONDS = 0.5, 20


class Rescue(ExitStack):
    """`latest` gives this rank's state, and `save` writes it. Neither may use a collective of training's."""

    def __init__(self, mesh: Mesh, latest: Callable[[], TrainState], save: Callable[[TrainState], None]) -> None:
        super().__init__()
        self._size, self._latest, self._save = mesh.size, latest, save
        self._once, self._tried, self._over = threading.Lock(), False, threading.Event()
        if mesh.size > 1:
            prefix = f"fstep-rescue-{mesh.all_gather_json(uuid.uuid4().hex)[0]}"
            self._store = c10d.PrefixStore(prefix, c10d._get_default_store())

    def __enter__(self) -> Self:
        if self._size > 1:
            watcher = threading.Thread(target=self._watch, name="fstep-rescue", daemon=True)
            watcher.start()
            self.callback(watcher.join)
            self.callback(self._over.set)
        return self

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """An error in this block costs no finished step, unless an update has already taken the state over."""
        try:
            yield
        except (Exception, SystemExit):
            if (state := self._latest()).step and not state.donated:
                self._attempt(state.step)
            raise

    def _watch(self) -> None:
        with suppress(dist.DistError):  # the store has gone with the rank that held it
            while not self._over.wait(_POLL_SECONDS):
                if self._store.check(["step"]):
                    self._attempt(int(self._store.get("step")))
                    return

    def _attempt(self, step: int) -> None:
        with self._once:
            if self._tried:
                return
            self._tried = True
            try:
                if self._size > 1:
                    self._meet(step)
                self._save(self._latest())
            except Exception as error:  # the error that led here is the one to raise
                note("warning", f"step {step} could not be saved: {error}")
            else:
                note("saved", f"step {step}, before the error. The same command goes on from there.")

    def _meet(self, step: int) -> None:
        """A rank may still be in that step's update, and one that was killed never comes."""
        self._store.set("step", str(step))
        deadline, arrived = time.monotonic() + _PATIENCE_SECONDS, False
        while self._store.add("arrived", 0) < self._size:
            if not arrived and (state := self._latest()).step == step and not state.donated:
                arrived = bool(self._store.add("arrived", 1))
            elif time.monotonic() > deadline:
                raise TimeoutError("a rank did not answer.")
            time.sleep(0.02)


# Turning a signal into a stop after the step under way. A `Run` installs no handler: whoever starts it does.


@contextmanager
def listening(stopper: Stopper, second_interrupt: Any) -> Iterator[list[int]]:
    """The signals that came, which only the main thread can hear. `second_interrupt` is the next Ctrl-C's handler."""
    heard: list[int] = []

    def hear(number: int, _: object) -> None:
        """Schedulers and launchers repeat their signals, so only a second Ctrl-C cuts the save short."""
        heard.append(number)
        stopper.hear(signal.Signals(number).name)
        hurry()
        if number == signal.SIGINT:
            signal.signal(number, second_interrupt)
        with suppress(RuntimeError, OSError):  # the signal may have come in the middle of a print
            say("\nStopping after this step." + " Press Ctrl-C again to leave now." * (number == signal.SIGINT))

    with ExitStack() as stack:
        hurry = stack.enter_context(waiting.stoppable())
        if threading.current_thread() is threading.main_thread():
            # Under nohup, a hang-up is ignored and the run goes on.
            hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
            for number in (*hangup, signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, hear) or signal.SIG_DFL)
        yield heard
