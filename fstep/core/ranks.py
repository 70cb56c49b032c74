"""The processes that share a step, the microbatches that each one runs, and the device that it runs them on."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import attrs
import torch
from torch import Tensor

from fstep.core.rank_group import RankGroup
from fstep.errors import InputError

Region = tuple[slice, ...]


class Sharding(NamedTuple):
    """A tensor's whole shape, and how it is split. `fstep.parallel.axes` says which ranks hold which piece."""

    shape: tuple[int, ...]
    splits: tuple[tuple[str, int], ...] = ()
    """Each axis of the mesh over which it is split, with the dimension that is cut."""

    @property
    def is_split(self) -> bool:
        return bool(self.splits)

    def dim(self, axis: str) -> int | None:
        """The dimension that this axis cuts, if it cuts one."""
        return dict(self.splits).get(axis)


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy a tensor through pinned memory, so that the host need not wait for the work that the device still has."""
    cuda = torch.device(device).type == "cuda"
    return (tensor.pin_memory() if cuda else tensor).to(device, non_blocking=cuda)


class Ranks:
    """A single process. `fstep.parallel.Mesh` is the case of several."""

    rank = 0
    size = 1
    data_rank = 0
    data_size = 1
    """How many parts a window is cut into. The ranks of one tensor-parallel group take the same part."""
    context_rank = 0
    context_size = 1
    """How many ranks split the tokens of one part."""
    exact = False
    """Whether the bits of a step must not depend on the ranks. See `fstep.core.ordered`."""

    @property
    def group(self) -> RankGroup:
        """All the ranks, for exchanging plain values."""
        return RankGroup(self.rank, self.size, self.all_gather_json)

    def all_reduce_sum(
        self, sums: Sequence[Tensor | float], per_rank: Sequence[Tensor | float] = ()
    ) -> list[Tensor | float]:
        """In one collective: `sums` added over the parts of the window, then `per_rank` added over all ranks."""
        return [*sums, *per_rank]

    def all_reduce_gradients(self, grads: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> None:
        """Complete, in place, the gradients of the weights that several ranks hold."""

    def reduce_as_ready(
        self, leaves: Mapping[str, Tensor], shardings: Mapping[str, Sharding]
    ) -> Callable[[], None] | None:
        """Reduce the leaves' `grad` during the next backward pass, and return a function that waits for the end.

        Return None where these ranks cannot do that, and `all_reduce_gradients` is then needed.
        """
        return None

    def exchange_parts(
        self, grads: dict[str, Tensor], shardings: Mapping[str, Sharding]
    ) -> Iterator[dict[str, Tensor]]:
        """The part that this rank adds up of every rank's whole `grads`, as [ranks, ...], some names at a time."""
        yield {name: grad[None] for name, grad in grads.items()}

    def gather_parts(self, parts: dict[str, Tensor], shardings: Mapping[str, Sharding]) -> dict[str, Tensor]:
        """This rank's pieces of the tensors whose `parts` the ranks have added up."""
        return parts

    def all_gather_values(self, values: Sequence[Tensor | float]) -> list[Sequence[Tensor | float]]:
        """Every rank's `values`, in float64."""
        return [values]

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

    def owners(self, sharding: Sharding, rotation: int = 0) -> dict[int, Region]:
        """One rank for each distinct piece. `rotation` chooses among the ranks that hold copies."""
        return {0: self.region(sharding)}

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the first rank's."""

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, which must fit JSON."""
        return [value]

    def all_reduce_max(self, count: int, everyone: bool = False) -> int:
        """The largest count among this rank's data-parallel peers, or among `everyone`."""
        return count

    def barrier(self) -> None:
        """Wait for every rank."""
        self.all_reduce_max(0, everyone=True)


ALONE = Ranks()


class Microbatch(NamedTuple):
    """A microbatch as one rank runs it."""

    index: int  # type: ignore[assignment]
    """Its index in the whole window, which keys its randomness."""
    batch: Any
    is_counted: bool
    """False for a filler, which only keeps this rank in step with the others' collectives."""


@runtime_checkable
class Distributed(Protocol):
    """A window that is already dealt to the ranks, so that each need build only its own microbatches."""

    def local_share(self, ranks: Ranks) -> Sequence[Any] | None:
        """This rank's microbatches, as many as every other's, or None if it was not dealt so. Every rank must ask."""


@attrs.frozen(eq=False)
class Share:
    """The microbatches of a window that this rank runs. Each is read from the window only when it is run."""

    ranks: Ranks
    _window: Sequence[Any] | Mapping[int, Any]
    _indices: Sequence[tuple[int, bool]]
    """Each one's index in the window, and whether it is this rank's own."""

    @classmethod
    def of(cls, window: Sequence[Any], ranks: Ranks) -> "Share":
        """Deal the window to the ranks in turn, unless it is dealt already.

        All ranks run equally many microbatches, so that their collectives match. One that has run out repeats a
        microbatch, which then counts for nothing.
        """
        first, stride = ranks.data_rank, ranks.data_size
        local = window.local_share(ranks) if isinstance(window, Distributed) else None
        if local is not None:
            by_index = dict(zip(itertools.count(first, stride), local))
            return cls(ranks, by_index, [(index, True) for index in by_index])
        size = len(window)
        indices = range(first, math.ceil(size / stride) * stride, stride)
        return cls(ranks, window, [(index, True) if index < size else (first % size, False) for index in indices])

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, span: slice) -> "Share":
        return Share(self.ranks, self._window, self._indices[span])

    def __iter__(self) -> Iterator[Microbatch]:
        for index, is_own in self._indices:
            batch = self._window[index]
            yield Microbatch(index, batch, is_own and getattr(batch, "filler", False) is not True)


def device_memory(device: torch.device) -> int:
    """The bytes that one rank has on `device`, without those that other programs hold on a GPU."""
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
