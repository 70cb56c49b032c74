import json
import os
import shutil
import signal
import time

import pytest
import torch

from fstep import load
from tests.families import DROPOUT, assert_same_tensors, save_model
from tests.runs import (
    ROOT,
    assert_same_run,
    exported,
    fstep,
    history,
    make_config,
    make_rows,
    train,
    train_in_new_process,
    write_rows,
)

RECIPE = ("train.epochs=3", "optimizer.warmup_steps=2", "optimizer.weight_decay=0.1", "execution.microbatch_tokens=30")


@pytest.mark.parametrize(
    ("launch", "stops"),
    [
        (train, range(1, 9)),
        pytest.param(train_in_new_process, range(1, 9), marks=pytest.mark.full),
    ],
)
def test_a_shuffled_adamw_run_with_dropout_resumes_bit_for_bit(launch, stops, tmp_path):
    config = make_config(tmp_path, "gpt2", **DROPOUT)
    train(config, *RECIPE)
    for stop in stops:
        output = tmp_path / f"stopped-{stop}"
        train(config, "--stop-after", stop, *RECIPE, f"output={output}")
        assert len(history(output)) == stop
        assert not (output / "export").exists()
        launch(config, *RECIPE, f"output={output}")
        assert_same_run(output, tmp_path / "run")
    train(config, *RECIPE, "model.dropout=false", f"output={tmp_path / 'off'}", "--stop-after", 1)
    assert history(tmp_path / "off")[0]["loss"] != history(tmp_path / "run")[0]["loss"]


def test_a_resume_at_the_end_of_a_shortened_epoch_starts_the_next(tmp_path):
    arguments = make_config(tmp_path), "train.epochs=3", "train.max_steps_per_epoch=2", "eval.fraction=0.1"
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 2)
    assert load(tmp_path / "run/checkpoints/step-000002").cursor == (1, 0)
    train(*arguments)
    assert [row["examples"] for row in history(tmp_path / "run")] == [4] * 6
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_evaluation_leaves_training_unchanged(tmp_path):
    config = make_config(tmp_path, "gpt2", **DROPOUT)
    train(config, f"output={tmp_path / 'quiet'}")
    train(config, f"eval.path={tmp_path / 'rows.jsonl'}", "eval.every=1")
    assert_same_tensors(exported(tmp_path / "run"), exported(tmp_path / "quiet"), tolerance=0)


def test_after_a_crash_each_step_is_logged_once(tmp_path):
    config, run = make_config(tmp_path), tmp_path / "run"
    train(config, *RECIPE, f"output={tmp_path / 'unbroken'}")
    train(config, *RECIPE, "checkpoint.every=3", "--stop-after", 5)
    (run / "checkpoints/step-000005").rename(run / "checkpoints/.step-000005.partial")
    with (run / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 6, "lo')
    train(config, *RECIPE)
    assert_same_run(run, tmp_path / "unbroken")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000006", "step-000009"]


def test_ctrl_c_saves_and_a_second_run_is_kept_out(tmp_path, capsys, forks):
    config = make_config(tmp_path)
    first = forks.Python(ROOT / "scripts/train.py", config, "train.steps=100000")
    while first.process.is_alive() and "step 2/" not in first.output("stderr"):
        time.sleep(0.05)
    status = fstep("train", config)
    os.kill(first.process.pid, signal.SIGINT)
    done = first.wait()
    assert (status, done.returncode, "Traceback" in done.stderr) == (2, 130, False)
    assert "another run is using" in capsys.readouterr().err
    assert load(max((tmp_path / "run/checkpoints").iterdir())).step == len(history(tmp_path / "run"))


def test_the_layout_may_change_and_automatic_values_are_kept(tmp_path, capsys):
    arguments = make_config(tmp_path), "optimizer.kind=sgd"
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 1)
    (tmp_path / "rows.jsonl").rename(tmp_path / "moved.jsonl")
    moved = f"data.path={tmp_path / 'moved.jsonl'}"
    train(*arguments, moved, "execution.microbatch_tokens=9", "execution.recompute=true", "--stop-after", 2)
    assert "microbatch_tokens 2048 -> 9" in capsys.readouterr().err
    train(*arguments, moved, "checkpoint.keep=1", "execution.packed=false")
    execution = json.loads((tmp_path / "run/config.json").read_text())["execution"]
    assert (execution["microbatch_tokens"], execution["recompute"]) == (9, True)
    assert_same_tensors(exported(tmp_path / "run"), exported(tmp_path / "unbroken"))


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("optimizer.lr=0.5", "optimizer.lr: was 0.01, now 0.5"),
        ("seed=1", "seed: was 0, now 1"),
        ("train.batch_size=2", "train.batch_size"),
        ("lora={}", "lora: was null, now true"),
        ("train.steps=1", "has taken 2 steps"),
        (lambda folder: write_rows(folder / "rows.jsonl", make_rows()[::-1]), "data.path: the examples have changed"),
        (lambda folder: save_model(folder / "model", seed=5), "model.name: the model's weights"),
    ],
)
def test_a_changed_recipe_is_refused_by_name_and_nothing_is_touched(change, named, tmp_path, capsys):
    config = make_config(tmp_path)
    train(config, "--stop-after", 2)
    before = files(tmp_path / "run")
    if callable(change):
        change(tmp_path)
    assert fstep("train", config, *([] if callable(change) else [change])) == 2
    error = capsys.readouterr().err
    assert named in error
    assert "to start afresh" in error or "choose another output" in error
    assert files(tmp_path / "run") == before


@pytest.mark.parametrize("adapter", [(), ("lora.rank=2",)])
def test_the_printed_way_to_branch_starts_from_the_checkpoints_weights(adapter, tmp_path, capsys):
    arguments = make_config(tmp_path, rows=make_rows(count=4)), "train.steps=3", *adapter
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 2)
    fstep("train", *arguments, "optimizer.lr=0.02")
    advice = capsys.readouterr().err.rpartition("weights: ")[2].split()
    train(*arguments, "optimizer.lr=0.02", *advice, "--stop-after", 1)
    train(*arguments, "optimizer.lr=0.02", *advice)
    assert history(tmp_path / "run-2")[0]["loss"] == pytest.approx(history(tmp_path / "unbroken")[2]["loss"], rel=1e-5)


@pytest.mark.parametrize("schedule", ["optimizer.schedule=constant", "optimizer.decay_steps=6"])
def test_a_finished_run_changes_nothing_until_it_is_given_more_steps(schedule, tmp_path, capsys):
    config = make_config(tmp_path)
    train(config, schedule, "train.epochs=2", f"output={tmp_path / 'unbroken'}")
    train(config, schedule)
    before = files(tmp_path / "run")
    train(tmp_path / "run/config.json")
    assert "already finished" in capsys.readouterr().err
    assert files(tmp_path / "run") == before
    train(config, schedule, "train.steps=6")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    shutil.rmtree(tmp_path / "run/export")
    train(config, schedule, "train.steps=6")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_branch_outlives_its_parent_and_is_never_restarted_from_another(tmp_path, capsys):
    config, branch = make_config(tmp_path, dtype=torch.bfloat16), tmp_path / "branch"
    train(config, "checkpoint.every=1", "--stop-after", 2)
    assert fstep("train", config, f"model.name={tmp_path / 'run'}", f"output={branch}") == 2
    assert "is not finished" in capsys.readouterr().err
    first, second = (f"model.name={tmp_path}/run/checkpoints/step-00000{step}" for step in (1, 2))
    train(config, first, f"output={branch}", "--stop-after", 1)
    before = files(branch)
    assert fstep("train", config, second, f"output={branch}") == 2
    assert files(branch) == before
    shutil.rmtree(tmp_path / "run")
    train(config, first, f"output={branch}")
    train(config, f"model.name={branch}/checkpoints/step-000003", f"output={tmp_path / 'twig'}")
    assert {tensor.dtype for tensor in exported(tmp_path / "twig").values()} == {torch.bfloat16}


def test_a_finished_run_without_its_checkpoints_is_not_overwritten(tmp_path):
    train(config := make_config(tmp_path))
    shutil.rmtree(tmp_path / "run/checkpoints")
    before = files(tmp_path / "run")
    assert [fstep("train", config, key) for key in ("seed=0", "seed=5", "train.steps=9")] == [0, 2, 2]
    assert files(tmp_path / "run") == before
