"""The layout: `[execution]` with its automatic values filled in, and the machine. It changes only rounding."""

import warnings
from importlib.metadata import version
from typing import Any

import msgspec
import torch

from fstep.core.ranks import device_memory
from fstep.errors import InputError
from fstep.hf.config import Precision
from fstep.hf.pretrained import Pretrained
from fstep.kernels import choice as timing
from fstep.kernels import matmul
from fstep.models.model import Model
from fstep.parallel import Mesh
from fstep.run import estimate as sizes
from fstep.run import memory as automatic
from fstep.run.config.sections import ExecutionConfig, RunConfig
from fstep.run.estimate import Job, Microbatch
from fstep.run.folder import Record
from fstep.run.inputs import Inputs


def machine(execution: ExecutionConfig, mesh: Mesh) -> dict[str, Any]:
    """What decides the memory that a rank has."""
    return {"device": mesh.device.type, "ranks": mesh.size, **execution.splits}


def of(record: Record) -> dict[str, Any]:
    """A key that is newer than the record has its default. The release had no chunks."""
    defaults: dict[str, Any] = msgspec.to_builtins(ExecutionConfig(chunked=False, matmul="torch"))
    return defaults | record.layout


def describe(execution: ExecutionConfig, mesh: Mesh) -> dict[str, Any]:
    libraries = {name: version(name) for name in ("torch", "transformers")}
    return {
        **msgspec.to_builtins(execution),
        **machine(execution, mesh),
        "threads": torch.get_num_threads(),
        **libraries,
        **({"kernels": picks} if (picks := timing.picks_for(mesh.device)) else {}),
    }


def from_memory(config: RunConfig, model: Model, inputs: Inputs, mesh: Mesh) -> ExecutionConfig:
    """The automatic values, for the rank that has least memory."""
    own = sizes.of(model.meta_model.module, model.pretrained, config.model)
    job = Job(config, own, sizes.of_others(config.objective, inputs.others), mesh.axes, mesh.device.type)
    memory, longest = min(mesh.all_gather_json(device_memory(mesh.device))), inputs.longest + config.objective.room
    how = automatic.settings(job, model.execution.precision, memory, longest)
    automatic_keys = "microbatch_tokens", "recompute", "chunked", "sampling_gb"
    return ExecutionConfig(**{key: getattr(how, key) for key in automatic_keys})


def matmul_of(asked: ExecutionConfig, earlier: ExecutionConfig | None, model: Model) -> matmul.Library:
    """A run that recorded no choice goes on with torch's. All ranks take the first one's, so that they round alike."""
    if (model.device.type, model.execution.precision) != ("cpu", "fp32") or not model.capabilities.packed:
        if asked.matmul == "onednn":
            warnings.warn("oneDNN is only for fp32 on a CPU's packed path, so execution.matmul is torch.", stacklevel=1)
        return "torch"
    if asked.matmul != "auto":
        return asked.matmul
    if earlier:
        return "torch" if earlier.matmul == "auto" else earlier.matmul
    first: matmul.Library = model.ranks.all_gather_json(matmul.fastest(model.width))[0]
    return first


def check_host_memory(config: RunConfig, source: Pretrained, inputs: Inputs, mesh: Mesh, precision: Precision) -> None:
    """Refuse an offload that the host cannot hold, before the weights load. On a CPU nothing moves."""
    if not config.execution.offload or mesh.device.type == "cpu":
        return
    own = sizes.without_loading(source, config.model, config.lora, config.objective.head)
    job, longest = Job(config, own, (), mesh.axes, mesh.device.type), inputs.longest + config.objective.room
    how = automatic.settings(job, precision, device_memory(mesh.device), longest)
    needed, room = job.estimate(how, Microbatch(longest, longest)).host, device_memory(torch.device("cpu"))
    if needed > room:
        first = "Lower data.max_length" if how.recompute else "Set execution.recompute = true"
        raise InputError(
            f"execution.offload needs about {needed / 1e9:,.1f} GB of host memory on each rank, for the optimizer's "
            f"state and an example of {longest:,} tokens, and a rank has {room / 1e9:,.1f} GB. {first}, use "
            'optimizer.moments = "8bit", or spread the run over more hosts with execution.shard or context_parallel.'
        )
