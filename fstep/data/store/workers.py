"""`map` on every core, for work that is pure Python.

The workers are forked. A spawned one would spend seconds on imports, run again a script that has no main guard, and
find nothing that a notebook has defined.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

MOST_WORKERS = 12
"""One process reads and writes for all of them, and cannot keep more busy."""

T = TypeVar("T")
R = TypeVar("R")

_function: Callable[[Any], Any]


def worker_count() -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:  # where a fork is unsafe or refused
        return 1
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def map_on_cores(function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """`function` of each item, in order.

    What a worker does not deliver is done in this process, so the results and the errors are those of plain `map`.
    """
    if (count := worker_count()) < 2:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (function,))
    pending: deque[tuple[T, Future[R] | None]] = deque()

    def oldest() -> R:
        item, future = pending.popleft()
        return future.result() if future and not future.exception() else function(item)

    try:
        while True:
            try:
                item = next(items)
            except Exception as error:  # the end, or a fault that must not overtake those of earlier items
                while pending:
                    yield oldest()
                if isinstance(error, StopIteration):
                    return
                raise
            pending.append((item, _submit(pool, item)))
            if len(pending) > 2 * count:
                yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def _submit(pool: ProcessPoolExecutor, item: object) -> Future[Any] | None:
    """None where the item cannot be pickled, or the pool has lost a worker."""
    with contextlib.suppress(Exception), warnings.catch_warnings():
        # Python warns of a fork beside threads, whose locks the child may need. These children only compute.
        warnings.simplefilter("ignore", DeprecationWarning)
        return pool.submit(_call, pickle.dumps(item))
    return None


def _begin(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # the parent's garbage may hold memory on a GPU, which a child must not free
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # a processor may use it, and the parent's threads are not here
        torch.set_num_threads(1)
    # Ctrl-C and a scheduler signal the whole group, and the parent decides what follows.
    for number in signal.SIGINT, signal.SIGHUP, signal.SIGUSR1:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """The orphan of a killed parent would wait for ever, and hold the cache's lock."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: bytes) -> Any:
    return _function(pickle.loads(item))
