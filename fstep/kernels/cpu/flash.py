"""A chunk's attention on CPU, by torch's fused kernel for each block."""

from typing import Any

import torch
from torch import Tensor

from fstep.data.split import Chunk
from fstep.kernels.chunk_attention import UNSEEN, Block, Blockwise, Past, by
from fstep.kernels.reference import Kernel

# `scaled_dot_product_attention` does not give the softmax's log, which joining blocks needs.
FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward  # noqa: SLF001


def attend(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Any, past: Past, chunk: Chunk, planned: Any) -> Any:
    return by(_Flash(kernel, chunk, planned), q, k, v, sinks, past, chunk)


class _Flash(Blockwise):
    @property
    def tile(self) -> tuple[int, int]:
        return (256, 1024) if self.kernel.window else (4096, 4096)

    def block_forward(self, block: Block, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = FORWARD(q, k, v, **self._options(block, q))
        return output, lse

    def block_backward(self, block: Block, *given: Tensor) -> tuple[Tensor, ...]:
        return tuple(_BACKWARD(*given, **self._options(block, given[1])))

    def _options(self, block: Block, q: Tensor) -> dict[str, Any]:
        window = self.kernel.window
        causal = not block.distance and block.shape[0] <= (window or block.shape[0])
        seen = None if causal else block.seen(window, q.device)
        unseen = max(UNSEEN, torch.finfo(q.dtype).min)
        mask = None if seen is None else q.new_full(seen.shape, unseen).masked_fill_(seen, 0)
        return {"dropout_p": 0.0, "is_causal": causal, "attn_mask": mask, "scale": self.kernel.scale}
