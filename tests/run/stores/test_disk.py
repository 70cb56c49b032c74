"""The disk that `fstep preview` expects a run to take."""

import re

import pytest
from safetensors.torch import load_file

from fstep.cli.preview import Planner
from fstep.run import disk, origin, recipe, request
from tests.run.stores.jobs import output_of
from tests.runs import train

full = pytest.mark.full


@pytest.mark.parametrize("keys", [(), pytest.param(("lora={}",), marks=full)])
def test_preview_estimates_the_disk_that_a_run_takes(keys, config, unbroken, tmp_path, capsys):
    run = unbroken
    if keys:
        run = tmp_path / "run"
        train(config, f"output={run}", *keys)
    asked = request.from_file(str(config), [f"output={run}", *keys])
    settled = recipe.settle(asked, None).config
    source = origin.open_model(settled, asked.folder)
    parts = disk.estimate(settled, Planner(settled, source, None, 1).sizes(settled), source, asked.folder)
    one_checkpoint, export = (tensor_bytes(run / folder) for folder in ("checkpoints/step-000006", "export"))
    assert parts["3 checkpoints"] == pytest.approx(3 * one_checkpoint, rel=0.01)
    assert parts["export"] == export
    assert re.search(
        r"Estimated peak disk for .*\n  3 checkpoints ", output_of(capsys, "preview", config, f"output={run}", *keys)
    )


def tensor_bytes(folder):
    return sum(tensor.nbytes for file in folder.glob("*.safetensors") for tensor in load_file(file).values())
