"""Drawing the next token from logits, by a key."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from fstep.core import rng

_BLOCK = 128


def _token_set(ids: Iterable[int]) -> frozenset[int]:
    return frozenset(ids)


@attrs.frozen
class Decoding:
    """How to sample.

    Args:
        max_new_tokens: The most tokens in a completion.
        temperature: The logits are divided by it. 0 is greedy.
        top_k: Sample among this many likeliest tokens. 0 is off.
        top_p: Sample among the fewest tokens that hold this probability. 1 is off.
        stop: The ids that end a completion. There are none by default, not even EOS: pass `model.info.stop_ids`.

    Example:
        >>> fstep.models.Decoding(64, temperature=0.7, stop=[2]).stop
        frozenset({2})
    """

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop: frozenset[int] = attrs.field(factory=frozenset, converter=_token_set)


def draw(logits: Tensor, decoding: Decoding, key: rng.Key, ids: Tensor) -> Tensor:
    """One token a row: a block of the vocabulary, and then a token in it, so that few random numbers are needed."""
    if decoding.temperature == 0:
        return logits.argmax(-1)
    logits = logits if decoding.temperature == 1 else logits / decoding.temperature
    if decoding.top_k:
        lowest = logits.topk(min(decoding.top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < lowest, -torch.inf)
    if decoding.top_p < 1:
        ordered = logits.sort(descending=True).values
        probabilities = ordered.softmax(-1)
        kept = (probabilities.cumsum(-1) - probabilities < decoding.top_p).sum(-1, keepdim=True)
        logits = logits.masked_fill(logits < ordered.gather(-1, kept - 1), -torch.inf)
    blocks = functional.pad(logits.softmax(-1), (0, -logits.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK))
    block = _race(blocks.sum(-1), key.fold("block"), ids)
    return block * _BLOCK + _race(blocks[torch.arange(len(ids), device=ids.device), block], key.fold("token"), ids)


def _race(weights: Tensor, key: rng.Key, ids: Tensor) -> Tensor:
    """An index a row, by a race of exponentials. Unlike a cumulative sum's, it changes only at a rounding tie."""
    bits = rng.random_bits(key, ids, torch.arange(weights.shape[-1], device=weights.device))
    uniform = ((bits & 0x7FFFFFFF).float() + 0.5).div(2**31).clamp(max=1 - 2**-24)
    return (weights / uniform.neg().log1p().neg()).argmax(-1)
