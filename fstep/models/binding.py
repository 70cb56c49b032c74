"""Putting the forest's mixers in the place of the functions that a layer of transformers calls.

A layer finds those functions among the globals of its file. Each such layer gets its own `forward`, with the same code
and other globals, so nothing changes for any other model in the process.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from fstep.models import fused as rotary
from fstep.models import mixers as convolution
from fstep.models import mixers as recurrent

Function = Callable[..., Any]

# For each name, what stands in for it, given the globals of the model's file.
_MIXERS: dict[str, Callable[[Mapping[str, Any]], Function]] = {
    "causal_conv1d_forward": lambda _: convolution.causal_convolution,
    "causal_conv1d_fn": lambda _: convolution.by_weight,
    "torch_chunk_gated_delta_rule": lambda own: _using(recurrent.delta_rule, own["torch_chunk_gated_delta_rule"]),
    "chunk_kimi_delta_attention": lambda own: _using(recurrent.delta_rule, own["chunk_kimi_delta_attention"]),
    "mamba2_scan_forward": lambda own: _using(recurrent.mamba2_scan, own["mamba2_chunk_scan"]),
    "mamba2_chunk_scan": lambda own: _using(recurrent.mamba2_chunks, own["mamba2_chunk_scan"]),
    "apply_rotary_pos_emb": lambda own: functools.partial(rotary.rotate, own["apply_rotary_pos_emb"]),
    "mamba2_split_conv1d_scan_combined": lambda _: lambda *_, **__: None,  # the layer then takes its unfused way
}
# Where flash-linear-attention is installed, transformers calls it unchecked, and on some GPUs its backward refuses.
_PLAIN: dict[str, Callable[[Mapping[str, Any]], Function]] = {
    "torch_chunk_gated_delta_rule": lambda own: _in_torch(own["torch_chunk_gated_delta_rule"]),
}


def bind(model: nn.Module, packed: bool) -> None:
    for module in model.modules():
        if forward := _rebound(type(module).forward, packed):
            module.forward = MethodType(forward, module)


def _using(mixer: Function, own: Function) -> Function:
    return functools.partial(mixer, _in_torch(own) if mixer is recurrent.delta_rule else own)


def _in_torch(function: Function) -> Function:
    """transformers' own code for a function that it would hand to another package."""
    plain: Function = inspect.unwrap(function)
    return plain


@functools.cache
def _rebound(decorated: Function, packed: bool) -> FunctionType | None:
    forward, table = inspect.unwrap(decorated), _MIXERS if packed else _PLAIN
    if not isinstance(forward, FunctionType) or not (
        names := table.keys() & forward.__code__.co_names & forward.__globals__.keys()
    ):
        return None
    scope = forward.__globals__ | {name: table[name](forward.__globals__) for name in names}
    scope.pop("__name__", None)  # or torch.compile would look the globals up in the original file
    rebound = FunctionType(forward.__code__, scope, forward.__name__, forward.__defaults__, forward.__closure__)
    rebound.__kwdefaults__ = forward.__kwdefaults__
    return rebound
