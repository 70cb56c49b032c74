"""Attention of some of a forest's nodes to the keys of all that come before. Tensors are [nodes, heads, width].

The keys and values lie in one buffer, which each chunk adds to. Backward takes the chunks last first, and adds to one
fp32 sum for their gradients, so a chunk finds its own keys' gradient complete when its turn comes.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.core.rank_group import RankGroup
from fstep.data.batch import Forest
from fstep.data.split import Chunk, Dealt
from fstep.kernels.attention import ATTENTION, Planned, Sizes, triton_candidate
from fstep.kernels.choice import HALF, Candidate, Op, Shapes, choose
from fstep.kernels.reference import Kernel, drop_weights, ungrouped

UNSEEN = -1e30
"""The score of a key that is masked. It is finite, since a block may hide all its keys from some query."""


@attrs.define(eq=False)
class Past:
    """One attention's keys and values for a forest's `nodes`, and their gradients."""

    nodes: int
    held: list[Tensor] = attrs.field(factory=list)
    sums: list[Tensor] = attrs.field(factory=list)

    def write(self, chunk: Chunk, k: Tensor, v: Tensor) -> list[Tensor]:
        """Add a chunk's keys and values. It gives all of them up to that chunk's end."""
        self.held = self.held or [x.new_empty(self.nodes, *x.shape[1:], dtype=Shapes.of(x).dtype) for x in (k, v)]
        for buffer, x in zip(self.held, (k, v), strict=True):
            buffer[chunk.start : chunk.stop] = x
        return [buffer[: chunk.stop] for buffer in self.held]


class Passes(Protocol):
    """One way to attend, for one chunk. `q` has this rank's nodes of it, and `k` and `v` all nodes up to its end."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and whatever backward needs of the softmax."""

    def backward(self, saved: Any, grad: Tensor, by_k: Tensor, by_v: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of `q` and the sinks. It adds the others'. `saved` is forward's arguments, then its results."""


def attend(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, chunk: Chunk, planned: Planned) -> Tensor:
    """`q` has this rank's nodes of `chunk`, and `k` and `v` all of them."""
    function = choose(CHUNK_ATTENTION, Shapes.of(q, Sizes.of(kernel, q, v)))
    output: Tensor = function(kernel, q, k, v, kernel.sinks, past, chunk, planned)
    return output


def by(passes: Passes, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, past: Past, chunk: Chunk) -> Tensor:
    inputs = q.to(Shapes.of(q).dtype).contiguous(), k, v, None if sinks is None else sinks.float()
    output: Tensor = _Attention.apply(*inputs, passes, past, chunk)  # type: ignore[no-untyped-call]
    return output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, passes: Passes, past: Past, chunk: Chunk) -> Any:
        k, v = past.write(chunk, k, v)
        with torch.autocast(q.device.type, enabled=False):
            output, lse = passes.forward(q, k, v, sinks)
        ctx.save_for_backward(q, k, v, sinks, output, lse)
        ctx.passes, ctx.sums, ctx.nodes, ctx.chunk = passes, past.sums, past.nodes, chunk
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, chunk = ctx.saved_tensors, ctx.chunk
        if not ctx.sums:
            ctx.sums += [x.new_zeros(ctx.nodes, *x.shape[1:], dtype=torch.float32) for x in saved[1:3]]
        by_k, by_v = (total[: chunk.stop] for total in ctx.sums)
        with torch.autocast(grad.device.type, enabled=False):
            by_q, by_sinks = ctx.passes.backward(saved, grad.contiguous(), by_k, by_v)
        if not chunk.start:
            ctx.sums.clear()
        return by_q, by_k[chunk.start :], by_v[chunk.start :], by_sinks, None, None, None


class Block(NamedTuple):
    """Consecutive queries of one sequence, and consecutive keys of the same."""

    rows: slice
    """Among this rank's nodes of the chunk."""
    keys: slice
    node: int
    """The first query's."""
    depth: int
    """The first key's."""
    distance: int
    """From the first key to the first query."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.keys.stop - self.keys.start

    def seen(self, window: int | None, device: torch.device) -> Tensor | None:
        """[queries, keys], or None where every query sees every key."""
        queries, keys = self.shape
        if self.distance >= keys - 1 and (not window or self.distance + queries <= window):
            return None
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(self.distance)
        return seen.triu_(self.distance - window + 1) if window else seen


class _Chains(NamedTuple):
    parents: Any
    depth: Any
    firsts: Any
    """For each node, the first of the consecutive nodes that lead to it."""


def _chains(forest: Forest) -> _Chains:
    parents, nodes = forest.parents(), np.arange(len(forest.tokens))
    firsts = np.maximum.accumulate(np.where((parents != nodes - 1) | (parents < 0), nodes, 0))
    return _Chains(parents, forest.on_host.depth.numpy(), firsts)


def _blocks(chains: _Chains, chunk: Chunk, window: int | None, height: int, width: int) -> Iterator[Block]:
    parents, depth, firsts = chains
    nodes = chunk.nodes
    breaks = (np.flatnonzero((np.diff(nodes) > 1) | (np.diff(firsts[nodes]) > 0)) + 1).tolist()
    for begin, end in zip([0, *breaks], [*breaks, len(nodes)], strict=True):
        for row in range(begin, end, height):
            rows, node = slice(row, min(row + height, end)), int(nodes[row])
            own, last = int(depth[node]), int(parents[node])
            yield Block(rows, slice(node, node + rows.stop - row), node, own, 0)
            lowest = own - window + 1 if window else 0
            while last >= 0 and depth[last] >= lowest:
                first = max(int(firsts[last]), last - width + 1, last - int(depth[last]) + lowest)
                yield Block(rows, slice(first, last + 1), node, int(depth[first]), own - int(depth[first]))
                last = int(parents[first])


@attrs.frozen(eq=False)
class Blockwise:
    """`Passes` that take a block at a time, and join the blocks by their softmaxes' logs, as ring attention does."""

    kernel: Kernel
    chunk: Chunk
    planned: Planned

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        output = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float32)
        lse = output.new_full(q.shape[:2], -torch.inf) if sinks is None else sinks.repeat(len(q), 1)
        for block in self._blocks():
            part, own = self.block_forward(block, *_heads_first(q[block.rows], k[block.keys], v[block.keys]))
            total = torch.logaddexp(lse[block.rows], own[0].T)
            output[block.rows].lerp_(part[0].transpose(0, 1).float(), (own[0].T - total).exp_()[..., None])
            lse[block.rows] = total
        return output.to(q.dtype), lse

    def backward(self, saved: Any, grad: Tensor, by_k: Tensor, by_v: Tensor) -> tuple[Tensor, Tensor | None]:
        q, k, v, sinks, output, lse = saved
        by_q = torch.zeros_like(q, dtype=torch.float32)
        for block in self._blocks():
            rows, keys = block[:2]
            given = _heads_first(grad[rows], q[rows], k[keys], v[keys], output[rows], lse[rows])
            for total, part in zip(
                (by_q[rows], by_k[keys], by_v[keys]), self.block_backward(block, *given), strict=True
            ):
                total.add_(part[0].transpose(0, 1))
        return by_q, None if sinks is None else -((sinks - lse).exp() * (output.float() * grad).sum(-1)).sum(0)

    @property
    def tile(self) -> tuple[int, int]:
        """The most queries and keys in a block."""
        return 256, 1024

    def block_forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """[1, heads, nodes, width] in. The output as if there were no other keys, and the softmax's log."""
        k, v = ungrouped(q, k, v)
        scores = self._scores(block, q, k)
        return (scores.softmax(-1) * self._kept(block, scores)).to(v.dtype) @ v, scores.logsumexp(-1)

    def block_backward(self, block: Block, *given: Tensor) -> tuple[Tensor, ...]:
        grad, q, grouped_k, grouped_v, output, lse = given
        k, v = ungrouped(q, grouped_k, grouped_v)
        scores, cap = self._scores(block, q, k), self.kernel.softcap
        weights, kept = (scores - lse[..., None]).exp_(), self._kept(block, scores)
        by_scores = weights * ((grad @ v.mT) * kept - (output.float() * grad).sum(-1, keepdim=True))
        slope = 1 - (scores / cap).clamp_(min=-1).square_() if cap else 1
        by_products = (by_scores * slope * self.kernel.scale).to(q.dtype)
        by_k, by_v = by_products.mT @ q, (weights * kept).to(q.dtype).mT @ grad
        return by_products @ k, *(x.float().unflatten(1, (grouped_k.shape[1], -1)).sum(2) for x in (by_k, by_v))

    def _blocks(self) -> Iterator[Block]:
        return _blocks(self.planned(_chains), self.chunk, self.kernel.window, *self.tile)

    def _scores(self, block: Block, q: Tensor, k: Tensor) -> Tensor:
        scores, seen = self.kernel.scores((q @ k.mT).float()), block.seen(self.kernel.window, q.device)
        return scores if seen is None else scores.masked_fill_(~seen, UNSEEN)

    def _kept(self, block: Block, scores: Tensor) -> Tensor | float:
        """Dropout's factors."""
        kernel, (queries, keys) = self.kernel, block.shape
        if not kernel.key:
            return 1.0
        ids, depths = self.planned(_ids)[block.node :][:queries], torch.arange(keys, device=scores.device) + block.depth
        return drop_weights(torch.ones_like(scores), kernel.p, kernel.key, ids, depths, kernel.part)


def _ids(forest: Forest) -> Tensor:
    return forest.ids


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


def _reference(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Any, past: Past, chunk: Chunk, planned: Any
) -> Any:
    return by(Blockwise(kernel, chunk, planned), q, k, v, sinks, past, chunk)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    """Attention's own, with the queries of one rank of two, and with gradients that later chunks have left."""
    _, kernel, q, k, v, sinks, planned = ATTENTION.example(shapes)
    dealt = Dealt(np.arange(len(q)) // 70 % 2, RankGroup(1, 2), shapes.device)
    sums = [shapes.random(*x.shape, dtype=torch.float32, scale=0.1).detach() for x in (k, v)]
    chunk = Chunk(0, len(q), dealt, slice(len(dealt.own)))
    return kernel, dealt.keep(q.detach()).requires_grad_(), k, v, sinks, Past(len(k), sums=sums), chunk, planned


def _fits_flash(sizes: Sizes) -> bool:
    return sizes.width == sizes.value_width and not (sizes.capped or sizes.dropout)


CHUNK_ATTENTION = Op(
    "attention in chunks",
    _reference,
    _example,
    (
        Candidate("torch", "fstep.kernels.cpu.flash:attend", "cpu", (torch.float32, *HALF), _fits_flash),
        triton_candidate("attend_chunk"),
    ),
)
