"""From a config's sections to the objects that a run trains with: its model, objective, optimizer and state."""

import glob
import inspect
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from pathlib import Path
from typing import Any

import attrs
import msgspec
import torch

from fstep import optim, user_code
from fstep.core.loss_scale import LossScale
from fstep.core.rng import Key, seeded
from fstep.core.state import Params, TrainState, init
from fstep.errors import InputError
from fstep.hf import export, meta_model
from fstep.hf.config import ModelConfig
from fstep.hf.pretrained import Pretrained
from fstep.kernels import backends, choice
from fstep.models import loading
from fstep.models.model import Model
from fstep.objectives.interface import Objective, Resources
from fstep.optim.rule import BuiltIn, Joined, Rule
from fstep.parallel import Mesh
from fstep.parallel.placement import why_undivided
from fstep.run import memory, plan, restoring
from fstep.run.config.sections import ExecutionConfig, OptimizerConfig, OptimizerKeys, RunConfig
from fstep.run.console import note
from fstep.run.inputs import Inputs
from fstep.run.record import Decay, Plan, Record
from fstep.storage import checkpoint

_PROTOCOL = ("lr", "weight_decay", "init", "update")


def make_mesh(config: ExecutionConfig) -> Mesh:
    return Mesh(**config.splits, exact=config.exact, device=config.device)


def determinism(config: ExecutionConfig) -> AbstractContextManager[None]:
    return backends.deterministic() if config.deterministic else nullcontext()


def make_model(
    config: RunConfig, source: Pretrained, mesh: Mesh, inputs: Inputs, past: Record | None = None
) -> tuple[Plan, Model, Params]:
    """Load the model and make the plan. Returns the plan, the model that runs by it, and the starting params."""
    if inputs.pictures:
        config = msgspec.structs.replace(config, model=msgspec.structs.replace(config.model, pictures=True))
    if past:
        choice.adopt(past.plan.kernels)
    machine = plan.machine_of(mesh)
    execution = plan.before_loading(config, past, source, mesh)
    memory.check_host(config, source, inputs.longest + config.objective.room, mesh, execution.precision)
    if lag := config.objective.steps_ahead:
        memory.check_lag(config, source, lag, mesh, execution.precision)
    model, params = loading.build(
        source,
        config.model,
        config.lora,
        head=config.objective.head,
        seed=config.seed,
        device=mesh.device,
        execution=execution,
        packed=config.execution.packed,
        mesh=mesh,
    )
    if mesh.axes.expert > 1 and not model.placement.divided:  # `build` lets a frozen model pass, as a teacher
        raise InputError(why_undivided(model.capabilities.plain.template, mesh.axes))
    resolved = plan.resolve(config, past, machine, plan.Loaded(inputs, model, params, mesh))
    return resolved, attrs.evolve(model, execution=plan.execution_of(resolved)), params


def make_objective(config: RunConfig, inputs: Inputs, model: Model, start: Params, mesh: Mesh) -> Objective:
    """Load the objective's frozen models, such as a teacher, and build it. `start` are the starting params."""
    others = {
        label: loading.build(
            inputs.others[label],
            # Frozen weights that were published in bf16 stay in it, where the matmuls are.
            ModelConfig(name=other.name, freeze=("*",), dropout=False, router_balance=0.0, pictures=inputs.pictures),
            head=other.head,
            device=mesh.device,
            execution=model.execution,
            packed=config.execution.packed,
            mesh=mesh,
        )
        for label, other in config.objective.models().items()
    }
    # A head that the user's function draws at random must be the same on every rank, and in every run of this seed.
    with seeded(Key(config.seed).fold("objective")):
        objective = config.objective.build(Resources(model, start, others, inputs.functions, config.model, config.data))
    if objective.lag > config.objective.steps_ahead:  # a user's own says so only now
        memory.check_lag(config, model.pretrained, objective.lag, mesh, model.execution.precision)
    return objective


def make_state(
    plan: Plan, model: Model, params: Params, objective: Objective, mesh: Mesh, saved: Path | None = None
) -> TrainState:
    """Make the first state, or load the one in the checkpoint `saved`, whose checksums the caller has verified."""
    config = plan.config
    params = _all_params(model, params, objective, fresh=saved is None)
    rule = make_rule(config.optimizer, model, params, plan.earlier_decays)
    offload = config.execution.offload
    if saved is None:
        state = init(
            params,
            rule.optimizer,
            seed=config.seed,
            schedule=rule.schedule,
            groups=rule.groups,
            clip_norm=rule.clip_norm,
            mesh=mesh,
            offload=offload,
        )
    else:
        state = checkpoint.restore(
            saved,
            optimizer=rule.optimizer,
            schedule=rule.schedule,
            groups=rule.groups,
            device=mesh.device,
            mesh=mesh,
            like=params,
            check=False,
            offload=offload,
            upgrade=restoring.upgrade(saved, model, params),
        )
    in_fp16 = model.execution.precision == "fp16"  # a resume may change the precision
    return attrs.evolve(state, loss_scale=(state.loss_scale or LossScale()) if in_fp16 else None)


def state_to_evaluate(
    config: RunConfig, model: Model, params: Params, objective: Objective, mesh: Mesh, saved: Path | None
) -> TrainState:
    """As `make_state`, for evaluation alone, so the config's optimizer is not built."""
    params = _all_params(model, params, objective, fresh=saved is None)
    idle = optim.SGD(0.0)
    if saved is None:
        return init(params, idle, seed=config.seed, mesh=mesh)
    upgrade = restoring.upgrade(saved, model, params)
    return checkpoint.restore(
        saved,
        optimizer=idle,
        groups=(),
        device=mesh.device,
        mesh=mesh,
        like=params,
        upgrade=lambda manifest: upgrade(manifest) | {"past": []},  # only training needs a lag's older weights
    )


def _all_params(model: Model, params: Params, objective: Objective, fresh: bool) -> Params:
    """Join the model's params and the objective's. A `fresh` start reads those that lie beside the model."""
    added = dict(objective.params)
    if not params and not added:
        raise InputError("model.freeze leaves no weight to train. Freeze fewer of them.")
    stored = export.read(model.pretrained) if fresh else {}
    fitting = [name for name in stored if name in added and added[name].shape == stored[name].shape]
    if fitting:
        note("params", f"{', '.join(fitting)}: read from the model's {export.FILE}")
    if unused := [name for name in stored if name not in fitting]:
        note("note", f"the objective has no params that fit {', '.join(unused)} in the model's {export.FILE}.")
    return {**params, **added, **{name: stored[name].to(added[name]) for name in fitting}}


def make_rule(config: OptimizerConfig, model: Model, params: Params, earlier_decays: Sequence[Decay] = ()) -> Rule:
    """Build the optimizers, the groups and the schedule of an `[optimizer]` section that has its defaults."""
    precision = "bf16" if model.execution.precision in ("bf16", "fp8") else "fp32"
    muon = {"adamw": _left_to_adamw(model, params), "precision": precision}
    optimizer, groups = _optimizers(config, muon)
    schedule = _schedule(config, config.decay_steps or 0)
    for decay in reversed(earlier_decays):
        schedule = Joined(_schedule(config, decay.decay_steps), decay.until, schedule)
    return Rule(optimizer, schedule, groups, config.clip_norm)


def check_optimizers(config: OptimizerConfig, device: torch.device) -> None:
    """Refuse a user's optimizer that cannot work, before the weights load."""
    optimizer, groups = _optimizers(config, {})
    for made in (optimizer, *(group.optimizer for group in groups)):
        if isinstance(made, optim.Torch):
            made.init(torch.zeros(1, device=device))


def _optimizers(config: OptimizerConfig, muon: dict[str, Any]) -> tuple[optim.Optimizer, tuple[optim.Group, ...]]:
    """Build the main optimizer and the groups. `muon` has those of Muon's arguments that depend on the model."""
    assert config.lr is not None
    groups = []
    for group in config.groups:
        lr = config.lr if group.lr is None else group.lr
        decay = config.weight_decay if group.weight_decay is None else group.weight_decay
        optimizer = _optimizer(group.kind, group, lr, decay, muon, "optimizer.groups") if group.kind else None
        groups.append(optim.Group(group.pattern, group.lr, group.weight_decay, optimizer=optimizer))
    return _optimizer(config.kind, config, config.lr, config.weight_decay, muon, "optimizer"), tuple(groups)


def _optimizer(
    kind: str, keys: OptimizerKeys, lr: float, decay: float, muon: dict[str, Any], table: str
) -> optim.Optimizer:
    if kind == "adamw":
        assert keys.betas and keys.eps and keys.moments
        return optim.AdamW(lr, keys.betas, keys.eps, decay, keys.moments)
    if kind == "sgd":
        return optim.SGD(lr, keys.momentum, decay)
    if kind == "muon":
        assert keys.betas and keys.eps and keys.adjust_lr
        return optim.Muon(lr, keys.momentum, decay, keys.adjust_lr, betas=keys.betas, eps=keys.eps, **muon)
    function = user_code.load_function(kind, f"{table}.kind")
    try:
        made = _call(function, lr, decay, keys.options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{table}.kind: {kind} fails on {table}.lr, weight_decay and options ({type(error).__name__}: {error}). "
            "Name a torch optimizer's class, or a function(lr, weight_decay, **options) that returns an fstep one."
        ) from error
    if not all(hasattr(made, member) for member in _PROTOCOL):
        raise InputError(
            f"{table}.kind: {kind} returned a {type(made).__name__}. Return fstep.optim.Torch(TheClass, lr), or an "
            f"object that has {', '.join(_PROTOCOL)}."
        )
    if (made.lr, made.weight_decay) != (lr, decay):
        raise InputError(
            f"{table}.kind: {kind} made an optimizer with lr = {made.lr:g} and weight_decay = {made.weight_decay:g}, "
            f"but the config has {lr:g} and {decay:g}. Pass both on to it, or set {table}.lr and weight_decay to match."
        )
    checked: optim.Optimizer = made
    return checked


def _call(function: Any, lr: float, decay: float, options: dict[str, Any]) -> Any:
    """Call a user's optimizer factory. One that takes `params` first, as torch's classes do, is adapted."""
    names = list(inspect.signature(function).parameters)
    if names[:1] == ["params"] or torch.optim.Optimizer in getattr(function, "__mro__", ()):
        made = optim.Torch(function, lr, **options)
        return made if made.weight_decay == decay else optim.Torch(function, lr, weight_decay=decay, **options)
    if decay or "weight_decay" in names:
        return function(lr=lr, weight_decay=decay, **options)
    return function(lr=lr, **options)


def _left_to_adamw(model: Model, params: Params) -> tuple[str, ...]:
    """The patterns of the matrices that Muon leaves to AdamW: all but the linear maps inside the layers."""
    layers = meta_model.layers(model.capabilities.plain.template).items()
    parts = (part for prefix, layer in layers for part in layer.named_modules(prefix=prefix))
    maps = {f"{name}.weight" for name, module in parts if isinstance(module, meta_model.LINEAR)}
    return tuple(glob.escape(name) for name, param in params.items() if param.ndim == 2 and name not in maps)


def _schedule(config: OptimizerConfig, length: int) -> BuiltIn:
    final = config.final_lr_ratio
    warmup = config.warmup_steps or _share(config.warmup_ratio, length)
    if config.schedule == "constant" or not length:
        return optim.Constant(warmup_steps=warmup)
    if config.schedule == "wsd":
        assert config.cooldown_ratio is not None
        cooldown = _share(config.cooldown_ratio, length)
        return optim.WarmupStableDecay(length, final, warmup_steps=warmup, cooldown_steps=cooldown)
    return (optim.Cosine if config.schedule == "cosine" else optim.Linear)(length, final, warmup_steps=warmup)


def _share(ratio: float, steps: int) -> int:
    """Round up a share of the steps, by the ratio as it was typed. In floats, 0.07 of 100 would round up to 8."""
    return math.ceil(Fraction(str(ratio)) * steps)
