"""The draws of `fstep.kernels.draw` in one launch, which reads the logits once. In torch they take over a hundred."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fstep.core import rng
from fstep.kernels.cuda import launch
from fstep.kernels.cuda.elementwise import random_bits, seeds_of
from fstep.kernels.draw import BLOCK

_BLOCKS = 32  # that a program reads at once


def draw(logits: Tensor, key: rng.Key, ids: Tensor) -> tuple[Tensor, Tensor]:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    tokens = torch.empty_like(ids)
    logprobs = torch.empty_like(ids, dtype=torch.float32)
    tensors = logits, ids.contiguous(), tokens, logprobs
    seeds = *seeds_of(key.fold("block")), *seeds_of(key.fold("token"))
    launch(_draw, (len(ids),), *tensors, logits.stride(0), logits.shape[1], *seeds, BLOCK, _BLOCKS, num_warps=8)
    return tokens, logprobs


@triton.jit
def _head_start(row_seed, row_id, column_seed, columns):
    """Minus the logarithm of each column's exponential draw."""
    bits = random_bits(row_seed, row_id, column_seed, columns) & 0x7FFFFFFF
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (0.5 + uniform / 3))  # the winners' draws are small, where 1 - uniform rounds
    return -tl.log(tl.where(uniform < 2.0**-7, series, -tl.log(1 - uniform)))


@triton.jit
def _log_sum_exp(values):
    """Each row's log-sum-exp. That of a row which is all masked is finite, and very low."""
    top = tl.maximum(tl.max(values, 1), -1e30)
    return top + tl.log(tl.maximum(tl.sum(tl.exp(values - top[:, None]), 1), 1e-30))


# fmt: off
@triton.jit(do_not_specialize=["block_row_seed", "block_column_seed", "token_row_seed", "token_column_seed"])
def _draw(
    logits, ids, tokens, logprobs, stride, width, block_row_seed, block_column_seed, token_row_seed, token_column_seed,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):
    """Draw one row's token.

    Each of `BLOCKS` lanes keeps its `best` block so far, and the logarithm of its `total` mass.
    """
    row = tl.program_id(0).to(tl.int64)
    row_id = tl.load(ids + row)
    logits += row * stride
    lanes, j = tl.arange(0, BLOCKS), tl.arange(0, BLOCK)
    best, winners = tl.full([BLOCKS], -1e30, tl.float32), tl.zeros([BLOCKS], tl.int32)
    total = tl.full([BLOCKS], -1e30, tl.float32)
    for start in range(0, width, BLOCKS * BLOCK):
        blocks = start // BLOCK + lanes
        at = blocks[:, None] * BLOCK + j[None, :]
        mass = _log_sum_exp(tl.load(logits + at, at < width, float("-inf")).to(tl.float32))
        score = mass + _head_start(block_row_seed, row_id, block_column_seed, blocks)
        winners = tl.where(score > best, blocks, winners)
        best = tl.maximum(score, best)
        total = tl.maximum(total, mass) + tl.log(1 + tl.exp(-tl.abs(total - mass)))
    first = BLOCK * tl.sum(tl.where(lanes == tl.argmax(best, 0), winners, 0))
    values = tl.load(logits + first + j, first + j < width, float("-inf")).to(tl.float32)
    within = tl.argmax(values + _head_start(token_row_seed, row_id, token_column_seed, j), 0)
    token = tl.minimum(first + within, width - 1)  # among NaNs, any may win
    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token).to(tl.float32) - tl.sum(_log_sum_exp(total[None, :])))
# fmt: on
