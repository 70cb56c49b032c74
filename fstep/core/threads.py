"""Using a CPU's threads so that their number changes no bit.

torch cuts an operation into as many parts as it has threads. A sum then adds in another order, and a vectorized
function computes other elements by its scalar code. So in an exact run torch has one thread, and fstep's kernels cut
their own work into parts that depend only on its size. The parts run on as many threads as torch had.
"""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

VECTOR = 64
"""The most elements that a CPU's vectorized loop takes at once. Those after the last whole vector round otherwise."""
R = TypeVar("R")
PART = 512
"""Rows or columns. Handing a part to a thread takes about 0.1 ms, so smaller ones are slower."""


class _Helpers(NamedTuple):
    pool: ThreadPoolExecutor
    threads: int
    """As many as torch had, the caller's among them."""


_helpers: _Helpers | None = None
_entered = 0
_lock = threading.Lock()
_within = threading.local()


@contextmanager
def fixed() -> Iterator[None]:
    """In this block, and in the whole process, no result depends on the number of threads."""
    global _helpers, _entered
    with _lock:
        if not _entered:
            threads = torch.get_num_threads()
            pool = ThreadPoolExecutor(max(1, threads - 1), "fstep-part", torch.set_num_threads, (1,))
            _helpers = _Helpers(pool, threads)
            torch.set_num_threads(1)
        _entered += 1
    try:
        yield
    finally:
        with _lock:
            _entered -= 1
            if _helpers and not _entered:
                _helpers.pool.shutdown()
                torch.set_num_threads(_helpers.threads)
                _helpers = None


def are_fixed() -> bool:
    return _helpers is not None


def count() -> int:
    """The threads that do this process's arithmetic."""
    return _helpers.threads if _helpers else torch.get_num_threads()


def parts(size: int, most: int = PART) -> list[slice]:
    """Cut `size` into a power of two of nearly equal parts, of about `most` or fewer."""
    if size <= most:
        return [slice(0, size)]
    step = -(-size // 2 ** ((size - 1) // most).bit_length())
    step += -step % 16  # whole vectors, and few distinct shapes
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def by_rows(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """`function(*tensors)`, where all are [..., rows, columns], as are its results, and it treats each row alone."""
    if _helpers is None or tensors[0].ndim < 2 or tensors[0].shape[-2] <= PART:
        return function(*tensors)
    rows = tensors[0].shape[-2]
    outputs: list[Tensor] = []
    allocating = threading.Lock()

    def fill(part: slice) -> bool:
        result = function(*(x[..., part, :] for x in tensors))
        pieces = (result,) if isinstance(result, Tensor) else result
        with allocating:
            outputs.extend(x.new_empty(*x.shape[:-2], rows, x.shape[-1]) for x in pieces[len(outputs) :])
        for output, piece in zip(outputs, pieces, strict=True):
            output[..., part, :] = piece
        return isinstance(result, Tensor)

    is_one, *_ = each(fill, parts(rows))
    return outputs[0] if is_one else tuple(outputs)


def each(function: Callable[..., R], *arguments: Iterable[Any]) -> list[R]:
    """`map`, without gradients or autocast. Within `fixed`, several calls run at once."""
    items = list(zip(*arguments, strict=True))
    results: dict[int, R] = {}
    tickets = itertools.count()
    inference = torch.is_inference_mode_enabled()

    def work() -> None:
        nested = getattr(_within, "part", False)
        _within.part = True
        try:
            with torch.inference_mode(inference), torch.no_grad(), torch.autocast("cpu", enabled=False):
                while (index := next(tickets)) < len(items):
                    results[index] = function(*items[index])
        finally:
            _within.part = nested

    # A dispatch mode, such as a recording, sees only its own thread.
    alone = getattr(_within, "part", False) or torch._C._len_torch_dispatch_stack()  # noqa: SLF001
    helpers = None if alone else _helpers
    helping = [helpers.pool.submit(work) for _ in range(min(helpers.threads, len(items)) - 1)] if helpers else []
    try:
        work()
    finally:
        for helper in helping:
            if not helper.cancel():
                helper.result()
    return [results[index] for index in range(len(items))]
