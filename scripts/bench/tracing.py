"""Following the sizes of tensors, which need have no data."""

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

KINDS = ("allgather", "reduce_scatter", "allreduce")
_MATMULS = {"mm": -2, "bmm": -2, "addmm": -2, "baddbmm": -2, "_grouped_mm": 0}  # where the two operands start


class Trace(TorchDispatchMode):
    """The most bytes that were alive at once, of those made under it; the collectives; and the matmuls' FLOPs."""

    def __init__(self, known: Iterable[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak, self.flops, self.collectives = 0, 0, Counter[str]()
        self.bytes = Counter[str]()
        """Of the whole tensors that each kind of collective worked on."""
        self.by_group = Counter[tuple[str, int, int, str]]()
        """The "calls" and "bytes" of each kind, by the size of its group and the stride of that group's ranks."""
        self._alive, self._seen = 0, {id(tensor.untyped_storage()) for tensor in known}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for kind in (kind for kind in (*KINDS, "alltoall") if kind in str(func)):
            size = max(x.nbytes for x in tree_leaves(args) if isinstance(x, torch.Tensor))
            self.collectives[kind] += 1
            self.bytes[kind] += size
            group = dist.ProcessGroup.unbox(next(x for x in args if isinstance(x, torch.ScriptObject)))
            first, second, *_ = ranks = dist.get_process_group_ranks(group)
            self.by_group[kind, len(ranks), second - first, "calls"] += 1
            self.by_group[kind, len(ranks), second - first, "bytes"] += size
        if (start := _MATMULS.get(func.overloadpacket.__name__.rstrip("_"))) is not None:
            left, right = args[start:][:2]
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
