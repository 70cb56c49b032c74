"""The fused head's arithmetic in 16 bits. Triton reads a chunk's logits once, and turns them into their gradient.

Liger's heads do not serve here: one has no weight for each target, and the other reads the device to check its input.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fstep.kernels.cuda import launch
from fstep.kernels.cuda.attention import tanh
from fstep.kernels.forest import Targets
from fstep.kernels.head import Head, Upstream, chunks, fused_cross_entropy, fused_policy

_BLOCK = 4096


def logprobs(features: Tensor, head: Head, targets: Targets, most_logits: int) -> Tensor:
    return policy(features, head, targets, most_logits)[0]


def policy(features: Tensor, head: Head, targets: Targets, most_logits: int) -> tuple[Tensor, Tensor]:
    return fused_policy(_Arithmetic(head, targets.token, most_logits), features.to(head.weight.cast.dtype), head)


def cross_entropy(features: Tensor, head: Head, targets: Targets, most_logits: int) -> tuple[Tensor, Tensor]:
    arithmetic = _Arithmetic(head, targets.token, most_logits)
    return fused_cross_entropy(arithmetic, features.to(head.weight.cast.dtype), head, targets.weight)


class _Arithmetic:
    """The head's `Arithmetic` on a GPU.

    Each target has a row of logits, and the kernels apply the scale and the cap.
    """

    keeps_buffer = False

    def __init__(self, head: Head, tokens: Tensor, most_logits: int) -> None:
        self._tokens = tokens
        self._vocabulary = len(head.weight.cast)
        self.chunks = chunks(len(tokens), self._vocabulary, most_logits)
        self.targets = len(tokens)
        self.buffer_width = triton.cdiv(self._vocabulary, 64) * 64  # so that rows start on a multiple of 128 bytes
        self._settings = self.buffer_width, self._vocabulary, float(head.scale), head.cap, _BLOCK

    def matmul(self, left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
        if out.dtype == torch.float32:
            torch.addmm(out, left, right, out_dtype=torch.float32, beta=int(add), out=out)
        else:  # only the weight's gradient is ever added to
            torch.mm(left, right, out=out)

    def sum_rows(self, x: Tensor, out: Tensor, add: bool) -> None:
        (out.add_ if add else out.copy_)(x.sum(0, dtype=torch.float32))

    def score(self, chunk: slice, buffer: Tensor, scores: Tensor) -> None:
        launch(_score, (len(buffer),), buffer, self._tokens[chunk], scores[chunk], *self._settings, num_warps=8)

    def to_gradient(self, chunk: slice, buffer: Tensor, scores: Tensor, upstream: Upstream, scored: bool) -> None:
        grid = len(buffer), triton.cdiv(self._vocabulary, _BLOCK)
        gradients = upstream.logprobs[chunk], None if upstream.entropy is None else upstream.entropy[chunk]
        launch(_to_gradient, grid, buffer, self._tokens[chunk], scores[chunk], *gradients, *self._settings)


@triton.jit
def _transformed(raw, scale, cap):
    """The logits, and their slope."""
    if cap is None:
        logits, slope = raw.to(tl.float32) * scale, scale
    else:
        squashed = tanh(raw.to(tl.float32) * (scale / cap))
        logits, slope = squashed * cap, (1 - squashed * squashed) * scale
    return logits, slope


@triton.jit(do_not_specialize_on_alignment=["tokens"])
def _score(logits, tokens, scores, stride, width, scale, cap, BLOCK: tl.constexpr):
    """Score one target's row of logits.

    It writes the columns of `scores` in the order that `fstep.kernels.head` gives them.

    `total` adds up exp(x - top), and `spread` exp(x - top) (x - top). Of equal logits, the first is the hit.
    """
    row = tl.program_id(0).to(tl.int64)
    logits, token = logits + row * stride, tl.load(tokens + row)
    target, _ = _transformed(tl.load(logits + token, (token >= 0) & (token < width), float("nan")), scale, cap)
    top, total, spread, beaten = -1e30, 0.0, 0.0, tl.zeros([BLOCK], tl.int1)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        x, _slope = _transformed(tl.load(logits + j, j < width, 0.0), scale, cap)
        x = tl.where(j < width, x, -1e30)
        beaten |= (x > target) | ((x == target) & (j < token))
        higher = tl.maximum(top, tl.max(x))
        weights, fading = tl.exp(x - higher), tl.exp(top - higher)
        spread = fading * (spread + total * (top - higher)) + tl.sum(weights * (x - higher))
        top, total = higher, fading * total + tl.sum(weights)
    tl.store(scores + 4 * row, target - top - tl.log(total))
    tl.store(scores + 4 * row + 1, top + tl.log(total))
    tl.store(scores + 4 * row + 2, tl.log(total) - spread / total)
    tl.store(scores + 4 * row + 3, 1.0 - tl.max(beaten.to(tl.float32)))


@triton.jit(do_not_specialize_on_alignment=["tokens", "of_logprobs", "of_entropy"])
def _to_gradient(logits, tokens, scores, of_logprobs, of_entropy, stride, width, scale, cap, BLOCK: tl.constexpr):
    row, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x, slope = _transformed(tl.load(logits + row * stride + j, j < width, 0.0), scale, cap)
    logprobs = x - tl.load(scores + 4 * row + 1)
    probabilities = tl.exp(logprobs)
    grad = tl.where(j == tl.load(tokens + row), 1.0, 0.0) - probabilities
    grad *= slope * tl.load(of_logprobs + row)
    if of_entropy is not None:
        grad -= slope * tl.load(of_entropy + row) * probabilities * (logprobs + tl.load(scores + 4 * row + 2))
    tl.store(logits + row * stride + j, grad.to(logits.dtype.element_ty), j < width)
