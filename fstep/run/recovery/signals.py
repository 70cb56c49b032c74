"""Turning a signal into a stop after the step under way. A `Run` installs no handler: whoever starts it does."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from fstep.run.callbacks.stopping import Stopper
from fstep.run.reports.console import say
from fstep.validation import waiting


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
