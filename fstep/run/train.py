"""`fstep train`: check, resume or start, run the loop, export."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from fstep import checkpoint
from fstep.models import exporting, loading
from fstep.models.source import Source
from fstep.parallel import Mesh
from fstep.run import assembly, layout, origin, process, recipe
from fstep.run.announcement import announce
from fstep.run.config import RunConfig
from fstep.run.console import note
from fstep.run.folder import Record, RunFolder
from fstep.run.inputs import Inputs, read_inputs
from fstep.run.loop import Loop
from fstep.run.parsing import to_config
from fstep.state import TrainState


def train(config: RunConfig, folder: RunFolder, stop_after: int | None) -> int:
    """The exit status. On the first rank, which alone logs and prunes, the caller holds the folder's lock."""
    execution = config.execution
    mesh = Mesh(shard=execution.shard, tensor_parallel=execution.tensor_parallel, device=execution.device)
    recipe.agree(mesh, {**recipe.flat(config), "--stop-after": stop_after})
    done, latest = max(folder.checkpoints().items(), default=(0, None))
    recipe.agree(mesh, {"the latest checkpoint in output, which all must share": done})
    past = folder.record() if latest else None  # with no checkpoint, there is nothing to go on with
    earlier = to_config(past.config) if past else None
    config = recipe.with_defaults(config)
    if earlier and latest:
        recipe.refuse(recipe.differences(earlier, config), latest)
    inputs = read_inputs(config)
    config = recipe.with_length(config, inputs.steps, earlier)
    source = origin.materialize(config, inputs.source, mesh)
    record = _record(config, inputs, source)
    held_out = inputs.held_out.fingerprint if inputs.held_out else None
    contents = {**record.fingerprints, **record.sources, "eval": held_out}
    recipe.agree(mesh, {f"the content of {name}": digest and digest[:12] for name, digest in contents.items()})
    if past and latest:
        _check_resume(past, record, latest, done, inputs.steps)
        if past.exported == _exported(config, inputs.steps) and folder.export.is_dir():
            note("finished", f"this run already finished at step {done}. The result is in {folder.export}")
            return 0
    if stop_after is not None and stop_after <= done and stop_after < inputs.steps:
        note("stopped", f"this run is already at step {done}. Leave out --stop-after to go on.")
        return 0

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
    if mesh.rank == 0:
        folder.write_record(record)
        folder.rewind(state.step)

    with process.stop_signals() as signals:
        state = loop.run(state, lambda state: bool(mesh.most(len(signals), everyone=True)) or state.step == stop_after)
    if state.step < inputs.steps:
        signal = mesh.most(max(signals, default=0), everyone=True)
        how = "the same command" if signal else "it again without --stop-after"
        note("stopped", f"at step {state.step} of {inputs.steps}. Run {how} to go on.")
        return 128 + signal if signal else 0
    options = msgspec.structs.asdict(config.export)
    exporting.export(loop.model, state.params, folder.export, stop_tokens=sorted(inputs.train.terminators), **options)
    if mesh.rank == 0:
        folder.write_record(replace(record, exported=_exported(config, state.step)))
    note("finished", f"at step {state.step}. The result is in {folder.export}")
    return 0


def _record(config: RunConfig, inputs: Inputs, source: Source) -> Record:
    fingerprints = {"model": source.fingerprint(), "data": inputs.train.fingerprint}
    fingerprints |= {name: other.fingerprint() for name, other in inputs.others.items()}
    base = source.adapter or source.base
    return Record(config={}, fingerprints=fingerprints, sources=recipe.sources(config), layout={}, base=base)


def _exported(config: RunConfig, step: int) -> dict[str, Any]:
    return {"step": step, **msgspec.to_builtins(config.export)}


def _check_resume(past: Record, record: Record, latest: Path, done: int, steps: int) -> None:
    shortened = [f"the run's length: it has taken {done} steps, and would now end at {steps}"] if steps < done else []
    recipe.refuse(recipe.changed_inputs(past.fingerprints, record.fingerprints) or shortened, latest)
    for name, digest in record.sources.items():
        if past.sources.get(name, digest) != digest:
            note("warning", f"the file of {name} has changed since the run last ran. Its new code is used.")


def _assemble(
    config: RunConfig,
    inputs: Inputs,
    source: Source,
    folder: RunFolder,
    mesh: Mesh,
    latest: Path | None,
    earlier: RunConfig | None,
) -> tuple[Loop, TrainState]:
    """The starting params outlive this function only where the objective keeps them as its reference."""
    if config.execution.deterministic:
        process.use_deterministic_kernels()
    head, packed = config.objective.head, config.execution.packed
    model, params = loading.build(
        source, config.model, config.lora, head=head, seed=config.seed, device=mesh.device, packed=packed, mesh=mesh
    )
    execution = layout.resolve(
        config.execution,
        earlier.execution if earlier else None,
        model,
        params,
        inputs.train.longest + config.objective.room,
    )
    config = replace(config, execution=execution)
    model = assembly.executed(model, config)
    if latest:
        state = checkpoint.load(latest, device=mesh.device, mesh=mesh, like=params)
    else:
        state = assembly.first_state(config, params, mesh)
    return Loop(
        config, inputs, model, assembly.make_objective(config, inputs, model, params, mesh), folder, mesh
    ), state
