"""`fstep eval`: a run's evaluation, for one of its checkpoints or for the model that a config starts from."""

import json
import tempfile
from contextlib import ExitStack

from msgspec.structs import replace

from fstep.errors import InputError
from fstep.hf.pretrained import Pretrained
from fstep.parallel import Mesh
from fstep.run import evaluation, origin, recipe, restoring, setup
from fstep.run.config.sections import CheckpointConfig, RunConfig
from fstep.run.console import note, show_answers
from fstep.run.given import Given
from fstep.run.inputs import Inputs, read_inputs
from fstep.run.saved_run import SavedRun


def evaluate(config: RunConfig, result: SavedRun | None) -> None:
    """Print the metrics as JSON. Nothing is written to the run."""
    mesh = setup.make_mesh(config.execution)
    config = recipe.with_defaults(config)
    with ExitStack() as stack:
        stack.enter_context(setup.determinism(config.execution))
        if origin.branch_point(config):  # its copy must not land in the config's output
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="fstep-eval-"))
            config = replace(config, output=mesh.all_gather_json(scratch)[0])
        _evaluate(config, result, mesh)
    mesh.close()


def _evaluate(config: RunConfig, result: SavedRun | None, mesh: Mesh) -> None:
    source = origin.open_model(config)
    inputs = _inputs(config, source, result)
    examples, source = inputs.held_out or inputs.train, origin.materialize(config, source, mesh)
    if result:
        restoring.check_base(result, source)
    if config.eval:
        evaluation.new_tokens(config.eval, source.context_length)
    judged = f"{result.folder.path} at step {result.step}" if result else f"{config.model.name}, as it is"
    note("model", judged)
    note("data", f"{len(examples):,} examples held out" if inputs.held_out else examples.summary())
    config, model, params = setup.make_model(config, source, mesh, inputs)
    objective = setup.make_objective(config, inputs, model, params, mesh)
    state = setup.state_to_evaluate(config, model, params, objective, mesh, result.checkpoint if result else None)
    del params  # unless the objective keeps them as its reference
    row = evaluation.evaluate(model, objective, state, examples)
    if config.eval:
        show_answers(evaluation.answers(model, state.params, examples, config.eval, examples.terminators))
    if mesh.rank == 0:
        print(json.dumps({"step": state.step, **row}, indent=2))


def _inputs(config: RunConfig, source: Pretrained, result: SavedRun | None) -> Inputs:
    """With `eval.path`, the training rows are not read."""
    if config.eval and config.eval.path:
        rows = replace(config.data, path=config.eval.path)
        return read_inputs(
            replace(config, data=rows, eval=None, checkpoint=CheckpointConfig()), source, Given(), "eval.path"
        )
    inputs = read_inputs(config, source, Given())
    if result and inputs.held_out and inputs.train.fingerprint != result.record.fingerprints["data"]:
        raise InputError(
            f"These are not the rows that {result.folder.path} held out: the data or eval.fraction has changed. "
            "Restore it, or give eval.path."
        )
    if not config.eval:
        note("note", "there is no [eval] section, so these are the rows of data.path. For others, give eval.path=FILE.")
    return inputs
