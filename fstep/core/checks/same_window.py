"""Every rank must pass the same window. The ranks compare its fingerprint as they add up their sums."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from fstep.core.ranks import Ranks
from fstep.validation.errors import InputError

_PRIME = 2**31 - 1
_SAMPLES = 1021  # of each tensor's values


def fingerprint(batches: Sequence[object], ranks: Ranks) -> Tensor:
    """A whole number in float64. It stays on the batches' device, so the host does not wait for it."""
    listed = isinstance(batches, list | tuple)
    if ranks.size == 1 or (listed and any(batch is None for batch in batches)):
        return torch.zeros((), dtype=torch.float64)
    # A sequence of another kind may read each microbatch only when it is asked for.
    parts = _parts(batches) if listed or hasattr(batches, "fingerprint") else [len(batches)]
    total = torch.zeros((), dtype=torch.long)
    for place, part in enumerate(parts, 1):
        total = total + part % _PRIME * place % _PRIME
    return (total % _PRIME).double()


def check(own: float, total: float, ranks: Ranks) -> None:
    """`total` is the sum of all ranks' fingerprints."""
    if total != own * ranks.size:
        raise InputError(
            "The ranks passed different microbatches to one step. Each rank runs only its share of the list, so the "
            "others' rows would never be seen. Pass the same whole window on every rank, with no DistributedSampler "
            "and the same seed. To load only a rank's own, put rank r's at r, r + size, ... and None between."
        )


def _parts(tree: Any) -> Iterator[Tensor | int]:
    if isinstance(own := getattr(tree, "fingerprint", None), int):
        yield own
    elif isinstance(tree, Tensor):
        if type(tree) is Tensor and tree.layout == torch.strided and not (tree.is_nested or tree.is_complex()):
            bits = tree.detach().flatten()[:: tree.numel() // _SAMPLES + 1].float().view(torch.int32)
            yield (bits * torch.arange(1, len(bits) + 1, device=bits.device)).sum()
    elif isinstance(tree, np.ndarray) and tree.dtype != object:
        yield zlib.crc32(tree.flat[:: tree.size // _SAMPLES + 1].tobytes())
    elif isinstance(tree, int | float | str | bytes | range | slice | np.generic):
        yield zlib.crc32(ascii(tree).encode())
    elif isinstance(tree, Mapping):
        yield from _parts([tree[key] for key in sorted(tree, key=str)])
    elif isinstance(tree, list | tuple):
        yield len(tree)
        for value in tree:
            yield from _parts(value)
    elif attrs.has(type(tree)):
        yield from _parts(attrs.astuple(tree, recurse=False))
    elif dataclasses.is_dataclass(tree):
        yield from _parts([getattr(tree, field.name) for field in dataclasses.fields(tree)])
