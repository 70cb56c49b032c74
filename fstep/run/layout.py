"""The layout: `[execution]` with its automatic values filled in, and the machine. It changes only rounding."""

from importlib.metadata import version
from typing import Any

import msgspec
import torch

from fstep.core.ranks import device_memory
from fstep.core.state import Params
from fstep.models.model import Model
from fstep.models.quantized import stored
from fstep.parallel import Mesh
from fstep.run.config.sections import ExecutionConfig, RunConfig
from fstep.run.folder import Record

MOST_TOKENS = {"cpu": 2048, "cuda": 16384}  # beyond these, matmuls run no faster
BF16_BYTES = {"cpu": 4, "cuda": 2}  # of a saved activation: a CPU's autocast keeps most of them in fp32


def machine(execution: ExecutionConfig, mesh: Mesh) -> dict[str, Any]:
    """What decides the memory that a rank has."""
    return {"device": mesh.device.type, "ranks": mesh.size, **splits(execution)}


def of(record: Record) -> dict[str, Any]:
    """A key that is newer than the record has its default. The release had no chunks."""
    defaults: dict[str, Any] = msgspec.to_builtins(ExecutionConfig(chunked=False))
    return defaults | record.layout


def splits(execution: ExecutionConfig) -> dict[str, Any]:
    """As a `Mesh` takes them."""
    return {key: getattr(execution, key) for key in ("shard", "shard_group", "tensor_parallel", "context_parallel")}


def describe(execution: ExecutionConfig, mesh: Mesh) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "transformers")}
    return {
        **msgspec.to_builtins(execution),
        **machine(execution, mesh),
        "threads": torch.get_num_threads(),
        **libraries,
    }


def from_memory(config: RunConfig, model: Model, params: Params, longest: int) -> ExecutionConfig:
    """Give activations half of what the weights, gradients, moments and a reference copy leave."""
    ranks, recompute = model.ranks, config.execution.recompute
    frozen = [part for weight in model.frozen.values() for part in stored(weight)]
    copies = 4 if config.optimizer.moments == "bf16" else 5
    held = sum(ranks.split(tensor)[0].nbytes for tensor in [*params.values()] * copies + frozen)
    room = max(0, min(ranks.all_gather_json(device_memory(model.device) - held))) / 2
    width = getattr(model.config, "hidden_size", None) or 4096
    layers = getattr(model.config, "num_hidden_layers", None) or 32
    inner = getattr(model.config, "intermediate_size", None)
    size = BF16_BYTES[model.device.type] if model.execution.precision == "bf16" else 4
    layer = size * (12 * width + 4 * (inner if isinstance(inner, int) else 4 * width))  # bytes saved for one token
    longest, offloads = -(-longest // ranks.context_size), config.execution.offload and model.device.type != "cpu"
    if recompute == "auto":
        recompute = offloads or max(longest, 256) * layers * layer > room
    tokens = room / (2 * layer + 4 * width * layers if recompute else layers * layer)
    budget = min(MOST_TOKENS[model.device.type], max(256, int(tokens) // 256 * 256))
    chunked = longest > tokens or config.execution.microbatch_tokens is not None
    return ExecutionConfig(microbatch_tokens=budget, recompute=bool(recompute), chunked=chunked)
