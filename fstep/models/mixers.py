"""What stands in for transformers' attention, convolutions and recurrences on the packed path.

Each function has the signature that transformers calls, and hands the work to the pass's `Layout`.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from fstep.hf import patch
from fstep.hf.internals import MissingInternalError
from fstep.kernels.attention import Kernel, ungrouped
from fstep.kernels.choice import Function, Shapes, choose
from fstep.kernels.recurrence import DELTA_RULE, Recurrence, Sizes, Stepped, chunk_size
from fstep.models import fused
from fstep.models.forward_pass import ForwardPass

IMPLEMENTATION = "fstep_forest"
_GATED_DELTA = "torch_chunk_gated_delta_rule"
_KIMI_DELTA = "chunk_kimi_delta_attention"

# `inspect.unwrap` gives transformers' own code for a function that it would hand to another package.
ON_PACKED_PATH = patch.StandIns(
    {
        "causal_conv1d_forward": lambda _: _convolve_by_module,
        "causal_conv1d_fn": lambda _: _convolve,
        _GATED_DELTA: lambda scope: functools.partial(_delta_rule, inspect.unwrap(scope[_GATED_DELTA])),
        _KIMI_DELTA: lambda scope: functools.partial(_delta_rule, inspect.unwrap(scope[_KIMI_DELTA])),
        "mamba2_scan_forward": lambda scope: functools.partial(_mamba2_by_module, scope["mamba2_chunk_scan"]),
        "mamba2_chunk_scan": lambda scope: functools.partial(_mamba2, scope["mamba2_chunk_scan"]),
        "apply_rotary_pos_emb": lambda scope: functools.partial(fused.rotate, scope["apply_rotary_pos_emb"]),
        "mamba2_split_conv1d_scan_combined": lambda _: lambda *_, **__: None,  # the layer then takes its unfused way
    }
)
# Where flash-linear-attention is installed, transformers calls it unchecked, and on some GPUs its backward refuses.
ON_OTHER_PATHS = patch.StandIns({_GATED_DELTA: lambda scope: inspect.unwrap(scope[_GATED_DELTA])})


class UnsupportedError(Exception):
    """The model asks for something that the packed path does not do."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    module: nn.Module,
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
    call = ForwardPass.current()
    call.windows[getattr(module, "layer_idx", None)] = sliding_window
    scale = scaling or query.shape[-1] ** -0.5
    mask_key = call.next_key() if dropout else None
    kernel = Kernel(scale, sliding_window, softcap, dropout, mask_key, call.head_part, s_aux)
    # With nodes first, a sequence is one contiguous piece and the backward of each split is one concatenation.
    query, key, value = (rearrange(x, "1 head node width -> node head width") for x in (query, key, value))
    call.cached[call.site, "token"] = key.shape[1] * (key.shape[2] + value.shape[2])
    output = call.layout_for("attention").attend(kernel, query, key, value)
    if call.media and call.media.blocks and call.forest and not call.split:
        output = call.media.both_ways(module, kernel, query, key, value, call.forest.ids, output)
    return output[None], None


patch.register_attention(IMPLEMENTATION, attention)


def _convolve_by_module(
    conv1d: nn.Conv1d, hidden_states: Tensor, cache: None, layer_idx: int, activation: str | None = None, **_: Any
) -> Any:
    """transformers' `causal_conv1d_forward`: [1, channels, nodes] in and out."""
    return _convolve(hidden_states, conv1d.weight.squeeze(1), conv1d.bias, activation, conv1d.dilation[0])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Its `causal_conv1d_fn`, which the layers of older versions call themselves. `weight` is [channels, width]."""
    layout = ForwardPass.current().layout_for("convolution")
    output = layout.convolve(hidden_states.squeeze(0).T, weight.T.contiguous(), dilation)
    if bias is not None:
        output = output + bias
    if activation:
        try:
            output = patch.activation(activation)(output)
        except MissingInternalError as error:  # the probe then takes another path, and gives this as the reason
            raise UnsupportedError(str(error)) from error
    return output.to(hidden_states.dtype).T[None]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _delta_rule(
    original: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' chunked delta rule `original`: [1, nodes, heads, width] in and out."""
    query, key = (x[None] for x in ungrouped(value[0], query[0], key[0]))  # some versions leave that to `original`
    heads, width = query.shape[2:]
    sizes = Sizes(original, heads, width, value.shape[3], use_qk_l2norm_in_kernel, g.ndim > 3)
    rule = functools.partial(choose(DELTA_RULE, Shapes(query.device, query.dtype, sizes)), sizes)
    return _scan(rule, (query, key, value), (g, beta), heads * width * value.shape[3]), None


def _mamba2_by_module(
    original: Function, module: Any, hidden_states: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **_: Any
) -> Any:
    """transformers' `mamba2_scan_forward`, by its chunked scan `original`: [1, nodes, heads x width] in and out."""
    x = hidden_states.unflatten(-1, (module.num_heads, module.head_dim))
    b, c = (flat.unflatten(-1, (module.n_groups, module.ssm_state_size)) for flat in (b, c))
    options = {"D": module.D, "dt_bias": module.dt_bias, "dt_limit": module.time_step_limit}
    return _mamba2(original, x, dt, -module.A_log.float().exp(), b, c, **options).flatten(-2)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mamba2(
    original: Function, x: Tensor, dt: Tensor, decay: Tensor, b: Tensor, c: Tensor, *_: Any, **options: Any
) -> Tensor:
    """`original` itself, which the layers of older versions call: [1, nodes, heads, width] in and out."""

    def rule(inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
        x, b, c, dt = inputs
        size = chunk_size(x.shape[1])
        if x.is_cuda:  # mamba_ssm tunes its kernels for each size of chunk
            size = 16 if x.shape[1] <= 16 else 64
        y, state = original(x, dt, decay, b, c, size, D=options["D"], initial_states=state, return_final_states=True)
        return y, state

    dt = functional.softplus(dt.float() + options["dt_bias"]).clamp(*options["dt_limit"])  # here, so padding can be 0
    return _scan(rule, (x, b, c), (dt,), x.shape[2] * x.shape[3] * b.shape[3])


def _scan(rule: Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor], state_size: int) -> Tensor:
    call = ForwardPass.current()
    call.cached[call.site, "sequence"] = state_size
    inputs, gates = ([x.squeeze(0) for x in group] for group in (inputs, gates))
    with torch.autocast(inputs[0].device.type, enabled=False):  # in bf16 the state's error would grow with the length
        return call.layout_for("recurrence").scan(rule, inputs, gates)[None]
