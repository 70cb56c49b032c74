"""`fstep train`: check, resume or start, run the loop, export."""

from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from fstep import checkpoint
from fstep.errors import InputError
from fstep.models import exporting, loading, vocabulary
from fstep.models.model import Model
from fstep.models.source import Source
from fstep.run import assembly, layout, origin, process, recipe
from fstep.run.config import RunConfig
from fstep.run.console import note
from fstep.run.folder import Record, RunFolder
from fstep.run.inputs import Inputs, read_inputs
from fstep.run.loop import Loop
from fstep.run.parsing import to_config
from fstep.state import Params, TrainState


def train(config: RunConfig, folder: RunFolder, stop_after: int | None) -> int:
    """The exit status. The caller holds the folder's lock."""
    done, latest = max(folder.checkpoints().items(), default=(0, None))
    past = folder.record() if latest else None  # with no checkpoint, there is nothing to go on with
    earlier = to_config(past.config) if past else None
    config = recipe.with_defaults(config)
    if earlier and latest:
        recipe.refuse(recipe.differences(earlier, config), latest)
    device = loading.find_device(config.execution.device)
    inputs = read_inputs(config)
    config = recipe.with_length(config, inputs.steps, earlier)
    source = origin.materialize(config, inputs.source, device)
    record = _record(config, inputs, source)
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
    same_device = past is not None and past.layout["device"] == device.type
    loop, state = _assemble(config, inputs, source, folder, device, latest, earlier if same_device else None)
    record = replace(
        record, config=msgspec.to_builtins(loop.config), layout=layout.describe(loop.config.execution, device)
    )
    _announce(loop, state, past, record)
    folder.write_record(record)
    folder.rewind_metrics(state.step)

    with process.stop_signals() as signals:
        state = loop.run(state, lambda state: bool(signals) or state.step == stop_after)
    if state.step < inputs.steps:
        how = "the same command" if signals else "it again without --stop-after"
        note("stopped", f"at step {state.step} of {inputs.steps}. Run {how} to go on.")
        return 128 + signals[0] if signals else 0
    options = msgspec.structs.asdict(config.export)
    exporting.export(loop.model, state.params, folder.export, stop_tokens=sorted(inputs.train.terminators), **options)
    folder.write_record(replace(record, exported=_exported(config, state.step)))
    note("finished", f"at step {state.step}. The result is in {folder.export}")
    return 0


def _record(config: RunConfig, inputs: Inputs, source: Source) -> Record:
    fingerprints = {"model": source.fingerprint(), "data": inputs.train.fingerprint}
    if inputs.teacher:
        fingerprints["teacher"] = inputs.teacher.fingerprint()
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
    device: torch.device,
    latest: Path | None,
    earlier: RunConfig | None,
) -> tuple[Loop, TrainState]:
    """The starting params outlive this function only where the objective keeps them as its reference."""
    if config.execution.deterministic:
        process.use_deterministic_kernels()
    reward, packed = config.objective.reward_head, config.execution.packed
    model, params = loading.build(
        source, config.model, config.lora, reward=reward, seed=config.seed, device=device, packed=packed
    )
    execution = layout.resolve(config.execution, earlier.execution if earlier else None, model, params, inputs.train.longest)
    config = replace(config, execution=execution)
    model = loading.with_execution(model, execution.precision, bool(execution.recompute))
    state = checkpoint.load(latest, device=device) if latest else assembly.first_state(config, params)
    if state.params.keys() != params.keys():
        raise InputError(
            f"{latest} and the model disagree on the weight {min(state.params.keys() ^ params.keys())}. "
            "Resume with the versions of transformers and peft that the run began with."
        )
    return Loop(config, inputs, model, assembly.make_objective(config, inputs, model, params), folder), state


def _announce(loop: Loop, state: TrainState, past: Record | None, record: Record) -> None:
    config, model, steps, now = loop.config, loop.model, loop.inputs.steps, record.layout
    note("model", f"{config.model.name}: {_sizes(model, state.params)}")
    note("path", model.path)
    recompute = ", recomputing layers" if now["recompute"] else ""
    note(
        "layout",
        f"{now['device']}, {now['precision']}, up to {now['microbatch_tokens']:,} tokens a microbatch{recompute}",
    )
    resumed = f", resumed from step {state.step}" if past else ""
    note("run", f"{config.objective.kind}, {steps:,} steps of {config.train.batch_size} examples{resumed}")
    if past and (moved := [f"{k} {past.layout.get(k)} -> {v}" for k, v in now.items() if past.layout.get(k) != v]):
        note("note", f"the layout has changed ({', '.join(moved)}), so the result will be equal to rounding.")
    if (decay := config.optimizer.decay_steps) and steps > decay and not config.optimizer.final_lr_ratio:
        note(
            "warning",
            f"the rate has decayed to 0 after step {decay}, so later steps change nothing. To train further, start a "
            f"new output with model.name={loop.folder.path}",
        )
    for token in vocabulary.stuck_tokens(model, state.params, loop.inputs.train.terminators):
        text = model.tokenizer.convert_ids_to_tokens(token)
        note(
            "warning",
            f"the terminator {text} looks untrained and its row is frozen, so the result may never stop generating. "
            f"To train that row beside an adapter, set model.add_tokens = [{text!r}].",
        )


def _sizes(model: Model, params: Params) -> str:
    trained = sum(param.numel() for param in params.values())
    frozen = sum(weight.shape.numel() for weight in model._frozen.values())
    return f"{trained:,} of {trained + frozen:,} parameters train"
