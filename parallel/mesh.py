"""The ranks of a job, with a process group along each of its named axes."""

import atexit
import functools
import gc
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from fstep.core.rank_group import SINGLE, RankGroup
from fstep.core.ranks import Ranks, Region, Sharding, find_device
from fstep.errors import InputError
from fstep.hf.config import check_exact
from fstep.parallel import collectives
from fstep.parallel import exact as exactness
from fstep.parallel.axes import Axes, Axis

if TYPE_CHECKING:
    from fstep.models.weights import Placement

_GROUPS: dict[object, Any] = {}
"""By world and axis. Each is made only once, since it keeps its connections and threads for good."""
_GRIDS: dict[object, DeviceMesh] = {}


class Mesh(Ranks):
    """The processes that torchrun launched. Without torchrun it is one process, and changes nothing.

    Args:
        shard: Split the weights of a model that is loaded with this mesh among the data-parallel groups.
        tensor_parallel: Neighbouring ranks form groups of this size, which split each block. The groups share a window.
        shard_group: Split the weights among so many neighbouring groups, and replicate them beyond. It implies `shard`.
        context_parallel: So many neighbouring groups run the same microbatches, and split their tokens.
        expert_parallel: So many neighbouring groups divide each layer's experts, and send each other their tokens.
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
        expert_parallel: int = 1,
        exact: bool = False,
        device: torch.device | str = "auto",
    ) -> None:
        check_exact(exact, tensor_parallel=tensor_parallel > 1, context_parallel=context_parallel > 1)
        self.size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        self.axes = axes = Axes.of(self.size, shard, tensor_parallel, shard_group, context_parallel, expert_parallel)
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
            self._make_groups()
        self.data_rank = axes.named["data"].position(self.rank)
        self.context_rank = axes.named["context"].position(self.rank)
        self.tensor_rank = axes.named["tensor"].position(self.rank)
        self.exact = exact
        self.process_settings = exactness.settings(self.device) if exact else ExitStack()
        """Closing them gives torch its threads back."""

    def close(self) -> None:
        """End the process group, if this mesh began it."""
        self.process_settings.close()
        if self._launched and dist.is_initialized():
            dist.destroy_process_group()
            _release_groups()

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self

    def _make_groups(self) -> None:
        """Make every group that may be needed now, since all ranks must take part."""
        axes = self.axes
        summing = [axes.beyond(held) for held in (1, axes.shard, axes.expert, axes.expert * axes.expert_shard)]
        for axis in (*axes.named.values(), *summing):
            if axis.size > 1 and (dist.group.WORLD, axis) not in _GROUPS:
                members = [list(axis.peers(rank)) for rank in range(self.size) if axis.position(rank) == 0]
                _GROUPS[dist.group.WORLD, axis], _ = dist.new_subgroups_by_enumeration(members)
        _patient_group(dist.group.WORLD)

    def _grid(self, of_experts: bool) -> DeviceMesh:
        """For DTensor, the ranks that hold one copy of the experts, or one of the other weights."""
        key = dist.group.WORLD, self.device.type, self.axes, of_experts
        if key not in _GRIDS:
            possible = ("expert_shard", "expert", "tensor") if of_experts else ("shard", "tensor")
            sizes = {name: size for name in possible if (size := self.axes.named[name].size) > 1}
            names = tuple(sizes)
            groups = [self.group_along(name) for name in names]
            ranks = torch.tensor(self.axes.grid(names, self.rank), device="cpu").view(*sizes.values())
            _GRIDS[key] = DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=names)
        return _GRIDS[key]

    def group_along(self, axis: str | Axis) -> Any:
        """The process group of this rank's peers along an axis that has several ranks."""
        return _GROUPS[dist.group.WORLD, self.axes.named[axis] if isinstance(axis, str) else axis]

    def placement(self, model: Any, trains: bool = True) -> "Placement":
        """How a transformers model's weights lie on these ranks. Unless it `trains`, it need have no experts."""
        from fstep.parallel.placement import MeshPlacement  # a user's own model needs no transformers

        return MeshPlacement(self, model, trains)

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
        """Add up each gradient over the ranks that hold the same piece. Backward has done so over the other axes.

        Copies within a tensor-parallel group differ only by rounding, and are averaged so that they cannot drift.
        """
        by_kind: dict[tuple[Axis, bool], list[Tensor]] = defaultdict(list)
        for name, grad in grads.items():
            averaged = self.tensor_size > 1 and shardings[name].dim("tensor") is None
            by_kind[self.axes.summed_over(shardings[name]), averaged].append(grad)
        for (axis, averaged), tensors in by_kind.items():
            groups = [self.group_along("tensor")] if averaged else []
            if averaged and axis.size == self.axes.groups:
                groups = [dist.group.WORLD]
            elif axis.size > 1:
                groups.append(self.group_along(axis))
            for group in groups:
                collectives.all_reduce_in_buckets(tensors, group)
            if averaged:
                torch._foreach_div_(tensors, self.tensor_size)

    def reduce_as_ready(
        self, leaves: Mapping[str, Tensor], shardings: Mapping[str, Sharding]
    ) -> Callable[[], None] | None:
        """Reduce during backward, unless that has collectives of its own, which ranks could order differently."""
        if not 1 < self.data_size == self.size or self.shard or self.axes.expert > 1 or self.exact:
            return None
        return collectives.all_reduce_as_ready(list(leaves.values()), self.group_along("data"))

    def exchange_parts(
        self, grads: dict[str, Tensor], shardings: Mapping[str, Sharding]
    ) -> Iterator[dict[str, Tensor]]:
        if self.size == 1:
            return super().exchange_parts(grads, shardings)
        return exactness.exchange(grads, {name: list(self.owners(shardings[name]).values()) for name in grads})

    def gather_parts(self, parts: dict[str, Tensor], shardings: Mapping[str, Sharding]) -> dict[str, Tensor]:
        if self.size == 1:
            return parts
        shapes = {name: [span.stop - span.start for span in self.region(shardings[name])] for name in parts}
        by_axis: dict[Axis, dict[str, Tensor]] = defaultdict(dict)
        for name in list(parts):
            by_axis[self.axes.summed_over(shardings[name])][name] = parts.pop(name)
        pieces: dict[str, Tensor] = {}
        for axis, of_axis in by_axis.items():
            pieces |= exactness.gather(of_axis, shapes, self.group_along(axis) if axis.size > 1 else None)
        return pieces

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
        placed = zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True)
        splits = tuple((name, how.dim) for name, how in placed if isinstance(how, Shard))
        return tensor.to_local(), Sharding(tuple(tensor.shape), splits)

    def join(self, piece: Tensor, sharding: Sharding) -> Tensor:
        if not sharding.is_split:
            return piece
        grid = self._grid(of_experts=sharding.dim("expert") is not None)
        placements = [
            Replicate() if dim is None else Shard(dim) for dim in map(sharding.dim, grid.mesh_dim_names or ())
        ]
        whole = torch.empty(sharding.shape, device="meta")
        return DTensor.from_local(piece, grid, placements, shape=whole.shape, stride=whole.stride())

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a `tensor` that may be split. Every rank must ask."""
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def region(self, sharding: Sharding) -> Region:
        return self.axes.region(sharding, self.rank)

    def owners(self, sharding: Sharding, rotation: int = 0) -> dict[int, Region]:
        ranks = self.axes.grid(tuple(name for name, _ in sharding.splits), rotation % self.size)
        return {rank: self.axes.region(sharding, rank) for rank in ranks}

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
        return [json.loads(row.tobytes()) for row in rows.view(self.size, -1).cpu().numpy()]

    def all_reduce_max(self, count: int, everyone: bool = False) -> int:
        if (self.size if everyone else self.data_size) == 1:
            return count
        value = torch.tensor(count, device=self.device)
        dist.all_reduce(value, dist.ReduceOp.MAX, None if everyone else self.group_along("data"))
        return int(value)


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


@functools.cache
def _patient_group(world: object) -> Any:
    """Where the ranks wait for one that is busy with tools, a server or a file. NCCL would end the job in minutes.

    A rank that has died still ends the wait, since its connections close.
    """
    return dist.new_group(backend="gloo", timeout=timedelta(days=1))


@atexit.register  # a program may have ended its own process group
def _release_groups() -> None:
    """Let go of the groups: gloo's threads last as long, and one that frees a tensor as Python exits aborts it."""
    if _GROUPS:
        for grid in _GRIDS.values():  # split tensors still hold the grid itself
            getattr(grid, "_pg_registry", {}).clear()
        _GRIDS.clear()
        _GROUPS.clear()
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
