"""Checkpoints that were published quantized: finding each weight's codes and scales among their tensors."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from fstep.models import quantized
from fstep.models.loading import supported
from fstep.models.loading.conversions import Conversion, conversions
from fstep.models.loading.pretrained import Pretrained
from fstep.models.quantized import BlockFp8, FourBit, Mxfp4, Quantized, Weights
from fstep.validation.errors import InputError

Tensors = dict[str, Tensor]


def unpack(source: Pretrained, tensors: Mapping[str, Tensor], hollow: Any) -> Weights:
    """`tensors` under the keys that the unquantized checkpoint had, with scales and codes as one `Quantized`."""
    if (settings := supported.quantization(source.config)) is None:
        return tensors
    rest = dict(tensors)
    with source.files.reading():
        found = _READERS[supported.method(settings)](rest, settings)
    if stray := [key for key, tensor in rest.items() if key.endswith("weight") and tensor.element_size() == 1]:
        raise InputError(f"{source.key}: {source.base} lacks the scales of its weight {stray[0]}. Get the model again.")
    for conversion in conversions(hollow, found):
        key, owner = next(iter(conversion.keys)), hollow.get_submodule(conversion.place.rpartition(".")[0])
        if isinstance(owner, Conv1D) and isinstance(form := found[key].format, FourBit):
            turned = attrs.evolve(form, transposed=True)
            found[key] = attrs.evolve(found[key], shape=torch.Size(found[key].shape[::-1]), format=turned)
    return {**rest, **found}


def convert(conversion: Conversion, weights: Weights, dtype: torch.dtype) -> Weights:
    """The model's weights. They stay quantized where converting the codes and the scales gives the same values."""
    own = {key: weights[key] for key in conversion.keys}
    if conversion.converter is None:
        return {conversion.place: next(iter(own.values()))}
    whole = conversion({key: quantized.restored(weight, dtype) for key, weight in own.items()})
    packed = {key: weight for key, weight in own.items() if isinstance(weight, Quantized)}
    if len(packed) == len(own) and len(forms := {weight.format for weight in packed.values()}) == 1:
        with suppress(RuntimeError, ValueError, IndexError, AssertionError):
            codes, scales = (conversion({key: quantized.stored(w)[n] for key, w in packed.items()}) for n in (0, 1))
            found = {p: Quantized(codes[p].contiguous(), scales[p].contiguous(), whole[p].shape, *forms) for p in whole}
            if all(found[place].restore(dtype).equal(whole[place].to(dtype)) for place in whole):
                return found
    return whole


def _bitsandbytes(tensors: Tensors, settings: Mapping[str, Any]) -> dict[str, Quantized]:
    library, found = quantized.bitsandbytes("A base in bitsandbytes' format"), {}
    for described in [key for key in tensors if ".quant_state.bitsandbytes__" in key]:
        key = described.partition(".quant_state.")[0]
        parts = (
            described,
            *(f"{key}.{nested}{part}" for nested in ("", "nested_") for part in ("absmax", "quant_map")),
        )
        state = library.QuantState.from_dict({p: tensors.pop(p) for p in parts if p in tensors}, torch.device("cpu"))
        codes, scales, shape = tensors.pop(key).view(torch.uint8), state.absmax, torch.Size(state.shape)
        if state.nested:
            scales = library.dequantize_blockwise(scales, state.state2) + state.offset
        if shape[-1] % state.blocksize == 0:  # with rows of their own, experts can be stacked
            codes, scales = codes.view(*shape[:-1], -1), scales.view(*shape[:-1], -1)
        found[key] = Quantized(codes, scales.float(), shape, FourBit(state.quant_type, state.blocksize, state.dtype))
    return found


def _mxfp4(tensors: Tensors, settings: Mapping[str, Any]) -> dict[str, Quantized]:
    found = {}
    for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        codes, scales = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
        experts, outputs, blocks, size = codes.shape
        found[key] = Quantized(codes, scales, torch.Size((experts, 2 * blocks * size, outputs)), Mxfp4())
    return found


def _fp8(tensors: Tensors, settings: Mapping[str, Any]) -> dict[str, Quantized]:
    found = {}
    for key in [key for key, tensor in tensors.items() if tensor.element_size() == 1 and tensor.ndim > 1]:
        owner = key.removesuffix(".weight")
        names = [name for name in (f"{key}_scale_inv", f"{owner}.scale", f"{owner}.qscale_weight") if name in tensors]
        if not names:
            continue
        codes, scales = tensors.pop(key), tensors.pop(names[0])
        for unused in (".activation_scale", "_activation_scale", ".qscale_act"):  # activations are not quantized here
            tensors.pop(owner + unused, None)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        if scales.ndim < codes.ndim:
            scales = scales.reshape(*codes.shape[:-2], -1, 1)
        shape = torch.Size((*codes.shape[:-1], codes.shape[-1] * (2 if codes.dtype == torch.int8 else 1)))
        for dim, block in zip((-2, -1), settings.get("weight_block_size") or (), strict=False):
            # transformers takes blocks of one size, so a short last block makes them all smaller.
            if scales.shape[dim] == math.ceil(shape[dim] / block) > 1:
                size = math.gcd(shape[dim], block)
                scales = scales.repeat_interleave(block // size, dim).narrow(dim, 0, shape[dim] // size).contiguous()
        found[key] = Quantized(codes.view(torch.uint8), scales, shape, BlockFp8(codes.dtype))
    return found


_READERS: dict[str, Callable[[Tensors, Mapping[str, Any]], dict[str, Quantized]]] = {
    supported.BNB: _bitsandbytes,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
}
