"""A linear head with its log-softmax, in bf16. A chunk's logits are read once, and become their gradient in place.

Liger's heads do not serve here: one has no weight for each target, and the other reads the device to check its input.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.core import loss_scale
from fstep.data.batch import Targets
from fstep.kernels.cuda.attention import tanh
from fstep.kernels.cuda.launching import launch
from fstep.kernels.head import Head

_BLOCK = 4096


def policy(features: Tensor, head: Head, targets: Targets, most: int) -> tuple[Tensor, Tensor]:
    work = _Work(features.detach().to(head.weight.narrow.dtype), head, targets.token, most)
    found: tuple[Tensor, Tensor] = _Policy.apply(features, head.weight.held, head.bias, work)  # type: ignore[no-untyped-call]
    return found


def logprobs(features: Tensor, head: Head, targets: Targets, most: int) -> Tensor:
    return policy(features, head, targets, most)[0]


def cross_entropy(features: Tensor, head: Head, targets: Targets, most: int) -> tuple[Tensor, Tensor]:
    work = _Work(features.detach().to(head.weight.narrow.dtype), head, targets.token, most)
    inputs = features, head.weight.held, head.bias, work, targets.weight, torch.is_grad_enabled()
    found: tuple[Tensor, Tensor] = _CrossEntropy.apply(*inputs)  # type: ignore[no-untyped-call]
    return found


@attrs.define(eq=False)
class _Work:
    features: Tensor
    head: Head
    tokens: Tensor
    most: int

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """The logits before the scale and the cap, in one buffer whose rows start on a multiple of 128 bytes."""
        weight, bias, count = self.head.weight.narrow, self.head.bias, len(self.features)
        size = triton.cdiv(count, triton.cdiv(count * len(weight), self.most))
        buffer = self.features.new_empty(size, triton.cdiv(len(weight), 64) * 64)
        for start in range(0, count, size):
            features = self.features[start : start + size]
            logits = torch.mm(features, weight.T, out=buffer[: len(features), : len(weight)])
            yield slice(start, start + size), logits if bias is None else logits.add_(bias)

    def new_scores(self) -> Tensor:
        """For each target: its log-probability, the log of the normalizer, the entropy, and whether it is a hit."""
        return self.features.new_empty(len(self.features), 4, dtype=torch.float32)

    def score(self, at: slice, logits: Tensor, scores: Tensor) -> None:
        launch(_score, (len(logits),), logits, self.tokens[at], scores[at], *self._settings(logits), num_warps=8)

    def new_grads(self, wanted: tuple[bool, ...]) -> list[Tensor | None]:
        bias, weight = self.head.bias, self.head.weight.narrow
        return [
            torch.empty_like(self.features) if wanted[0] else None,
            torch.empty_like(weight, dtype=torch.float32) if wanted[1] else None,
            torch.zeros_like(bias, dtype=torch.float32) if wanted[2] and bias is not None else None,
        ]

    def backward(self, at: slice, logits: Tensor, scores: Tensor, upstream: Tensor, grads: list[Tensor | None]) -> None:
        grid = len(logits), triton.cdiv(logits.shape[1], _BLOCK)
        launch(_to_gradient, grid, logits, self.tokens[at], scores[at], upstream[at], *self._settings(logits))
        by_features, by_weight, by_bias = grads
        if by_features is not None:
            torch.mm(logits, self.head.weight.narrow, out=by_features[at])
        if by_weight is not None:
            beta = int(at.start > 0)
            torch.addmm(by_weight, logits.T, self.features[at], out_dtype=torch.float32, beta=beta, out=by_weight)
        if by_bias is not None:
            by_bias += logits.sum(0, dtype=torch.float32)

    def _settings(self, logits: Tensor) -> tuple[Any, ...]:
        return logits.stride(0), logits.shape[1], float(self.head.scale), self.head.cap, _BLOCK


class _Policy(torch.autograd.Function):
    """Backward computes the logits again."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, work: _Work) -> tuple[Tensor, Tensor]:
        ctx.work, ctx.scores = work, work.new_scores()
        for at, logits in work.chunks():
            work.score(at, logits, ctx.scores)
        ctx.mark_non_differentiable(entropy := ctx.scores[:, 2].clone())
        return ctx.scores[:, 0].clone(), entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, upstream = ctx.work.new_grads(ctx.needs_input_grad), upstream.contiguous()
        for at, logits in ctx.work.chunks():
            ctx.work.backward(at, logits, ctx.scores, upstream, grads)
        return *grads, None


class _CrossEntropy(torch.autograd.Function):
    """The gradient is taken at once, so no chunk is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, work: _Work, by: Tensor, tracked: bool
    ) -> tuple[Tensor, Tensor]:
        wanted = tuple(tracked and on for on in ctx.needs_input_grad)
        scores, grads = work.new_scores(), work.new_grads(wanted)
        ctx.loss_scale = loss_scale.factor()  # backward would bring it too late
        upstream = by * -ctx.loss_scale
        for at, logits in work.chunks():
            work.score(at, logits, scores)
            if any(wanted):
                work.backward(at, logits, scores, upstream, grads)
        ctx.save_for_backward(*grads)
        ctx.mark_non_differentiable(accuracy := (scores[:, 3] * by).sum())
        return -(scores[:, 0] * by).sum(), accuracy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        upstream = upstream if ctx.loss_scale == 1 else upstream / ctx.loss_scale
        return *(None if grad is None else grad * upstream for grad in ctx.saved_tensors), None, None, None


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
    """`total` adds up exp(x - top), and `spread` exp(x - top) (x - top). Of equal logits, the first is the hit."""
    row = tl.program_id(0).to(tl.int64)
    logits, token = logits + row * stride, tl.load(tokens + row)
    own, _ = _transformed(tl.load(logits + token, (token >= 0) & (token < width), float("nan")), scale, cap)
    top, total, spread, beaten = -1e30, 0.0, 0.0, tl.zeros([BLOCK], tl.int1)
    for start in range(0, width, BLOCK):
        j = start + tl.arange(0, BLOCK)
        x, _slope = _transformed(tl.load(logits + j, j < width, 0.0), scale, cap)
        x = tl.where(j < width, x, -1e30)
        beaten |= (x > own) | ((x == own) & (j < token))
        higher = tl.maximum(top, tl.max(x))
        weights, fading = tl.exp(x - higher), tl.exp(top - higher)
        spread = fading * (spread + total * (top - higher)) + tl.sum(weights * (x - higher))
        top, total = higher, fading * total + tl.sum(weights)
    tl.store(scores + 4 * row, own - top - tl.log(total))
    tl.store(scores + 4 * row + 1, top + tl.log(total))
    tl.store(scores + 4 * row + 2, tl.log(total) - spread / total)
    tl.store(scores + 4 * row + 3, 1.0 - tl.max(beaten.to(tl.float32)))


@triton.jit(do_not_specialize_on_alignment=["tokens", "upstream"])
def _to_gradient(logits, tokens, scores, upstream, stride, width, scale, cap, BLOCK: tl.constexpr):
    row, j = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x, slope = _transformed(tl.load(logits + row * stride + j, j < width, 0.0), scale, cap)
    by_logits = tl.where(j == tl.load(tokens + row), 1.0, 0.0) - tl.exp(x - tl.load(scores + 4 * row + 1))
    by_logits *= slope * tl.load(upstream + row)
    tl.store(logits + row * stride + j, by_logits.to(logits.dtype.element_ty), j < width)
