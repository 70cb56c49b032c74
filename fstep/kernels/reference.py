"""Attention a sequence at a time. It serves every device, length and option; the faster ways are checked against it."""

import attrs
import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional

from fstep.core import rng
from fstep.kernels.forest import Forest

_BLOCK = 256  # queries under one explicit mask


@attrs.frozen(eq=False)
class Kernel:
    """The settings of one attention, and the reference for it. `p` and `key` are those of dropout."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    p: float = 0.0
    key: rng.Key | None = None
    part: int = 0
    """Which of several equal parts of the heads this rank holds."""
    sinks: Tensor | None = None
    """One for each query head."""

    @property
    def fusable(self) -> bool:
        """Whether torch's fused kernels serve. They take no soft cap, keyed dropout mask or sinks."""
        return not (self.softcap or self.key) and self.sinks is None

    def scores(self, products: Tensor) -> Tensor:
        scores = products * self.scale
        return torch.tanh(scores / self.softcap) * self.softcap if self.softcap else scores

    def __call__(self, forest: Forest, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend over `forest`, with [nodes, heads, width] in and out."""
        lengths = [span.length for span in forest.spans]
        new = [span.length - span.shared for span in forest.spans]
        if len(forest.paths) > len(forest.depth):  # a row for each node becomes one for each token of each sequence
            k, v = (x.index_select(0, forest.paths) for x in (k, v))
        outputs = [
            _nodes_first(self._sequence(_heads_first(q), _heads_first(k), _heads_first(v), ids))
            for q, k, v, ids in zip(
                q.split(new), k.split(lengths), v.split(lengths), forest.ids.split(new), strict=True
            )
            if len(q)
        ]
        return torch.cat(outputs)

    def reaching(self, q: Tensor, k: Tensor, v: Tensor, reach: Tensor, ids: Tensor) -> Tensor:
        """Attention of one sequence's last positions, `q`, each of which sees as far as its position in `reach`."""
        depth = torch.arange(len(k), device=q.device)
        mask = (depth <= reach[:, None]) & (depth[-len(q) :, None] - depth < (self.window or len(k)))
        return _nodes_first(self._masked(_heads_first(q), _heads_first(k), _heads_first(v), mask, ids, depth))

    def _sequence(self, q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        """Causal attention of the last positions of one sequence, `q`, to all of it."""
        length = k.shape[2]
        shared = length - q.shape[2]
        window = self.window or length
        if self.fusable and window >= length and 2 * shared <= length:
            # The causal kernel skips half the square, which is worth a few wasted rows for the shared prefix.
            padded = functional.pad(q, (0, 0, shared, 0)) if shared else q
            return self._fused(padded, k, v, None)[:, :, shared:]
        outputs = []
        depth = torch.arange(length, device=q.device)
        for start, block, block_ids in zip(
            range(shared, length, _BLOCK), q.split(_BLOCK, dim=2), ids.split(_BLOCK), strict=True
        ):
            seen = slice(max(0, start - window + 1), start + _BLOCK)
            distance = depth[start : start + _BLOCK, None] - depth[seen]
            mask = (distance >= 0) & (distance < window)
            outputs.append(self._masked(block, k[:, :, seen], v[:, :, seen], mask, block_ids, depth[seen]))
        return torch.cat(outputs, dim=2)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if not q.is_cpu:  # on CUDA, the memory-efficient kernel takes no grouped heads
            k, v = ungrouped(q, k, v)
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=self.scale, enable_gqa=q.shape[1] != k.shape[1]
        )

    def _masked(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, ids: Tensor, depths: Tensor) -> Tensor:
        if self.fusable:
            return self._fused(q, k, v, mask)
        k, v = ungrouped(q, k, v)
        sinks = None if self.sinks is None else self.sinks[:, None, None]
        weights = softmax(self.scores(q @ k.mT).masked_fill(~mask, -torch.inf), sinks).to(v.dtype)
        return (drop_weights(weights, self.p, self.key, ids, depths, self.part) if self.key else weights) @ v


def drop_weights(weights: Tensor, p: float, key: rng.Key, ids: Tensor, depths: Tensor, part: int) -> Tensor:
    """Dropout on [sequences, heads, queries, keys], keyed by the query's node, the head and the key's depth.

    `ids` are [queries] or [sequences, queries]. `part` says which of several equal parts of the heads these are.
    """
    heads = torch.arange(weights.shape[1], device=weights.device) + part * weights.shape[1]
    return rng.drop(weights, p, key, rng.combine(ids[..., None, :], heads[:, None]), depths)


def ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the key and value heads, one for each query head. Heads are the second dimension."""
    group = q.shape[1] // k.shape[1]
    return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """The softmax in fp32. A sink is one more score in each row, whose share of the weight goes nowhere."""
    if sinks is None:
        return scores.softmax(-1, dtype=torch.float32)
    return torch.cat([scores.float(), sinks.float().expand(*scores.shape[:-1], 1)], dim=-1).softmax(-1)[..., :-1]


def _heads_first(x: Tensor) -> Tensor:
    return rearrange(x, "node head width -> 1 head node width")


def _nodes_first(x: Tensor) -> Tensor:
    return rearrange(x, "1 head node width -> node head width")
