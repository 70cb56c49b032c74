"""Attention of some of a forest's nodes to the keys of all that come before. Tensors are [nodes, heads, width].

The keys and values lie in one buffer, which each chunk adds to. Backward takes the chunks last first, and adds to one
fp32 sum for their gradients, so a chunk finds its own keys' gradient complete when its turn comes.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.kernels.attention import ATTENTION, Kernel, Planned, Sizes, drop_weights, triton_candidate, ungrouped
from fstep.kernels.choice import HALF, Candidate, Op, Shapes, cast, choose, matmul_dtype
from fstep.kernels.forest import Chunk, Forest, Ints, upload

_UNSEEN = -1e30
"""The score of a key that is masked. It is finite, since a block may hide all its keys from some query."""


@attrs.define(eq=False)
class Past:
    """One attention's keys and values for a forest's `nodes`, and their gradients."""

    nodes: int
    buffers: list[Tensor] = attrs.field(factory=list)
    sums: list[Tensor] = attrs.field(factory=list)

    def write(self, chunk: Chunk, k: Tensor, v: Tensor) -> list[Tensor]:
        """Add a chunk's keys and values, and return all of them up to that chunk's end."""
        if not self.buffers:
            self.buffers = [x.new_empty(self.nodes, *x.shape[1:], dtype=matmul_dtype(x)) for x in (k, v)]
        for buffer, x in zip(self.buffers, (k, v), strict=True):
            buffer[chunk.start : chunk.stop] = x
        return [buffer[: chunk.stop] for buffer in self.buffers]


class Passes(Protocol):
    """One way to attend, for one chunk. `q` has this rank's nodes of it, and `k` and `v` all nodes up to its end."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and whatever backward needs of the softmax."""

    def backward(self, saved: Any, grad: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor | None]:
        """The gradients of `q` and the sinks. It adds the others'. `saved` is forward's arguments, then its results."""


def attend(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, chunk: Chunk, planned: Planned) -> Tensor:
    """Add `k` and `v` to `past`, and attend to it. They have all nodes of `chunk`, and `q` has this rank's."""
    function = choose(CHUNK_ATTENTION, Shapes.of(q, Sizes.of(kernel, q, v)))
    output: Tensor = function(kernel, q, k, v, kernel.sinks, past, chunk, planned)
    return output


def attend_by(passes: Passes, q: Tensor, k: Tensor, v: Tensor, sinks: Any, past: Past, chunk: Chunk) -> Tensor:
    inputs = cast(q).contiguous(), k, v, None if sinks is None else sinks.float()
    output: Tensor = _Attention.apply(*inputs, passes, past, chunk)  # type: ignore[no-untyped-call]
    return output


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, passes: Passes, past: Past, chunk: Chunk) -> Any:
        k, v = past.write(chunk, k, v)
        with torch.autocast(q.device.type, enabled=False):
            output, lse = passes.forward(q, k, v, sinks)
        ctx.save_for_backward(q, k, v, sinks, output, lse)
        ctx.passes = passes
        ctx.chunk = chunk
        ctx.sums = past.sums  # not `past`, which would keep its buffers alive
        ctx.nodes = past.nodes
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        chunk = ctx.chunk
        if not ctx.sums:
            ctx.sums += [x.new_zeros(ctx.nodes, *x.shape[1:], dtype=torch.float32) for x in saved[1:3]]
        grad_k, grad_v = (total[: chunk.stop] for total in ctx.sums)
        with torch.autocast(grad.device.type, enabled=False):
            grad_q, grad_sinks = ctx.passes.backward(saved, grad.contiguous(), grad_k, grad_v)
        if not chunk.start:
            ctx.sums.clear()
        return grad_q, grad_k[chunk.start :], grad_v[chunk.start :], grad_sinks, None, None, None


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
    parents: Ints
    depth: Ints
    firsts: Ints
    """For each node, the first of the consecutive nodes that lead to it."""


def _chains(forest: Forest) -> _Chains:
    parents = forest.parents()
    nodes = np.arange(len(parents))
    firsts = np.maximum.accumulate(np.where((parents != nodes - 1) | (parents < 0), nodes, 0))
    return _Chains(parents, forest.on_host.depth.numpy(), firsts)


def _blocks(chains: _Chains, chunk: Chunk, window: int | None, height: int, width: int) -> Iterator[Block]:
    """The blocks that this rank's nodes see: for each run of queries the diagonal one, and then back to the root."""
    parents, depth, firsts = chains
    nodes = chunk.nodes
    breaks = (np.flatnonzero((np.diff(nodes) > 1) | (np.diff(firsts[nodes]) > 0)) + 1).tolist()
    for begin, end in zip([0, *breaks], [*breaks, len(nodes)], strict=True):
        for row in range(begin, end, height):
            rows = slice(row, min(row + height, end))
            node = int(nodes[row])
            node_depth = int(depth[node])
            yield Block(rows, slice(node, node + rows.stop - row), node, node_depth, 0)
            lowest = node_depth - window + 1 if window else 0
            last = int(parents[node])
            while last >= 0 and depth[last] >= lowest:
                first = max(int(firsts[last]), last - width + 1, last - int(depth[last]) + lowest)
                yield Block(rows, slice(first, last + 1), node, int(depth[first]), node_depth - int(depth[first]))
                last = int(parents[first])


@attrs.frozen(eq=False)
class Blockwise:
    """`Passes` that take a block at a time, and join the blocks by their softmaxes' logs, as ring attention does."""

    kernel: Kernel
    chunk: Chunk
    planned: Planned

    @classmethod
    def attend(
        cls, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Any, past: Past, chunk: Chunk, planned: Planned
    ) -> Tensor:
        return attend_by(cls(kernel, chunk, planned), q, k, v, sinks, past, chunk)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        output = q.new_zeros(*q.shape[:2], v.shape[2], dtype=torch.float32)
        lse = output.new_full(q.shape[:2], -torch.inf) if sinks is None else sinks.repeat(len(q), 1)
        for block in self._blocks():
            part, part_lse = self.block_forward(block, *_heads_first(q[block.rows], k[block.keys], v[block.keys]))
            total = torch.logaddexp(lse[block.rows], part_lse[0].T)
            output[block.rows].lerp_(part[0].transpose(0, 1).float(), (part_lse[0].T - total).exp_()[..., None])
            lse[block.rows] = total
        return output.to(q.dtype), lse

    def backward(self, saved: Any, grad: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor | None]:
        q, k, v, sinks, output, lse = saved
        grad_q = torch.zeros_like(q, dtype=torch.float32)
        for block in self._blocks():
            rows, keys = block[:2]
            given = _heads_first(grad[rows], q[rows], k[keys], v[keys], output[rows], lse[rows])
            parts = self.block_backward(block, *given)
            for total, part in zip((grad_q[rows], grad_k[keys], grad_v[keys]), parts, strict=True):
                total.add_(part[0].transpose(0, 1))
        return grad_q, None if sinks is None else -((sinks - lse).exp() * (output.float() * grad).sum(-1)).sum(0)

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
        scores = self._scores(block, q, k)
        weights = (scores - lse[..., None]).exp_()
        kept = self._kept(block, scores)
        grad_scores = weights * ((grad @ v.mT) * kept - (output.float() * grad).sum(-1, keepdim=True))
        cap = self.kernel.softcap
        slope = 1 - (scores / cap).clamp_(min=-1).square_() if cap else 1
        grad_products = (grad_scores * slope * self.kernel.scale).to(q.dtype)
        grad_k = grad_products.mT @ q
        grad_v = (weights * kept).to(q.dtype).mT @ grad
        return grad_products @ k, *(x.float().unflatten(1, (grouped_k.shape[1], -1)).sum(2) for x in (grad_k, grad_v))

    def _blocks(self) -> Iterator[Block]:
        return _blocks(self.planned(_chains), self.chunk, self.kernel.window, *self.tile)

    def _scores(self, block: Block, q: Tensor, k: Tensor) -> Tensor:
        scores = self.kernel.scores((q @ k.mT).float())
        seen = block.seen(self.kernel.window, q.device)
        return scores if seen is None else scores.masked_fill_(~seen, _UNSEEN)

    def _kept(self, block: Block, scores: Tensor) -> Tensor | float:
        """Dropout's factors."""
        kernel = self.kernel
        if not kernel.key:
            return 1.0
        queries, keys = block.shape
        ids = self.planned(_ids)[block.node :][:queries]
        depths = torch.arange(keys, device=scores.device) + block.depth
        return drop_weights(torch.ones_like(scores), kernel.p, kernel.key, ids, depths, kernel.part)


class _Flash(Blockwise):
    """Each block by torch's fused kernel for CPU. `scaled_dot_product_attention` would not give the softmax's log."""

    @property
    def tile(self) -> tuple[int, int]:
        return (256, 1024) if self.kernel.window else (4096, 4096)

    def block_forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
        output, lse = flash(q, k, v, **self._options(block, q))
        return output, lse

    def block_backward(self, block: Block, *given: Tensor) -> tuple[Tensor, ...]:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward  # noqa: SLF001
        return tuple(flash(*given, **self._options(block, given[1])))

    def _options(self, block: Block, q: Tensor) -> dict[str, Any]:
        window = self.kernel.window
        causal = not block.distance and block.shape[0] <= (window or block.shape[0])
        seen = None if causal else block.seen(window, q.device)
        unseen = max(_UNSEEN, torch.finfo(q.dtype).min)
        mask = None if seen is None else q.new_full(seen.shape, unseen).masked_fill_(seen, 0)
        return {"dropout_p": 0.0, "is_causal": causal, "attn_mask": mask, "scale": self.kernel.scale}


def _ids(forest: Forest) -> Tensor:
    return forest.ids


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(0, 1)[None] for x in tensors]


def _example(shapes: Shapes) -> tuple[Any, ...]:
    """Attention's own, with the queries of one rank of two, and with gradients that later chunks have left."""
    _, kernel, q, k, v, sinks, planned = ATTENTION.example(shapes)
    chunk = SimpleNamespace(start=0, stop=len(q), nodes=np.flatnonzero(np.arange(len(q)) // 70 % 2))
    q = q.detach().index_select(0, upload(chunk.nodes, shapes.device)).requires_grad_()
    sums = [shapes.random(*x.shape, dtype=torch.float32, scale=0.1).detach() for x in (k, v)]
    return kernel, q, k, v, sinks, Past(len(k), sums=sums), chunk, planned


def _fits_flash(sizes: Sizes) -> bool:
    return sizes.width == sizes.value_width and not (sizes.capped or sizes.dropout)


CHUNK_ATTENTION = Op(
    "attention in chunks",
    Blockwise.attend,
    _example,
    (
        Candidate("torch", f"{__name__}:_Flash.attend", "cpu", (torch.float32, *HALF), _fits_flash),
        triton_candidate("attend_chunk"),
    ),
)
