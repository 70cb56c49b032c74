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
    """The most bytes that were alive at once, of those made under it, and the collectives."""

    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak, self.collectives = 0, Counter[str]()
        self._alive, self._seen = 0, {id(tensor.untyped_storage()) for tensor in known}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.collectives.update(kind for kind in KINDS if kind in str(func))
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
