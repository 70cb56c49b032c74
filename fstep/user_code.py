"""A user's function, named in a config as "file.py:function"."""

import asyncio
import collections
import contextlib
import hashlib
import importlib.util
import inspect
import math
import queue
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any

from fstep.errors import InputError, suggest
from fstep.settings import using_path

IN_PYTHON = "<python>:"
"""How a config names a function that was passed to `fstep.train` itself."""


def name_of(function: Callable[..., Any]) -> str:
    """The same in every process, so that a resume knows it."""
    named = getattr(function, "func", function)  # a partial
    return IN_PYTHON + getattr(named, "__name__", type(named).__name__)


def locate(reference: str, key: str) -> tuple[Path, str]:
    """The file and the name in `reference`, without running anything. `key` is the config key, for messages."""
    file, _, name = reference.rpartition(":")
    if reference.startswith(IN_PYTHON):
        raise InputError(f"{key}: {name} was passed to fstep.train as a function. Pass it there again.")
    if not file.endswith(".py") or not name.isidentifier():
        raise InputError(f'{key}: {reference!r} does not name a function. Write it as "file.py:function".')
    with using_path(file, key):
        if not Path(file).is_file():
            raise InputError(f"{key}: there is no file {file}. Paths are relative to the working directory.")
    return Path(file), name


def source_digest(reference: str, key: str) -> str:
    """A hash of the file that holds the function."""
    return hashlib.sha256(locate(reference, key)[0].read_bytes()).hexdigest()


def code_digest(function: Callable[..., Any]) -> str:
    """A hash of the function's own source, where Python still has that."""
    try:
        source = inspect.getsource(getattr(function, "func", function))
    except (OSError, TypeError):
        source = ""
    return hashlib.sha256(source.encode(errors="replace")).hexdigest()


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """Run the file and return the function."""
    return load_functions({reference: key})[reference]


def load_functions(keys: Mapping[str, str]) -> dict[str, Callable[..., Any]]:
    """Each file is run once, so that its functions, such as a tool and a reward, share its globals."""
    modules, functions = dict[Path, ModuleType](), {}
    for reference, key in keys.items():
        file, name = locate(reference, key)
        module = modules[file.resolve()] = modules.get(file.resolve()) or _run(reference, key)
        if not callable(function := getattr(module, name, None)):
            defined = [n for n, value in vars(module).items() if inspect.isfunction(value)]
            hint = suggest(name, defined) if defined else "It defines none."
            raise InputError(f"{key}: {file} has no function {name}. {hint}")
        functions[reference] = function
    return functions


def _run(reference: str, key: str) -> ModuleType:
    file = locate(reference, key)[0]
    spec = importlib.util.spec_from_file_location(f"fstep_user_{source_digest(reference, key)[:16]}", file)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up here
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # the file may import its neighbours, as a script can
    try:
        # Compiled from source: cached bytecode can miss an edit made within the same second.
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    except Exception as error:
        raise InputError(f"{key}: {file} failed to load: {type(error).__name__}: {error}") from error
    return module


# Waiting for a user's code, which may never return. A time limit ends the wait, and so does a signal to stop.


GRACE_SECONDS = 5.0
_POLL_SECONDS = 0.1
_stop_asked: list[float] = []


class OverdueError(Exception):
    """The code ran past its time limit. A TimeoutError would be the code's own."""


class StoppedError(InputError):
    """A signal asked the run to stop, and the step under way was given up."""


class _Interrupt(BaseException):
    """It passes through the user's `except Exception`."""


@contextlib.contextmanager
def stoppable() -> Iterator[Callable[[], None]]:
    """It gives what a signal handler calls. From then to the end of the block, no wait outlasts the grace."""
    try:
        yield lambda: _stop_asked.append(time.monotonic())
    finally:
        _stop_asked.clear()


def _why_give_up(started: float, seconds: float) -> Exception | None:
    now = time.monotonic()
    if any(now > max(asked, started) + GRACE_SECONDS for asked in _stop_asked):
        return StoppedError("A signal came while a reward, a tool or the engine was not answering.")
    return OverdueError(f"did not return within {seconds:g} seconds") if now > started + seconds else None


def result(future: "Future[Any]", seconds: float) -> Any:
    started = time.monotonic()
    while not futures.wait([future], min(_POLL_SECONDS, seconds)).done:
        if error := _why_give_up(started, seconds):
            raise error
    return future.result()


def each(jobs: Sequence[Callable[[], Any]], at_once: int) -> list[Any]:
    """Their results in order, or the first one's error. Unlike a pool's, these threads never hold up an exit."""
    results = [Future[Any]() for _ in jobs]
    waiting = collections.deque(zip(jobs, results, strict=True))

    def serve() -> None:
        with contextlib.suppress(IndexError):
            while True:
                _settle(*waiting.popleft())

    try:
        for _ in range(min(at_once, len(jobs))):
            threading.Thread(target=serve, name="fstep-each", daemon=True).start()
        return [result(future, math.inf) for future in results]
    finally:
        waiting.clear()


def _settle(function: Callable[[], Any], future: "Future[Any]") -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def call(function: Callable[[], Any], seconds: float) -> Any:
    """Called from the main thread, `function` runs there too: libraries that set alarms work nowhere else."""
    if threading.current_thread() is not threading.main_thread():
        with contextlib.closing(Worker()) as worker:
            return worker.call(function, seconds)
    started, running = time.monotonic(), True

    def interrupt(*_: object) -> None:
        if running and (error := _why_give_up(started, seconds)):
            raise _Interrupt(error)

    try:
        with _ticking(interrupt, lambda: bool(_why_give_up(started, seconds))):
            try:
                found = function()
                if not inspect.iscoroutine(found):
                    return found
                return _EVENTS.wait(found, seconds) if _in_event_loop() else asyncio.run(found)
            finally:
                running = False
    except _Interrupt as interruption:
        raise interruption.args[0] from None


@contextlib.contextmanager
def _ticking(handler: Callable[..., None], is_due: Callable[[], bool]) -> Iterator[None]:
    """Run `handler` on this thread each second, by a signal that leaves SIGALRM to the user's code.

    A thread sends it where that code is asleep. The kernel sends it where the code holds the GIL, as a regex does.
    """
    over, main = threading.Event(), threading.get_ident()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            if is_due():
                signal.pthread_kill(main, signal.SIGVTALRM)
                over.wait(1)

    before, watcher = signal.signal(signal.SIGVTALRM, handler), threading.Thread(target=watch, daemon=True)
    watcher.start()
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        over.set()
        watcher.join()
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # it discards one that is still on its way
        signal.signal(signal.SIGVTALRM, before or signal.SIG_DFL)


def _in_event_loop() -> bool:
    """As in a notebook, whose own loop is busy with us."""
    with contextlib.suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


class Worker:
    """One thread for a series of calls, since some objects, such as SQLite's, serve only the thread that made them.

    Python cannot end a thread. One whose call is overdue is left to itself, and a new one takes the next call.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    def call(self, function: Callable[[], Any], seconds: float) -> Any:
        """What `function` returns, awaited if it is a coroutine."""
        if self._calls is None:
            self._calls = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(self._calls,), name="fstep-worker", daemon=True).start()
        self._calls.put((function, future := Future[Any]()))
        try:
            found = result(future, seconds)
        finally:
            if not future.done():
                self.close()
        return _EVENTS.wait(found, seconds) if inspect.isawaitable(found) else found

    def close(self) -> None:
        if self._calls is not None:
            self._calls.put(None)
            self._calls = None

    @staticmethod
    def _serve(calls: "queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]") -> None:
        for function, future in iter(calls.get, None):
            _settle(function, future)


class _Events:
    """One event loop for all coroutines, since a client that they share is bound to the loop that first used it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None

    def wait(self, awaitable: Awaitable[Any], seconds: float) -> Any:
        future = Future[Any]()

        async def settle() -> None:
            try:
                future.set_result(await awaitable)
            except BaseException as error:  # SystemExit would end the loop
                future.set_exception(error)

        task = asyncio.run_coroutine_threadsafe(settle(), loop := self._running())
        try:
            return result(future, seconds)
        finally:
            if not future.done():
                task.cancel()
                loop.call_soon_threadsafe((answered := threading.Event()).set)
                if not answered.wait(1) and self._loop is loop:  # a coroutine is blocking it
                    self._loop = None

    def _running(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None or not (self._thread and self._thread.is_alive()):  # a fork has no threads
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, name="fstep-events", daemon=True)
                self._thread.start()
            return self._loop


_EVENTS = _Events()
