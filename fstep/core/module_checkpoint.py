"""Activation checkpointing inside a functional call. Backward recomputes a block after the call has ended.

By then the module has its own weights again. torch offers no hook for that, so two of its functions are wrapped, and
outside `recomputing_in` they do what they did.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from torch.utils import checkpoint

Snapshot = Callable[[], Callable[[], AbstractContextManager[None]]]
"""Captures what a block runs with, where it begins. Its result makes the context for each recomputation."""
_SNAPSHOT: ContextVar[Snapshot | None] = ContextVar("snapshot", default=None)


@contextmanager
def recomputing_in(snapshot: Snapshot) -> Iterator[None]:
    """Have each block that is checkpointed in here recomputed in a context from `snapshot`. It needs `wrap_torch`."""
    token = _SNAPSHOT.set(snapshot)
    try:
        yield
    finally:
        _SNAPSHOT.reset(token)


@functools.cache
def wrap_torch() -> None:
    """Make `torch.utils.checkpoint` heed `recomputing_in`."""
    frame_class: Any = checkpoint._CheckpointFrame  # noqa: SLF001
    function_class: Any = checkpoint.CheckpointFunction
    plain_init = frame_class.__init__

    def init(frame: Any, *args: Any, **kwargs: Any) -> None:
        plain_init(frame, *args, **kwargs)
        if snapshot := _SNAPSHOT.get():
            frame.recompute_fn = functools.partial(_call_in, snapshot(), frame.recompute_fn)

    def apply(cls: Any, function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        if _SNAPSHOT.get():  # the reentrant kind runs a backward of its own, which params with a graph do not survive
            return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)
        return super(function_class, cls).apply(function, preserve_rng_state, *args)

    frame_class.__init__ = init
    function_class.apply = classmethod(apply)


def _call_in(context: Callable[[], AbstractContextManager[None]], function: Callable[..., Any], *args: Any) -> Any:
    with context():
        return function(*args)
