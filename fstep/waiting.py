"""Waiting for a user's code, which may never return. A time limit ends the wait, and so does a signal to stop."""

import asyncio
import atexit
import collections
import contextlib
import contextvars
import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from fstep.errors import InputError

GRACE_SECONDS = 5.0
"""How long a wait may go on after a signal to stop."""
_POLL_SECONDS = 0.1
_stop_asked: list[float] = []
_handlers: list[tuple[int, Callable[..., None], Any]] = []
"""Each signal that fstep handles, with its handler and the one before it."""
_runners: list[asyncio.Runner] = []
_forking = threading.local()
_abandoned: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("abandoned", default=None)
"""It is set once nobody needs the result that this thread is waiting for."""


class OverdueError(Exception):
    """The code ran past its time limit. A TimeoutError would be the code's own."""


class StoppedError(InputError):
    """A signal asked the run to stop, and the step under way was given up."""


class _Interrupt(BaseException):
    """It passes through the user's `except Exception`."""


def call_with_limit(function: Callable[[], Any], seconds: float) -> Any:
    """Call `function` with a time limit. From the main thread it runs there too, as libraries that set alarms must."""
    if not is_main_thread():
        value = wait_for(on_thread(function), seconds)
        return EVENTS.wait(value, seconds) if inspect.isawaitable(value) else value
    started = time.monotonic()
    running = True

    def interrupt(*_: object) -> None:
        if running and (error := _why_give_up(started, seconds)):
            raise _Interrupt(error)

    try:
        with _ticking(interrupt, lambda: bool(_why_give_up(started, seconds))):
            try:
                value = function()
                if not inspect.iscoroutine(value):
                    return value
                return EVENTS.wait(value, seconds) if _in_event_loop() else _run_here(value)
            finally:
                running = False
    except _Interrupt as interruption:
        raise interruption.args[0] from None


def _run_here(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Await it on the main thread's own event loop. That is kept, since a client or a semaphore is bound to it."""
    if not _runners:
        _runners.append(asyncio.Runner())
        atexit.register(_runners[0].close)
    try:
        return _runners[0].run(coroutine, context=contextvars.copy_context())
    except (_Interrupt, KeyboardInterrupt):
        _runners.pop().close()  # which cancels what was under way
        raise


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def on_thread(function: Callable[[], Any], abandoned: threading.Event | None = None) -> Future[Any]:
    """Call `function` on a thread that never holds up an exit. Once `abandoned` is set, its waits give up at once."""
    future = Future[Any]()
    context = contextvars.copy_context()
    if abandoned:
        context.run(_abandoned.set, abandoned)
    threading.Thread(target=context.run, args=(settle, function, future), name="fstep-call", daemon=True).start()
    return future


def is_aside() -> bool:
    """Whether a call from `on_thread` is still at work."""
    return any(thread.name == "fstep-call" for thread in threading.enumerate())


@contextlib.contextmanager
def even_if_abandoned() -> Iterator[None]:
    """Let the waits in this block go on, as those of a clean-up must."""
    token = _abandoned.set(None)
    try:
        yield
    finally:
        _abandoned.reset(token)


def is_beside_training() -> bool:
    """Whether this thread waits for a task, while training goes on."""
    return _abandoned.get() is not None


def _is_abandoned() -> bool:
    abandoned = _abandoned.get()
    return bool(abandoned and abandoned.is_set())


@contextlib.contextmanager
def _ticking(handler: Callable[..., None], is_due: Callable[[], bool]) -> Iterator[None]:
    """Run `handler` on this thread each second, by a signal that leaves SIGALRM to the user's code.

    A thread sends it where that code is asleep. The kernel sends it where the code holds the GIL, as a regex does.
    """
    over = threading.Event()
    main = threading.get_ident()

    def watch() -> None:
        while not over.wait(_POLL_SECONDS):
            if is_due():
                signal.pthread_kill(main, signal.SIGVTALRM)
                over.wait(1)

    with handling(signal.SIGVTALRM, handler):
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        timer = signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
            over.set()
            watcher.join()
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)  # it discards one that is still on its way


@contextlib.contextmanager
def handling(number: int, handler: Callable[..., None]) -> Iterator[None]:
    """Handle a signal in this block, and only in this process. A forked child gets the handler from before."""
    before = signal.signal(number, handler) or signal.SIG_DFL
    _handlers.append((number, handler, before))
    try:
        yield
    finally:
        signal.signal(number, before)
        _handlers.pop()


def _block_signals() -> None:
    """Hold signals back during a fork. One that came before the child had its own handlers would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [number for number, _, _ in _handlers])


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _leave_the_run() -> None:
    """Rid a forked child of the run's handlers and of its stop. A fork inherits no timer."""
    for number, handler, before in reversed(_handlers):
        if signal.getsignal(number) is handler:
            signal.signal(number, before)
    _stop_asked.clear()
    _runners.clear()
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_leave_the_run)


def _in_event_loop() -> bool:
    """Whether this thread runs an event loop already, as a notebook's does."""
    with contextlib.suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


def run_all(jobs: Sequence[Callable[[], Any]], at_once: int) -> list[Any]:
    """Run the jobs on threads that never hold up an exit. Return their results in order, or raise the first error."""
    results = [Future[Any]() for _ in jobs]
    waiting = collections.deque(zip(jobs, results, strict=True))

    def serve() -> None:
        with contextlib.suppress(IndexError):
            while True:
                settle(*waiting.popleft())

    try:
        for _ in range(min(at_once, len(jobs))):
            threading.Thread(target=serve, name="fstep-each", daemon=True).start()
        return [wait_for(future, math.inf) for future in results]
    finally:
        waiting.clear()


def settle(function: Callable[[], Any], future: Future[Any]) -> None:
    """Call `function`, and give `future` what it returns or raises."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def wait_for(future: Future[Any], seconds: float) -> Any:
    """Return the future's result. Raise OverdueError after `seconds`, or StoppedError after a signal to stop."""
    started = time.monotonic()
    while not futures.wait([future], min(_POLL_SECONDS, seconds)).done:
        if error := _why_give_up(started, seconds):
            raise error
    return future.result()


def _why_give_up(started: float, seconds: float) -> Exception | None:
    now = time.monotonic()
    if _is_abandoned() or any(now > max(asked, started) + GRACE_SECONDS for asked in _stop_asked):
        return StoppedError("A signal came while a reward, a tool or the engine was not answering.")
    return OverdueError(f"did not return within {seconds:g} seconds") if now > started + seconds else None


@contextlib.contextmanager
def stoppable() -> Iterator[Callable[[], None]]:
    """Yield a function for a signal handler to call. From that call on, no wait in the block outlasts the grace."""
    try:
        yield lambda: _stop_asked.append(time.monotonic())
    finally:
        _stop_asked.clear()


def is_stop_asked() -> bool:
    return bool(_stop_asked)


def raise_if_stopped() -> None:
    """Give up the step if a signal has asked the run to stop."""
    if is_stop_asked() or _is_abandoned():
        raise StoppedError("A signal came while a reward or a tool was at work.")


def raise_after_grace(started: float) -> None:
    """Give up a wait that began at `started`, if a signal has asked the run to stop and the grace is over."""
    if error := _why_give_up(started, math.inf):
        raise error


@contextlib.contextmanager
def void_after_signal() -> Iterator[None]:
    """Give up the step, whatever the block returns or raises, if a signal comes before it ends.

    A terminal or a scheduler signals the user's subprocesses too. Their code may hide that, as a score of 0 does.
    """
    raise_if_stopped()
    try:
        yield
    except Exception:
        raise_if_stopped()
        raise
    raise_if_stopped()


def pause(seconds: float) -> None:
    """Sleep, unless a signal asks the run to stop."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_stopped()
        time.sleep(min(left, _POLL_SECONDS))


class Events:
    """One event loop for all coroutines, since a client that they share is bound to the loop that first used it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: threading.Thread | None = None

    def start(self, awaitable: Awaitable[Any]) -> tuple[Future[Any], Callable[[], object]]:
        """Begin to await it. Return its outcome, and a function that cancels it."""
        future = Future[Any]()

        async def run() -> None:
            try:
                future.set_result(await awaitable)
            except BaseException as error:  # SystemExit would end the loop
                future.set_exception(error)

        return future, asyncio.run_coroutine_threadsafe(run(), self._running()).cancel

    def wait(self, awaitable: Awaitable[Any], seconds: float) -> Any:
        future, cancel = self.start(awaitable)
        try:
            return wait_for(future, seconds)
        finally:
            if not future.done():
                cancel()
                self.leave_if_blocked()

    def ping(self) -> threading.Event:
        """Return an event that is set once the loop has come round."""
        answered = threading.Event()
        self._running().call_soon_threadsafe(answered.set)
        return answered

    def current_task(self) -> object:
        return asyncio.current_task(self._running())

    def leave_if_blocked(self) -> None:
        """Give later coroutines a new loop, if one is blocking this one."""
        if not self.ping().wait(1):
            self._loop = None

    def _running(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None or not (self._thread and self._thread.is_alive()):  # a fork has no threads
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._loop.run_forever, name="fstep-events", daemon=True)
                self._thread.start()
            return self._loop


EVENTS = Events()
