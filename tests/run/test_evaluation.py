"""The baseline, each set's figures, a failed evaluation, and early stopping."""

import json

import pytest
from safetensors.torch import load_file

from fstep.run.config.parsing import to_config
from fstep.run.folder import RunFolder
from fstep.run.history import Patience
from tests.families import plain_model, plain_sft_loss
from tests.run.test_train import encode
from tests.runs import assert_same_run, exported, fstep, history, make_config, make_rows, train, write_rows
from tests.saves import kept

OWN = """
import os, fstep

def sft(model):
    sound = fstep.objectives.sft(model)

    def loss_fn(params, batch, context):
        if context.key is None and os.environ.get("FAIL") == str(context.step):
            raise KeyError("a fault of the user's")
        return sound(params, batch, context)

    return loss_fn

def scripted(model):
    sound = fstep.objectives.sft(model)

    def loss_fn(params, batch, context):
        score = fstep.Sum([0, 5, 4, 4.5, 3.95, 6, 3, 7, 7, 7][context.step], 1)
        return fstep.Loss(sound(params, batch, context).terms, {"score": score})

    return loss_fn
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    (folder / "own.py").write_text(OWN)
    make_config(folder)
    for name, count in (("few", 2), ("many", 5)):
        write_rows(folder / f"{name}.jsonl", make_rows(count=count, seed=count))
    return folder


def test_the_baseline_and_each_set_have_the_plain_models_loss_and_training_is_unchanged(folder, tmp_path):
    arguments = folder / "config.json", f"eval.path=[{folder}/few.jsonl,{folder}/many.jsonl]"
    train(*arguments, f"output={tmp_path / 'without'}")
    train(*arguments, f"output={tmp_path / 'run'}", "eval.at_start=true", "--stop-after=1")
    train(*arguments, f"output={tmp_path / 'run'}", "eval.at_start=true")
    baseline, *rows = history(tmp_path / "run")
    assert rows == history(tmp_path / "without")
    assert baseline["step"] == 0
    few, many = ([encode(row) for row in make_rows(count=count, seed=count)] for count in (2, 5))
    for row, path in ((baseline, folder / "model"), (rows[-1], tmp_path / "run/export")):
        for key, examples in (("loss", few + many), ("few/loss", few), ("many/loss", many)):
            assert row[f"eval/{key}"] == pytest.approx(plain_sft_loss(plain_model(path), examples).item(), rel=1e-5)
    assert fstep("plot", tmp_path / "run", "--x=epoch", "-o", tmp_path / "plot.png") == 0


@pytest.mark.parametrize("step", [0, 2, 3])
def test_a_failed_evaluation_costs_no_step_and_is_made_after_the_resume(step, folder, tmp_path, monkeypatch):
    keys = f"eval.path={folder}/few.jsonl", "eval.every=2", "eval.at_start=true", "checkpoint.lowest=eval/loss"
    arguments = folder / "config.json", f"objective.kind={folder}/own.py:sft", *keys, "eval.samples=1"
    run, unbroken = tmp_path / "run", folder / "unbroken"
    train(*arguments, f"output={unbroken}")
    with monkeypatch.context() as patch, pytest.raises(KeyError, match="fault of the user"):
        patch.setenv("FAIL", str(step))
        fstep("train", *arguments, f"output={run}")
    assert max(RunFolder(run).checkpoints(), default=0) == step
    train(*arguments, f"output={run}")
    assert_same_run(run, unbroken)
    assert RunFolder(run).evaluations() == RunFolder(unbroken).evaluations()
    assert (run / "samples.jsonl").read_text() == (unbroken / "samples.jsonl").read_text()


def test_early_stopping_keeps_its_patience_across_a_resume_and_exports_the_best(folder, tmp_path, capsys):
    keys = f"eval.path={folder}/few.jsonl", "eval.every=1", "eval.at_start=true", "checkpoint.lowest=eval/score"
    arguments = folder / "config.json", f"objective.kind={folder}/own.py:scripted", *keys, f"output={tmp_path}"
    arguments += "train.steps=9", "eval.min_delta=0.1", "checkpoint.keep=1"
    train(*arguments, "eval.patience=3", "--stop-after=3")
    train(*arguments, "eval.patience=3")
    assert "at step 5, after 3 evaluation(s) with no gain in eval/score" in capsys.readouterr().err
    assert kept(tmp_path) == ["4", "5"]
    best = load_file(tmp_path / "checkpoints/step-000004/tensors-0.safetensors")
    assert all(weight.equal(best[f"params/{name}"]) for name, weight in exported(tmp_path).items())
    assert "step 4 of" in (tmp_path / "export/README.md").read_text()
    train(*arguments, "eval.patience=3")
    assert "already finished at step 5" in capsys.readouterr().err
    train(*arguments, "eval.patience=4")
    assert (history(tmp_path)[-1]["step"], RunFolder(tmp_path).record.exported["step"]) == (9, 6)


def test_a_metric_that_should_rise_and_an_undefined_one(folder):
    settings = json.loads((folder / "config.json").read_text())
    settings |= {"eval": {"fraction": 0.2, "every": 1, "patience": 2}, "checkpoint": {"highest": "eval/x"}}
    rows = [{"step": step, "eval/x": x} for step, x in enumerate([9, 1, 2, None, 2])]
    assert [Patience(to_config(settings), rows[:end]).exhausted for end in (3, 4, 5)] == [False, False, True]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["eval.patience=2"], "Set eval.every"),
        (["eval.patience=2", "eval.every=1"], "Set checkpoint.lowest"),
        (["eval.min_delta=0.1"], "Set eval.patience"),
    ],
)
def test_early_stopping_that_could_do_nothing_is_refused(keys, message, folder, capsys):
    assert fstep("train", folder / "config.json", "eval.fraction=0.2", *keys) == 2
    assert message in capsys.readouterr().err
