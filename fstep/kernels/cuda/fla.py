"""flash-linear-attention's kernel, under the signature of `fstep.kernels.delta_rule`."""

from collections.abc import Sequence

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from fstep.kernels.delta_rule import Sizes
from fstep.kernels.segments import Stepped


def delta_rule(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
    q, k, v, g, beta = inputs
    output, after = chunk_gated_delta_rule(
        q, k, v, g=g, beta=beta, initial_state=state, output_final_state=final, use_qk_l2norm_in_kernel=sizes.normalized
    )
    return output, after
