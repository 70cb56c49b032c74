"""4-bit frozen weights, as plain tensors of codes and scales that bitsandbytes writes and reads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.errors import InputError

_BLOCK = 64


@attrs.frozen(eq=False)
class Quantized:
    """NF4 (Dettmers et al., 2023), with an fp32 scale for each block of 64: 4.5 bits a weight."""

    codes: Tensor
    scales: Tensor
    shape: torch.Size

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def restore(self, dtype: torch.dtype) -> Tensor:
        library = bitsandbytes()
        state = library.QuantState(self.scales, self.shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
        weight: Tensor = library.dequantize_4bit(self.codes, state)
        return weight.view(self.shape)


Weights = Mapping[str, Tensor | Quantized]


def bitsandbytes() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise InputError("model.quantize needs bitsandbytes. Install it: pip install bitsandbytes") from error
    return functional


def quantize(weight: Tensor) -> Quantized:
    codes, state = bitsandbytes().quantize_4bit(weight.float().contiguous(), blocksize=_BLOCK, quant_type="nf4")
    return Quantized(codes, state.absmax, weight.shape)


@contextmanager
def restored(weights: Weights, dtype: torch.dtype, forget: bool) -> Iterator[dict[str, Tensor]]:
    """`weights` as tensors. With `forget`, autograd keeps the 4-bit form and restores it again for backward."""
    tensors = {name: w.restore(dtype) if isinstance(w, Quantized) else w for name, w in weights.items()}
    homes = {tensors[n].untyped_storage().data_ptr(): w for n, w in weights.items() if isinstance(w, Quantized)}

    def pack(tensor: Tensor) -> Any:
        home = homes.get(tensor.untyped_storage().data_ptr())
        return (home, tensor.shape, tensor.stride(), tensor.storage_offset()) if home else tensor.detach()

    def unpack(saved: Any) -> Any:
        return saved if isinstance(saved, Tensor) else saved[0].restore(dtype).as_strided(*saved[1:])

    if homes and forget:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield tensors
    else:
        yield tensors
