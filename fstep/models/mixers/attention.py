"""Attention over a forest, by the fastest way that applies. In each, the cost follows the pairs attended."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from transformers import AttentionInterface

from fstep.kernels.attention import attend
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
    current.cached[current.site, "token"] = key.shape[1] * (key.shape[2] + value.shape[2])
    if current.split:
        return current.chunk().attend(kernel, query, key, value)[None], None
    if current.cache and current.cache.decoding:
        return current.cache.attend(kernel, query, key, value)[None], None
    if current.cache and current.cache.resuming:
        return current.cache.resume(kernel, query, key, value)[None], None
    if current.cache:
        current.cache.prefill(key, value)
    assert current.forest is not None
    output = attend(current.forest, kernel, query, key, value, current.planned)
    if current.media and current.media.blocks:
        output = current.media.both_ways(module, kernel, query, key, value, current.forest.ids, output)
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, attention)
