"""A linear head fused with its log-softmax, for fp32 on CPU. One buffer serves every chunk, forward and backward.

A node that predicts several tokens gets one row of logits. Elsewhere, and for any other head, `Prediction` runs the
model's own.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.data.batch import Targets
from fstep.kernels import matmul
from fstep.kernels.head import Head

_BLOCK = 144
"""Rows are padded to an odd number of these. Vocabularies are multiples of large powers of 2, and at such a stride all
rows fall into the same cache sets, which slows the matmuls."""
_CACHED_ROWS = 8  # of logits, which stay in the cache between the passes for their entropy


class _Chunk(NamedTuple):
    rows: slice
    targets: Tensor
    cells: tuple[Tensor, Tensor]
    """Each of those targets' row in the chunk, and its token."""


class _Plan(NamedTuple):
    chunks: list[_Chunk]
    matmul: matmul.Matmul


@attrs.define(eq=False)
class _Work:
    """The features have a row for each node that predicts."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    buffer: Tensor
    matmul: matmul.Matmul
    grads: list[Tensor | None] = attrs.field(factory=list)

    def logits(self, chunk: _Chunk) -> Tensor:
        features, width = self.features[chunk.rows], len(self.weight)
        padded = self.buffer[: len(features)]
        self.matmul(features, self.weight.T, padded[:, :width])
        padded[:, width:] = -torch.inf
        if self.bias is not None:
            padded[:, :width] += self.bias
        return padded

    def forward(self, chunk: _Chunk, entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and whether it is the likeliest token, or else the entropy there.

        The buffer keeps the probabilities.
        """
        logits, (row, token) = self.logits(chunk), chunk.cells
        blocks, every = logits.unflatten(1, (-1, _BLOCK)), torch.arange(len(logits))
        block = blocks.amax(-1).argmax(-1)  # amax is vectorized, and argmax is not
        top = block * _BLOCK + blocks[every, block].argmax(-1)
        highest = logits[every, top]
        below = logits[row, token] - highest[row]
        if not entropy:
            torch.softmax(logits, -1, out=logits)
            return below + logits[every, top].log()[row], top[row] == token
        parts = zip(logits[:, : len(self.weight)].split(_CACHED_ROWS), highest.split(_CACHED_ROWS), strict=True)
        mean_below = torch.cat([_softmax_and_mean(rows.sub_(most[:, None])) for rows, most in parts])
        of_top = logits[every, top].log()
        return below + of_top[row], -(mean_below + of_top)[row]

    def backward(self, chunk: _Chunk, upstream: Tensor, wanted: tuple[bool, ...]) -> None:
        """Add this chunk to `grads`, from the probabilities in the buffer."""
        features, upstream = self.features[chunk.rows], upstream[chunk.targets]
        by_logits = self.buffer[: len(features), : len(self.weight)]
        by_logits *= features.new_zeros(len(features)).index_add_(0, chunk.cells[0], -upstream)[:, None]
        by_logits.index_put_(chunk.cells, upstream, accumulate=True)
        first = not self.grads
        if first:
            inputs = zip((self.features, self.weight, self.bias), wanted, strict=False)
            self.grads = [x.new_empty(x.shape) if on and x is not None else None for x, on in inputs]
        by_features, by_weight, by_bias = self.grads
        if by_features is not None:
            self.matmul(by_logits, self.weight, by_features[chunk.rows])
        if by_weight is not None:
            self.matmul(by_logits.T, features, by_weight, not first)
        if by_bias is not None:
            by_bias.addmv_(by_logits.T, features.new_ones(len(features)), beta=0 if first else 1)


def _softmax_and_mean(logits: Tensor) -> Tensor:
    """It overwrites the logits with their softmax, and gives their mean under it. A masked logit counts for nothing."""
    probabilities = logits.softmax(-1)
    mean = logits.clamp_(min=-1e30).mul_(probabilities).sum(-1)
    logits.copy_(probabilities)
    return mean


def logprobs(features: Tensor, head: Head, targets: Targets, most: int) -> Tensor:
    """`features` has a row for each target, and a chunk holds at most `most` logits."""
    found: Tensor = _Logprobs.apply(*_inputs(features, head, targets, most), False)[0]  # type: ignore[no-untyped-call]
    return found


def policy(features: Tensor, head: Head, targets: Targets, most: int) -> tuple[Tensor, Tensor]:
    inputs = _inputs(features, head, targets, most)
    found: tuple[Tensor, Tensor] = _Logprobs.apply(*inputs, True)  # type: ignore[no-untyped-call]
    return found


def cross_entropy(features: Tensor, head: Head, targets: Targets, most: int) -> tuple[Tensor, Tensor]:
    """The weighted totals of -log p and of the hits. The gradient is taken at once, so no chunk is computed twice."""
    inputs = *_inputs(features, head, targets, most), targets.weight, torch.is_grad_enabled()
    found: tuple[Tensor, Tensor] = _CrossEntropy.apply(*inputs)  # type: ignore[no-untyped-call]
    return found


def _inputs(features: Tensor, head: Head, targets: Targets, most: int) -> tuple[Tensor, Tensor, Tensor | None, _Plan]:
    weight = head.weight.held
    if not 0 <= targets.token.min() <= targets.token.max() < len(weight):  # it would read the padding
        raise IndexError(f"A target's id is outside the model's vocabulary of {len(weight)}.")
    nodes, row = targets.node.unique(return_inverse=True)
    first = row.new_zeros(len(nodes)).scatter_reduce_(0, row, torch.arange(len(row)), "amin", include_self=False)
    size = -(-len(nodes) // -(-len(nodes) * len(weight) // most))

    def chunks() -> Iterator[_Chunk]:
        for start in range(0, len(nodes), size):
            (own,) = ((row >= start) & (row < start + size)).nonzero(as_tuple=True)
            yield _Chunk(slice(start, start + size), own, (row[own] - start, targets.token[own]))

    in_order = first.equal(torch.arange(len(row)))  # as in one long sequence, where a copy would set the peak
    features, bias = features if in_order else features.index_select(0, first), head.bias
    if head.scale != 1:
        features, bias = features * head.scale, None if bias is None else bias * head.scale
    return features, weight, bias, _Plan(list(chunks()), matmul.of(head.weight.library))


def _work(features: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan) -> _Work:
    buffer = features.new_empty(plan.chunks[0].rows.stop, (-(-len(weight) // _BLOCK) | 1) * _BLOCK)
    return _Work(features, weight, bias, buffer, plan.matmul)


class _Logprobs(torch.autograd.Function):
    """Backward finds the last chunk's probabilities in the buffer, and computes the others again."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan, entropy: bool
    ) -> tuple[Tensor, Tensor]:
        work = _work(features, weight, bias, plan)
        found, beside = (features.new_empty(sum(len(chunk.targets) for chunk in plan.chunks)) for _ in range(2))
        for chunk in plan.chunks:
            found[chunk.targets], beside[chunk.targets] = (part.float() for part in work.forward(chunk, entropy))
        ctx.save_for_backward(features, weight, bias, work.buffer)
        ctx.mark_non_differentiable(beside)
        ctx.plan = plan
        return found, beside

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias, buffer = ctx.saved_tensors
        work = _Work(features, weight, bias, buffer, ctx.plan.matmul)
        for chunk in reversed(ctx.plan.chunks):
            if work.grads:
                logits = work.logits(chunk)
                torch.softmax(logits, -1, out=logits)
            work.backward(chunk, upstream, ctx.needs_input_grad)
        return *work.grads, None, None


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan, by: Tensor, tracked: bool
    ) -> tuple[Tensor, Tensor]:
        work, found, hits = _work(features, weight, bias, plan), torch.empty_like(by), torch.empty_like(by)
        for chunk in plan.chunks:
            found[chunk.targets], hits[chunk.targets] = (part.float() for part in work.forward(chunk))
            if tracked and any(ctx.needs_input_grad):
                work.backward(chunk, -by, ctx.needs_input_grad)
        ctx.save_for_backward(*work.grads)
        ctx.mark_non_differentiable(accuracy := (hits * by).sum())
        return -(found * by).sum(), accuracy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = (grad if grad is None or upstream == 1 else grad * upstream for grad in ctx.saved_tensors)
        return *grads, None, None, None
