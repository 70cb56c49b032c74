"""Every rank must pass the same window. The ranks compare its fingerprint as they add up their sums."""

import dataclasses
import math
import warnings
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor, nn

from fstep.core.autograd import leaves_under
from fstep.core.ranks import Ranks
from fstep.core.state import tensors_in
from fstep.core.sums import Loss
from fstep.errors import InputError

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


# Comparing a window's sums in two splits, for the test kit and for the check before a run's first step.


def named(loss: Loss) -> dict[str, tuple[float, float]]:
    """Each total and count, under the words that a message uses for it."""
    groups = (("term", loss.terms), ("metric", loss.metrics))
    return {f"{role} {n!r}": (float(s.total), float(s.count)) for role, group in groups for n, s in group.items()}


def dependence(whole: Loss, parts: Loss, sizes: Sequence[int], tolerance: float) -> str | None:
    """What differs between one microbatch and several of these `sizes`, with the likely cause."""
    for name, (total, count) in named(parts).items():
        wanted_total, wanted_count = named(whole)[name]
        if not math.isclose(count, wanted_count, rel_tol=tolerance):
            cause = "Its count is not a sum over examples: is this a mean of means, with a count of 1?"
        elif _differ(total, wanted_total, tolerance * max(abs(wanted_total), 0.1 * count)):
            cause = (
                "Its total is no sum over examples. Either it is divided already (a mean of means), or it uses other "
                "examples or a statistic of the microbatch, which belong in measure, or unkeyed randomness."
            )
        else:
            continue
        return (
            f"The {name} depends on the split: {wanted_total:.6g} / {wanted_count:.6g} whole, "
            f"{total:.6g} / {count:.6g} as {list(sizes)}. {cause}"
        )
    return None


def _differ(found: float, wanted: float, most: float) -> bool:
    return math.isfinite(found) != math.isfinite(wanted) or abs(found - wanted) > most


# Warnings about what looks as if it trains and does not: a tensor outside params, and a term without a gradient.


class StrayWarning(UserWarning):
    """It has a class of its own so that the test kit can make it an error."""


class Strays:
    """The tensors outside params that get a gradient.

    One that the loss function made itself, such as the input of a gradient penalty, dies with its graph and is no
    mistake. So they are only watched, and judged when the graphs are gone.
    """

    def __init__(self, params: Iterable[Tensor], step: int) -> None:
        self._params, self._found = {id(param) for param in params}, list[weakref.ref[Tensor]]()
        self._parameters: list[Tensor] = []  # these are meant to train, wherever they were made
        self._looking = step < 8 or not step % 32  # walking a large graph takes milliseconds

    def look(self, loss: Loss, batch: object) -> None:
        if self._looking:
            leaves = leaves_under(term.total for term in loss.terms.values() if isinstance(term.total, Tensor))
            if strays := [leaf for leaf in leaves if id(leaf) not in self._params]:
                inputs = {id(tensor) for _, tensor in tensors_in(batch)}
                self._found += [weakref.ref(leaf) for leaf in strays if id(leaf) not in inputs]
                self._parameters += [leaf for leaf in strays if isinstance(leaf, nn.Parameter)]

    def warn(self) -> None:
        alive = {id(leaf): list(leaf.shape) for found in self._found if (leaf := found()) is not None}
        if shapes := list(alive.values()):
            which = f"A tensor of shape {shapes[0]}" + f" (and {len(shapes) - 1} more)" * (len(shapes) > 1)
            warnings.warn(
                f"{which} gets a gradient but is not in params, so it does not train and is not saved. Add it to the "
                "params of fstep.init, or of fstep.objectives.objective(..., params=), and read it from there. If it "
                "is meant to stay fixed, detach it.",
                StrayWarning,
                stacklevel=2,
            )


def has_gradient(total: Tensor | float) -> bool:
    return isinstance(total, Tensor) and total.requires_grad


def warn_of_constant_terms(sums: Loss, trained: Mapping[str, float]) -> None:
    """`trained` has, for each term, the number of ranks on which it had a gradient."""
    for name, term in sums.terms.items():
        if term.total and term.count and not trained[name]:
            warnings.warn(
                f"The term {name!r} has no gradient, so it is logged and trains nothing. Compute it from params "
                "without detaching it, or move it to the metrics.",
                stacklevel=2,
            )
