"""The sizes of a mesh's axes."""

from typing import NamedTuple

from fstep.validation.errors import InputError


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
