"""Attention over a forest, a sequence at a time, so that its cost follows the pairs attended."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

from fstep import rng
from fstep.data.forest import Forest
from fstep.models.cache import Cache
from fstep.models.spread import PLACE

IMPLEMENTATION = "fstep_forest"
_BLOCK = 256  # queries under one explicit mask


class UnsupportedError(Exception):
    """The model asks for something that the packed path does not do."""


@attrs.frozen(eq=False)
class Scope:
    """What attention needs and a model's layers do not pass on."""

    forest: Forest
    next_key: Callable[[], rng.Key | None]
    windows: dict[int | None, int | None]
    """Filled with the sliding window that each layer asked for."""
    cache: Cache | None


SCOPE: ContextVar[Scope] = ContextVar("scope")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, nodes, width] in, [1, nodes, heads, width] out."""
    unknown = [n for n, v in others.items() if isinstance(v, Tensor) and n not in ("position_ids", "cache_position")]
    if unknown or attention_mask is not None:
        raise UnsupportedError(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    scope = SCOPE.get()
    forest, spans = scope.forest, scope.forest.spans
    scope.windows[getattr(module, "layer_idx", None)] = sliding_window
    kernel = _Kernel(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout, dropout and scope.next_key())

    # With nodes first, a sequence is one contiguous piece and the backward of each split is one concatenation.
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    if scope.cache and scope.cache.live is not None:
        return scope.cache.attend(module, query, key, value, kernel.scale, sliding_window, softcap)[None], None
    if scope.cache:
        scope.cache.prefill(module, key, value)
    if len(forest.paths) > len(forest.tokens):
        key, value = key.index_select(0, forest.paths), value.index_select(0, forest.paths)
    own, whole = [span.length - span.shared for span in spans], [span.length for span in spans]
    pieces = zip(query.split(own), key.split(whole), value.split(whole), forest.ids.split(own), strict=True)
    outputs = [
        kernel.sequence(_heads_first(q), _heads_first(k), _heads_first(v), ids)[0].transpose(0, 1)
        for q, k, v, ids in pieces
        if len(q)
    ]
    return torch.cat(outputs)[None], None


def drop_weights(weights: Tensor, p: float, key: rng.Key, ids: Tensor, depths: Tensor) -> Tensor:
    """Dropout on [1, heads, queries, keys], keyed by the query's node, the head and the key's depth."""
    heads = torch.arange(weights.shape[1], device=weights.device) + PLACE.get().heads * weights.shape[1]
    return rng.drop(weights, p, key, rng.combine(ids, heads[:, None]), depths)


@attrs.frozen
class _Kernel:
    scale: float
    window: int | None
    softcap: float | None
    p: float
    key: Any

    def sequence(self, q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        """Causal attention of the last positions of one sequence, `q`, to all of it."""
        length, shared = k.shape[2], k.shape[2] - q.shape[2]
        window = self.window or length
        if not (self.softcap or self.key) and window >= length and 2 * shared <= length:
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
            arguments = block, k[:, :, seen], v[:, :, seen], (distance >= 0) & (distance < window)
            fused = not (self.softcap or self.key)
            outputs.append(self._fused(*arguments) if fused else self._spelled_out(*arguments, block_ids, depth[seen]))
        return torch.cat(outputs, dim=2)

    def _fused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        if not q.is_cpu:  # on CUDA, the memory-efficient kernel takes no grouped heads
            k, v = _ungrouped(q, k, v)
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=self.scale, enable_gqa=q.shape[1] != k.shape[1]
        )

    def _spelled_out(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, ids: Tensor, depths: Tensor) -> Tensor:
        """The fused kernels take neither a soft cap nor a keyed dropout mask."""
        k, v = _ungrouped(q, k, v)
        scores = q @ k.mT * self.scale
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype)
        return (drop_weights(weights, self.p, self.key, ids, depths) if self.key else weights) @ v


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    group = q.shape[1] // k.shape[1]
    return (k, v) if group == 1 else (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1))


AttentionInterface.register(IMPLEMENTATION, attention)
