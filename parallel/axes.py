"""The named axes of a mesh, and which ranks hold which piece of a weight. It is arithmetic on rank numbers alone.

Neighbouring ranks form tensor-parallel groups. Those groups are then arranged three times:

    by the work that they do     data x context
    by their pieces of weights   replicate x shard
    by their experts             replicate x expert_shard x expert

A weight is split over some of these axes, and its gradient is added over the ranks that then hold the same piece.
"""

import functools
import itertools
import math
from typing import NamedTuple, Self

import attrs

from fstep.core.ranks import Region, Sharding
from fstep.errors import InputError


class Axis(NamedTuple):
    """Groups of `size` ranks, whose numbers are `stride` apart."""

    size: int
    stride: int

    def position(self, rank: int) -> int:
        return rank // self.stride % self.size

    def peers(self, rank: int) -> range:
        """The group that `rank` is in."""
        first = rank - self.position(rank) * self.stride
        return range(first, first + self.size * self.stride, self.stride)


@attrs.frozen
class Axes:
    """The sizes of a mesh's axes."""

    data: int
    context: int
    shard: int
    tensor: int
    expert: int = 1

    @classmethod
    def of(
        cls,
        ranks: int,
        shard: bool,
        tensor_parallel: int,
        shard_group: int | None,
        context_parallel: int,
        expert_parallel: int = 1,
    ) -> Self:
        groups = _divide(ranks, tensor_parallel, "tensor_parallel", ranks)
        if shard_group is None:
            shard_group = groups if shard else 1
        data = _divide(groups, context_parallel, "context_parallel", ranks)
        _divide(groups, shard_group, "shard_group", ranks)
        _divide(groups, expert_parallel, "expert_parallel", ranks)
        axes = cls(data, context_parallel, shard_group, tensor_parallel, expert_parallel)
        if expert_parallel not in axes.expert_sizes():
            raise InputError(
                f"execution.expert_parallel is {expert_parallel} and shard_group is {shard_group}, and one of them "
                f"must divide the other. Choose from {', '.join(map(str, axes.expert_sizes()))}."
            )
        return axes

    def expert_sizes(self, experts: int = 0) -> list[int]:
        """The values of `expert_parallel` that suit the other axes, and divide so many `experts`."""
        sizes = _divisors(math.gcd(self.groups, experts))
        return [size for size in sizes if self.shard % size == 0 or size % self.shard == 0]

    @property
    def groups(self) -> int:
        """How many tensor-parallel groups there are."""
        return self.data * self.context

    @property
    def expert_shard(self) -> int:
        """The ranks of a shard group that have the same experts, and so shard them."""
        return max(self.shard // self.expert, 1)

    @functools.cached_property
    def named(self) -> dict[str, Axis]:
        return {
            "data": Axis(self.data, self.tensor * self.context),
            "context": Axis(self.context, self.tensor),
            "shard": Axis(self.shard, self.tensor),
            "expert_shard": Axis(self.expert_shard, self.tensor * self.expert),
            "expert": Axis(self.expert, self.tensor),
            "tensor": Axis(self.tensor, 1),
        }

    def sharding(self, shape: tuple[int, ...], **dims: int | None) -> Sharding:
        """Split a tensor along each of these `dims`, over the axis of that name. Axes of one rank split nothing."""
        splits = ((name, dims.get(name), axis.size) for name, axis in self.named.items())
        return Sharding(shape, tuple((name, dim) for name, dim, size in splits if dim is not None and size > 1))

    def summed_over(self, sharding: Sharding) -> Axis:
        """The ranks that add up a weight's gradient after backward: they hold the same piece, and did other work."""
        return self.beyond(math.prod(self.named[name].size for name, _ in sharding.splits if name != "tensor"))

    def beyond(self, neighbours: int) -> Axis:
        """The axis that crosses sets of so many neighbouring tensor-parallel groups."""
        return Axis(self.groups // neighbours, self.tensor * neighbours)

    def region(self, sharding: Sharding, rank: int) -> Region:
        """One rank's region, cut as by `torch.chunk` and DTensor: the last pieces may be short or empty."""
        spans = [slice(0, size) for size in sharding.shape]
        for name, dim in sharding.splits:
            axis, size = self.named[name], sharding.shape[dim]
            chunk = -(-size // axis.size)
            start = axis.position(rank) * chunk
            spans[dim] = slice(min(size, start), min(size, start + chunk))
        return tuple(spans)

    def grid(self, names: tuple[str, ...], rank: int) -> list[int]:
        """The ranks that differ from `rank` only along these axes, with the last axis changing fastest."""
        offsets = ([peer - rank for peer in self.named[name].peers(rank)] for name in names)
        return [rank + sum(steps) for steps in itertools.product(*offsets)]

    def describe(self) -> str:
        context = f" x {self.context} context-parallel" if self.context > 1 else ""
        parts = [f"{self.data} data-parallel{context} x {self.tensor} tensor-parallel"]
        if self.shard > 1:
            parts.append("sharded" if self.shard == self.groups else f"sharded in groups of {self.shard}")
        if self.expert > 1:
            parts.append(f"experts divided among {self.expert}")
        return ", ".join(parts)


def _divisors(whole: int) -> list[int]:
    return [size for size in range(1, whole + 1) if whole % size == 0]


def _divide(whole: int, size: int, key: str, ranks: int) -> int:
    if size < 1 or whole % size:
        within = f" in {whole} tensor-parallel group(s)" if whole < ranks else ""
        raise InputError(
            f"execution.{key} is {size}, but the job has {ranks} process(es){within}. Choose from "
            f"{', '.join(map(str, _divisors(whole)))}, or launch a multiple, such as torchrun --nproc-per-node "
            f"{max(1, size) * ranks // whole}."
        )
    return whole // size
