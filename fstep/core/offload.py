"""Keeping the optimizer's state in host memory, and bringing it to the GPU a few tensors at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fstep.core import transfers
from fstep.core.transfers import Transfer
from fstep.optim.optimizers import Slots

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
        return slots | {key: transfers.to_host(slots[key], self._pinned(slots[key])).wait(host=True) for key in moving}

    def staged(
        self, slots: dict[str, Slots], params: Mapping[str, Tensor], calls: Sequence[tuple[T, list[str]]]
    ) -> Iterator[T]:
        """Each call, while the slots of its names are on the device. Its neighbours' travel meanwhile."""

        def fetch(names: Iterable[str]) -> _Moves:
            keys = ((name, key) for name in names for key in _following(slots[name], params[name]))
            away = [(name, key) for name, key in keys if slots[name][key].device != params[name].device]
            return {(name, key): transfers.to_device(slots[name][key], params[name].device) for name, key in away}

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
                (name, key): transfers.to_host(slot, self._home(slot, homes.get((name, key))))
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
