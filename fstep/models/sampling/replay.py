"""Replaying a step of sampling as a CUDA graph, which the host launches in one call in place of thousands."""

import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

_CAPTURING = threading.Lock()  # the watch for syncs is a setting of the whole process


class _Own(threading.local):
    """A thread's last graph on each device. The next takes over its memory, which torch would otherwise keep."""

    def __init__(self) -> None:
        self.last: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


_OWN = _Own()


class Replayed:
    """`step` must keep its shapes, and change its state only in place. Each result is overwritten by the next call.

    The first call chooses the kernels, and the second is watched. If that one waits for the device, as a dynamic RoPE
    does, the step cannot be captured and goes on being run.
    """

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self._step, self._calls, self._waits = step, 0, False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        self._calls += 1
        if self._calls == 2:
            return self._watched(x)
        if self._calls == 1 or self._waits:
            return self._step(x)
        graph, given, result = self._captured = self._captured or self._capture(x.clone())
        given.copy_(x)
        graph.replay()
        return result

    def _watched(self, x: Tensor) -> Tensor:
        with _CAPTURING, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._step(x)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        self._waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        return result

    def _capture(self, x: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        """`torch.cuda.graph` would first wait for the device and empty the allocator's cache."""
        stream, last = _OWN.last.get(x.device) or (torch.cuda.Stream(x.device), None)
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.stream(stream):
            graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
            try:
                result = self._step(x)
            finally:
                graph.capture_end()
        _OWN.last[x.device] = stream, graph
        return graph, x, result
