"""Before the weights load: take the run's folder, read the inputs, and decide whether the run may go on."""

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import attrs
from msgspec.structs import replace

from fstep.data.cache import reader_digest
from fstep.data.encode.template import with_date
from fstep.errors import InputError
from fstep.hf.pretrained import Pretrained
from fstep.parallel import Mesh
from fstep.run import (
    evaluation,
    history,
    origin,
    places,
    publishing,
    recipe,
    saving,
    schedule,
    setup,
    streaming,
    tracking,
)
from fstep.run.config.sections import RunConfig
from fstep.run.console import note
from fstep.run.folder import RunFolder, is_adapter
from fstep.run.inputs import Inputs, read_inputs
from fstep.run.places import Places
from fstep.run.record import READER, RUN, Record
from fstep.run.request import Request
from fstep.storage import files


class Hashes(NamedTuple):
    """What a resume is checked by, as `Record` describes them."""

    fingerprints: dict[str, str]
    origins: dict[str, str]
    sources: dict[str, str]


@attrs.frozen(eq=False)
class Preflight:
    """A run that has passed every check that needs no weights."""

    config: RunConfig
    stated: RunConfig
    written: dict[str, Any]
    """These three are as in `Recipe`."""
    places: Places
    folder: RunFolder
    mesh: Mesh
    inputs: Inputs
    source: Pretrained
    trackers: tracking.Factories
    hashes: Hashes
    past: Record | None
    """The folder's record, if it holds work."""
    done: int
    """The steps that the run has taken."""
    latest: Path | None
    """The checkpoint of step `done`."""
    held: Places = attrs.field(factory=dict)
    """The places of the models that the run has its own copies of."""

    @property
    def finished(self) -> bool:
        """Whether its export is all that it should be. An adapter's is written again once its base has moved."""
        if not (history.is_exported(self.config, self.inputs.steps, self.past) and self.folder.has_whole_export()):
            return False
        return not (self.latest and is_adapter(self.folder.export) and self._has_base_moved())

    def _has_base_moved(self) -> bool:
        assert self.past is not None
        was = Path(self.past.plan.base)
        if self.folder.held(str(was)):  # in an object store, it is named by its URL
            return not self.folder.mirror and was.parent != self.folder.path.resolve()
        return was.is_absolute() and not was.exists()


@contextmanager
def preflight(request: Request, mesh: Mesh, stop_after: int | None = None) -> Iterator[Preflight]:
    """Check a run. Within the block, the first rank holds the folder's lock. That rank alone logs and prunes."""
    folder = request.folder
    _agree(mesh, {**recipe.portable(request.config), "--stop-after": stop_after})
    with ExitStack() as stack:
        mesh.group.on_first_rank(folder.check)
        mesh.group.on_first_rank(lambda: stack.enter_context(folder.locked()))
        _check_shared(folder, mesh)
        mesh.group.on_first_rank(lambda: stack.enter_context(folder.uploading()))
        folder.refresh()
        yield _checked(request, mesh, stack)
    mesh.barrier()  # a launcher may end the first rank, which has most to do, soon after the others leave


def _checked(request: Request, mesh: Mesh, stack: ExitStack) -> Preflight:
    folder = request.folder
    done, latest = saving.latest(folder, mesh)
    past = folder.past()

    # The recipe.
    request, unstored = origin.adopt(request, mesh)
    stated, config, written, changes = recipe.settle(request, past)
    if past and origin.is_branch_point(config):
        changes.append(f"model.name: was {past.plan.config.model.name}, now {stated.model.name}")
    recipe.refuse(changes, folder)
    schedule.with_decay(config, config.train.steps or 1, written, past)  # it may refuse before the rows are read
    stack.enter_context(setup.determinism(config.execution))
    trackers = mesh.group.on_first_rank(lambda: tracking.factories(config.log)) or {}
    setup.check_optimizers(config.optimizer, mesh.device)
    publishing.check_possible(config.lora is not None, config.export)

    # The model's files, and the data.
    source = unstored.described(config) if unstored else origin.open_model(config, folder)
    dated = with_date(config.data, source.tokenizer)  # a resume has inherited the plan's date
    options = mesh.group.from_first_rank(lambda: dated.template_options)
    config = replace(config, data=replace(config.data, template_options=options))
    run_id = (past and past.origins.get(RUN)) or mesh.group.from_first_rank(lambda: uuid.uuid4().hex)
    inputs = read_inputs(config, source, request, past, run_id=run_id)
    config = schedule.with_decay(config, inputs.steps, written, past)
    if config.eval:
        evaluation.new_tokens(config.eval, source.context_length)
    source = unstored.store(config, folder, mesh) if unstored else origin.materialize(config, folder, source, mesh)
    if inputs.train.chat_template:
        source.tokenizer.chat_template = inputs.train.chat_template  # the export must render as training did

    # Whether they are those of the other ranks, and of the run so far.
    hashes = _hashes(inputs, source, request)
    contents = hashes.fingerprints | hashes.sources
    _agree(mesh, {f"the content of {name}": digest[:12] for name, digest in contents.items()})
    if past:
        # The held-out rows may change, unless their scores choose the best checkpoint.
        eval_is_bound = bool(config.checkpoint.metric) and "eval" in past.fingerprints
        recipe.refuse(_changed_inputs(places.as_written(config, request.places), past, hashes, eval_is_bound), folder)
        if inputs.steps < done and hashes.fingerprints["data"] != past.fingerprints.get("data"):
            inputs = attrs.evolve(inputs, steps=done)  # a better reading of the rows has shortened the epochs
        if inputs.steps < done:
            raise InputError(
                f"{folder.shown()} has taken {done} steps, and this config would end it at {inputs.steps}. Give the "
                "train.epochs or train.steps that it was extended to, or more. For a new run, choose another output."
            )
    hashes.sources.update(mesh.group.from_first_rank(lambda: streaming.stamp(inputs.windows, past, latest, folder)))

    ready = Preflight(
        config, stated, written, request.places, folder, mesh, inputs, source, trackers, hashes, past, done, latest
    )
    if ready.finished:
        return ready
    if past and not latest:
        recipe.refuse(["its length or export, and it has no checkpoint left to go on from"], folder)
    return _holding_models(ready)


def _holding_models(ready: Preflight) -> Preflight:
    """Give the run its own copy of each model that another run holds."""
    folder = ready.folder
    mesh = ready.mesh
    source = origin.hold(ready.source, folder, mesh, is_trained=True)
    others = {label: origin.hold(other, folder, mesh) for label, other in ready.inputs.others.items()}
    named = {other.name: others[label] for label, other in ready.config.objective.models().items()}
    lying_at = {name: each.adapter or each.base for name, each in (named | {ready.stated.model.name: source}).items()}
    held = {name: place for name, place in lying_at.items() if folder.held(place)}
    return attrs.evolve(ready, source=source, inputs=attrs.evolve(ready.inputs, others=others), held=held)


def to_replay(request: Request, mesh: Mesh, done: int, checkpoint: Path | None) -> Preflight:
    """Check that a run can be trained again from `checkpoint` as it was. It takes no lock and writes nothing."""
    folder = request.folder
    past = folder.record
    assert past is not None
    stated, config, written, changes = recipe.settle(request, past)
    config = replace(config, optimizer=replace(config.optimizer, decay_steps=past.plan.config.optimizer.decay_steps))
    config = replace(config, objective=config.objective.without_engine())
    if not changes:
        source = origin.open_model(config, folder)
        inputs = read_inputs(config, source, request, past)
        hashes = _hashes(inputs, source, request)
        changes = _changed_inputs(places.as_written(config, request.places), past, hashes, eval_is_bound=False)
    if changes:
        listed = "".join(f"  {change}\n" for change in changes)
        raise InputError(
            f"{folder.shown()} cannot be replayed, because its recipe has changed:\n{listed}Undo that first."
        )
    streaming.check_replay(inputs.windows, past, folder)
    return Preflight(
        config, stated, written, request.places, folder, mesh, inputs, source, {}, hashes, past, done, checkpoint
    )


def _hashes(inputs: Inputs, source: Pretrained, request: Request) -> Hashes:
    fingerprints = {"model": source.fingerprint(), "data": inputs.windows.fingerprint}
    fingerprints |= {name: other.fingerprint() for name, other in inputs.others.items()}
    origins = {READER: reader_digest(), "data": inputs.train.origin_digest}
    if inputs.run_id:
        origins[RUN] = inputs.run_id
    if inputs.held_out:
        fingerprints["eval"] = inputs.held_out.fingerprint
        origins["eval"] = inputs.held_out.origin_digest
    return Hashes(fingerprints, origins, recipe.sources(request))


def _changed_inputs(config: RunConfig, past: Record, hashes: Hashes, eval_is_bound: bool) -> list[str]:
    """List the changes of the models and the data that a run may not go on with, and warn of the others."""
    bound = {name: digest for name, digest in hashes.fingerprints.items() if name != "eval" or eval_is_bound}
    reread = [
        name
        for name in ("data", "eval")
        if name in bound and bound[name] != past.fingerprints.get(name)
        if past.is_read_differently(name, hashes.origins, config)
    ]
    must_match = {name: digest for name, digest in bound.items() if name not in reread}
    if changes := recipe.changed_inputs(config, past.fingerprints, must_match):
        return changes
    if reread:
        note(
            "warning",
            "the examples are not quite those that the run began with, since this fstep reads some rows better. The "
            "run goes on with them, and fstep preview shows them.",
        )
    if reread and config.eval and config.eval.fraction and not past.plan.held_out:
        note("warning", "if their number has changed, so has what is held out, which may then have been trained on.")
    recipe.warn_of_new_code(past, hashes.sources)
    return []


def _check_shared(folder: RunFolder, mesh: Mesh) -> None:
    """Refuse a folder that some rank does not see. Otherwise the first save would be the first to find out."""
    if mesh.size == 1:
        return

    def leave_token() -> str:
        name = f".{uuid.uuid4().hex}"
        with files.writing(folder.path):
            (folder.path / name).touch()
        return name

    token = folder.path / mesh.group.from_first_rank(leave_token)
    seen = mesh.all_gather_json(token.exists())
    mesh.group.on_first_rank(token.unlink)
    if not all(seen):
        advice = "Set FSTEP_CACHE to a shared folder." if folder.mirror else "Use a shared folder."
        raise InputError(f"output: rank {seen.index(False)} does not see the first rank's {folder.path}. {advice}")


def _agree(mesh: Mesh, facts: dict[str, Any]) -> None:
    """Refuse to start if any rank has other facts than the first."""
    first, *others = mesh.all_gather_json(facts)
    for rank, theirs in enumerate(others, 1):
        if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            raise InputError(
                f"Ranks 0 and {rank} differ in {keys[0]}: {json.dumps(first.get(keys[0]))} and "
                f"{json.dumps(theirs.get(keys[0]))}. Give every host the same command, config and files."
            )
