"""Finding a model's gated MLPs, and fusing their gates. A module is fused only if it is seen to compute the same."""

import copy
from typing import Any

import torch
from torch import Tensor

from fstep.core.rng import Key
from fstep.kernels.choice import Shapes, choose
from fstep.kernels.elementwise import ACTIVATIONS, GATE, GateSizes
from fstep.models.forward import shortcuts

_MAPS = ("gate_proj", "up_proj", "down_proj")


def install(model: Any) -> None:
    for module in model.modules():
        if {name for name, _ in module.named_children()} == {*_MAPS, "act_fn"} and (found := _activation(module)):
            shortcuts.give(module, _gated, found)


def _activation(module: Any) -> str | None:
    """Its name, if the module is seen to give down(activation(gate(x)) up(x)), with stand-ins for the three maps."""
    twin, generator = copy.copy(module), Key(0).generator()
    x, gate, up, down = torch.randn(4, 1, 16, 16, generator=generator)
    gate, up = (x * torch.logspace(-1, 3, 16) for x in (gate, up))  # large enough for a clamp to show
    vars(twin).update(gate_proj=lambda x: x * gate, up_proj=lambda x: x * up, down_proj=lambda x: x @ down)
    try:
        found = twin(x)
        wanted = {name: GATE.reference(name, x * gate, x * up) @ down for name in ACTIVATIONS}
        plain = {name for name, own in ACTIVATIONS.items() if torch.allclose(twin.act_fn(x), own(x), 1e-5, 1e-6)}
        return next((name for name in plain if (found - wanted[name]).norm() <= 1e-5 * found.norm()), None)
    except Exception:
        return None


def _gated(module: Any, activation: str, x: Tensor) -> Any:
    gate = module.gate_proj(x)
    kernel = choose(GATE, Shapes(x.device, gate.dtype, GateSizes(activation, gate.shape[-1])))
    up = module.up_proj(x)
    return module.down_proj(module.act_fn(gate) * up if kernel is GATE.reference else kernel(activation, gate, up))
