"""Gated delta rules and Mamba2 scans, on a forest and while sampling. The model's own scan runs each segment."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels import segments
from fstep.kernels.choice import Shapes, choose
from fstep.kernels.delta_rule import DELTA_RULE, Sizes, chunk_size
from fstep.kernels.reference import ungrouped
from fstep.models.forward.forward_pass import ForwardPass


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
    query, key = ungrouped(value[0], query[0], key[0])  # some versions leave that to `own`
    query, key = query[None], key[None]
    sizes = Sizes(own, *query.shape[2:], value.shape[3], use_qk_l2norm_in_kernel, g.ndim > 3)  # type: ignore[call-arg]
    _note_state(sizes.heads * sizes.width * sizes.value_width)
    kernel = choose(DELTA_RULE, Shapes(query.device, query.dtype, sizes))
    return _scan(functools.partial(kernel, sizes), (query, key, value), (g, beta)), None


def mamba2_scan(
    own: Callable[..., Any], module: Any, hidden_states: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any
) -> Tensor:
    """transformers' `mamba2_scan_forward`, by `own`, its chunked scan: [1, nodes, heads x width] in and out."""
    x = hidden_states.unflatten(-1, (module.num_heads, module.head_dim))
    b, c = (each.unflatten(-1, (module.n_groups, module.ssm_state_size)) for each in (b, c))
    options = {"D": module.D, "dt_bias": module.dt_bias, "dt_softplus": True, "dt_limit": module.time_step_limit}
    output: Tensor = mamba2_chunks(own, x, dt, -module.A_log.float().exp(), b, c, **options)
    return output.flatten(-2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def mamba2_chunks(
    own: Callable[..., Any], x: Tensor, dt: Tensor, decay: Tensor, b: Tensor, c: Tensor, *_: Any, **options: Any
) -> Tensor:
    """In place of `own` itself, which the layers of older versions call: [1, nodes, heads, width] in and out."""

    def recurrence(inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> segments.Stepped:
        x, b, c, dt = inputs
        chunk = chunk_size(x.shape[1])
        if x.is_cuda:  # mamba_ssm tunes its kernels for each size of chunk
            chunk = 16 if x.shape[1] <= 16 else 64
        output, state = own(x, dt, decay, b, c, chunk, D=options["D"], initial_states=state, return_final_states=True)
        return output, state

    dt = functional.softplus(dt.float() + options["dt_bias"]).clamp(*options["dt_limit"])  # here, so padding can be 0
    _note_state(x.shape[2] * x.shape[3] * b.shape[3])
    return _scan(recurrence, (x, b, c), (dt,))


def _note_state(elements: int) -> None:
    call = ForwardPass.current()
    call.cached[call.site, "sequence"] = elements


def _scan(recurrence: segments.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
    call = ForwardPass.current()
    call.mixers.add("recurrence")
    inputs, gates = ([x.squeeze(0) for x in group] for group in (inputs, gates))
    with torch.autocast(inputs[0].device.type, enabled=False):  # in bf16 the state's error would grow with the length
        if call.split:
            return call.chunk().scan(recurrence, inputs, gates)[None]
        if call.cache and call.cache.decoding:
            output, state = recurrence([x[:, None] for x in (*inputs, *gates)], call.cache.read(), True)
            assert state is not None
            call.cache.write(state)
            return output.transpose(0, 1)
        if call.cache and call.cache.resuming:
            parts = call.cache.resumed(*inputs, *gates)
            outputs, ends = zip(*(recurrence([x[None] for x in xs], s[None], True) for s, *xs in parts), strict=True)
            call.cache.write(torch.cat(ends))
            return torch.cat(outputs, 1)
        output, states = segments.scan(call.planned(segments.plan), recurrence, inputs, gates, bool(call.cache))
    if call.cache:
        call.cache.write(torch.stack(states))
    return output[None]
