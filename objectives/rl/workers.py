"""A few threads for the episodes' calls, and a time limit that does not charge a call for the load of the others.

Calls that run together slow each other in two ways. They queue, for a lock or a server: so the clock starts again
whenever one returns. Or they share the GIL, the cores or the event loop: so while those are busy, the clock counts
only one call's share of the time.
"""

import ctypes
import inspect
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import psutil

from fstep import waiting
from fstep.errors import InputError

T = TypeVar("T")
Job = Generator[Callable[[], Any], Future[Any], T]
"""An episode's calls. It yields each function for a worker to call, and is sent that call's outcome.

Its own code runs on the caller's thread, so an error there is never taken for the call's.
"""

LONGEST_TICK_SECONDS = 2  # a longer gap is no call's, as when the job was suspended
_BUSY_CORES = 0.05  # with fewer in use, the calls are taken to be waiting


class _Interrupt(BaseException):
    """Ends a call that is overdue. It passes through the user's `except Exception`."""


class _Call(NamedTuple):
    episode: int
    outcome: Future[Any]
    cancel: Callable[[], object] | None = None
    """Cancels the call, once it has become a coroutine on the event loop."""


class Slots:
    """The calls that may be under way at once, in all the rollouts of a rank."""

    def __init__(self, count: int) -> None:
        self.count = self._free = count
        self._changed = threading.Condition()

    @contextmanager
    def taken(self, count: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= count)
            self._free -= count
        try:
            yield
        finally:
            with self._changed:
                self._free += count
                self._changed.notify_all()


class Workers:
    """Runs the jobs of these `episodes` on a thread for each of the `slots`, with a limit of `seconds` for each call.

    If they are `pinned`, an episode always gets the same thread, since some objects, such as SQLite's, serve only the
    thread that made them.
    """

    def __init__(self, episodes: Sequence[int], slots: Slots, seconds: float, pinned: bool) -> None:
        self._slots = slots
        self._count = min(slots.count, len(episodes))
        self._lanes = {episode: index % self._count for index, episode in enumerate(episodes)}
        self._seconds = seconds
        self._tick_seconds = min(max(seconds / 20, 0.1), 1)
        self._pinned = pinned
        self._threads: dict[int, WorkerThread] = {}
        self._running: dict[int, _Call] = {}
        self._lost_to: dict[int, int] = {}
        """For each lane that has lost a thread, the episode whose call first kept it."""

    def run(self, jobs: Mapping[int, Job[T]]) -> dict[int, T]:
        """Run each episode's job, and return their results. After an error, the calls under way still end."""
        with self._slots.taken(min(self._count, len(jobs))):
            return self._run(jobs)

    def _run(self, jobs: Mapping[int, Job[T]]) -> dict[int, T]:
        backlogs = self._backlogs(list(jobs))
        results: dict[int, T] = {}

        def advance(lane: int, episode: int | None, outcome: Any = None) -> None:
            while episode is not None:
                try:
                    self._start(lane, episode, jobs[episode].send(outcome))
                    return
                except StopIteration as end:
                    results[episode] = end.value
                episode = next(backlogs[lane], None)
                outcome = None

        try:
            for lane, backlog in enumerate(backlogs):
                advance(lane, next(backlog, None))
            while self._running:
                for lane, call in self._next_to_end().items():
                    advance(lane, call.episode, call.outcome)
        except Exception:
            with suppress(InputError):
                while self._running:
                    self._next_to_end()
            raise
        finally:
            self._abandon()
        return {episode: results[episode] for episode in jobs}

    def was_moved(self, episode: int) -> bool:
        """Whether another episode's call has cost this one its thread."""
        return self._pinned and self._lost_to.get(self._lanes[episode], episode) != episode

    def close(self) -> None:
        while self._threads:
            self._threads.popitem()[1].close()

    def _backlogs(self, episodes: list[int]) -> list[Iterator[int]]:
        """The episodes that each lane is to take. Lanes that are not pinned draw on one backlog."""
        if not self._pinned:
            return [iter(episodes)] * self._count
        return [iter([e for e in episodes if self._lanes[e] == lane]) for lane in range(self._count)]

    def _start(self, lane: int, episode: int, function: Callable[[], Any]) -> None:
        if lane not in self._threads:
            with starting_a_thread():
                self._threads[lane] = WorkerThread()
        self._running[lane] = _Call(episode, self._threads[lane].submit(function))

    def _next_to_end(self) -> dict[int, _Call]:
        """Wait until some calls have ended, or else all are overdue. Return those by lane."""
        outcomes = [call.outcome for call in self._running.values()]
        clock = _Clock(len(outcomes), has_coroutines=any(call.cancel for call in self._running.values()))
        while not futures.wait(outcomes, self._tick_seconds, futures.FIRST_COMPLETED).done:
            try:
                waiting.raise_after_grace(clock.started)
            except waiting.StoppedError:
                self._abandon()
                raise
            clock.tick()
            if clock.blocked > self._seconds:
                self._abandon()
                raise InputError(
                    f"An async tool has blocked the event loop, which all episodes share, for {self._seconds:g} "
                    "seconds (objective.tool_timeout). Make it a plain function, and run the same command to go on."
                )
            if clock.used > self._seconds and not clock.blocked:
                overdue = Future[Any]()
                overdue.set_exception(waiting.OverdueError(f"did not return within {self._seconds:g} seconds"))
                return {lane: _Call(call.episode, overdue) for lane, call in self._abandon().items()}
        ended = {}
        for lane, call in list(self._running.items()):
            if not call.outcome.done():
                continue
            del self._running[lane]
            if call.outcome.exception() is None and inspect.isawaitable(awaitable := call.outcome.result()):
                with starting_a_thread():
                    self._running[lane] = _Call(call.episode, *waiting.EVENTS.start(awaitable))
            else:
                ended[lane] = call
        return ended

    def _abandon(self) -> dict[int, _Call]:
        """Interrupt the calls under way, and return them. A thread that does not come back is left to itself."""
        calls, self._running = self._running, {}
        for lane, call in calls.items():
            (call.cancel or self._threads[lane].interrupt)()
        on_threads = {lane: call for lane, call in calls.items() if not call.cancel}
        if len(on_threads) < len(calls):
            waiting.EVENTS.leave_if_blocked()
        futures.wait([call.outcome for call in on_threads.values()], 1 if self._pinned else 0)
        for lane, call in on_threads.items():
            if not (call.outcome.done() and isinstance(call.outcome.exception(), _Interrupt)):
                self._threads.pop(lane).close()
                self._lost_to.setdefault(lane, call.episode)
        return calls


@contextmanager
def starting_a_thread() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(
            f"No thread could be started for a tool ({error}). Lower objective.tool_concurrency, and run the same "
            "command to go on."
        ) from error


class WorkerThread:
    """A thread for a series of calls. It never holds up an exit."""

    def __init__(self) -> None:
        self._calls = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._thread = threading.Thread(target=self._serve, name="fstep-worker", daemon=True)
        self._thread.start()

    @property
    def ident(self) -> int:
        return self._thread.ident or 0

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        outcome = Future[Any]()
        self._calls.put((function, outcome))
        return outcome

    def interrupt(self) -> None:
        """Raise an exception in its call, at the next line of Python. An endless loop would slow all later calls."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), ctypes.py_object(_Interrupt))

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        with suppress(_Interrupt):  # it may come just after its call has ended
            for function, outcome in iter(self._calls.get, None):
                waiting.settle(function, outcome)


class _Clock:
    """Counts the seconds that each of several calls has had for itself."""

    def __init__(self, calls: int, has_coroutines: bool) -> None:
        self.started = self._now = time.monotonic()
        self.used = 0.0
        self.blocked = 0.0
        """The seconds for which one coroutine has kept the event loop."""
        self._calls = calls
        self._has_coroutines = has_coroutines
        self._ping: threading.Event | None = None
        self._task: object = None
        self._in_threads = _cpu_seconds_of_threads()
        self._in_children: float | None = None

    def tick(self) -> None:
        before, self._now = self._now, time.monotonic()
        cores = self._cores_in_use(self._now - before)
        elapsed = min(self._now - before, LONGEST_TICK_SECONDS)
        share = elapsed if cores < _BUSY_CORES else elapsed * min(1, max(1, cores) / self._calls)
        if self._ping and not self._ping.is_set():
            task, self._task = self._task, waiting.EVENTS.current_task()
            self.blocked = self.blocked + share if self._task is task else share
            self.used += elapsed / self._calls
        else:
            self._ping = waiting.EVENTS.ping() if self._has_coroutines else None
            self.blocked = 0.0
            self.used += share

    def _cores_in_use(self, elapsed: float) -> float:
        """The cores that the other threads have used since the last tick or, if they were idle, the subprocesses."""
        before, self._in_threads = self._in_threads, _cpu_seconds_of_threads()
        in_threads = (self._in_threads - before) / elapsed
        earlier = self._in_children
        # Listing the processes takes the GIL thousands of times, which is slow while other threads want it.
        self._in_children = _cpu_seconds_of_children() if in_threads < _BUSY_CORES else None
        if earlier is None or self._in_children is None:
            return max(in_threads, _BUSY_CORES)
        return in_threads + (self._in_children - earlier) / elapsed


def _cpu_seconds_of_threads() -> float:
    return time.process_time() - time.thread_time()


def _cpu_seconds_of_children() -> float:
    """The CPU time of all this process's descendants, living or ended."""
    ours = psutil.Process()
    total = sum(ours.cpu_times()[2:4])
    for child in ours.children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:4])
    return float(total)
