"""The short causal convolutions of hybrid models, on a forest and while sampling."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from fstep.kernels import convolution
from fstep.models.forward.forward_pass import ForwardPass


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
