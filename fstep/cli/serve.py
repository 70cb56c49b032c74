"""`fstep serve`: an OpenAI-compatible server for a run, a checkpoint or any model."""

import signal
import socket
import sys
import traceback
from argparse import Namespace
from typing import NoReturn

from fstep import waiting
from fstep.cli.answering import Answerer
from fstep.run import memory
from fstep.run.console import note
from fstep.run.folder import SavedRun
from fstep.serving import http
from fstep.serving.protocol import ApiError

_PATIENCE_SECONDS = 1


def serve(arguments: Namespace, saved: SavedRun | None, listener: socket.socket, key: str | None) -> None:
    """Answer requests until a signal comes."""
    scheduler = Answerer(arguments, saved).scheduler()
    name = arguments.name or arguments.model
    server = http.Server(listener, name, scheduler.prompter.answers, {"": http.Door(key, scheduler.submit)})
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    with server.running() as thread, waiting.handling(signal.SIGTERM, _interrupt):
        needs = "its key" if key else "no key"
        note("serving", f"{name} at http://{host}:{listener.getsockname()[1]}/v1, with {needs}. Ctrl-C ends it.")
        try:
            while thread.is_alive():
                try:
                    scheduler.step(_PATIENCE_SECONDS)
                except Exception as error:  # the requests under way fail, and later ones are served
                    traceback.print_exc(file=sys.stderr)
                    cause = "run out of memory" if memory.exhausted(error) else "failed. See its log"
                    scheduler.give_up(ApiError(f"The server has {cause}.", status=500))
        except KeyboardInterrupt:
            scheduler.give_up(ApiError("The server is shutting down.", status=503))
    thread.join(2 * _PATIENCE_SECONDS)


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt
