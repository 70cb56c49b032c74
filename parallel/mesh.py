"""The ranks of a job, as a grid with named axes.

Neighbouring ranks form tensor-parallel groups. Those groups are then arranged twice: by the work that they do, as
data x context, and by the weights that they hold, as replicate x shard.
"""

import atexit
import functools
import gc
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from fstep.core.rank_group import SINGLE, RankGroup
from fstep.core.ranks import Ranks, Region, Sharding, find_device
from fstep.errors import InputError
from fstep.hf.config import check_exact
from fstep.parallel import collectives
from fstep.parallel import exact as exactness

if TYPE_CHECKING:
    from fstep.models.weights import Placement

_GRIDS: dict[object, DeviceMesh] = {}


class Mesh(Ranks):
    """The processes that torchrun launched. Without torchrun it is one process, and changes nothing.

    Args:
        shard: Split the weights of a model that is loaded with this mesh among the data-parallel groups.
        tensor_parallel: Neighbouring ranks form groups of this size, which split each block. The groups share a window.
        shard_group: Split the weights among so many neighbouring groups, and replicate them beyond. It implies `shard`.
        context_parallel: So many neighbouring groups run the same microbatches, and split their tokens.
        exact: Make a step's bits the same on any number of ranks and threads. Until `close`, torch's own operations run
            on one thread, and fstep's kernels use the others.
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
        exact: bool = False,
        device: torch.device | str = "auto",
    ) -> None:
        check_exact(exact, tensor_parallel=tensor_parallel > 1, context_parallel=context_parallel > 1)
        self.size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        self.axes = axes = Axes.of(self.size, shard, tensor_parallel, shard_group, context_parallel)
        self.device = _claim_device(device, self.size)
        self.data_size, self.context_size, self.tensor_size = axes.data, axes.context, axes.tensor
        self.shard = axes.shard > 1
        self._launched = self.size > 1 and not dist.is_initialized()
        if self._launched:
            dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
            if self.device.type == "cpu":  # after a failure, NCCL would wait for ranks that never come
                atexit.register(self.close)
        if self.size > 1:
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
        self.exact = exact
        self.process_settings = exactness.settings(self.device) if exact else ExitStack()
        """Closing them gives torch its threads back."""

    def close(self) -> None:
        """End the process group, if this mesh began it."""
        self.process_settings.close()
        if self._launched and dist.is_initialized():
            dist.destroy_process_group()
            _release_grids()

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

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
        from fstep.parallel.placement import MeshPlacement  # a user's own model needs no transformers

        return MeshPlacement(self, model)

    def all_reduce_sum(
        self, sums: Sequence[Tensor | float], per_rank: Sequence[Tensor | float] = ()
    ) -> list[Tensor | float]:
        values = [*sums, *per_rank]
        if self.size == 1 or not values:
            return values
        tensors = self._in_float64(values)
        flat = collectives.concatenated(tensors)
        if self.tensor_rank or self.context_rank:  # the first rank of the group has the same sums
            flat[: sum(tensor.numel() for tensor in tensors[: len(sums)])] = 0
        dist.all_reduce(flat)
        return list(collectives.split_like(flat, tensors))

    def all_reduce_gradients(self, grads: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> None:
        """Add up the gradients over the ranks that hold copies. Backward has done so within a shard group.

        Copies within a tensor-parallel group differ only by rounding, and are averaged so that they cannot drift.
        """
        by_kind: dict[tuple[bool, bool], list[Tensor]] = defaultdict(list)
        for name, grad in grads.items():
            _, data_dim, tensor_dim = shardings[name]
            by_kind[data_dim is not None, tensor_dim is None and self.tensor_size > 1].append(grad)
        for (sharded, averaged), tensors in by_kind.items():
            groups = [self.tensor_group] if averaged else []
            if not sharded and self.size > self.tensor_size:
                groups = [None if averaged else self._groups.get_group("data")]  # None is all the ranks
            elif sharded and self.axes.replicate > 1:
                groups.append(self._copies.get_group("replicate"))
            for group in groups:
                collectives.all_reduce_in_buckets(tensors, group)
            if averaged:
                torch._foreach_div_(tensors, self.tensor_size)

    def reduce_as_ready(
        self, leaves: Mapping[str, Tensor], shardings: Mapping[str, Sharding]
    ) -> Callable[[], None] | None:
        """Reduce during backward, unless that has collectives of its own, which ranks could order differently."""
        split = any(sharding.is_split for sharding in shardings.values())
        if self.data_size == 1 or self.data_size < self.size or self.shard or split or self.exact:
            return None
        return collectives.all_reduce_as_ready(list(leaves.values()), self._work.get_group("data"))

    def exchange_parts(
        self, grads: dict[str, Tensor], shardings: Mapping[str, Sharding]
    ) -> Iterator[dict[str, Tensor]]:
        if self.size == 1:
            return super().exchange_parts(grads, shardings)
        return exactness.exchange(grads, {name: self.axes.shard if shardings[name].is_split else 1 for name in grads})

    def gather_parts(self, parts: dict[str, Tensor], shardings: Mapping[str, Sharding]) -> dict[str, Tensor]:
        if self.size == 1:
            return parts
        shapes = {name: [span.stop - span.start for span in self.region(shardings[name])] for name in parts}
        sharded = {name: parts.pop(name) for name in list(parts) if shardings[name].is_split}
        holders = self._copies.get_group("replicate") if sharded and self.axes.replicate > 1 else None
        return exactness.gather(parts, shapes, dist.group.WORLD) | exactness.gather(sharded, shapes, holders)

    def all_gather_values(self, values: Sequence[Tensor | float]) -> list[Sequence[Tensor | float]]:
        if self.size == 1 or not values:
            return [values] * self.size
        tensors = self._in_float64(values)
        flat = collectives.concatenated(tensors)
        rows = flat.new_empty(self.size * len(flat))
        collectives.all_gather(rows, flat)
        return [collectives.split_like(row, tensors) for row in rows.view(self.size, -1)]

    def _in_float64(self, values: Sequence[Tensor | float]) -> list[Tensor]:
        return [torch.as_tensor(value, dtype=torch.float64).to(self.device, non_blocking=True) for value in values]

    def split(self, tensor: Tensor) -> tuple[Tensor, Sharding]:
        if not isinstance(tensor, DTensor):
            return super().split(tensor)
        data_dim, tensor_dim = (axis.dim if isinstance(axis, Shard) else None for axis in tensor.placements)
        return tensor.to_local(), Sharding(tuple(tensor.shape), data_dim, tensor_dim)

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
        pairs = itertools.product(rows, columns)
        return {row * self.tensor_size + column: self._region(sharding, row, column) for row, column in pairs}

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
        dist.all_reduce(value, dist.ReduceOp.MAX, None if everyone else self._work.get_group("data"))
        return int(value)

    def _region(self, sharding: Sharding, row: int, column: int) -> Region:
        """One rank's region, cut as by `torch.chunk` and DTensor: the last pieces may be short or empty."""
        spans = [slice(0, size) for size in sharding.shape]
        for dim, index, parts in (
            (sharding.data_dim, row % self.axes.shard, self.axes.shard),
            (sharding.tensor_dim, column, self.tensor_size),
        ):
            if dim is not None:
                size = sharding.shape[dim]
                chunk = -(-size // parts)
                spans[dim] = slice(min(size, index * chunk), min(size, (index + 1) * chunk))
        return tuple(spans)


class Axes(NamedTuple):
    """The sizes of a mesh's axes. data x context and replicate x shard each count the tensor-parallel groups."""

    data: int
    context: int
    replicate: int
    shard: int
    tensor: int

    @classmethod
    def of(cls, ranks: int, shard: bool, tensor_parallel: int, shard_group: int | None, context_parallel: int) -> Self:
        groups = _divide(ranks, tensor_parallel, "tensor_parallel", ranks)
        if shard_group is None:
            shard_group = groups if shard else 1
        data = _divide(groups, context_parallel, "context_parallel", ranks)
        replicate = _divide(groups, shard_group, "shard_group", ranks)
        return cls(data, context_parallel, replicate, shard_group, tensor_parallel)

    def describe(self) -> str:
        context = f" x {self.context} context-parallel" if self.context > 1 else ""
        sharded = f", sharded in groups of {self.shard}" if self.replicate > 1 else ", sharded"
        return f"{self.data} data-parallel{context} x {self.tensor} tensor-parallel{sharded if self.shard > 1 else ''}"


def _divide(whole: int, size: int, key: str, ranks: int) -> int:
    if size < 1 or whole % size:
        sizes = ", ".join(str(n) for n in range(1, whole + 1) if whole % n == 0)
        within = f" in {whole} tensor-parallel group(s)" if whole < ranks else ""
        raise InputError(
            f"execution.{key} is {size}, but the job has {ranks} process(es){within}. Choose from {sizes}, or launch "
            f"a multiple, such as torchrun --nproc-per-node {max(1, size) * ranks // whole}."
        )
    return whole // size


def _claim_device(asked: torch.device | str, size: int) -> torch.device:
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


def _grid(world: object, device: str, tensor: int, **outer: int) -> DeviceMesh:
    """Make a grid, only once for each `world`: its groups keep their connections and threads for good."""
    key = (world, device, tensor, *outer.items())
    if key not in _GRIDS:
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
    """Let go of the groups: gloo's threads last as long, and one that frees a tensor as Python exits aborts it."""
    if _GRIDS:
        for grid in _GRIDS.values():  # split tensors still hold the grid itself
            getattr(grid, "_pg_registry", {}).clear()
        _GRIDS.clear()
        _patient_group.cache_clear()
        gc.collect()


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
        yield RankGroup(ranks.rank, ranks.size, functools.partial(_all_gather, group, ranks.size))
    finally:
        dist.destroy_process_group(group)


def _all_gather(group: Any, size: int, value: Any) -> list[Any]:
    content = value if isinstance(value, bytes) else json.dumps(value).encode()
    lengths = [torch.tensor(0) for _ in range(size)]
    dist.all_gather(lengths, torch.tensor(len(content)), group)
    padded = torch.frombuffer(bytearray(content.ljust(max(1, *map(int, lengths)))), dtype=torch.uint8)
    rows = [torch.empty_like(padded) for _ in range(size)]
    dist.all_gather(rows, padded, group)
    contents = [row[:length].numpy().tobytes() for row, length in zip(rows, lengths, strict=True)]
    return contents if isinstance(value, bytes) else list(map(json.loads, contents))
