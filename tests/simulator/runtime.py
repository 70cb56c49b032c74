"""`torch.cuda` for the simulated device, which says that it is an H100."""

import importlib.util
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tests.simulator import streams
from tests.simulator.operators import bare, on_host
from tests.simulator.trace import NOW, synced

NAME, MEMORY = "NVIDIA H100 80GB HBM3", 81559 * 2**20


class Graph:
    """As on CUDA, a capture changes nothing, and a replay repeats its operations with the same tensors and numbers."""

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[[], Any], Any]] = []
        self._undo: list[tuple[Tensor, Tensor]] = []

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        NOW.graph = self

    def record(self, work: Callable[[], Any], written: Iterable[Tensor]) -> Any:
        with bare():
            self._undo += [(on_host(x), on_host(x).clone()) for x in written]
        self._steps.append((work, work()))
        return self._steps[-1][1]

    def capture_end(self) -> None:
        NOW.graph = None
        while self._undo:
            Tensor.copy_(*self._undo.pop())

    def replay(self) -> None:
        NOW.replaying = True
        for work, kept in self._steps:
            for old, new in zip(tree_leaves(kept), tree_leaves(work()), strict=True):
                if old is not new:
                    on_host(old).copy_(on_host(new))
        NOW.replaying = False

    def pool(self) -> None:
        return None


def _exchange_device(index: int) -> int:
    """Every index is the one simulated card, but each thread has a current one of its own."""
    if index < 0:
        return -1
    before = torch.cuda.current_device()
    NOW.device.index = index
    return before


def install() -> None:
    if importlib.util.find_spec("bitsandbytes"):  # while it sees no GPU, so that it keeps its operators in plain torch
        available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
        importlib.import_module("bitsandbytes")
        torch.cuda.is_available = available
    # Kernels that start a program for each multiprocessor would be slow to interpret with the real 132.
    card = SimpleNamespace(name=NAME, total_memory=MEMORY, major=9, minor=0, multi_processor_count=2)
    vars(card).update(memory_clock_rate=2619000, memory_bus_width=5120)
    answers = {
        **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "manual_seed_all")),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        "device_count": 1,
        "get_device_name": NAME,
        "get_device_capability": (9, 0),
        "get_device_properties": card,
        "current_stream": streams.MAIN,
    }
    generator, heap = torch.Generator(), torch.ops.simulated
    vars(torch.cuda).update(
        {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()},
        CUDAGraph=Graph,
        current_device=lambda: getattr(NOW.device, "index", 0),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), _exchange_device),
        mem_get_info=lambda *_: (card.total_memory - heap.used() - NOW.held_by_others, card.total_memory),
        Stream=streams.Stream,
        stream=streams.on,
        default_generators=(generator,),
        get_rng_state=lambda *_: generator.get_state(),
        set_rng_state=lambda state, *_: generator.set_state(state),
        synchronize=lambda *_: synced("synchronize"),
        is_current_stream_capturing=lambda: bool(NOW.graph),
        get_sync_debug_mode=lambda: int(NOW.warns_of_syncs),
        set_sync_debug_mode=lambda mode: setattr(NOW, "warns_of_syncs", mode in (1, "warn")),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: heap.used()),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_: heap.peak()),
        reset_peak_memory_stats=lambda *_: heap.reset_peak(),
        set_per_process_memory_fraction=lambda fraction: heap.set_limit(int(fraction * MEMORY)),
    )
    # It has no clock. All kernels tie, so the first is picked unless a check has pinned another.
    vars(importlib.import_module("fstep.kernels.choice")).update(milliseconds=lambda work: 1.0)
    deepcopy: Any = Tensor.__deepcopy__

    def copied(x: Tensor, memo: dict[int, Any]) -> Any:
        """A CPU build cannot make a bare CUDA storage."""
        if not x.is_cuda:
            return deepcopy(x, memo)
        return memo.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))

    Tensor.__deepcopy__ = copied  # type: ignore[method-assign]
