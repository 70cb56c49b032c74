"""Quantized frozen weights, as plain tensors of codes and scales: each format, and how a checkpoint stores it."""

import functools
import importlib
import logging
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from fstep import extras
from fstep.errors import InputError
from fstep.hf import deferred, internals, meta_model, pretrained
from fstep.hf.deferred import Deferred

_MOST_ELEMENTS = 2**30  # in one call of bitsandbytes, which counts in 32 bits. A stack of experts can have more.
_FP8_DECODER = "transformers.integrations.finegrained_fp8:Fp8Dequantize"


class Quantization(Protocol):
    def decode(self, codes: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor: ...


@attrs.frozen
class FourBit:
    """bitsandbytes' format. The default is NF4 (Dettmers et al., 2023) with an fp32 scale for each 64: 4.5 bits."""

    kind: str = "nf4"
    block: int = 64
    dtype: torch.dtype | None = None
    """What a published weight is rounded to."""
    transposed: bool = False
    """transformers stores GPT-2's matrices as those of `nn.Linear`."""

    def decode(self, codes: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        count = shape.numel()
        if count <= _MOST_ELEMENTS:
            weight = self._decode(codes, scales, count, dtype)
        else:
            weight = scales.new_empty(count, dtype=self.dtype or dtype)
            sizes = _MOST_ELEMENTS, _MOST_ELEMENTS // 2, _MOST_ELEMENTS // self.block
            pieces = (x.flatten().split(size) for x, size in zip((weight, codes, scales), sizes, strict=True))
            for piece, piece_codes, piece_scales in zip(*pieces, strict=True):
                piece.copy_(self._decode(piece_codes, piece_scales, len(piece), dtype).flatten())
        return weight.view(shape[::-1]).T.contiguous() if self.transposed else weight.view(shape)

    def _decode(self, codes: Tensor, scales: Tensor, count: int, dtype: torch.dtype) -> Tensor:
        library = bitsandbytes()
        # With AVX-512, bitsandbytes 0.50 assumes that each row starts a block, and takes the wrong scales otherwise.
        width = count if count % self.block else self.block
        options = {"blocksize": self.block, "quant_type": self.kind, "dtype": self.dtype or dtype}
        state = library.QuantState(scales.flatten(), torch.Size((count // width, width)), **options)
        weight: Tensor = library.dequantize_4bit(codes.reshape(-1, 1), state)
        return weight


@attrs.frozen
class Mxfp4:
    """gpt-oss's stacks of experts: 4.25 bits a weight."""

    def decode(self, codes: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """transformers' own decoder waits for the device, which would keep sampling from replaying a graph."""
        values = functional.embedding(codes.int(), _fp4_pairs(codes.device, dtype)).flatten(-2)
        torch.ldexp(values, scales.int()[..., None] - 127, out=values)
        return values.flatten(-2).mT.contiguous()


@functools.cache
def _fp4_pairs(device: torch.device, dtype: torch.dtype) -> Tensor:
    """[256, 2]: the two E2M1 numbers in each byte, the low half's first."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])
    return torch.cartesian_prod(values, values).flip(1).to(device, dtype)


@attrs.frozen
class BlockFp8:
    """An fp32 scale for each block of a matrix."""

    element: torch.dtype
    """The codes are held as bytes, which every collective takes."""
    _dequantize: Callable[[Tensor, Tensor, torch.dtype], Tensor] = attrs.field(eq=False, repr=False)
    """transformers' decoder."""

    def decode(self, codes: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        return self._dequantize(codes.view(self.element), scales, dtype)


@attrs.frozen(eq=False)
class Quantized:
    codes: Tensor
    scales: Tensor
    shape: torch.Size
    format: Quantization = FourBit()

    @property
    def splits_by_expert(self) -> bool:
        """Whether it is a stack whose codes and scales have the experts as their first dimension."""
        return len(self.shape) == 3 and len(self.codes) == len(self.scales) == self.shape[0]

    def restore(self, dtype: torch.dtype) -> Tensor:
        codes, scales = map(deferred.values, stored(self))
        return self.format.decode(codes, scales, self.shape, dtype).to(dtype)

    def defer(self, dtype: torch.dtype) -> Deferred:
        """The weight, restored whenever it is read. Of a stack, only the experts that are read are restored."""

        def read(rows: slice) -> Tensor:
            count = len(range(self.shape[0])[rows])
            if not (count and self.splits_by_expert):
                return self.restore(dtype)[rows]
            codes, scales = (deferred.rows_of(part, rows) for part in stored(self))
            return Quantized(codes, scales, torch.Size((count, *self.shape[1:])), self.format).restore(dtype)

        return Deferred(self.shape, dtype, read)


Weights = Mapping[str, Tensor | Quantized]


class StandIn(Deferred):
    """A weight in an ordinary module that is to stay quantized. It is restored for each operation, such as DoRA's."""

    quantized: Quantized

    @staticmethod
    def __new__(cls, weight: Quantized, dtype: torch.dtype) -> "StandIn":
        self = super().__new__(cls, weight.shape, dtype, weight.defer(dtype).read)
        self.quantized = weight
        return self

    def alias(self) -> "StandIn":
        return StandIn(self.quantized, self.dtype)


def stored(weight: Tensor | Quantized) -> tuple[Tensor, ...]:
    """The tensors that hold a weight."""
    return (weight,) if isinstance(weight, Tensor) else (weight.codes, weight.scales)


def restored(weight: Tensor | Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Decode a quantized weight. A tensor stays as it is."""
    return weight if isinstance(weight, Tensor) else weight.restore(dtype)


def on_meta(weight: Tensor | Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """The shape and dtype that `restored` would give, with no values."""
    return torch.empty(weight.shape, dtype=weight.dtype if isinstance(weight, Tensor) else dtype, device="meta")


def bitsandbytes(needed_by: str = "model.quantize") -> Any:
    import_bitsandbytes()
    try:
        from bitsandbytes import functional as library
    except ImportError as error:
        raise InputError(extras.needs(needed_by, "qlora")) from error
    return library


@functools.cache
def import_bitsandbytes() -> None:
    """Import it, if it is installed, before peft does.

    On some CPUs its import fetches a kernel from the hub and runs it, or else advises `trust_remote_code`. fstep never
    calls that kernel, so the `kernels` package is hidden meanwhile. It also calls `torch.compile`, which
    takes a second to load the compiler, so that is put off.
    """
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    with meta_model.BUILDING, ExitStack() as stack, suppress(ImportError):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if "kernels" in sys.modules:
            stack.callback(sys.modules.update, kernels=sys.modules["kernels"])
        stack.callback(sys.modules.pop, "kernels")
        sys.modules["kernels"] = ModuleType("kernels")
        stack.callback(setattr, torch, "compile", torch.compile)
        vars(torch)["compile"] = functools.partial(_compile_when_called, torch.compile)
        importlib.import_module("bitsandbytes")


def _compile_when_called(compile: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """`compile`, put off until the first call for a function of bitsandbytes. Another thread's may come here too."""
    if not str(getattr(model, "__module__", "")).startswith("bitsandbytes."):
        return compile(model, **options)
    compiled = functools.cache(lambda: compile(model, **options))
    return functools.wraps(model)(lambda *args, **kwargs: compiled()(*args, **kwargs))


def quantize(weight: Tensor) -> Quantized:
    """Quantize to NF4. A stack has a row of codes and of scales for each expert, if no block spans two of them."""
    nf4 = FourBit()
    codes, scales = [], []
    for piece in weight.flatten().split(_MOST_ELEMENTS):
        packed, state = bitsandbytes().quantize_4bit(piece.float(), blocksize=nf4.block, quant_type=nf4.kind)
        codes.append(packed)
        scales.append(state.absmax)
    return _by_expert(Quantized(torch.cat(codes), torch.cat(scales), weight.shape, nf4), nf4.block)


def quantize_on(weight: Tensor, device: torch.device) -> Quantized:
    """`quantize` on `device`. A stack's codes and scales are deferred, so a rank quantizes only its own experts."""
    block = FourBit().block
    if not _has_whole_blocks(weight.shape, block):
        return quantize(deferred.values(weight).to(device))
    size = math.prod(weight.shape[1:])

    @functools.lru_cache(1)  # the scales are read after the codes
    def read(*bounds: int) -> tuple[Tensor, Tensor]:
        experts = deferred.rows_of(weight, slice(*bounds))
        codes = torch.empty(len(experts), size // 2, dtype=torch.uint8)
        scales = torch.empty(len(experts), size // block)
        for index, expert in enumerate(experts):  # bitsandbytes needs several times its input's memory
            coded = quantize(expert.to(device))
            codes[index] = coded.codes.flatten()
            scales[index] = coded.scales
        return codes, scales

    count = len(weight)
    codes = Deferred(torch.Size((count, size // 2)), torch.uint8, lambda rows: read(*rows.indices(count))[0])
    scales = Deferred(torch.Size((count, size // block)), torch.float32, lambda rows: read(*rows.indices(count))[1])
    return Quantized(codes, scales, weight.shape)


def _has_whole_blocks(shape: torch.Size, block: int) -> bool:
    """Whether it is the shape of a stack in which each expert starts a block."""
    return len(shape) == 3 and math.prod(shape[1:]) % block == 0


def _by_expert(weight: Quantized, block: int) -> Quantized:
    """A weight in 4 bits, with a row of codes and of scales for each expert if it is a stack that allows it."""
    if not _has_whole_blocks(weight.shape, block):
        return weight
    codes, scales = (part.view(weight.shape[0], -1) for part in stored(weight))
    return attrs.evolve(weight, codes=codes, scales=scales)


def _take_bitsandbytes(tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Quantized]:
    library = bitsandbytes("A base in bitsandbytes' format")
    weights = {}
    for state_key in [key for key in tensors if ".quant_state.bitsandbytes__" in key]:
        key = state_key.partition(".quant_state.")[0]
        names = [f"{key}.{part}" for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")]
        parts = {name: tensors.pop(name) for name in (state_key, *names) if name in tensors}
        state = library.QuantState.from_dict(parts, torch.device("cpu"))
        codes = tensors.pop(key).view(torch.uint8)
        scales = state.absmax
        shape = torch.Size(state.shape)
        if state.nested:
            scales = library.dequantize_blockwise(scales, state.state2) + state.offset
        if shape[-1] % state.blocksize == 0:  # with rows of their own, experts can be stacked
            codes, scales = codes.view(*shape[:-1], -1), scales.view(*shape[:-1], -1)
        weight = Quantized(codes, scales.float(), shape, FourBit(state.quant_type, state.blocksize, state.dtype))
        weights[key] = weight if weight.splits_by_expert else _by_expert(weight, state.blocksize)
    return weights


def _take_mxfp4(tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Quantized]:
    weights = {}
    for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        codes, scales = tensors.pop(f"{key}_blocks"), tensors.pop(f"{key}_scales")
        experts, outputs, blocks, size = codes.shape
        weights[key] = Quantized(codes, scales, torch.Size((experts, 2 * blocks * size, outputs)), Mxfp4())
    return weights


def _take_fp8(tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Quantized]:
    internals.required(f"{_FP8_DECODER}._dequantize_one", "A base in FP8")
    dequantize = internals.required(_FP8_DECODER, "A base in FP8")(None)._dequantize_one  # noqa: SLF001
    weights = {}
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
        weights[key] = Quantized(codes.view(torch.uint8), scales, shape, BlockFp8(codes.dtype, dequantize))
    return weights


READERS = {pretrained.BNB: _take_bitsandbytes, "mxfp4": _take_mxfp4, "fp8": _take_fp8}
"""For each published format, what takes the codes and scales out of a checkpoint's tensors and returns the weights."""
