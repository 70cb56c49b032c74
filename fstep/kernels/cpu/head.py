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

from fstep.data.batch.forest import Targets
from fstep.kernels.head import Head

_BLOCK = 144
"""Rows are padded to an odd number of these. Vocabularies are multiples of large powers of 2, and at such a stride all
rows fall into the same cache sets, which slows the matmuls."""


class _Chunk(NamedTuple):
    rows: slice
    targets: Tensor
    cells: tuple[Tensor, Tensor]
    """Each of those targets' row in the chunk, and its token."""


@attrs.define(eq=False)
class _Work:
    """The features have a row for each node that predicts."""

    features: Tensor
    weight: Tensor
    bias: Tensor | None
    buffer: Tensor
    grads: list[Tensor | None] = attrs.field(factory=list)

    def logits(self, chunk: _Chunk) -> Tensor:
        features, width = self.features[chunk.rows], len(self.weight)
        padded = self.buffer[: len(features)]
        torch.mm(features, self.weight.T, out=padded[:, :width])
        padded[:, width:] = -torch.inf
        if self.bias is not None:
            padded[:, :width] += self.bias
        return padded

    def forward(self, chunk: _Chunk) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and whether it is the likeliest token. The buffer keeps the probabilities."""
        logits, (row, token) = self.logits(chunk), chunk.cells
        blocks, every = logits.unflatten(1, (-1, _BLOCK)), torch.arange(len(logits))
        block = blocks.amax(-1).argmax(-1)  # amax is vectorized, and argmax is not
        top = block * _BLOCK + blocks[every, block].argmax(-1)
        below = logits[row, token] - logits[every, top][row]
        torch.softmax(logits, -1, out=logits)
        return below + logits[every, top].log()[row], top[row] == token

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
            torch.mm(by_logits, self.weight, out=by_features[chunk.rows])
        if by_weight is not None:
            by_weight.addmm_(by_logits.T, features, beta=0 if first else 1)
        if by_bias is not None:
            by_bias.addmv_(by_logits.T, features.new_ones(len(features)), beta=0 if first else 1)


def logprobs(features: Tensor, head: Head, targets: Targets, most: int) -> Tensor:
    """`features` has a row for each target, and a chunk holds at most `most` logits."""
    found: Tensor = _Logprobs.apply(*_inputs(features, head, targets, most))  # type: ignore[no-untyped-call]
    return found


def cross_entropy(features: Tensor, head: Head, targets: Targets, most: int) -> tuple[Tensor, Tensor]:
    """The weighted totals of -log p and of the hits. The gradient is taken at once, so no chunk is computed twice."""
    inputs = *_inputs(features, head, targets, most), targets.weight, torch.is_grad_enabled()
    found: tuple[Tensor, Tensor] = _CrossEntropy.apply(*inputs)  # type: ignore[no-untyped-call]
    return found


def _inputs(
    features: Tensor, head: Head, targets: Targets, most: int
) -> tuple[Tensor, Tensor, Tensor | None, list[_Chunk]]:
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
    return features if in_order else features.index_select(0, first), weight, head.bias, list(chunks())


def _work(features: Tensor, weight: Tensor, bias: Tensor | None, chunks: list[_Chunk]) -> _Work:
    return _Work(
        features, weight, bias, features.new_empty(chunks[0].rows.stop, (-(-len(weight) // _BLOCK) | 1) * _BLOCK)
    )


class _Logprobs(torch.autograd.Function):
    """Backward finds the last chunk's probabilities in the buffer, and computes the others again."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, chunks: list[_Chunk]) -> Tensor:
        work = _work(features, weight, bias, chunks)
        found = features.new_empty(sum(len(chunk.targets) for chunk in chunks))
        for chunk in chunks:
            found[chunk.targets] = work.forward(chunk)[0]
        ctx.save_for_backward(features, weight, bias, work.buffer)
        ctx.chunks = chunks
        return found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        work = _Work(*ctx.saved_tensors)
        for chunk in reversed(ctx.chunks):
            if work.grads:
                logits = work.logits(chunk)
                torch.softmax(logits, -1, out=logits)
            work.backward(chunk, upstream, ctx.needs_input_grad)
        return *work.grads, None


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, chunks: list[_Chunk], by: Tensor, tracked: bool
    ) -> tuple[Tensor, Tensor]:
        work, found, hits = _work(features, weight, bias, chunks), torch.empty_like(by), torch.empty_like(by)
        for chunk in chunks:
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
