"""Made-up steps on a state of a few numbers, for the cases that need no model."""

import torch

import fstep
from fstep.parallel import Mesh
from fstep.run import console
from fstep.run.config.sections import CheckpointConfig
from fstep.run.folder import RunFolder
from fstep.run.metrics import Measured
from fstep.run.saving import Saver

count = fstep.accumulate(
    lambda params, batch: fstep.Sum(-sum(param.sum() for param in params.values()), 1), donate=True
)
"""Each step adds 1 to every weight, in place."""


def counter(mesh=None, size=4):
    params = {name: torch.zeros(size) for name in "ab"}
    return fstep.init(params, fstep.optim.SGD(lr=1.0), mesh=mesh or Mesh())


def made_up(state, row=None, stop=False, **more):
    """A step that no model took. Its row's eval/ keys count as the run's own evaluation."""
    row = {"step": state.step, **(row or {})}
    measured, evaluated = Measured(row, fstep.Loss({}), {}, {}), any(key.startswith("eval/") for key in row)
    return fstep.StepInfo(state.step, row, state, None, measured, evaluated=evaluated, stop=stop, **more)


def saver(path, mesh=None, **options):
    return Saver(CheckpointConfig(**options), RunFolder(path), mesh or Mesh())


def run(path, rows, state=None, mesh=None, **options):
    """One step for each of `rows`, the last of which stops."""
    state = state or counter(mesh)
    with console.showing(), saver(path, mesh, **options) as saving:
        for number, row in enumerate(rows, 1):
            state, _ = count(state, [None])
            saving(made_up(state, row, number == len(rows)))
    return state


def kept(path):
    return sorted(entry.name.replace("step-00000", "") for entry in (path / "checkpoints").iterdir())
