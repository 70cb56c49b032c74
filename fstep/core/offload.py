"""Copies between a GPU and pinned host memory, and the optimizer's state kept on the host by means of them.

The copies run on a stream of their own, so that they overlap the compute.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fstep.optim.optimizers import Slots

T = TypeVar("T")
_Transfers = dict[tuple[str, str], "Transfer"]
"""By the parameter's name and the slot's key."""
_ALIGNMENT = 256
_SLAB_OVER_TENSOR = 8
_LARGEST_SLAB = 2**31


@torch.no_grad()
def to_host(tensor: Tensor, out: Tensor | None = None) -> "Transfer":
    """Start a copy to `out`, which must be pinned.

    Without it, torch rounds a new pinned block up to a power of two, so send a large tensor in pieces.
    """
    return Transfer(tensor, torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda) if out is None else out)


@torch.no_grad()
def to_device(tensor: Tensor, device: torch.device, out: Tensor | None = None) -> "Transfer":
    """Start a copy from pinned memory to `device`."""
    return Transfer(tensor, torch.empty_like(tensor, device=device) if out is None else out)


class Transfer:
    """A copy under way. It starts once the device has done the work that it was given so far.

    It holds both tensors until `wait`, since their memory belongs to the main stream, which would reuse it.
    """

    def __init__(self, source: Tensor, target: Tensor) -> None:
        self._device = target.device if source.is_cpu else source.device
        self._source, self._target = source, target
        self._end = None
        if source.device == target.device:
            target.copy_(source)
            return
        stream = _stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        self._end = stream.record_event()

    def wait(self, host: bool = False) -> Tensor:
        """Make the device's later work wait for the copy, and return it. Pass `host` before the host reads it."""
        if self._end is not None:
            torch.cuda.current_stream(self._device).wait_event(self._end)
            if host:
                self._end.synchronize()
        self._source = self._target
        return self._target

    def __del__(self) -> None:
        if self._source is not self._target:
            self.wait()


@functools.cache
def _stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class StateOffload:
    """Keeps the optimizer's slots on the host, and brings them to the GPU a few at a time. On a CPU it does nothing."""

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []  # what is left of each pinned block

    def parked(self, slots: Slots, param: Tensor) -> Slots:
        """Move a parameter's first `slots` to the host."""
        keys = (key for key in _movable(slots, param) if not slots[key].is_cpu)
        return slots | {key: to_host(slots[key], self._pinned(slots[key])).wait(host=True) for key in keys}

    def staged(
        self, slots: dict[str, Slots], params: Mapping[str, Tensor], calls: Sequence[tuple[T, list[str]]]
    ) -> Iterator[T]:
        """Yield each call while the slots of its names are on the device. Its neighbours' travel meanwhile."""

        def movable(names: Iterable[str]) -> dict[tuple[str, str], Tensor]:
            return {(name, key): slots[name][key] for name in names for key in _movable(slots[name], params[name])}

        def fetch(names: Iterable[str]) -> _Transfers:
            return {
                (name, key): to_device(slot, params[name].device)
                for (name, key), slot in movable(names).items()
                if slot.device != params[name].device
            }

        def finish(transfers: _Transfers) -> None:
            for (name, key), transfer in transfers.items():
                slots[name][key] = transfer.wait()

        upcoming = (names for _, names in calls)
        coming = fetch(next(upcoming, ()))
        leaving: _Transfers = {}
        last = None
        for call, names in calls:
            homes = {(name, key): slots[name][key] for name, key in coming}
            finish(coming)
            coming = fetch(next(upcoming, ()))
            yield call
            finish(leaving)
            leaving = {
                name_and_key: to_host(slot, self._pinned(slot, homes.get(name_and_key)))
                for name_and_key, slot in movable(names).items()
                if not slot.is_cpu
            }
            last = next(reversed(leaving.values()), last)
        finish(leaving)
        if last:  # the copies share a stream, so all of them are then on the host
            last.wait(host=True)

    def _pinned(self, slot: Tensor, earlier: Tensor | None = None) -> Tensor:
        """Pinned memory for `slot`: its `earlier` tensor if that fits, and else a part of a slab.

        torch rounds each pinned block up to a power of two, so several tensors are cut from one such block.
        """
        if earlier is not None and earlier.dtype == slot.dtype and earlier.is_pinned():
            return earlier
        size = -(-slot.nbytes // _ALIGNMENT) * _ALIGNMENT
        index = next((index for index, slab in enumerate(self._slabs) if len(slab) >= size), len(self._slabs))
        if index == len(self._slabs):
            wanted = max(size, min(_SLAB_OVER_TENSOR * size, _LARGEST_SLAB))
            self._slabs.append(torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8, pin_memory=True))
        slab = self._slabs[index]
        self._slabs[index] = slab[size:]
        return slab[: slot.nbytes].view(slot.dtype).view(slot.shape)


def _movable(slots: Slots, param: Tensor) -> list[str]:
    """The keys of the slots that have their parameter's shape. A DTensor, as sharded Muon has, stays on its mesh."""
    return [key for key, x in slots.items() if type(x) is Tensor and x.ndim and x.shape == param.shape and x.numel()]
