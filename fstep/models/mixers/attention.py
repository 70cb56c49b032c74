"""Attention over a forest, by the fastest way that applies. In each, the cost follows the pairs attended."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers import AttentionInterface

from fstep.core import rng
from fstep.data.batch.forest import Forest
from fstep.kernels.cpu import tiles
from fstep.kernels.cuda import varlen
from fstep.kernels.reference import Kernel
from fstep.models.mixers.kv_cache import KVCache
from fstep.models.placement import PART

IMPLEMENTATION = "fstep_forest"


class UnsupportedError(Exception):
    """The model asks for something that the packed path does not do."""


@attrs.frozen(eq=False)
class Scope:
    """What attention needs and a model's layers do not pass on."""

    forest: Forest
    next_key: Callable[[], rng.Key | None]
    windows: dict[int | None, int | None]
    """Filled with the sliding window that each layer asked for."""
    cache: KVCache | None
    plans: dict[Any, Any]
    """What one layer has worked out about a forest, for the others."""


SCOPE: ContextVar[Scope] = ContextVar("scope")


@torch.compiler.disable  # type: ignore[untyped-decorator]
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
    scope.windows[getattr(module, "layer_idx", None)] = sliding_window
    scale = scaling or query.shape[-1] ** -0.5
    # With nodes first, a sequence is one contiguous piece and the backward of each split is one concatenation.
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    if scope.cache and scope.cache.live is not None:
        return scope.cache.attend(module, query, key, value, scale, sliding_window, softcap)[None], None
    if scope.cache:
        scope.cache.prefill(module, key, value)
    kernel = Kernel(scale, sliding_window, softcap, dropout, scope.next_key() if dropout else None, PART.get().heads)
    return _attend(scope, kernel, query, key, value)[None], None


def _attend(scope: Scope, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    forest, plans, narrow = scope.forest, scope.plans, torch.is_autocast_enabled(q.device.type)
    if kernel.fusable and q.is_cpu and not narrow and max(span.length for span in forest.spans) <= tiles.LONGEST:
        shape = kernel.window, k.shape[1], q.shape[1] // k.shape[1]
        if (forest, shape) not in plans:
            plans[forest, shape] = tiles.plan(forest, *shape)
        return tiles.attend(q, k, v, kernel.scale, plans[forest, shape])
    square = q.shape[-1] == v.shape[-1]
    if kernel.fusable and q.is_cuda and narrow and square and varlen.proven(q.device, q.shape[-1], bool(kernel.window)):
        if forest not in plans:
            plans[forest] = varlen.plan(forest)
        return varlen.attend(forest, q, k, v, kernel, plans[forest])
    return kernel(forest, q, k, v)


AttentionInterface.register(IMPLEMENTATION, attention)
