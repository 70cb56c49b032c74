"""`fstep eval`: a run's evaluation, for one of its checkpoints or for the model that a config starts from."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import attrs
from msgspec.structs import replace

from fstep.data.cache import reader_digest
from fstep.errors import InputError
from fstep.hf.pretrained import Pretrained
from fstep.parallel import Mesh
from fstep.run import evaluation, origin, places, recipe, restoring, setup
from fstep.run.config.parsing import eval_data
from fstep.run.config.sections import CheckpointConfig, RunConfig
from fstep.run.console import note, show_answers
from fstep.run.folder import RunFolder, SavedRun
from fstep.run.inputs import Inputs, read_exam, read_inputs
from fstep.run.record import READER
from fstep.run.request import Request


def evaluate(request: Request, saved: SavedRun | None) -> None:
    """Evaluate, and print the metrics as JSON. Nothing is written to the run."""
    config = recipe.settle(request, saved.record if saved else None).config
    config = replace(config, objective=config.objective.for_evaluation())
    mesh = setup.make_mesh(config.execution)
    with mesh.process_settings, setup.determinism(config.execution), ExitStack() as stack:
        if origin.is_branch_point(config):  # its copy must not land in the config's output
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="fstep-eval-"))
            request = attrs.evolve(request, folder=RunFolder(Path(mesh.group.from_first_rank(lambda: scratch))))
        _evaluate(config, request, saved, mesh)
    mesh.close()


def _evaluate(config: RunConfig, request: Request, saved: SavedRun | None, mesh: Mesh) -> None:
    source = origin.open_model(config, request.folder)
    inputs = _inputs(config, source, request, saved)
    examples = inputs.held_out or inputs.train
    source = origin.materialize(config, request.folder, source, mesh)
    if saved and not saved.is_export:
        restoring.check_base(saved, source)
    if saved:
        used = request.config.objective.for_evaluation().functions()
        recipe.warn_of_new_code(saved.record, recipe.sources(request, used))
    if config.eval:
        evaluation.new_tokens(config.eval, source.context_length)  # it refuses a limit that leaves no room
    note("model", saved.describe() if saved else f"{request.config.model.name}, as it is")
    note("data", f"{len(examples):,} examples held out" if inputs.held_out else examples.summary())
    plan, model, params = setup.make_model(config, source, mesh, inputs)
    config = plan.config
    if saved:
        restoring.say_corrections(saved.record, model)
    objective = setup.make_objective(config, inputs, model, params, mesh)
    state = setup.state_to_evaluate(config, model, params, objective, mesh, saved.checkpoint if saved else None)
    del params  # unless the objective keeps them as its reference
    row = evaluation.evaluate(model, objective, state, examples)
    if inputs.exam:
        row |= inputs.exam.scores(model, objective, state)
    if config.eval:
        show_answers(evaluation.answers(model, state.params, examples, config.eval, examples.terminators))
    if mesh.rank == 0:
        print(json.dumps({"step": saved.step if saved else 0, **row}, indent=2))


def _inputs(config: RunConfig, source: Pretrained, request: Request, saved: SavedRun | None) -> Inputs:
    """Read the rows to evaluate. With `eval.path`, the training rows are not read."""
    if rows := eval_data(config):
        only_eval = replace(config, data=rows, eval=None, checkpoint=CheckpointConfig())
        inputs = read_inputs(only_eval, source, request, key="eval.path")
        return attrs.evolve(inputs, exam=read_exam(config, source, request, inputs.train))
    past = saved.record if saved else None
    inputs = read_inputs(config, source, request, past)
    if past and inputs.held_out and inputs.train.fingerprint != past.fingerprints["data"]:
        origins = {READER: reader_digest(), "data": inputs.train.origin_digest}
        written = places.as_written(config, request.places)
        if not (past.plan.splits_as(config) and past.is_read_differently("data", origins, written)):
            cause = "the data or eval.fraction has changed. Restore it, or give eval.path."
            raise InputError(f"These are not the rows that {request.folder.shown()} held out: {cause}")
        note("warning", "this fstep reads some rows better than the one that trained on them, so figures may differ.")
    if not config.eval:
        note("note", "there is no [eval] section, so these are the rows of data.path. For others, give eval.path=FILE.")
    return inputs
