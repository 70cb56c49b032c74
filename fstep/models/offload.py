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

from fstep.core.offload import Transfer, to_device, to_host

_PIECE = 2**25  # bytes: torch rounds a pinned block up to a power of two, which could double a large one


class Offload:
    """Moves the tensors that one call of a model saves on a GPU."""

    def __init__(self) -> None:
        self._layers: list[list[ReferenceType[Saved]]] = []  # only the graph keeps them alive
        self._known: Any = WeakIdKeyDictionary()
        self._weight_shapes: set[tuple[int, ...]] = set()
        self._asked: set[int] = set()

    @contextmanager
    def layer(self) -> Iterator[None]:
        """What autograd saves in this block is one layer's."""
        self._advance()
        with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
            yield

    def leave_out(self, weights: Iterable[Tensor]) -> None:
        """Do not move what has the shape of these weights, such as a bf16 copy. They stay on the device anyway."""
        self._weight_shapes.update(tuple(sorted(weight.shape)) for weight in weights)

    def finish(self) -> None:
        """At the end of forward, free the device of the last layers' tensors too."""
        self._advance()
        self._advance()

    def pack(self, tensor: Tensor) -> "Tensor | Saved":
        if tensor.is_cpu or tensor.numel() < 2 or tuple(sorted(tensor.shape)) in self._weight_shapes:
            return tensor.detach()
        version, earlier = self._known.get(tensor, (None, None))  # every layer saves the same rotary angles
        saved = (earlier() if version == tensor._version else None) or Saved(tensor)
        saved.layer = len(self._layers) - 1
        self._known[tensor] = tensor._version, ref(saved)
        self._layers[-1].append(ref(saved))
        return saved

    def unpack(self, saved: "Tensor | Saved") -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        for layer in (saved.layer, saved.layer - 1):
            if layer >= 0 and layer not in self._asked:
                self._asked.add(layer)
                for other in _alive(self._layers[layer : layer + 1]):
                    other.prefetch()
        return saved.fetch()

    def _advance(self) -> None:
        for saved in _alive(self._layers[-2:-1]):
            saved.wait()
        for saved in _alive(self._layers[-1:]):
            saved.offload()
        self._layers.append([])


class Saved:
    """One tensor, on the device, on the host, or on its way."""

    def __init__(self, tensor: Tensor) -> None:
        by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        # A transposed one stays so, as some kernels' backward expects.
        dense = tensor.detach() if tensor.permute(by_stride).is_contiguous() else tensor.detach().contiguous()
        self._meta = torch.empty_like(dense, device="meta")
        self._device = dense.device
        self._on_device: Tensor | None = dense
        self._on_host: list[Tensor] = []
        self._moving: list[Transfer] = []
        self.layer = 0
        """The last layer that saved it, and so the first that needs it."""

    def offload(self) -> None:
        """Start its copy to the host."""
        if self._on_device is not None:
            self._moving = [to_host(piece) for piece in _pieces(self._on_device)]
            self._on_device = None

    def wait(self) -> None:
        """Wait for its transfers. Once it has left, this frees its memory on the device."""
        if self._moving:
            self._on_host = [transfer.wait() for transfer in self._moving]
            self._moving = []

    def prefetch(self) -> None:
        """Start its copy back to the device, unless it is there or on its way."""
        if self._on_device is None:
            self._on_device = torch.empty_like(self._meta, device=self._device)
            pieces = zip(self._on_host, _pieces(self._on_device), strict=True)
            self._moving = [to_device(source, self._device, target) for source, target in pieces]

    def fetch(self) -> Tensor:
        self.prefetch()
        self.wait()
        assert self._on_device is not None
        return self._on_device


def _alive(layers: Iterable[list[ReferenceType[Saved]]]) -> list[Saved]:
    return [saved for layer in layers for reference in layer if (saved := reference())]


def _pieces(dense: Tensor) -> tuple[Tensor, ...]:
    return torch.split(dense.as_strided((dense.numel(),), (1,)), _PIECE // dense.itemsize)
