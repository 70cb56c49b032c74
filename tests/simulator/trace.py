"""What the simulated device was asked to do."""

import gc
import sys
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor


class Launch(NamedTuple):
    name: str
    bytes: int
    """Those of each tensor that it reads, and of each that it writes."""
    flops: int = 0
    """Of a matmul."""
    dtype: torch.dtype | None = None
    variant: object = None
    """Of a Triton kernel: all that a real device would compile it again for."""


@attrs.define
class Trace:
    launches: list[Launch] = attrs.field(factory=list)
    syncs: Counter[str] = attrs.field(factory=Counter)
    """The host's waits for the device, by line."""
    peak: int = 0
    """The most bytes that were held, beyond those at the start."""


@attrs.define
class Settings:
    traces: list[Trace] = attrs.field(factory=list)
    warns_of_syncs: bool = False
    graph: Any = None
    """The one that is being captured."""
    replaying: bool = False
    stream: Any = None
    """The side stream that work goes to."""
    dry: bool = False
    """Skip the work on large tensors: see dry.py."""
    counts_only: bool = False
    """Run one program of each Triton kernel: enough to see what it reads and writes."""
    held_by_others: int = 0
    """The bytes of the card that other programs have."""
    device: threading.local = attrs.field(factory=threading.local)
    """Its `index` is the thread's current device, which at first is 0."""


NOW = Settings()


@contextmanager
def tracing() -> Iterator[Trace]:
    gc.collect()  # or garbage of earlier work would count at the start, and be freed meanwhile
    NOW.traces.append(trace := Trace())
    start = torch.ops.simulated.used()
    torch.ops.simulated.reset_peak()
    try:
        yield trace
    finally:
        NOW.traces.pop()
        trace.peak = torch.ops.simulated.peak() - start


def size(tensors: Iterable[object]) -> int:
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors if isinstance(x, Tensor))


def launched(launch: Launch) -> None:
    for trace in NOW.traces:
        trace.launches.append(launch._replace(name=f"replayed {launch.name}") if NOW.replaying else launch)


def synced(why: str) -> None:
    if NOW.graph:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({why})")
    if NOW.warns_of_syncs:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    for trace in NOW.traces:
        lines = ((Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(sys._getframe()))
        outside = (f"{file.name}:{line}" for file, line in lines if not {"torch", "simulator"} & {*file.parts})
        where = next(outside, "backward")
        trace.syncs[f"{where} ({why})"] += 1


def execute(work: Callable[[], Any], written: Iterable[Tensor]) -> Any:
    """`work()`, which changes `written` in place. A graph that is being captured keeps it for later."""
    return NOW.graph.record(work, written) if NOW.graph else work()
