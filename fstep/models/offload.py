"""Keeping what each layer saves for backward in pinned host memory.

A layer's tensors leave while the next layer runs forward, and return while the next layer runs backward.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fstep.core import offload as transfers

_PIECE = 2**25  # bytes: torch rounds a pinned block up to a power of two, which could double a large one


class Saved:
    """One tensor, on the device, on the host, or on its way."""

    def __init__(self, tensor: Tensor) -> None:
        by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        # A transposed one stays so, as some kernels' backward expects.
        dense = tensor.detach() if tensor.permute(by_stride).is_contiguous() else tensor.detach().contiguous()
        self._form, self._device = torch.empty_like(dense, device="meta"), dense.device
        self._near: Tensor | None = dense
        self._far: list[Tensor] = []
        self._moving: list[transfers.Transfer] = []
        self.layer = 0
        """The last that saved it, and so the first that needs it."""

    def leave(self) -> None:
        if self._near is not None:
            self._moving, self._near = [transfers.to_host(piece) for piece in _pieces(self._near)], None

    def settle(self) -> None:
        """Once it has left, this frees its memory on the device."""
        if self._moving:
            self._far, self._moving = [transfer.wait() for transfer in self._moving], []

    def send_for(self) -> None:
        if self._near is None:
            self._near = torch.empty_like(self._form, device=self._device)
            pieces = zip(self._far, _pieces(self._near), strict=True)
            self._moving = [transfers.to_device(far, self._device, near) for far, near in pieces]

    def arrived(self) -> Tensor:
        self.send_for()
        self.settle()
        assert self._near is not None
        return self._near


class Offload:
    """For one call of a model on a GPU."""

    def __init__(self) -> None:
        self._layers: list[list[ReferenceType[Saved]]] = []  # only the graph keeps them alive
        self._known: Any = WeakIdKeyDictionary()
        self._weights: set[tuple[int, ...]] = set()
        self._asked: set[int] = set()

    @contextmanager
    def layer(self) -> Iterator[None]:
        """What autograd saves in this block is one layer's."""
        self._advance()
        with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
            yield

    def leave_out(self, weights: Iterable[Tensor]) -> None:
        """These stay on the device anyway, so what has their shape, such as a bf16 copy, is not moved."""
        self._weights.update(tuple(sorted(weight.shape)) for weight in weights)

    def finish(self) -> None:
        """At the end of forward, free the device of the last layers' tensors too."""
        self._advance()
        self._advance()

    def pack(self, tensor: Tensor) -> Tensor | Saved:
        if tensor.is_cpu or tensor.numel() < 2 or tuple(sorted(tensor.shape)) in self._weights:
            return tensor.detach()
        version, earlier = self._known.get(tensor, (None, None))  # every layer saves the same rotary angles
        saved = (earlier() if version == tensor._version else None) or Saved(tensor)
        saved.layer, self._known[tensor] = len(self._layers) - 1, (tensor._version, ref(saved))
        self._layers[-1].append(ref(saved))
        return saved

    def unpack(self, saved: Tensor | Saved) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        for layer in (saved.layer, saved.layer - 1):
            if layer >= 0 and layer not in self._asked:
                self._asked.add(layer)
                for each in _alive(self._layers[layer : layer + 1]):
                    each.send_for()
        return saved.arrived()

    def _advance(self) -> None:
        for saved in _alive(self._layers[-2:-1]):
            saved.settle()
        for saved in _alive(self._layers[-1:]):
            saved.leave()
        self._layers.append([])


def _alive(layers: Iterable[list[ReferenceType[Saved]]]) -> list[Saved]:
    return [saved for layer in layers for each in layer if (saved := each())]


def _pieces(dense: Tensor) -> tuple[Tensor, ...]:
    return torch.split(dense.as_strided((dense.numel(),), (1,)), _PIECE // dense.itemsize)
