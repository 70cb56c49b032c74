"""Finding a model's RMS norms, and fusing them. A module is fused only if it is seen to compute the same."""

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fstep.kernels.cpu.rms_norm import rms_norm


def install(model: Any) -> None:
    for module in model.modules():
        if formula := _as_rms_norm(module):
            module.__class__ = _fused_norm(cast(Any, type(module)), *formula)


def _as_rms_norm(module: nn.Module) -> tuple[float, float] | None:
    """(eps, offset), if the module is seen to give (weight + offset) x / sqrt(mean(x^2) + eps)."""
    eps, held = getattr(module, "variance_epsilon", getattr(module, "eps", None)), dict(module.named_parameters())
    if not isinstance(eps, float) or eps <= 0 or [*held] != ["weight"] or held["weight"].ndim != 1:
        return None
    if [*module.children(), *module.buffers()]:
        return None
    weight, *rows = torch.randn(3, len(held["weight"]), generator=torch.Generator().manual_seed(0))
    x = torch.stack([rows[0] * eps**0.5, 100 * (rows[1] + 1)])[None]  # where eps shows, and where a mean would
    try:
        found = functional_call(module, {"weight": weight}, x)
        wanted = {offset: functional.rms_norm(x, weight.shape, weight + offset, eps) for offset in (0.0, 1.0)}
        return next(((eps, offset) for offset, y in wanted.items() if torch.allclose(found, y, 1e-5, 1e-6)), None)
    except Exception:
        return None


@functools.cache
def _fused_norm(original: Any, eps: float, offset: float) -> type[nn.Module]:
    """A class, so that compiled layers share their code. Any call unlike the one that was seen goes to the original."""

    def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        usual = x.dtype == self.weight.dtype == torch.float32 and x.shape[-1:] == self.weight.shape
        if torch.compiler.is_compiling() or args or kwargs or not usual:
            return original.forward(self, x, *args, **kwargs)
        weight = self.weight + offset if offset else self.weight
        if x.is_cpu:
            return rms_norm(x, weight, eps)
        return functional.rms_norm(x, weight.shape, weight, eps)

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (original, eps, offset), self.__getstate__()

    return type(original.__name__, (original,), {"forward": forward, "__reduce__": reduce})


def _blank(original: Any, eps: float, offset: float) -> nn.Module:
    """For pickle, which cannot find a class that was made at run time."""
    return object.__new__(_fused_norm(original, eps, offset))
