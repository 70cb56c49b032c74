"""The layout: `[execution]` with its automatic values filled in, and the machine. It changes only rounding."""

import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import torch

from fstep.models.loading import find_precision
from fstep.models.model import Model
from fstep.run.config import ExecutionConfig
from fstep.state import Params


def resolve(
    asked: ExecutionConfig, earlier: ExecutionConfig | None, model: Model, params: Params, longest: int
) -> ExecutionConfig:
    """`earlier` is the last layout of this run on this kind of device: a resume keeps its automatic values."""
    fallback = earlier or _from_memory(model, params, longest, asked.recompute)
    return msgspec.structs.replace(
        asked,
        microbatch_tokens=asked.microbatch_tokens or fallback.microbatch_tokens,
        recompute=fallback.recompute if asked.recompute == "auto" else asked.recompute,
        precision=find_precision(fallback.precision if asked.precision == "auto" else asked.precision, model.device),
    )


def describe(execution: ExecutionConfig, device: torch.device) -> dict[str, Any]:
    machine = {"device": device.type, "threads": torch.get_num_threads()}
    return {**msgspec.to_builtins(execution), **machine, **{name: version(name) for name in ("torch", "transformers")}}


def _from_memory(model: Model, params: Params, longest: int, recompute: bool | str) -> ExecutionConfig:
    """Give activations half of what the weights, gradients, moments and a reference copy leave."""
    held = 5 * sum(p.nbytes for p in params.values()) + sum(weight.nbytes for weight in model._frozen.values())
    room = max(0, _memory(model.device) - held) / 2
    width = getattr(model.config, "hidden_size", None) or 4096
    layers = getattr(model.config, "num_hidden_layers", None) or 32
    inner = getattr(model.config, "intermediate_size", None)
    layer = 4 * (12 * width + 4 * (inner if isinstance(inner, int) else 4 * width))  # fp32 bytes saved for one token
    if recompute == "auto":
        recompute = max(longest, 256) * layers * layer > room
    tokens = room / (2 * layer + 4 * width * layers if recompute else layers * layer)
    most = 2048 if model.device.type == "cpu" else 16384  # beyond this, matmuls run no faster
    return ExecutionConfig(microbatch_tokens=min(most, max(256, int(tokens) // 256 * 256)), recompute=bool(recompute))


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container's limit
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory
