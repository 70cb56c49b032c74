"""LoRA's update added inside its matmul, as a variant in peft's sense. No scaled copy of a layer's output is made."""

import sys
from typing import Any

import torch
from torch import Tensor

from fstep.kernels.cpu.low_rank import add_low_rank


def install(model: Any) -> None:
    """On every linear layer with a plain adapter."""
    lora = sys.modules.get("peft.tuners.lora")  # it takes seconds to import, and without it there is no adapter
    for module in model.modules():
        if lora and type(module) is lora.Linear and not module.lora_variant and not any(module.lora_bias.values()):
            module.lora_variant.update(dict.fromkeys(module.lora_A, _Variant))


class _Variant:
    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        down, up = module.lora_A[active_adapter].weight, module.lora_B[active_adapter].weight
        x, scale = module.lora_dropout[active_adapter](x).reshape(-1, x.shape[-1]), module.scaling[active_adapter]
        flat = result.reshape(-1, result.shape[-1])
        narrow = torch.is_autocast_enabled(x.device.type)
        if result.dtype != (torch.bfloat16 if narrow else x.dtype):  # such as a router that keeps its output in fp32
            return torch.add(flat, x @ down.T @ up.T, alpha=scale).view(result.shape)
        if narrow or torch.compiler.is_compiling() or not x.is_cpu:
            return torch.addmm(flat, x @ down.T, up.T, alpha=scale).view(result.shape)
        return add_low_rank(flat, x, down, up, scale).view(result.shape)
