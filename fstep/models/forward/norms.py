"""Finding a model's RMS norms, and fusing them. A module is fused only if it is seen to compute the same."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fstep.kernels.choice import Shapes, choose, fast
from fstep.kernels.elementwise import ADD_NORM, NORM
from fstep.models.forward import shortcuts
from fstep.models.forward.residual import Residual


def install(model: Any) -> None:
    for module in model.modules():
        if formula := _as_rms_norm(module):
            shortcuts.give(module, _fused, *formula)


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


def _fused(module: Any, eps: float, offset: float, x: Tensor | Residual) -> Any:
    """Any call unlike the one that was seen is declined."""
    if isinstance(x, Residual):
        return _after_addition(module, eps, offset, x)
    weight, shapes = module.weight, Shapes.of(x, x.shape[-1])
    if weight.dtype != torch.float32 or x.shape[-1:] != weight.shape:
        return None
    # No kernel takes bf16 on a CPU, where the stream between the layers is worth fusing all the same.
    kernel = fast(NORM, shapes) or (choose(NORM, shapes._replace(dtype=x.dtype)) if x.dtype == weight.dtype else None)
    return kernel and kernel(x, weight + offset if offset else weight, eps)


def _after_addition(module: Any, eps: float, offset: float, x: Residual) -> Any:
    weight, base = module.weight, x.base
    usual = weight.dtype == base.dtype == torch.float32 and base.shape[-1:] == weight.shape
    usual &= x.branch is None or x.branch.shape == base.shape
    if usual and (kernel := fast(ADD_NORM, Shapes.of(base, len(weight)))):
        return x.normalized(kernel, weight + offset if offset else weight, eps)
    return module.forward(x.tensor())
