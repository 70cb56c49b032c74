"""A saver around a state of a few numbers, for the cases that need no model."""

import torch

import fstep
from fstep.parallel import Mesh
from fstep.run.callbacks.saving import Saver
from fstep.run.config.sections import CheckpointConfig
from fstep.run.folder import RunFolder

count = fstep.accumulate(
    lambda params, batch: fstep.Sum(-sum(param.sum() for param in params.values()), 1), donate=True
)
"""Each step adds 1 to every weight, in place."""


def counter(mesh=None, size=4):
    params = {name: torch.zeros(size) for name in "ab"}
    return fstep.init(params, fstep.optim.SGD(lr=1.0), mesh=mesh or Mesh())


def saver(path, mesh=None, **options):
    return Saver(CheckpointConfig(**options), RunFolder(path), mesh or Mesh())


def run(path, rows, state=None, mesh=None, **options):
    """One step for each of `rows`, the last of which stops."""
    state = state or counter(mesh)
    with saver(path, mesh, **options) as saving:
        for number, row in enumerate(rows, 1):
            state, _ = count(state, [None])
            saving.after_step(state, row, number == len(rows))
    return state


def kept(path):
    return sorted(entry.name.replace("step-00000", "") for entry in (path / "checkpoints").iterdir())
