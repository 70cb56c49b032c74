"""Faster arithmetic for a frozen tower, in fp32 on a CPU. It stands in for torch's functions, so it fits any family."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fstep.kernels.choice import Shapes, choose
from fstep.kernels.elementwise import GELU
from fstep.kernels.linear import LINEAR
from fstep.models.forward.layer_weights import LayerWeights


def taken(weights: LayerWeights, device: torch.device) -> AbstractContextManager[Any]:
    """For a pass without gradients."""
    return _Shortcuts(weights) if (device.type, weights.dtype) == ("cpu", torch.float32) else nullcontext()


class _Shortcuts(TorchFunctionMode):
    def __init__(self, weights: LayerWeights) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) == 3 and args[1].ndim == 2:
            x, weight, bias = args
            return choose(LINEAR, Shapes.of(x, False))(x, self._weights.matrix(weight), bias, None)
        if func is functional.gelu and len(args) == 1 and kwargs == {"approximate": "tanh"}:
            return choose(GELU, Shapes.of(args[0]))(args[0])
        result = func(*args, **kwargs)
        # Patches come from a convolution with their channels first. Every residual sum would inherit that layout, which
        # makes the sums and the norms several times slower.
        return result.contiguous() if func is Tensor.add else result
