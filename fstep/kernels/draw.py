"""Drawing a token from each row of logits, by random numbers that depend only on a key and the row's id.

It draws first a block of the vocabulary, then a token in it, to need few random numbers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fstep.core import rng
from fstep.kernels.choice import HALF, Candidate, Op, Shapes

BLOCK = 128
"""Tokens of the vocabulary."""


def _draw(logits: Tensor, key: rng.Key, ids: Tensor) -> tuple[Tensor, Tensor]:
    probabilities = logits.softmax(-1)
    padding = -logits.shape[-1] % BLOCK
    blocks = (functional.pad(probabilities, (0, padding)) if padding else probabilities).unflatten(-1, (-1, BLOCK))
    block = _race(blocks.sum(-1), key.fold("block"), ids)
    tokens = block * BLOCK + _race(blocks[torch.arange(len(ids), device=ids.device), block], key.fold("token"), ids)
    return tokens, probabilities.gather(-1, tokens[:, None])[:, 0].log()


def _race(weights: Tensor, key: rng.Key, ids: Tensor) -> Tensor:
    """Draw an index a row by a race of exponentials. Unlike a cumulative sum's, it changes only at a rounding tie."""
    bits = rng.random_bits(key, ids, torch.arange(weights.shape[-1], device=weights.device))
    uniform = ((bits & 0x7FFFFFFF).float() + 0.5).div(2**31).clamp(max=1 - 2**-24)
    return (weights / uniform.neg().log1p().neg()).argmax(-1)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    logits = shapes.random(5, 9001, dtype=torch.float32, scale=3).detach()
    logits[0, :5000] = -torch.inf  # as top_k leaves them
    return logits, rng.Key(0), torch.arange(5, device=shapes.device) * 2**40


DRAW = Op(
    "draw", _draw, _example, (Candidate("triton", "fstep.kernels.cuda.draw:draw", "cuda", (*HALF, torch.float32)),)
)
"""The tokens, and their log-probabilities."""
