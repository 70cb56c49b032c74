"""Attention on CUDA in bf16: the whole forest in one call of the variable-length flash kernel.

Each sequence gives its own nodes as queries and its whole path as keys. The kernel aligns the two at their ends.
"""

import functools
import itertools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from fstep.core.rng import Key
from fstep.data.batch.forest import Forest, forest, to_device
from fstep.data.example import Example, Tokens
from fstep.kernels.reference import Kernel, by_sequence, ungrouped


class Bounds(NamedTuple):
    """Where each sequence's queries and keys begin, and the most that one has."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


def plan(batch: Forest) -> Bounds:
    own, whole = [span.length - span.shared for span in batch.spans], [span.length for span in batch.spans]
    starts = torch.tensor([list(itertools.accumulate(lengths, initial=0)) for lengths in (own, whole)])
    queries, keys = to_device(starts.int(), batch.tokens.device)
    return Bounds(queries, keys, max(own), max(whole))


def attend(batch: Forest, q: Tensor, k: Tensor, v: Tensor, kernel: Kernel, bounds: Bounds) -> Tensor:
    """[nodes, heads, width] in and out."""
    k, v = ungrouped(q, by_sequence(batch, k.bfloat16()), by_sequence(batch, v.bfloat16()))  # as torch 2.11 needs
    left = kernel.window - 1 if kernel.window else -1
    output = varlen_attn(q.bfloat16(), k, v, *bounds, scale=kernel.scale, window_size=(left, 0))
    assert isinstance(output, Tensor)
    return output


@functools.cache
def proven(device: torch.device, width: int, windowed: bool) -> bool:
    """Whether this device's kernel gives the plain kernel's output and gradients on a small forest."""
    ids = [[*range(40)], [*range(25), *range(50, 60)], [*range(10)], [*range(60, 90)]]
    batch = forest([Example(tuple(Tokens(row, [0] * len(row)) for row in ids))]).to(device)
    kernel, generator = Kernel(width**-0.5, 8 if windowed else None), Key(0).generator()
    *inputs, upstream = (torch.randn(len(batch.tokens), n, width, generator=generator).to(device) for n in (4, 2, 2, 4))
    # The model's own pass may be recomputing or lending weights, through hooks that must not see these tensors.
    with (
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        q, k, v = (x.requires_grad_() for x in inputs)
        try:
            outputs = attend(batch, q, k, v, kernel, plan(batch)).float(), kernel(batch, q, k, v)
            found, wanted = ([output, *torch.autograd.grad(output, inputs, upstream)] for output in outputs)
            agrees = all((a - b).norm() <= 0.03 * b.norm() for a, b in zip(found, wanted, strict=True))
            problem = None if agrees else "it gives another result"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, NotImplementedError) as error:
            problem = str(error).partition("\n")[0]
    if problem:
        warnings.warn(f"Attention runs a sequence at a time, not in the flash kernel: {problem}", stacklevel=1)
    return not problem
