"""Running each check in a process of its own, so that one which crashes or spoils the device takes no other along."""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, cast

Result = dict[str, Any]
"""Its "status" is passed, failed or skipped. A check that sets none has passed."""

_AHEAD = 2  # jobs that import their libraries while they wait for a turn
_CONTEXT = multiprocessing.get_context("forkserver")


class Job:
    """`function` is "module:function". It yields results, which may have names of their own."""

    def __init__(self, section: str, name: str, function: str, *arguments: Any) -> None:
        self.label = {"section": section, "name": name}
        self.function = function
        self.arguments = arguments


def preload(modules: list[str]) -> None:
    """Every job is forked from a process that has imported these. None of them may start CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # The fork server does not get this process's own path.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    _CONTEXT.set_forkserver_preload(modules)


def run(jobs: Iterable[Job], workers: int, deadline: float) -> Iterator[Result]:
    """The results as they come. What has not ended by the deadline, on `time.monotonic`, is reported as unfinished."""
    queue = list(jobs)
    waiting: list[tuple[Connection, Job, Any]] = []
    running: dict[Any, tuple[Job, Any]] = {}
    try:
        while (queue or waiting or running) and time.monotonic() < deadline:
            while queue and len(waiting) + len(running) < workers + _AHEAD:
                ours, theirs = _CONTEXT.Pipe()
                process = _CONTEXT.Process(target=_serve, args=(queue[0], theirs))
                process.start()
                theirs.close()
                waiting.append((ours, queue.pop(0), process))
            while waiting and len(running) < workers:
                pipe, job, process = waiting.pop(0)
                running[pipe] = job, process
                with contextlib.suppress(ConnectionError):  # one that failed on import has already reported
                    pipe.send("go")
            for ready in cast(list[Connection], wait(list(running), max(0, deadline - time.monotonic()))):
                job, process = running[ready]
                try:
                    yield {**job.label, "status": "passed", **ready.recv()}
                except (EOFError, ConnectionError):
                    process.join()
                    del running[ready]
                    if process.exitcode:
                        yield {**job.label, "status": "failed", "why": f"its process ended with {process.exitcode}"}
        for job in [*(job for job, _ in running.values()), *(job for _, job, _ in waiting), *queue]:
            yield {**job.label, "status": "failed", "why": "the time ran out before it ended; raise --minutes"}
    finally:
        for process in [*(process for _, process in running.values()), *(process for *_, process in waiting)]:
            process.kill()


def _serve(job: Job, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stream in (1, 2):  # what the runs and the libraries say would bury the results
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        function = pkgutil.resolve_name(job.function)
        pipe.recv()
        for result in function(*job.arguments):
            pipe.send(result)
    except Exception:
        pipe.send(failure())


def failure() -> Result:
    """The result for the exception that is being handled."""
    text = traceback.format_exc()
    return {"status": "failed", "why": f"{text.strip().splitlines()[-1]:.300}", "traceback": text}


def verdict(good: object) -> str:
    return "passed" if good else "failed"
