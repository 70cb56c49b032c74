"""Gated delta rules and Mamba2 scans, on a forest and while sampling. The model's own scan runs each segment."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels import segments
from fstep.models.forward.forward_pass import ForwardPass

_CHUNK = 64


@torch.compiler.disable  # type: ignore[untyped-decorator]
def delta_rule(
    own: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """In place of `own`, a chunked delta rule of transformers: [1, nodes, heads, width] in and out."""

    def recurrence(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        options = {"chunk_size": _chunk(inputs[0]), "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        output, state = own(*inputs, initial_state=state, output_final_state=True, **options)
        return output, state

    return _scan(recurrence, (query, key, value), (g, beta)), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def mamba2_scan(
    own: Callable[..., Any], module: Any, hidden_states: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any
) -> Tensor:
    """transformers' `mamba2_scan_forward`, by `own`, its chunked scan: [1, nodes, heads x width] in and out."""
    decay = -module.A_log.float().exp()

    def recurrence(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, b, c, dt = inputs
        output, state = own(x, dt, decay, b, c, _chunk(x), D=module.D, initial_states=state, return_final_states=True)
        return output, state

    x = hidden_states.unflatten(-1, (module.num_heads, module.head_dim))
    b, c = (each.unflatten(-1, (module.n_groups, module.ssm_state_size)) for each in (b, c))
    dt = functional.softplus(dt.float() + module.dt_bias).clamp(*module.time_step_limit)  # here, so padding can be 0
    return _scan(recurrence, (x, b, c), (dt,)).flatten(-2)


def _scan(recurrence: segments.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
    call = ForwardPass.current()
    call.mixers.add("recurrence")
    inputs, gates = ([x.squeeze(0) for x in group] for group in (inputs, gates))
    with torch.autocast(inputs[0].device.type, enabled=False):  # in bf16 the state's error would grow with the length
        if call.cache and call.cache.decoding:
            output, state = recurrence([x[:, None] for x in (*inputs, *gates)], call.cache.read())
            call.cache.write(state)
            return output.transpose(0, 1)
        output, states = segments.scan(call.planned(segments.plan), recurrence, inputs, gates)
    if call.cache:
        call.cache.write(torch.stack(states))
    return output[None]


def _chunk(x: Tensor) -> int:
    """For [rows, steps, ...]. A short segment would pay for a whole chunk, but GPU kernels take few sizes."""
    steps = x.shape[1]
    return -(-steps // -(-steps // _CHUNK)) if x.is_cpu else _CHUNK
