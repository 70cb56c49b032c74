"""`fstep train`: check, resume or start, run the loop, export."""

import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from fstep.cli import process
from fstep.core.state import Params, TrainState
from fstep.models.loading.pretrained import Pretrained
from fstep.models.model import Model
from fstep.parallel import Mesh
from fstep.run import evaluation, layout, origin, recipe, setup
from fstep.run.callbacks import saving
from fstep.run.callbacks.stopping import Stop
from fstep.run.config.parsing import to_config
from fstep.run.config.sections import RunConfig
from fstep.run.folder import Record, RunFolder
from fstep.run.inputs import Inputs, read_inputs
from fstep.run.loop import Loop
from fstep.run.memory import Retry
from fstep.run.reports import tracking
from fstep.run.reports.announcement import announce, conclude
from fstep.run.reports.console import note
from fstep.run.results import prompting, publishing
from fstep.storage import atomic, checkpoint
from fstep.validation.errors import InputError

T = TypeVar("T")


def train(config: RunConfig, folder: RunFolder, stop_after: int | None) -> int:
    """The exit status. On the first rank, which alone logs and prunes, the caller holds the folder's lock."""
    execution = config.execution
    mesh = Mesh(shard=execution.shard, tensor_parallel=execution.tensor_parallel, device=execution.device)
    status = _train(config, folder, stop_after, mesh)
    mesh.barrier()  # a launcher may end the first rank, which has most to do, soon after the others leave
    mesh.close()
    return status


def _train(config: RunConfig, folder: RunFolder, stop_after: int | None, mesh: Mesh) -> int:
    recipe.agree(mesh, {**recipe.flat(config), "--stop-after": stop_after})
    stop = Stop(config.train, mesh, stop_after)
    _check_shared(folder, mesh)
    done, latest = saving.latest(folder, mesh)
    past = folder.past()
    earlier = to_config(past.config) if past else None
    config = recipe.with_defaults(config)
    if earlier:
        other = (
            [f"model.name: was {earlier.model.name}, now {config.model.name}"] if origin.branch_point(config) else []
        )
        recipe.refuse(recipe.differences(earlier, config) + other, folder)
    made_by = _on_first_rank(mesh, lambda: tracking.factories(config.log)) or {}
    inputs = read_inputs(config)
    config = recipe.with_length(config, inputs.steps, earlier)
    source = origin.materialize(config, inputs.source, mesh)
    if inputs.train.chat_template:
        source.tokenizer.chat_template = inputs.train.chat_template  # the export must render as training did
    record = _record(config, inputs, source)
    contents = record.fingerprints | record.sources
    recipe.agree(mesh, {f"the content of {name}": digest[:12] for name, digest in contents.items()})
    if past:
        _check_resume(config, past, record, folder, done, inputs.steps)
        if past.exported == _exported(config, inputs.steps) and folder.export.is_dir():
            conclude(config, folder, f"this run already finished at step {inputs.steps}")
            return 0
        recipe.refuse([] if latest else ["its length or export, and it has no checkpoint left to go on from"], folder)
    if stop_after is not None and stop_after <= done and stop_after < inputs.steps:
        note("stopped", f"this run is already at step {done}. Leave out --stop-after to go on.")
        return 0

    if config.eval:
        evaluation.new_tokens(config.eval, source.context_length)
    note("data", inputs.train.summary())
    if config.eval and inputs.held_out:
        note("eval", inputs.held_out.summary() if config.eval.path else f"{len(inputs.held_out):,} examples held out")
    similar = past is not None and all(
        past.layout.get(k) == v for k, v in layout.machine(config.execution, mesh).items()
    )
    loop, state = _assemble(config, inputs, source, folder, mesh, latest, earlier if similar else None)
    record = replace(
        record, config=msgspec.to_builtins(loop.config), layout=layout.describe(loop.config.execution, mesh)
    )
    announce(loop, state, past, record)
    with atomic.writing(folder.path, mesh.all_gather_json):
        if mesh.rank == 0:
            folder.write_record(record)
            prompting.write(prompting.of(inputs.train, source.tokenizer, config.data.template_options), folder)
            folder.rewind(state.step)
    trackers = _on_first_rank(mesh, lambda: tracking.start(made_by, folder, state.step)) or []

    with stop:
        state = loop.run(state, stop, trackers)
    if (status := stop.report(state.step, inputs.steps)) is not None:
        return status
    publishing.publish(loop.model, state.params, folder, state.step, folder.export, config.export)
    if mesh.rank == 0:
        folder.write_record(replace(folder.record() or record, exported=_exported(config, state.step)))
    conclude(config, folder, f"at step {state.step}")
    return 0


def _on_first_rank(mesh: Mesh, work: Callable[[], T]) -> T | None:
    """If its input is bad, every rank stops."""
    done = problem = None
    try:
        done = work() if mesh.rank == 0 else None
    except InputError as error:
        problem = str(error)
    if problem := mesh.all_gather_json(problem)[0]:
        raise InputError(problem)
    return done


def _check_shared(folder: RunFolder, mesh: Mesh) -> None:
    """Otherwise the first save would be the first to find out."""
    if mesh.size > 1:
        token = folder.path / f".{mesh.all_gather_json(uuid.uuid4().hex)[0]}"
        with atomic.writing(folder.path, mesh.all_gather_json):
            if mesh.rank == 0:
                token.touch()
        seen = mesh.all_gather_json(token.exists())
        if mesh.rank == 0:
            token.unlink()
        if not all(seen):
            raise InputError(
                f"output: rank {seen.index(False)} does not see the first rank's {folder.path}. Use a shared folder."
            )


def _record(config: RunConfig, inputs: Inputs, source: Pretrained) -> Record:
    fingerprints = {"model": source.fingerprint(), "data": inputs.train.fingerprint}
    fingerprints |= {name: other.fingerprint() for name, other in inputs.others.items()}
    fingerprints |= {"eval": inputs.held_out.fingerprint} if inputs.held_out else {}
    base, dtype = source.adapter or source.base, str(source.dtype or source.dtypes()[0]).removeprefix("torch.")
    return Record(
        config={}, fingerprints=fingerprints, sources=recipe.sources(config), layout={}, base=base, dtype=dtype
    )


def _exported(config: RunConfig, step: int) -> dict[str, Any]:
    return {"step": step, **msgspec.to_builtins(config.export)}


def _check_resume(config: RunConfig, past: Record, record: Record, folder: RunFolder, done: int, steps: int) -> None:
    shortened = [f"the run's length: it has taken {done} steps, and would now end at {steps}"] if steps < done else []
    # The held-out rows may change, unless their scores choose the best checkpoint.
    ranked = (config.checkpoint.lowest or config.checkpoint.highest) and "eval" in past.fingerprints
    bound = {name: digest for name, digest in record.fingerprints.items() if name != "eval" or ranked}
    recipe.refuse(recipe.changed_inputs(past.fingerprints, bound) or shortened, folder)
    for name, digest in record.sources.items():
        if past.sources.get(name, digest) != digest:
            note("warning", f"the file of {name} has changed since the run last ran. Its new code is used.")


def _assemble(
    config: RunConfig,
    inputs: Inputs,
    source: Pretrained,
    folder: RunFolder,
    mesh: Mesh,
    latest: Path | None,
    earlier: RunConfig | None,
) -> tuple[Loop, TrainState]:
    """The starting params outlive this function only where the objective keeps them as its reference."""
    may_recompute = config.execution.recompute == "auto"
    config, model, params = load_model(config, inputs, source, mesh, earlier)
    if latest:
        state = checkpoint.load(latest, device=mesh.device, mesh=mesh, like=params, check=False)  # checked in choosing
    else:
        state = setup.first_state(config, params, mesh)
    objective = setup.make_objective(config, inputs, model, params, mesh)
    retry = Retry(model._execution, mesh, may_recompute, folder)
    return Loop(config, inputs, model, objective, folder, mesh, retry), state


def load_model(
    config: RunConfig, inputs: Inputs, source: Pretrained, mesh: Mesh, earlier: RunConfig | None
) -> tuple[RunConfig, Model, Params]:
    """The config with its `[execution]` resolved, the model that runs so, and the starting params."""
    if config.execution.deterministic:
        process.use_deterministic_kernels()
    model, params, execution = setup.make_model(
        config, source, mesh, inputs.train.longest + config.objective.room, earlier.execution if earlier else None
    )
    return replace(config, execution=execution), model, params
