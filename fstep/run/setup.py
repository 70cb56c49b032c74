"""From a config's sections to a model, an objective and a first state."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import msgspec
import torch

from fstep import optim
from fstep.core.state import Params, TrainState, init
from fstep.models.config import ModelConfig
from fstep.models.execution import Execution, find_precision
from fstep.models.loading import loader
from fstep.models.loading.pretrained import Pretrained
from fstep.models.model import Model
from fstep.objectives.interface import Objective, Resources
from fstep.parallel import Mesh
from fstep.run import layout
from fstep.run.config.sections import ExecutionConfig, RunConfig
from fstep.run.inputs import Inputs
from fstep.storage import trees


def make_mesh(config: ExecutionConfig) -> Mesh:
    return Mesh(shard=config.shard, tensor_parallel=config.tensor_parallel, device=config.device)


@contextmanager
def determinism(config: ExecutionConfig) -> Iterator[None]:
    """It is a setting of the whole process, so the caller gets its own back."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if config.deterministic:
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def make_objective(config: RunConfig, inputs: Inputs, model: Model, start: Params, mesh: Mesh) -> Objective:
    others = {
        label: loader.build(
            inputs.others[label],
            ModelConfig(name=other.name, dropout=False, router_balance=0.0),
            head=other.head,
            device=mesh.device,
            execution=model.execution,
            packed=config.execution.packed,
            mesh=mesh,
        )
        for label, other in config.objective.models().items()
    }
    return config.objective.build(Resources(model, start, others, inputs.functions, config.model))


def make_model(
    config: RunConfig, source: Pretrained, mesh: Mesh, longest: int, earlier: ExecutionConfig | None = None
) -> tuple[RunConfig, Model, Params]:
    """The config with the automatic values of `[execution]` filled in, the model that runs so, and its params.

    `longest` is the most tokens in a row. `earlier` is this run's last layout, if it was on such a machine.
    """
    asked = config.execution
    precision = earlier.precision if earlier and asked.precision == "auto" else asked.precision
    how = Execution(find_precision(precision, mesh.device), compile=asked.compile)
    model, params = loader.build(
        source,
        config.model,
        config.lora,
        head=config.objective.head,
        seed=config.seed,
        device=mesh.device,
        execution=how,
        packed=asked.packed,
        mesh=mesh,
    )
    fallback = earlier or layout.from_memory(config, model, params, longest + config.objective.room)
    assert fallback.microbatch_tokens is not None
    how = attrs.evolve(
        how,
        microbatch_tokens=asked.microbatch_tokens or fallback.microbatch_tokens,
        recompute=bool(fallback.recompute if asked.recompute == "auto" else asked.recompute),
    )
    execution = msgspec.structs.replace(asked, **trees.unstructure(how))
    return msgspec.structs.replace(config, execution=execution), attrs.evolve(model, execution=how), params


def first_state(config: RunConfig, params: Params, mesh: Mesh) -> TrainState:
    c = config.optimizer
    assert c.lr is not None
    optimizer: optim.Optimizer = optim.SGD(c.lr, c.momentum, c.weight_decay)
    if c.kind == "adamw":
        optimizer = optim.AdamW(c.lr, c.betas or (0.9, 0.999), c.eps or 1e-8, c.weight_decay, c.moments or "fp32")
    schedule: optim.Schedule = optim.Constant(warmup_steps=c.warmup_steps)
    if c.decay_steps:
        shape = optim.Cosine if c.schedule == "cosine" else optim.Linear
        schedule = shape(c.decay_steps, c.final_lr_ratio, warmup_steps=c.warmup_steps)
    groups = [optim.Group(group.pattern, group.lr, group.weight_decay) for group in c.groups]
    return init(params, optimizer, seed=config.seed, schedule=schedule, groups=groups, clip_norm=c.clip_norm, mesh=mesh)
