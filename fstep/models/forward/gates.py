"""Finding a model's gated MLPs, and fusing their gates. A module is fused only if it is seen to compute the same."""

import copy
from functools import partial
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
            shortcuts.give(module, _gated, *found)


def _activation(module: Any) -> tuple[str, bool] | None:
    """Its name, if the module is seen to give down(activation(gate(x)) up(x)), with stand-ins for the three maps.

    It also says whether `up` runs first, since adapters draw their dropout masks in the order that they run.
    """
    twin, generator = copy.copy(module), Key(0).generator()
    x, gate, up, down = torch.randn(4, 1, 16, 16, generator=generator)
    gate, up = (x * torch.logspace(-1, 3, 16) for x in (gate, up))  # large enough for a clamp to show
    order: list[Tensor] = []

    def scaled(by: Tensor, x: Tensor) -> Tensor:
        order.append(by)
        return x * by

    vars(twin).update(gate_proj=partial(scaled, gate), up_proj=partial(scaled, up), down_proj=lambda x: x @ down)
    try:
        found = twin(x)
        wanted = {name: GATE.reference(name, x * gate, x * up) @ down for name in ACTIVATIONS}
        plain = {name for name, own in ACTIVATIONS.items() if torch.allclose(twin.act_fn(x), own(x), 1e-5, 1e-6)}
        same = (name for name in plain if (found - wanted[name]).norm() <= 1e-5 * found.norm())
        return next(((name, order[0] is up) for name in same), None)
    except Exception:
        return None


def _gated(module: Any, activation: str, up_first: bool, x: Tensor) -> Any:
    if up_first:
        up, gate = module.up_proj(x), module.gate_proj(x)
    else:
        gate, up = module.gate_proj(x), module.up_proj(x)
    kernel = choose(GATE, Shapes(x.device, gate.dtype, GateSizes(activation, gate.shape[-1])))
    return module.down_proj(module.act_fn(gate) * up if kernel is GATE.reference else kernel(activation, gate, up))
