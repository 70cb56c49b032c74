"""Attention over a forest, by the fastest way that applies. In each, the cost follows the pairs attended."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.activations import ACT2FN

from fstep.kernels import convolution
from fstep.kernels import recurrence as segments
from fstep.kernels.attention import attend
from fstep.kernels.choice import Shapes, choose
from fstep.kernels.recurrence import DELTA_RULE, Sizes, chunk_size
from fstep.kernels.reference import Kernel, ungrouped
from fstep.models.forward_pass import ForwardPass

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


# The short causal convolutions of hybrid models, on a forest and while sampling.


def causal_convolution(
    conv1d: nn.Conv1d, hidden_states: Tensor, cache: None, layer_idx: int, activation: str | None = None, **_: Any
) -> Tensor:
    """transformers' `causal_conv1d_forward`: [1, channels, nodes] in and out."""
    output: Tensor = by_weight(hidden_states, conv1d.weight.squeeze(1), conv1d.bias, activation, conv1d.dilation[0])
    return output


@torch.compiler.disable  # type: ignore[untyped-decorator]
def by_weight(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Its `causal_conv1d_fn`, which the layers of older versions call themselves. `weight` is [channels, width]."""
    call = ForwardPass.current()
    assert call.forest is not None
    call.mixers.add("convolution")
    x, taps = hidden_states.squeeze(0).T, weight.T.contiguous()
    reach = (len(taps) - 1) * dilation
    if call.split:
        output = call.chunk().convolve(x, taps, dilation)
    elif call.cache and call.cache.decoding:
        window = torch.cat([call.cache.read(), x[:, None]], dim=1)
        call.cache.write(window[:, 1:])
        output = (window[:, ::dilation] * taps).sum(1)
    elif call.cache and call.cache.resuming:
        rows = [torch.cat(parts) for parts in call.cache.resumed(x)]
        call.cache.write(torch.stack([row[len(row) - reach :] for row in rows]))
        output = torch.cat([(row.unfold(0, reach + 1, 1)[..., ::dilation] * weight).sum(-1) for row in rows])
    else:
        ancestors = call.planned(convolution.ancestors, reach)
        if call.cache:
            call.cache.write(convolution.windows(x, ancestors[call.forest.lasts(), 1:]))
        output = convolution.convolve(x, taps, ancestors[:, ::dilation])
    output = output if bias is None else output + bias
    output = ACT2FN[activation](output) if activation else output
    return output.to(x.dtype).T[None]


# Gated delta rules and Mamba2 scans, on a forest and while sampling. The model's own scan runs each segment.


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
