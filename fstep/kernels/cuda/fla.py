"""flash-linear-attention's kernel, under the signature of `fstep.kernels.recurrence`."""

from collections.abc import Sequence

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from fstep.kernels.recurrence import Sizes, Stepped


def delta_rule(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
    """The gated delta rule. The library compiles and tunes for each count of rows, so it gets them in powers of two."""
    rows = len(inputs[0])
    counts = [2**bit for bit in reversed(range(rows.bit_length())) if rows >> bit & 1]
    states = [None] * len(counts) if state is None else state.split(counts)
    options = {"output_final_state": final, "use_qk_l2norm_in_kernel": sizes.normalized}
    parts = [
        chunk_gated_delta_rule(q, k, v, g=g, beta=beta, initial_state=before, **options)
        for q, k, v, g, beta, before in zip(*(x.split(counts) for x in inputs), states, strict=True)
    ]
    outputs, afters = zip(*parts, strict=True)
    if len(parts) == 1:
        return outputs[0], afters[0]
    return torch.cat(outputs), torch.cat(afters) if final else None
