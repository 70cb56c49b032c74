"""Copies between a GPU and pinned host memory, on a stream of their own, so that they overlap the compute."""

import functools
from typing import Any

import torch
from torch import Tensor


class Transfer:
    """A copy under way. It starts once the device has done the work that it was given so far.

    It holds both tensors until `wait`, since their memory belongs to the main stream, which would reuse it.
    """

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self._device = target.device if source.is_cpu else source.device
        self._source, self._target, self._end = source, target, None
        if source.device == target.device:
            target.copy_(source)
            return
        stream = _stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._end = stream.record_event()

    def wait(self, host: bool = False) -> Tensor:
        """The copy. The device's later work waits for it. The host must too, with `host`, before it reads one."""
        if self._end is not None:
            torch.cuda.current_stream(self._device).wait_event(self._end)
            if host:
                self._end.synchronize()
        self._source = self._target
        return self._target

    def __del__(self) -> None:
        if self._source is not self._target:
            self.wait()


@torch.no_grad()
def to_host(tensor: Tensor, out: Tensor | None = None) -> Transfer:
    """`out` must be pinned. torch rounds a pinned block up to a power of two, so send a large tensor in pieces."""
    return Transfer(tensor, torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda) if out is None else out)


@torch.no_grad()
def to_device(tensor: Tensor, device: torch.device, out: Tensor | None = None) -> Transfer:
    return Transfer(tensor, torch.empty_like(tensor, device=device) if out is None else out)


@functools.cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
