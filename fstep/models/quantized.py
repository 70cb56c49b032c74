"""4-bit frozen weights, as plain tensors of codes and scales that bitsandbytes writes and reads."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.validation.errors import InputError

_BLOCK = 64


@attrs.frozen(eq=False)
class Quantized:
    """NF4 (Dettmers et al., 2023), with an fp32 scale for each block of 64: 4.5 bits a weight."""

    codes: Tensor
    scales: Tensor
    shape: torch.Size
    width: int
    """The length of the rows in which bitsandbytes is asked to read it."""

    def restore(self, dtype: torch.dtype) -> Tensor:
        library, rows = bitsandbytes(), torch.Size((self.shape.numel() // self.width, self.width))
        state = library.QuantState(self.scales, rows, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
        weight: Tensor = library.dequantize_4bit(self.codes, state)
        return weight.view(self.shape)


Weights = Mapping[str, Tensor | Quantized]


def stored(weight: Tensor | Quantized) -> tuple[Tensor, ...]:
    """The tensors that hold it."""
    return (weight,) if isinstance(weight, Tensor) else (weight.codes, weight.scales)


def bitsandbytes() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise InputError("model.quantize needs bitsandbytes. Install it: pip install bitsandbytes") from error
    return functional


def quantize(weight: Tensor, own_rows: bool = False) -> Quantized:
    """`own_rows` is for conventions 1, whose runs trained on what bitsandbytes reads in the weight's own shape."""
    codes, state = bitsandbytes().quantize_4bit(weight.float().contiguous(), blocksize=_BLOCK, quant_type="nf4")
    # With AVX-512, bitsandbytes 0.50 assumes that each row starts a block, and takes the wrong scales if it does not.
    aligned = weight.numel() if weight.numel() % _BLOCK else _BLOCK
    return Quantized(codes, state.absmax, weight.shape, weight.shape[-1] if own_rows else aligned)
