"""Attention over a forest, by the fastest way that applies. In each, the cost follows the pairs attended."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from transformers import AttentionInterface

from fstep.kernels.cpu import tiles
from fstep.kernels.cuda import varlen
from fstep.kernels.reference import Kernel
from fstep.models.forward.forward_pass import ForwardPass

IMPLEMENTATION = "fstep_forest"


class UnsupportedError(Exception):
    """The model asks for something that the packed path does not do."""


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
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, nodes, width] in, [1, nodes, heads, width] out."""
    unknown = [n for n, v in others.items() if isinstance(v, Tensor) and n not in ("position_ids", "cache_position")]
    if unknown or attention_mask is not None:
        raise UnsupportedError(f"its attention takes {unknown[0] if unknown else 'a mask of its own'}")
    current = ForwardPass.current()
    current.windows[getattr(module, "layer_idx", None)] = sliding_window
    current.mixers.add("attention")
    scale, mask_key = scaling or query.shape[-1] ** -0.5, current.next_key() if dropout else None
    kernel = Kernel(scale, sliding_window, softcap, dropout, mask_key, current.head_part, s_aux)
    # With nodes first, a sequence is one contiguous piece and the backward of each split is one concatenation.
    query, key, value = (rearrange(x, "1 head node width -> node head width") for x in (query, key, value))
    if current.cache and current.cache.decoding:
        return current.cache.attend(kernel, query, key, value)[None], None
    if current.cache:
        current.cache.prefill(key, value)
    return _attend(current, kernel, query, key, value)[None], None


def _attend(current: ForwardPass, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    forest, narrow = current.forest, torch.is_autocast_enabled(q.device.type)
    assert forest is not None
    if kernel.fusable and q.is_cpu and not narrow and max(span.length for span in forest.spans) <= tiles.LONGEST:
        tiling = current.planned(tiles.plan, kernel.window, k.shape[1], q.shape[1] // k.shape[1])
        return tiles.attend(q, k, v, kernel.scale, tiling)
    square = q.shape[-1] == v.shape[-1]
    if kernel.fusable and q.is_cuda and narrow and square and varlen.proven(q.device, q.shape[-1], bool(kernel.window)):
        return varlen.attend(forest, q, k, v, kernel, current.planned(varlen.plan))
    return kernel(forest, q, k, v)


AttentionInterface.register(IMPLEMENTATION, attention)
