"""What a type checker knows of the public functions."""

import inspect
import subprocess
import sys
import typing

import pytest

import fstep
from fstep.data.config import DataConfig
from fstep.hf.config import ModelConfig
from fstep.objectives import config
from tests.runs import ROOT

PROGRAM = """
import torch, fstep
def loss_fn(params: fstep.Params, batch: torch.Tensor) -> fstep.Sum:
    return fstep.Sum(batch.sum(), 1)
def use(state: fstep.TrainState, model: fstep.models.Model) -> None:
    fstep.accumulate(loss_fn)(state, [torch.ones(1)])
    fstep.accumulate(loss_fn)(state, ["text"])  # wrong
    fstep.accumulate(fstep.objectives.sft(model))(state, model.microbatches([]))
    fstep.accumulate(fstep.objectives.sft(model))(state, [torch.ones(1)])  # wrong
    state.params["w"] = state.params["v"]  # wrong
    fstep.objectives.dpo(model, state.params, beta=0.2, loss="ipo")
    fstep.objectives.dpo(model, state.params, betta=0.2)  # wrong
    fstep.objectives.dpo(model, state.params, loss="ipoo")  # wrong
    fstep.objectives.grpo(model, [], top_k=3, group_size=4)
    fstep.objectives.grpo(model, [], group_size="4")  # wrong
    fstep.data.load([], model.tokenizer, max_length=9)
    fstep.data.load([], model.tokenizer, max_lenght=9)  # wrong
    fstep.models.load("name", add_tokens=["<a>"])
    fstep.models.load("name", quantise="nf4")  # wrong
    fstep.train({}, callbacks=[lambda info: fstep.Control(stop=info.step > 2)]).state.step
    fstep.train({}, callbacks=[lambda info: info.step > 2])  # wrong
"""


def test_a_type_checker_finds_the_wrong_lines_and_no_others(tmp_path):
    (tmp_path / "user.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "user.py"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in printed.splitlines() if ": error:" in line}
    assert found == {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# wrong" in line}, printed


@pytest.mark.parametrize(
    ("function", "section", "elsewhere"),
    [
        *((f"objectives.{kind}", each, {"kind"}) for kind, each in config.BUILT_IN.items()),
        ("data.load", DataConfig, {"path", "stream", "shuffle_buffer"}),
        ("models.load", ModelConfig, set()),
    ],
)
def test_a_function_takes_each_key_of_its_section_and_no_other_option(function, section, elsewhere):
    module, name = function.split(".")
    named = dict(inspect.signature(getattr(getattr(fstep, module), name)).parameters)
    options = named.pop("options", None)
    keywords = set(typing.get_args(options.annotation)[0].__annotations__ if options else ())
    assert keywords == set(section.__struct_fields__) - set(named) - elsewhere
