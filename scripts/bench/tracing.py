"""Following the sizes of tensors, which need have no data."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

KINDS = ("allgather", "reduce_scatter", "allreduce")


class Trace(TorchDispatchMode):
    """The most bytes that were alive at once, of those made under it; the collectives; and the matmuls' FLOPs."""

    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak, self.flops, self.collectives = 0, 0, Counter[str]()
        self.bytes = Counter[str]()
        """Of the whole tensors that each kind of collective worked on."""
        self._alive, self._seen = 0, {id(tensor.untyped_storage()) for tensor in known}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for kind in (kind for kind in KINDS if kind in str(func)):
            self.collectives[kind] += 1
            self.bytes[kind] += max(x.nbytes for x in tree_leaves(args) if isinstance(x, torch.Tensor))
        if func.overloadpacket.__name__.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
            left, right = args[-2:]
            self.flops += 2 * left.numel() * right.shape[-1]
        for tensor in tree_leaves(result):
            held = isinstance(tensor, torch.Tensor) and tensor.device.type != "meta"
            if held and id(storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(id(storage))
                self._alive += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._alive)
        return result

    def _free(self, identity: int, size: int) -> None:
        self._seen.discard(identity)
        self._alive -= size
