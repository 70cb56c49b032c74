"""The ranks of a job, as a grid with named axes.

Neighbouring ranks form tensor-parallel groups. Those groups are then arranged twice: by the work that they do, as
data x context, and by the weights that they hold, as replicate x shard.
"""

import atexit
import functools
import gc
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from fstep.core.rank_group import SINGLE, RankGroup
from fstep.core.ranks import Ranks, Region, Sharding, find_device
from fstep.errors import InputError
from fstep.parallel import collectives

if TYPE_CHECKING:
    from fstep.models.weights import Placement


# The sizes of a mesh's axes.


class Axes(NamedTuple):
    """data x context and replicate x shard are each the number of tensor-parallel groups."""

    data: int
    context: int
    replicate: int
    shard: int
    tensor: int

    @classmethod
    def of(
        cls, ranks: int, shard: bool, tensor_parallel: int, shard_group: int | None, context_parallel: int
    ) -> "Axes":
        tensor, context = tensor_parallel, context_parallel
        groups = _divide(ranks, tensor, "tensor_parallel", ranks)
        shard_group = (groups if shard else 1) if shard_group is None else shard_group
        data = _divide(groups, context, "context_parallel", ranks)
        return cls(data, context, _divide(groups, shard_group, "shard_group", ranks), shard_group, tensor)

    def describe(self) -> str:
        work = [f"{self.data} data-parallel", *[f"{self.context} context-parallel"] * (self.context > 1)]
        weights = "" if self.shard == 1 else ", sharded" + f" in groups of {self.shard}" * (self.replicate > 1)
        return " x ".join([*work, f"{self.tensor} tensor-parallel"]) + weights


def _divide(whole: int, size: int, key: str, ranks: int) -> int:
    if size < 1 or whole % size:
        sizes = ", ".join(str(n) for n in range(1, whole + 1) if whole % n == 0)
        within = f" in {whole} tensor-parallel group(s)" * (whole < ranks)
        raise InputError(
            f"execution.{key} is {size}, but the job has {ranks} process(es){within}. Choose from {sizes}, or launch "
            f"a multiple, such as torchrun --nproc-per-node {max(1, size) * ranks // whole}."
        )
    return whole // size


@contextmanager
def side_group(ranks: Ranks) -> Iterator[RankGroup]:
    """Open a second process group on the CPU, for a thread whose collectives would interleave with training's.

    Every rank must enter. The group exchanges bytes and plain values.
    """
    if ranks.size == 1:
        yield SINGLE
        return
    group = dist.new_group(backend="gloo")
    try:
        dist.all_reduce(torch.zeros(1), group=group)  # else an idle rank may close it while another still connects
        yield RankGroup(ranks.rank, ranks.size, partial(_all_gather, group, ranks.size))
    finally:
        dist.destroy_process_group(group)


def _all_gather(group: Any, size: int, value: Any) -> list[Any]:
    content = value if isinstance(value, bytes) else json.dumps(value).encode()
    lengths = [torch.tensor(0) for _ in range(size)]
    dist.all_gather(lengths, torch.tensor(len(content)), group)
    own = torch.frombuffer(bytearray(content.ljust(max(1, *map(int, lengths)))), dtype=torch.uint8)
    rows = [torch.empty_like(own) for _ in range(size)]
    dist.all_gather(rows, own, group)
    contents = [row[:length].numpy().tobytes() for row, length in zip(rows, lengths, strict=True)]
    return contents if isinstance(value, bytes) else list(map(json.loads, contents))


class Mesh(Ranks):
    """The processes that torchrun launched. Without torchrun it is one process, and changes nothing.

    Args:
        shard: Split the weights of a model that is loaded with this mesh among the data-parallel groups.
        tensor_parallel: Neighbouring ranks form groups of this size, which split each block. The groups share a window.
        shard_group: Split the weights among so many neighbouring groups, and replicate them beyond. It implies `shard`.
        context_parallel: So many neighbouring groups run the same microbatches, and split their tokens.
        device: "auto" gives each rank its own GPU, if there are any.

    Example:
        >>> mesh = fstep.parallel.Mesh(device="cpu")
        >>> mesh.rank, mesh.size, mesh.all_gather_json({"seen": 3})
        (0, 1, [{'seen': 3}])
    """

    def __init__(
        self,
        *,
        shard: bool = False,
        tensor_parallel: int = 1,
        shard_group: int | None = None,
        context_parallel: int = 1,
        device: torch.device | str = "auto",
    ) -> None:
        self.size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        self.axes = axes = Axes.of(self.size, shard, tensor_parallel, shard_group, context_parallel)
        self.device = _device(device, self.size)
        self.data_size, self.context_size, self.tensor_size = axes.data, axes.context, axes.tensor
        self.shard = axes.shard > 1
        self._launched = self.size > 1 and not dist.is_initialized()
        if self.size > 1:
            if self._launched:
                dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
                if self.device.type == "cpu":  # after a failure, NCCL would wait for ranks that never come
                    atexit.register(self.close)
            self.rank = dist.get_rank()
            grid = functools.partial(_grid, dist.group.WORLD, self.device.type, self.tensor_size)
            # Where an axis is trivial, a grid of two serves, since each grid keeps its own connections.
            self._groups = grid(data=self.size // self.tensor_size)
            self._work = grid(data=axes.data, context=axes.context) if axes.context > 1 else self._groups
            self._weights = self._groups
            _patient_group(dist.group.WORLD)
            if axes.replicate > 1 and self.shard:
                self._copies = grid(replicate=axes.replicate, data=axes.shard)
                self._weights = self._copies["data", "tensor"]
        self._group_rank, self.tensor_rank = divmod(self.rank, self.tensor_size)
        self.data_rank, self.context_rank = divmod(self._group_rank, self.context_size)

    def close(self) -> None:
        """End the process group, if this mesh began it."""
        if self._launched and dist.is_initialized():
            dist.destroy_process_group()
            _release_grids()

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    @property
    def data_group(self) -> Any:
        """The ranks that share a window."""
        return self._work.get_group("data")

    @property
    def context_group(self) -> Any:
        return self._work.get_group("context")

    @property
    def shard_group(self) -> Any:
        """The ranks that hold one copy of the weights among them."""
        return self._weights.get_group("data")

    @property
    def tensor_group(self) -> Any:
        return self._groups.get_group("tensor")

    def placement(self, model: Any) -> "Placement":
        """How a transformers model's weights lie on these ranks."""
        from fstep.parallel.sharding import MeshPlacement  # a user's own model needs no transformers

        return MeshPlacement(self, model)

    def all_reduce_sum(
        self, sums: Sequence[Tensor | float], each: Sequence[Tensor | float] = ()
    ) -> list[Tensor | float]:
        if self.size == 1 or not (sums or each):
            return super().all_reduce_sum(sums, each)
        values = [
            torch.as_tensor(value, dtype=torch.float64).to(self.device, non_blocking=True) for value in (*sums, *each)
        ]
        flat = torch.cat([value.flatten() for value in values])
        if self.tensor_rank or self.context_rank:  # the first rank of the group has the same sums
            flat[: sum(value.numel() for value in values[: len(sums)])] = 0
        dist.all_reduce(flat)
        parts = flat.split([value.numel() for value in values])
        return [part.view(value.shape) for part, value in zip(parts, values, strict=True)]

    def all_reduce_gradients(self, grads: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> None:
        """Sharded weights were reduced within their shard group in backward. Copies within a tensor-parallel group
        hold the same gradient but for rounding, and are averaged so that they cannot drift."""
        copies: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)
        for name, grad in grads.items():
            _, data_dim, tensor_dim = shardings[name]
            copies[data_dim is None, tensor_dim is None and self.tensor_size > 1].append(grad)
        for (whole, over_tensor), tensors in copies.items():
            groups = [self.tensor_group] if over_tensor else []
            if whole and self.size > self.tensor_size:
                groups = [None if over_tensor else self._groups.get_group("data")]
            elif not whole and self.axes.replicate > 1:
                groups.append(self._copies.get_group("replicate"))
            for group in groups:
                collectives.all_reduce_in_buckets(tensors, group)
            if over_tensor:
                torch._foreach_div_(tensors, self.tensor_size)

    def reduce_as_ready(
        self, leaves: Mapping[str, Tensor], shardings: Mapping[str, Sharding]
    ) -> Callable[[], None] | None:
        """Only where backward has no collectives of its own, which ranks could order differently among these."""
        split = any(sharding.is_split for sharding in shardings.values())
        if self.data_size == 1 or self.data_size < self.size or self.shard or split:
            return None
        return collectives.all_reduce_as_ready(list(leaves.values()), self.data_group)

    def split(self, tensor: Tensor) -> tuple[Tensor, Sharding]:
        if not isinstance(tensor, DTensor):
            return super().split(tensor)
        data, across = (placement.dim if isinstance(placement, Shard) else None for placement in tensor.placements)
        return tensor.to_local(), Sharding(tuple(tensor.shape), data, across)

    def join(self, piece: Tensor, sharding: Sharding) -> Tensor:
        if not sharding.is_split:
            return piece
        placements = [Replicate() if dim is None else Shard(dim) for dim in sharding[1:]]
        whole = torch.empty(sharding.shape, device="meta")
        return DTensor.from_local(piece, self._weights, placements, shape=whole.shape, stride=whole.stride())

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a `tensor` that may be split. Every rank must ask."""
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def region(self, sharding: Sharding) -> Region:
        return self._region(sharding, self._group_rank, self.tensor_rank)

    def owners(self, sharding: Sharding, rotation: int = 0) -> dict[int, Region]:
        row, column = divmod(rotation % self.size, self.tensor_size)
        first = row - row % self.axes.shard
        rows = [row] if sharding.data_dim is None else range(first, first + self.axes.shard)
        columns = [column] if sharding.tensor_dim is None else range(self.tensor_size)
        return {r * self.tensor_size + c: self._region(sharding, r, c) for r in rows for c in columns}

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, 0)

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every rank's `value`, which must fit JSON. Every rank must ask, and may take as long as it needs to."""
        if self.size == 1:
            return [value]
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8).to(self.device)
        longest = torch.tensor(len(text))
        dist.all_reduce(longest, dist.ReduceOp.MAX, _patient_group(dist.group.WORLD))
        padded = torch.nn.functional.pad(text, (0, int(longest) - len(text)), value=ord(" "))
        rows = padded.new_empty(self.size * len(padded))
        collectives.all_gather(rows, padded)
        return [json.loads(bytes(row)) for row in rows.view(self.size, -1).tolist()]

    def all_reduce_max(self, count: int, everyone: bool = False) -> int:
        if (self.size if everyone else self.data_size) == 1:
            return count
        value = torch.tensor(count, device=self.device)
        dist.all_reduce(value, dist.ReduceOp.MAX, None if everyone else self.data_group)
        return int(value)

    def _region(self, sharding: Sharding, row: int, column: int) -> Region:
        """As `torch.chunk` cuts, and so DTensor: the last pieces may be short or empty."""
        spans = [slice(0, size) for size in sharding.shape]
        for dim, at, parts in (
            (sharding.data_dim, row % self.axes.shard, self.axes.shard),
            (sharding.tensor_dim, column, self.tensor_size),
        ):
            if dim is not None:
                size = sharding.shape[dim]
                chunk = -(-size // parts)
                spans[dim] = slice(min(size, at * chunk), min(size, (at + 1) * chunk))
        return tuple(spans)


_GRIDS: dict[object, DeviceMesh] = {}


def _grid(world: object, device: str, tensor: int, **outer: int) -> DeviceMesh:
    """Once for each `world`: a grid's groups keep their connections and threads for good."""
    if (key := (world, device, tensor, *outer.items())) not in _GRIDS:
        _GRIDS[key] = init_device_mesh(device, (*outer.values(), tensor), mesh_dim_names=(*outer, "tensor"))
    return _GRIDS[key]


@functools.cache
def _patient_group(world: object) -> Any:
    """Where the ranks wait for one that is busy with tools, a server or a file. NCCL would end the job in minutes.

    A rank that has died still ends the wait, since its connections close.
    """
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


@atexit.register  # a program may have ended its own process group
def _release_grids() -> None:
    """gloo's threads last while anything holds their group, and one that frees a tensor as Python exits aborts it."""
    if _GRIDS:
        for grid in _GRIDS.values():  # split tensors still hold the grid itself
            getattr(grid, "_pg_registry", {}).clear()
        _GRIDS.clear()
        _patient_group.cache_clear()
        gc.collect()


def _device(asked: torch.device | str, size: int) -> torch.device:
    device = find_device(asked)
    if device.type == "cuda" and size > 1:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if device.index is not None or index >= torch.cuda.device_count():
            raise InputError(
                f"execution.device: each rank takes its own GPU, and this host has {torch.cuda.device_count()}. Leave "
                "the index out, and launch at most that many processes on it."
            )
        device = torch.device("cuda", index)
    if device.index is not None and device.type == "cuda":
        torch.cuda.set_device(device)
    return device
