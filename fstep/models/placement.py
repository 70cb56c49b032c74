"""Where a model's weights lie. This is the case of one process; `fstep.parallel` has that of several."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fstep.core.ranks import ALONE, Ranks
from fstep.data.batch.split import Group


def spill(tensor: Tensor, folder: Path | None) -> Tensor:
    """A copy in a nameless file, which the kernel can page out. It lets a rank handle more weights than it can hold."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        if tensor.nbytes and hasattr(os, "posix_fallocate"):  # or a full disk would show as SIGBUS in the copy
            os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape).copy_(tensor)


class Placement:
    ranks: Ranks = ALONE
    context = Group()
    """The ranks that split a microbatch's tokens."""
    sharded = False
    splits_blocks = False
    notes: tuple[str, ...] = ()

    def piece(self, name: str, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A copy of what this rank holds of `weight`."""
        return weight.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def start(
        self, weights: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]
    ) -> Callable[[], dict[str, Tensor]]:
        """Begin to bring these weights together. The result waits, and gives the tensors that a layer computes with.

        A weight that has to travel does so in its dtype in `dtypes`, if it has one.
        """
        return lambda: dict(weights)

    def wrap_blocks(self, model: Any) -> None:
        """Add the collectives around the blocks that are split."""

    def runs(self, own: int) -> int:
        """How many forward passes this rank must make, if it needs `own`: sharded ranks gather together."""
        return own
