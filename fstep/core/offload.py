"""Keeping the optimizer's state in host memory, and bringing it to the GPU a few tensors at a time."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fstep.optim.optimizers import Slots

# Copies between a GPU and pinned host memory, on a stream of their own, so that they overlap the compute.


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


T = TypeVar("T")
_ALIGNMENT, _SLAB_OVER_TENSOR, _LARGEST_SLAB = 256, 8, 2**31
_Moves = dict[tuple[str, str], Transfer]


class StateOffload:
    """It moves the slots that have their parameter's shape. On a CPU there is nothing to move."""

    def __init__(self) -> None:
        self._spare: list[Tensor] = []

    def parked(self, slots: Slots, param: Tensor) -> Slots:
        """`slots`, on the host."""
        moving = (key for key in _following(slots, param) if not slots[key].is_cpu)
        return slots | {key: to_host(slots[key], self._pinned(slots[key])).wait(host=True) for key in moving}

    def staged(
        self, slots: dict[str, Slots], params: Mapping[str, Tensor], calls: Sequence[tuple[T, list[str]]]
    ) -> Iterator[T]:
        """Each call, while the slots of its names are on the device. Its neighbours' travel meanwhile."""

        def fetch(names: Iterable[str]) -> _Moves:
            keys = ((name, key) for name in names for key in _following(slots[name], params[name]))
            away = [(name, key) for name, key in keys if slots[name][key].device != params[name].device]
            return {(name, key): to_device(slots[name][key], params[name].device) for name, key in away}

        def arrive(moves: _Moves) -> None:
            for (name, key), transfer in moves.items():
                slots[name][key] = transfer.wait()

        coming, leaving, last = fetch(calls[0][1] if calls else ()), _Moves(), list[Transfer]()
        for (call, names), (_, following) in zip(calls, [*calls[1:], (None, [])], strict=False):
            homes = {(name, key): slots[name][key] for name, key in coming}
            arrive(coming)
            coming = fetch(following)
            yield call
            arrive(leaving)
            keys = [(name, key) for name in names for key in _following(slots[name], params[name])]
            leaving = {
                (name, key): to_host(slot, self._home(slot, homes.get((name, key))))
                for name, key in keys
                if not (slot := slots[name][key]).is_cpu
            }
            last = [*last, *leaving.values()][-1:]
        arrive(leaving)
        for transfer in last:  # the copies share a stream, so all of them are then on the host
            transfer.wait(host=True)

    def _home(self, slot: Tensor, earlier: Tensor | None) -> Tensor:
        fits = earlier is not None and earlier.dtype == slot.dtype and earlier.is_pinned()
        return earlier if earlier is not None and fits else self._pinned(slot)

    def _pinned(self, like: Tensor) -> Tensor:
        """torch rounds each pinned block up to a power of two, so several tensors are cut from one such block."""
        size = -(-like.nbytes // _ALIGNMENT) * _ALIGNMENT
        at = next((at for at, spare in enumerate(self._spare) if len(spare) >= size), len(self._spare))
        if at == len(self._spare):
            wanted = max(size, min(_SLAB_OVER_TENSOR * size, _LARGEST_SLAB), 1)
            self._spare.append(torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8, pin_memory=True))
        own, self._spare[at] = self._spare[at][: like.nbytes], self._spare[at][size:]
        return own.view(like.dtype).view(like.shape)


def _following(slots: Slots, param: Tensor) -> list[str]:
    """A DTensor, as an optimizer of whole matrices has when they are sharded, stays on its mesh."""
    return [key for key, x in slots.items() if type(x) is Tensor and x.ndim and x.shape == param.shape and x.numel()]
