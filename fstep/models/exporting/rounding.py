"""Rounding trained weights to 16 bits.

An update is often far smaller than the step between two 16-bit values, so rounding to the nearest gives back the weight
that training started from. Rounding up or down at random, in proportion to the distances, keeps it on average.
"""

import torch
from torch import Tensor

from fstep.core import rng
from fstep.validation.errors import InputError

_COLUMNS, _ROWS = 4096, 64  # a chunk of this size stays in the cache
_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def rounded(name: str, trained: Tensor, dtype: torch.dtype, key: rng.Key | None, start: Tensor | None = None) -> Tensor:
    """With no `key`, to the nearest. So are the values that still equal those of `start`."""
    nearest = trained.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype.itemsize >= trained.itemsize and dtype in (trained.dtype, torch.float32):
        return nearest
    before = None if start is None or start.shape != trained.shape else start.flatten()
    exact, flat, size = trained.flatten(), nearest.view(-1), _ROWS * _COLUMNS
    for at in range(0, len(flat), size):
        x, near = exact[at : at + size].float(), flat[at : at + size]
        if (lost := near.isinf() & x.isfinite()).any():
            raise InputError(
                f"The weight {name} holds {x[lost].abs().max():.3g}, which overflows {_NAMES[dtype]}. Export with the "
                f"dtype {'bf16 or fp32' if dtype == torch.float16 else 'fp32'}."
            )
        error = x - near if before is None else (x - near) * (x != before[at : at + size])
        if key and error.any():
            far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(error.to(dtype)))
            bits = rng.random_bits(key.fold(name), torch.arange(_ROWS) + at // _COLUMNS, torch.arange(_COLUMNS))
            uniform = (bits.flatten()[: len(x)] & 0xFFFFFF) / 2**24
            near.copy_(torch.where(uniform < error / (far.float() - near), far, near))
    return nearest
