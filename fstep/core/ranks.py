"""The processes that share a step. This is the case of one; `fstep.parallel.Mesh` is the case of several."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.errors import InputError

Region = tuple[slice, ...]


class Sharding(NamedTuple):
    """A tensor's whole shape, and the dimensions along which data-parallel and tensor-parallel ranks split it."""

    shape: tuple[int, ...]
    data_dim: int | None = None
    tensor_dim: int | None = None

    @property
    def is_split(self) -> bool:
        return self.data_dim is not None or self.tensor_dim is not None


def device_memory(device: torch.device) -> int:
    """The bytes that one rank has there, without those that other programs hold on a GPU."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        others = total - free - torch.cuda.memory_reserved(device)
        # In whole GiB, so that CUDA's own context does not count, and a plan is the same from one run to the next.
        return int(total - max(others, 0) // 2**30 * 2**30)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container's limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def find_device(device: torch.device | str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InputError('execution.device: torch finds no CUDA device here. Use "auto" or "cpu".')
    return torch.device(device)


class Ranks:
    rank = 0
    size = 1
    data_rank = 0
    data_size = 1
    """How many parts a window is cut into. The ranks of one tensor-parallel group take the same part."""
    context_rank = 0
    context_size = 1
    """How many ranks split the tokens of one part."""

    def turns(self, microbatches: int) -> list[tuple[int, bool]]:
        """The index of each microbatch that this rank runs, and whether it is its own.

        All ranks run equally many, so that their collectives match. One that has run out repeats a microbatch, which
        then counts for nothing.
        """
        rounds = -(-microbatches // self.data_size)
        indices = range(self.data_rank, rounds * self.data_size, self.data_size)
        return [(i, True) if i < microbatches else (self.data_rank % microbatches, False) for i in indices]

    def all_reduce_sum(
        self, sums: Sequence[Tensor | float], each: Sequence[Tensor | float] = ()
    ) -> list[Tensor | float]:
        """In one collective: `sums` added over the parts of the window, then `each` added over all ranks."""
        return [*sums, *each]

    def all_reduce_gradients(self, grads: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> None:
        """Complete, in place, the gradients of the weights that several ranks hold."""

    def reduce_as_ready(
        self, leaves: Mapping[str, Tensor], shardings: Mapping[str, Sharding]
    ) -> Callable[[], None] | None:
        """The same for the leaves' `grad`, while the backward that follows runs. The result waits for the end.

        It is None where these ranks cannot do that, and `all_reduce_gradients` is then needed.
        """
        return None

    def split(self, tensor: Tensor) -> tuple[Tensor, Sharding]:
        """This rank's piece as a plain tensor, and where it belongs."""
        if hasattr(tensor, "device_mesh"):
            raise TypeError("These params are spread over ranks. Pass their mesh too: mesh=mesh.")
        return tensor, Sharding(tuple(tensor.shape))

    def join(self, piece: Tensor, sharding: Sharding) -> Tensor:
        """The inverse of `split`."""
        return piece

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a tensor that may be split. Every rank must ask."""
        return tensor

    def region(self, sharding: Sharding) -> Region:
        """The part of the tensor that this rank holds."""
        return tuple(slice(0, size) for size in sharding.shape)

    def owners(self, sharding: Sharding, turn: int = 0) -> dict[int, Region]:
        """One rank for each distinct piece. `turn` rotates among the ranks that hold copies."""
        return {0: self.region(sharding)}

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite them with the first rank's."""

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, which must fit JSON."""
        return [value]

    def all_reduce_max(self, count: int, everyone: bool = False) -> int:
        """The largest count among the ranks that share this one's place in their group, or among `everyone`."""
        return count

    def barrier(self) -> None:
        """Wait for every rank."""
        self.all_reduce_max(0, everyone=True)


ALONE = Ranks()
