"""Quantized frozen weights, as plain tensors of codes and scales. bitsandbytes and transformers decode them."""

import functools
from collections.abc import Mapping
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from fstep.validation.errors import InputError

_MOST_ELEMENTS = 2**30  # in one call of bitsandbytes, which counts in 32 bits. A stack of experts can have more.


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
    own_rows: bool = False
    """For conventions 1, whose runs trained on what bitsandbytes reads in the weight's own shape."""

    def decode(self, codes: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if (count := shape.numel()) <= _MOST_ELEMENTS:
            weight = self._decode(codes, scales, count, shape[-1], dtype)
        else:
            weight = scales.new_empty(count, dtype=self.dtype or dtype)
            sizes = _MOST_ELEMENTS, _MOST_ELEMENTS // 2, _MOST_ELEMENTS // self.block
            pieces = (x.flatten().split(size) for x, size in zip((weight, codes, scales), sizes, strict=True))
            for piece, *stored in zip(*pieces, strict=True):
                piece.copy_(self._decode(stored[0], stored[1], len(piece), shape[-1], dtype).flatten())
        return weight.view(shape[::-1]).T.contiguous() if self.transposed else weight.view(shape)

    def _decode(self, codes: Tensor, scales: Tensor, count: int, row: int, dtype: torch.dtype) -> Tensor:
        library = bitsandbytes()
        # With AVX-512, bitsandbytes 0.50 assumes that each row starts a block, and takes the wrong scales otherwise.
        width = row if self.own_rows else count if count % self.block else self.block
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

    def decode(self, codes: Tensor, scales: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        reader: Any = Fp8Dequantize
        weight: Tensor = reader(None)._dequantize_one(codes.view(self.element), scales, dtype)  # noqa: SLF001
        return weight


@attrs.frozen(eq=False)
class Quantized:
    codes: Tensor
    scales: Tensor
    shape: torch.Size
    format: Quantization = FourBit()

    def restore(self, dtype: torch.dtype) -> Tensor:
        return self.format.decode(self.codes, self.scales, self.shape, dtype).to(dtype)


Weights = Mapping[str, Tensor | Quantized]


class StandIn(Tensor):
    """A quantized weight in an ordinary module. It is restored for each operation that reads it, as DoRA's does."""

    quantized: Quantized

    @staticmethod
    def __new__(cls, weight: Quantized, dtype: torch.dtype) -> "StandIn":
        self: StandIn = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=dtype)  # noqa: SLF001
        self.quantized = weight
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].quantized, args[0].dtype)
        if func._schema.is_mutable and isinstance(args[0], cls):  # noqa: SLF001
            raise RuntimeError("a quantized weight cannot be changed in place")
        args, kwargs = tree_map_only(cls, lambda weight: weight.quantized.restore(weight.dtype), (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """peft copies a module that is to train whole."""
        return torch.nn.Parameter(self.quantized.restore(self.dtype), self.requires_grad)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001


def stored(weight: Tensor | Quantized) -> tuple[Tensor, ...]:
    """The tensors that hold it."""
    return (weight,) if isinstance(weight, Tensor) else (weight.codes, weight.scales)


def restored(weight: Tensor | Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor stays as it is."""
    return weight if isinstance(weight, Tensor) else weight.restore(dtype)


def bitsandbytes(needed_by: str = "model.quantize") -> Any:
    try:
        from bitsandbytes import functional as library
    except ImportError as error:
        raise InputError(f"{needed_by} needs bitsandbytes. Install it: pip install bitsandbytes") from error
    return library


def quantize(weight: Tensor, own_rows: bool = False) -> Quantized:
    form = FourBit(own_rows=own_rows)
    codes, scales = [], []
    for piece in weight.flatten().split(_MOST_ELEMENTS):
        packed, state = bitsandbytes().quantize_4bit(piece.float(), blocksize=form.block, quant_type=form.kind)
        codes.append(packed)
        scales.append(state.absmax)
    return Quantized(torch.cat(codes), torch.cat(scales), weight.shape, form)
