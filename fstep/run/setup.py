"""From a config's sections to a model, an objective and a first state."""

import attrs
import msgspec

from fstep import objectives, optim
from fstep.core import loss_call
from fstep.core.state import Params, TrainState, init
from fstep.models.config import HeadKind, ModelConfig
from fstep.models.execution import Execution, find_precision
from fstep.models.loading import loader
from fstep.models.loading.pretrained import Pretrained
from fstep.models.model import Model
from fstep.objectives.config import CustomConfig, DpoConfig, reward_entries
from fstep.objectives.interface import Objective
from fstep.objectives.rl import rewards
from fstep.parallel import Mesh
from fstep.run import layout
from fstep.run.config.sections import ExecutionConfig, RunConfig
from fstep.run.inputs import Inputs, factory_arguments
from fstep.validation.errors import InputError


def make_objective(config: RunConfig, inputs: Inputs, model: Model, start: Params, mesh: Mesh) -> Objective:
    """`start` is the starting policy as loaded, never a checkpoint's: a resume does not move the reference."""
    chosen = config.objective
    if isinstance(chosen, CustomConfig):
        return _custom(config, chosen, inputs, model, start)
    options = msgspec.to_builtins(chosen)

    def frozen(name: str, head: HeadKind) -> tuple[Model, Params]:
        settings, packed = ModelConfig(name=name, dropout=False, router_balance=0.0), config.execution.packed
        how, source = model._execution, inputs.others[name]
        return loader.build(source, settings, head=head, device=mesh.device, execution=how, packed=packed, mesh=mesh)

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


def make_model(
    config: RunConfig, source: Pretrained, mesh: Mesh, longest: int, earlier: ExecutionConfig | None = None
) -> tuple[Model, Params, ExecutionConfig]:
    """The model and its starting params, and `[execution]` with its automatic values filled in.

    `longest` is the most tokens in an example. `earlier` is this run's last layout, if it was on such a machine.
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
    fallback = earlier or layout.from_memory(config, model, params, longest)
    assert fallback.microbatch_tokens is not None
    how.microbatch_tokens = asked.microbatch_tokens or fallback.microbatch_tokens
    how.recompute = bool(fallback.recompute if asked.recompute == "auto" else asked.recompute)
    return model, params, msgspec.structs.replace(asked, **attrs.asdict(how))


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
    return Objective(loss_call.with_context(made), getattr(made, "measure", None))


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
