"""From a config's sections to an objective and a first state."""

import msgspec

from fstep import objectives, optim, passes
from fstep.errors import InputError
from fstep.models import loading
from fstep.models.config import Head, ModelConfig
from fstep.models.model import Model
from fstep.objectives import rewards
from fstep.objectives.config import CustomConfig, DpoConfig, reward_entries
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

    def frozen(name: str, head: Head) -> tuple[Model, Params]:
        settings, packed = ModelConfig(name=name, dropout=False, router_balance=0.0), config.execution.packed
        other, params = loading.build(
            inputs.others[name], settings, head=head, device=mesh.device, packed=packed, mesh=mesh
        )
        return executed(other, config), params

    if options.pop("teacher", None):
        return objectives.distill(model, *frozen("teacher", "lm"), **options)
    if options.pop("rewards", None):
        scorers = [
            rewards.model_reward(e, *frozen(f"reward {e.source}", "reward"))
            if e.is_model
            else rewards.function_reward(e)
            for e in reward_entries(chosen)
        ]
        method = objectives.grpo if chosen.kind == "grpo" else objectives.ppo
        return method(model, scorers, start if options["beta"] else None, **options)
    if isinstance(chosen, DpoConfig):
        return objectives.dpo(model, None if chosen.reference_free else start, **options)
    if chosen.kind == "kto":
        return objectives.kto(model, start, **options)
    return objectives.reward(model, **options) if chosen.kind == "reward" else objectives.sft(model)


def executed(model: Model, config: RunConfig) -> Model:
    execution = config.execution
    assert execution.microbatch_tokens is not None
    return loading.with_execution(model, execution.precision, bool(execution.recompute), execution.microbatch_tokens)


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
