"""Before the weights load: take the run's folder, read the inputs, and decide whether the run may go on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import attrs

from fstep.errors import InputError
from fstep.hf.pretrained import Pretrained
from fstep.parallel import Mesh
from fstep.run import evaluation, origin, recipe, saving, setup, streaming, tracking
from fstep.run import history as ending
from fstep.run import origin as loaded_model
from fstep.run import setup as optimizers
from fstep.run.agreement import agree, check_shared, on_first_rank
from fstep.run.config.parsing import to_config
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.folder import Record, RunFolder
from fstep.run.given import Given
from fstep.run.inputs import Inputs, read_inputs


@attrs.frozen(eq=False)
class Preflight:
    config: RunConfig
    folder: RunFolder
    mesh: Mesh
    inputs: Inputs
    source: Pretrained
    trackers: tracking.Factories
    record: Record
    """Without its config and layout, which the model settles."""
    past: Record | None
    """The folder's own, if it holds work."""
    done: int
    latest: Path | None
    """The checkpoint of step `done`."""

    @property
    def finished(self) -> bool:
        return ending.is_exported(self.config, self.inputs.steps, self.past) and self.folder.export.is_dir()


@contextmanager
def preflight(config: RunConfig, mesh: Mesh, given: Given, stop_after: int | None = None) -> Iterator[Preflight]:
    """Within it, the first rank holds the folder's lock. That rank alone logs and prunes."""
    folder = RunFolder.of(config)
    agree(mesh, {**recipe.flat(config), "--stop-after": stop_after})
    with ExitStack() as stack:
        on_first_rank(mesh, folder.check)
        on_first_rank(mesh, lambda: stack.enter_context(folder.locked()))
        check_shared(folder, mesh)
        stack.enter_context(setup.determinism(config.execution))
        yield _checked(config, folder, mesh, given)
    mesh.barrier()  # a launcher may end the first rank, which has most to do, soon after the others leave


def to_replay(config: RunConfig, mesh: Mesh, done: int, checkpoint: Path | None) -> Preflight:
    """The run as it was at `checkpoint`, if it can be trained again as it was. It takes no lock and writes nothing."""
    folder, config = RunFolder.of(config), recipe.with_defaults(config)
    past = folder.record()
    assert past is not None
    if not (changes := recipe.differences(to_config(past.config), config)):
        source = origin.open_model(config)
        inputs = read_inputs(config, source, Given())
        record = _record(config, inputs, source, Given())
        trained_on = {name: digest for name, digest in record.fingerprints.items() if name != "eval"}
        changes = recipe.changed_inputs(config, past.fingerprints, trained_on)
    if changes:
        listed = "".join(f"  {change}\n" for change in changes)
        raise InputError(f"{folder.path} cannot be replayed, because its recipe has changed:\n{listed}Undo that first.")
    _warn_of_changed_code(past, record)
    streaming.check_replay(inputs.windows, past, folder)
    return Preflight(config, folder, mesh, inputs, source, {}, record, past, done, checkpoint)


def _checked(config: RunConfig, folder: RunFolder, mesh: Mesh, given: Given) -> Preflight:
    done, latest = saving.latest(folder, mesh)
    past = folder.past()
    earlier = to_config(past.config) if past else None
    config, unstored = loaded_model.adopt(recipe.with_defaults(config), given, folder, mesh)
    if earlier:
        other = [f"model.name: was {earlier.model.name}, now {config.model.name}"] * bool(origin.branch_point(config))
        recipe.refuse(recipe.differences(earlier, config) + other, folder)
    trackers = on_first_rank(mesh, lambda: tracking.factories(config.log)) or {}
    optimizers.check(config.optimizer, mesh.device)
    source = unstored.described(config) if unstored else origin.open_model(config)
    inputs = read_inputs(config, source, given)
    config = recipe.with_length(config, inputs.steps, earlier)
    if config.eval:
        evaluation.new_tokens(config.eval, source.context_length)
    source = unstored.store(config, mesh) if unstored else origin.materialize(config, source, mesh)
    if inputs.train.chat_template:
        source.tokenizer.chat_template = inputs.train.chat_template  # the export must render as training did
    record = _record(config, inputs, source, given)
    contents = record.fingerprints | record.sources
    agree(mesh, {f"the content of {name}": digest[:12] for name, digest in contents.items()})
    if past:
        _check_resume(config, past, record, folder, done, inputs.steps)
    record = on_first_rank(mesh, lambda: streaming.checked(inputs.windows, record, past, latest, folder)) or record
    ready = Preflight(config, folder, mesh, inputs, source, trackers, record, past, done, latest)
    if past and not latest and not ready.finished:
        recipe.refuse(["its length or export, and it has no checkpoint left to go on from"], folder)
    return ready


def _record(config: RunConfig, inputs: Inputs, source: Pretrained, given: Given) -> Record:
    fingerprints = {"model": source.fingerprint(), "data": inputs.windows.fingerprint}
    fingerprints |= {name: other.fingerprint() for name, other in inputs.others.items()}
    fingerprints |= {"eval": inputs.held_out.fingerprint} if inputs.held_out else {}
    base, dtype = source.adapter or source.base, str(source.dtype or source.dtypes()[0]).removeprefix("torch.")
    return Record(
        config={},
        fingerprints=fingerprints,
        sources=recipe.sources(config, given.functions),
        layout={},
        base=base,
        dtype=dtype,
        conventions=source.conventions,
        commits={label: commit for each in (*inputs.others.values(), source) for label, commit in each.commits.items()},
    )


def _check_resume(config: RunConfig, past: Record, record: Record, folder: RunFolder, done: int, steps: int) -> None:
    shortened = [f"the run's length: it has taken {done} steps, and would now end at {steps}"] if steps < done else []
    # The held-out rows may change, unless their scores choose the best checkpoint.
    ranked = config.checkpoint.metric and "eval" in past.fingerprints
    bound = {name: digest for name, digest in record.fingerprints.items() if name != "eval" or ranked}
    recipe.refuse(recipe.changed_inputs(config, past.fingerprints, bound) or shortened, folder)
    _warn_of_changed_code(past, record)


def _warn_of_changed_code(past: Record, record: Record) -> None:
    for name, digest in record.sources.items():
        if past.sources.get(name, digest) != digest:
            note("warning", f"the code of {name} has changed since the run last ran. The new code is used.")
