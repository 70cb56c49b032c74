"""Faster linear layers, with or without an adapter. No scaled copy of a layer's output is made for LoRA's update."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fstep.kernels import fp8, mixed_linear
from fstep.kernels.choice import Function, Shapes, choose, fast
from fstep.kernels.linear import LINEAR, LOW_RANK, Matrix, Update
from fstep.models.forward import dropout, shortcuts
from fstep.models.forward.forward_pass import ForwardPass


def install(model: Any, layers: Iterable[nn.Module] = ()) -> None:
    """Every plain adapter gets a variant, in peft's sense. In `layers`, a kernel may take over whole linear maps."""
    lora = sys.modules.get("peft.tuners.lora")  # it takes seconds to import, and without it there is no adapter
    inside = {module for layer in layers for module in layer.modules()}
    for module in model.modules():  # an adapter comes before its base layer
        if lora and type(module) is lora.Linear and not module.lora_variant and not any(module.lora_bias.values()):
            module.lora_variant.update(dict.fromkeys(module.lora_A, _Variant))
            if module in inside and type(module.base_layer) is nn.Linear:
                shortcuts.give(module, _adapted, *module.lora_A)
        elif module in inside and type(module) is nn.Linear:
            shortcuts.give(module, _plain)


def _kernel(x: Tensor, adapted: bool) -> Function | None:
    """None where the model has left the run's precision, as a router may."""
    shapes, call = Shapes.of(x, adapted), ForwardPass.current()
    if shapes.dtype != call.weights.dtype:
        return None
    kernel = fast(LINEAR, shapes)
    return _chained if kernel is mixed_linear.linear or call.execution.precision == "fp8" else kernel


def _chained(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    """Maps that read one input in turn, as those of the queries, keys and values do, hand it on to each other."""
    call = ForwardPass.current()
    if call.execution.precision == "fp8":
        weight = call.weights.in_fp8(weight)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return mixed_linear.linear(x, weight, bias, update)
    last, version, handed_on = call.chain or (None, 0, x)
    given = handed_on if last is x and version == x._version else x
    output, handed_on = mixed_linear.chained(given, weight, bias, update)
    call.chain[:] = x, x._version, handed_on
    return output


def runs_in_fp8(layers: Iterable[nn.Module]) -> bool:
    """Whether any of these layers' linear maps would."""
    maps = (module for layer in layers for module in layer.modules() if isinstance(module, nn.Linear))
    return any(fp8.suits(module.weight) for module in maps)


def _plain(module: Any, x: Tensor) -> Any:
    kernel = _kernel(x, False)
    return kernel and kernel(x, ForwardPass.current().weights.matrix(module.weight), module.bias, None)


def _adapted(module: Any, name: str, x: Tensor) -> Any:
    if not (kernel := _kernel(x, True)):
        return None
    call, base, drop, mask = ForwardPass.current(), module.base_layer, module.lora_dropout[name], None
    if isinstance(drop, nn.Dropout) and drop.training:
        if (rows := dropout.token_rows(call, x)) is None:
            return None
        mask = dropout.token_mask(call, x, drop.p, key, rows) if (key := call.next_key()) else None
    down, up = (call.weights.matrix(factor[name].weight) for factor in (module.lora_A, module.lora_B))
    return kernel(x, call.weights.matrix(base.weight), base.bias, Update(down, up, module.scaling[name], mask))


class _Variant:
    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        down, up = module.lora_A[active_adapter].weight, module.lora_B[active_adapter].weight
        x, scale = module.lora_dropout[active_adapter](x).reshape(-1, x.shape[-1]), module.scaling[active_adapter]
        flat, shapes = result.reshape(-1, result.shape[-1]), Shapes.of(x)
        if result.dtype != shapes.dtype:  # such as a router that keeps its output in fp32
            return torch.add(flat, x @ down.T @ up.T, alpha=scale).view(result.shape)
        add = LOW_RANK.reference if torch.compiler.is_compiling() else choose(LOW_RANK, shapes)
        updated: Tensor = add(flat, x, down, up, scale)
        return updated.view(result.shape)
