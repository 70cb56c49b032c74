"""Run these with `python -m pytest -p tests.simulator.preloaded tests/simulated`."""

import functools

import pytest
import torch

import fstep
from fstep.gpu_check import models
from tests.simulator.trace import NOW


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """`load(family, **options)`, on the device."""

    @functools.cache
    def saved(family):
        return models.save(models.small(family, simulated=True), tmp_path_factory.mktemp("model"))

    return lambda family, **options: fstep.models.load(saved(family), **{"device": "cuda"} | options)


@pytest.fixture
def counting(monkeypatch):
    """After it is called, Triton's kernels are counted and not computed. Call it once they have been chosen."""

    def begin():
        monkeypatch.setattr(NOW, "counts_only", True)
        torch.ops.simulated.set_fill(0)

    yield begin
    torch.ops.simulated.set_fill(0xFF)
