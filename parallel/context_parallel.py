"""The one collective of context parallelism. `fstep.data.batch.split` deals the nodes, and the mixers gather them.

Every rank of a context group computes the same whole loss, so the gradient is the mean of theirs.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fstep.parallel.collectives import all_gather, reduce_scatter


def all_gather_rows(group: Any, rows: Tensor) -> Tensor:
    """Every rank's rows, of which each has equally many. Backward adds the ranks' gradients, in fp32."""
    whole: Tensor = _AllGather.apply(group, rows)  # type: ignore[no-untyped-call]
    return whole


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, rows: Tensor) -> Tensor:
        ctx.group, ctx.shape = group, rows.shape
        whole = rows.new_empty(dist.get_world_size(group) * len(rows), *rows.shape[1:])
        all_gather(whole, rows.contiguous(), group=group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        own = grad.new_empty(ctx.shape, dtype=torch.float32)
        reduce_scatter(own, grad.float().contiguous(), group=ctx.group)
        return None, own
