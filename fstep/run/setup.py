"""From a config's sections to a model, an objective and a first state."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import attrs
import msgspec

from fstep import optim
from fstep.core.loss_scale import LossScale
from fstep.core.rng import Key, seeded
from fstep.core.state import Params, TrainState, init
from fstep.kernels import backends
from fstep.models.config import ModelConfig
from fstep.models.execution import Execution, find_precision
from fstep.models.exporting import own_params
from fstep.models.loading import loader
from fstep.models.loading.pretrained import Pretrained
from fstep.models.model import Model
from fstep.objectives.interface import Objective, Resources
from fstep.parallel import Mesh
from fstep.run import optimizers
from fstep.run.config.sections import ExecutionConfig, RunConfig
from fstep.run.plan import layout, long_examples
from fstep.run.preflight.inputs import Inputs
from fstep.run.reports.notes import note
from fstep.storage import checkpoint, trees
from fstep.validation.errors import InputError


def make_mesh(config: ExecutionConfig) -> Mesh:
    return Mesh(**config.splits, device=config.device)


def determinism(config: ExecutionConfig) -> AbstractContextManager[None]:
    return backends.deterministic() if config.deterministic else nullcontext()


def make_objective(config: RunConfig, inputs: Inputs, model: Model, start: Params, mesh: Mesh) -> Objective:
    others = {
        label: loader.build(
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
    with seeded(Key(config.seed).fold("objective")) if model.pretrained.conventions > 1 else nullcontext():
        return config.objective.build(Resources(model, start, others, inputs.functions, config.model, config.data))


def make_model(
    config: RunConfig, source: Pretrained, mesh: Mesh, inputs: Inputs, earlier: ExecutionConfig | None = None
) -> tuple[RunConfig, Model, Params]:
    """The config with the automatic values of `[execution]` filled in, the model that runs so, and its params.

    `earlier` is this run's last layout, if it was on such a machine.
    """
    if inputs.pictures:
        config = msgspec.structs.replace(config, model=msgspec.structs.replace(config.model, pictures=True))
    asked, longest = config.execution, inputs.longest + config.objective.room
    precision = earlier.precision if earlier and asked.precision == "auto" else asked.precision
    how = Execution(find_precision(precision, mesh.device), compile=asked.compile, offload=asked.offload)
    layout.check_host_memory(config, source, inputs, mesh, how.precision)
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
    fallback = earlier or layout.from_memory(config, model, inputs, mesh)
    assert fallback.microbatch_tokens is not None
    how = attrs.evolve(
        how,
        microbatch_tokens=asked.microbatch_tokens or fallback.microbatch_tokens,
        sampling_gb=asked.sampling_gb or fallback.sampling_gb,
        recompute=bool(fallback.recompute if asked.recompute == "auto" else asked.recompute),
        matmul=layout.matmul_of(asked, earlier, model),
        chunked=long_examples.chunked(asked, fallback, model, params, longest),
    )
    execution = msgspec.structs.replace(asked, **trees.unstructure(how))
    return msgspec.structs.replace(config, execution=execution), attrs.evolve(model, execution=how), params


def make_state(
    config: RunConfig, model: Model, params: Params, objective: Objective, mesh: Mesh, saved: Path | None = None
) -> TrainState:
    """The first state, or the one in the checkpoint `saved`, whose checksums the caller has verified."""
    params = _with_own(model, params, objective, fresh=saved is None)
    rule = optimizers.make_rule(config.optimizer, model, params)
    both: dict[str, Any] = {"groups": rule.groups, "mesh": mesh, "offload": config.execution.offload}
    if saved is None:
        state = init(params, rule.optimizer, seed=config.seed, schedule=rule.schedule, clip_norm=rule.clip_norm, **both)
    else:
        state = checkpoint.load(saved, optimizer=rule.optimizer, device=mesh.device, like=params, check=False, **both)
    in_fp16 = model.execution.precision == "fp16"  # a resume may change the precision
    return attrs.evolve(state, loss_scale=(state.loss_scale or LossScale()) if in_fp16 else None)


def state_to_evaluate(
    config: RunConfig, model: Model, params: Params, objective: Objective, mesh: Mesh, saved: Path | None
) -> TrainState:
    """Its optimizer is never used, so the config's is not built."""
    params, idle = _with_own(model, params, objective, fresh=saved is None), optim.SGD(0.0)
    if saved is None:
        return init(params, idle, seed=config.seed, mesh=mesh)
    return checkpoint.load(saved, optimizer=idle, groups=(), device=mesh.device, mesh=mesh, like=params)


def _with_own(model: Model, params: Params, objective: Objective, fresh: bool) -> Params:
    """The model's params and the objective's. A `fresh` start takes those that an earlier run left beside the model."""
    own = dict(objective.params)
    if not params and not own:
        raise InputError("model.freeze leaves no weight to train. Freeze fewer of them.")
    stored = own_params.read(model.pretrained) if fresh else {}
    fitting = [name for name in stored if name in own and own[name].shape == stored[name].shape]
    if fitting:
        note("params", f"{', '.join(fitting)}: read from the model's {own_params.FILE}")
    if unused := [name for name in stored if name not in fitting]:
        note("note", f"the objective has no params that fit {', '.join(unused)} in the model's {own_params.FILE}.")
    return {**params, **own, **{name: stored[name].to(own[name]) for name in fitting}}
