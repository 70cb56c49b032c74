"""From a config's sections to an objective and a first state."""

import msgspec

from fstep import objectives, optim, passes
from fstep.errors import InputError
from fstep.models import loading
from fstep.models.config import ModelConfig
from fstep.models.model import Model
from fstep.objectives.config import CustomConfig, DpoConfig
from fstep.objectives.interface import Objective
from fstep.parallel import Mesh
from fstep.run.config import RunConfig
from fstep.run.inputs import Inputs, factory_arguments
from fstep.state import Params, TrainState, init


def make_objective(config: RunConfig, inputs: Inputs, model: Model, start: Params, mesh: Mesh) -> Objective:
    """`start` is the starting policy as loaded, never a checkpoint's: a resume does not move the reference."""
    chosen = config.objective
    if isinstance(chosen, CustomConfig):
        return _custom(config, chosen, inputs, model, start)
    options = msgspec.to_builtins(chosen)
    if inputs.teacher:
        settings = ModelConfig(name=options.pop("teacher"), dropout=False, router_balance=0.0)
        teacher, weights = loading.build(
            inputs.teacher, settings, device=model.device, packed=config.execution.packed, mesh=mesh
        )
        return objectives.distill(
            model, loading.with_execution(teacher, config.execution.precision, False), weights, **options
        )
    if isinstance(chosen, DpoConfig):
        return objectives.dpo(model, None if chosen.reference_free else start, **options)
    if chosen.kind == "kto":
        return objectives.kto(model, start, **options)
    return objectives.reward(model, **options) if chosen.kind == "reward" else objectives.sft(model)


def _custom(config: RunConfig, chosen: CustomConfig, inputs: Inputs, model: Model, start: Params) -> Objective:
    assert inputs.factory is not None
    made = inputs.factory(model, **factory_arguments(inputs.factory, chosen, start))
    if isinstance(made, Objective):
        return made
    if not callable(made):
        raise InputError(f"objective.kind: {chosen.kind} returned a {type(made).__name__}. Return the loss function.")
    if config.model.router_balance:
        raise InputError(
            f"model.router_balance: {chosen.kind} must return fstep.objectives.objective(...) to be balanced."
        )
    return Objective(passes.with_context(made), getattr(made, "measure", None))


def first_state(config: RunConfig, params: Params, mesh: Mesh) -> TrainState:
    c = config.optimizer
    assert c.lr is not None
    optimizer: optim.Optimizer = optim.SGD(c.lr, c.momentum, c.weight_decay)
    if c.kind == "adamw":
        optimizer = optim.AdamW(c.lr, c.betas or (0.9, 0.999), c.eps or 1e-8, c.weight_decay)
    schedule: optim.Schedule = optim.Constant(warmup_steps=c.warmup_steps)
    if c.decay_steps:
        shape = optim.Cosine if c.schedule == "cosine" else optim.Linear
        schedule = shape(c.decay_steps, c.final_lr_ratio, warmup_steps=c.warmup_steps)
    groups = [optim.Group(group.pattern, group.lr, group.weight_decay) for group in c.groups]
    return init(params, optimizer, seed=config.seed, schedule=schedule, groups=groups, clip_norm=c.clip_norm, mesh=mesh)
