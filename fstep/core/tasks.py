"""Tasks: work that runs ahead of training, and gives way to it whenever it must wait, as a rollout does for a tool.

A task is a greenlet on the training thread. Only its waits, which it marks with `aside`, go to other threads. So all
arithmetic and all collectives stay on one thread, and timing decides when a result is computed but never what it is.
The ranks agree on which task goes on next, which keeps their collectives in one order.
"""

import contextvars
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import torch

from fstep import waiting
from fstep.core import rng
from fstep.core.rank_group import RankGroup, is_on_every_rank

T = TypeVar("T")
_POLL_SECONDS = 0.02
_CURRENT: contextvars.ContextVar["Task[Any] | None"] = contextvars.ContextVar("task", default=None)


def aside(wait: Callable[[], T]) -> T:
    """Call `wait`. Within a task it runs on another thread, and training goes on meanwhile.

    Every rank must make the call, even with nothing to wait for, and `wait` may use no collective.
    """
    task = _CURRENT.get()
    # These two modes belong to the thread, and cannot be left from inside their block.
    if task is None or torch.is_inference_mode_enabled() or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        return wait()
    result: T = task.wait_for(wait)
    return result


def aside_on_first_rank(group: RankGroup, wait: Callable[[], T]) -> T:
    """Call `wait` on the first rank, as `aside` does, and give its result to every rank."""
    local_wait: Callable[[], Any] = wait if group.rank == 0 else lambda: None
    result: T = group.from_each_rank(lambda: aside(local_wait))[0]
    return result


def until_due() -> None:
    """Within a task, suspend it until its result is asked for."""
    if (task := _CURRENT.get()) and not task.is_due:
        task.suspend()


class Task(Generic[T]):
    """A function that has begun. It has its own context variables, gradient mode and global random generators."""

    def __init__(self, work: Callable[[], T]) -> None:
        from greenlet import greenlet  # only a run with a lag needs it

        self.outcome = Future[T]()
        self.wait: Future[Any] | None = None
        self.is_due = False
        self._abandoned = threading.Event()
        self._greenlet = greenlet(lambda: self._run(work))
        self._greenlet.gr_context = contextvars.copy_context()
        self._restore_modes = _modes()

    @property
    def is_ready(self) -> bool:
        """Whether it can go on, as far as this rank knows."""
        return not self.outcome.done() and (self.wait.done() if self.wait else self.is_due)

    def resume(self) -> None:
        """Run it until it waits or ends."""
        restore_callers = _modes()
        self._restore_modes()
        try:
            self._greenlet.switch()
        finally:
            self._restore_modes = _modes()
            restore_callers()

    def wait_for(self, wait: Callable[[], Any]) -> Any:
        """Run `wait` on another thread, and suspend this task until it has ended."""

        def outside_the_task() -> Any:
            _CURRENT.set(None)
            return wait()

        if self._abandoned.is_set():  # it is cleaning up
            return wait()
        self.wait = future = waiting.on_thread(outside_the_task, self._abandoned)
        self.suspend()
        self.wait = None
        return future.result()

    def suspend(self) -> None:
        assert self._greenlet.parent is not None
        self._greenlet.parent.switch()

    def interrupt(self) -> None:
        """Tell its wait to give up."""
        self._abandoned.set()

    def unwind(self) -> None:
        """Once its wait has given up, leave its blocks, so that it closes what it has opened."""
        futures.wait([self.wait] if self.wait else [], waiting.GRACE_SECONDS)
        restore_callers = _modes()
        self._greenlet.throw()
        restore_callers()

    def _run(self, work: Callable[[], T]) -> None:
        _CURRENT.set(self)
        try:
            self.outcome.set_result(work())
        except (Exception, SystemExit) as error:
            self.outcome.set_exception(error)
        _CURRENT.set(None)  # or a cycle would keep the result


def _modes() -> Callable[[], None]:
    """Return a function that puts the thread's gradient mode and the global generators back as they are now."""
    restore_generators = rng.restorer()
    has_gradients = torch.is_grad_enabled()

    def restore() -> None:
        restore_generators()
        torch.set_grad_enabled(has_gradients)

    return restore


class Tasks(ExitStack):
    """The tasks under way, oldest first. Every rank makes the same calls. Leaving its context abandons them."""

    def __init__(self, group: RankGroup) -> None:
        super().__init__()
        self._group = group
        self._running: list[Task[Any]] = []
        self.callback(self._abandon)

    def start(self, work: Callable[[], T]) -> Task[T]:
        """Run `work` up to its first wait."""
        task = Task(work)
        self._running.append(task)
        self._resume(task)
        return task

    def advance(self) -> None:
        """Resume the tasks whose wait is over on every rank, until none is."""
        while self._running:
            by_rank = self._group.all_gather([task.is_ready for task in self._running])
            ready = [task for task, *flags in zip(self._running, *by_rank, strict=True) if all(flags)]
            if not ready:
                return
            for task in ready:
                self._resume(task)

    def result(self, task: Task[T]) -> T:
        """Advance all tasks until this one has ended. Return its result, or raise its error."""
        task.is_due = True
        self.advance()
        while not task.outcome.done():
            waits = [other.wait for other in self._running if other.wait]
            if self._group.size > 1:  # one that is over here may not be on another rank
                waits = [wait for wait in waits if not wait.done()]
            futures.wait(waits, _POLL_SECONDS, futures.FIRST_COMPLETED)
            self.advance()
        return task.outcome.result()

    def _resume(self, task: Task[Any]) -> None:
        task.resume()
        if task.outcome.done():
            self._running.remove(task)
            error = task.outcome.exception()
            # An error is kept for whoever asks for the result, unless the other ranks may have gone on without it.
            if error and self._group.size > 1 and not is_on_every_rank(error):
                raise error

    def _abandon(self) -> None:
        for task in self._running:
            task.interrupt()
        while self._running:
            self._running.pop().unwind()
