"""A run gives the weights that it reported, and keeps what it had, wherever it and its process are."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from transformers import dynamic_module_utils

import fstep as library
from tests.remote import save_remote_model
from tests.runs import (
    assert_same_run,
    call,
    exported,
    fstep,
    history,
    make_config,
    make_rows,
    settings,
    train,
    write_rows,
)

EARLY_STOPPING = ("train.steps=9", "eval.every=1", "eval.patience=2", "checkpoint.highest=eval/loss")
"""The loss falls, so the best step is the first, and the run ends at the third."""


@pytest.fixture
def config(tmp_path):
    return make_config(tmp_path)


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def same(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def steps(run):
    return sorted(int(path.name[5:]) for path in (run / "checkpoints").glob("step-*"))


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert fstep("eval", *arguments) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert fstep(*arguments) == 2
    return capsys.readouterr().err


def cosine(step, length):
    return pytest.approx(0.01 * (1 + math.cos(math.pi * (step - 1) / length)) / 2)


def test_every_command_takes_the_weights_that_early_stopping_exported(config, tmp_path, capsys):
    run = tmp_path / "run"
    train(config, f"eval.path={tmp_path}/rows.jsonl", *EARLY_STOPPING)
    assert len(history(run)) == 3
    assert fstep("export", run, tmp_path / "again") == 0
    assert same(weights(tmp_path / "again"), exported(run))
    assert "step 1, the best by eval/loss" in capsys.readouterr().err
    assert evaluated(capsys, run)["eval/loss"] == pytest.approx(history(run)[0]["eval/loss"])
    assert evaluated(capsys, run, "--step", "last")["eval/loss"] == pytest.approx(history(run)[2]["eval/loss"])
    assert fstep("generate", run, "what", "--max-new-tokens", 1) == 0
    assert "at step 1" in capsys.readouterr().err


def test_a_stopped_run_that_may_stop_early_stands_for_its_best_weights(config, tmp_path, capsys):
    train(config, f"eval.path={tmp_path}/rows.jsonl", *EARLY_STOPPING, "--stop-after", 2)
    assert evaluated(capsys, tmp_path / "run")["step"] == 1


def test_a_result_has_the_weights_that_were_exported(config, tmp_path):
    held_out = {"path": str(tmp_path / "rows.jsonl"), "every": 1, "patience": 1}
    result = call(settings(config, tmp_path / "run", eval=held_out, checkpoint={"highest": "eval/loss"}))
    assert result.state.step == 2
    assert all(result.params[name].equal(weight) for name, weight in exported(tmp_path / "run").items())


def test_added_steps_train_under_the_schedule_of_the_new_length(config, tmp_path, capsys):
    run = tmp_path / "run"
    train(config)
    before = exported(run)
    shutil.copytree(run, tmp_path / "copy")
    train(config, "train.epochs=2")
    assert [row["lr"] for row in history(run)] == [cosine(step, 3 if step <= 3 else 6) for step in range(1, 7)]
    assert not same(exported(run), before)

    train(tmp_path / "copy/config.json", "train.epochs=2", "--stop-after", 4)
    shutil.rmtree(tmp_path / "copy/checkpoints/step-000004")
    train(tmp_path / "copy/config.json")
    assert_same_run(tmp_path / "copy", run)

    assert steps(run) == [3, 6]
    assert library.load(run / "checkpoints/step-000006").step == 6
    shutil.rmtree(run / "checkpoints/step-000003")
    capsys.readouterr()
    assert fstep("replay", run, "--step", 6, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["from_step"], report["loss"]) == (0, history(run)[5]["loss"])


@pytest.mark.parametrize("advice", ["optimizer.decay_steps=null", "train.steps=3"])
def test_steps_beyond_a_stated_decay_to_zero_are_refused(config, tmp_path, capsys, advice):
    keys = "optimizer.decay_steps=3", "train.steps=5"
    assert "optimizer.decay_steps=null" in refusal(capsys, "train", config, *keys)
    train(config, keys[0], "train.steps=2")
    assert "they would train nothing" in refusal(capsys, "train", config, keys[1])
    train(config, *keys, advice)
    assert all(row["lr"] > 0 for row in history(tmp_path / "run"))


@pytest.mark.parametrize("later", [(), ("checkpoint.keep=1", "checkpoint.lowest=eval/loss")])
def test_what_an_earlier_command_kept_stays(config, tmp_path, later):
    keys = "train.steps=6", "checkpoint.every=1", f"eval.path={tmp_path}/rows.jsonl", "eval.every=1"
    train(config, *keys, "checkpoint.keep=3", "checkpoint.highest=eval/loss", "--stop-after", 5)
    assert steps(tmp_path / "run") == [1, 3, 4, 5]
    train(config, *keys, *later)
    assert steps(tmp_path / "run") == ([1, 3, 4, 5, 6] if later else [1, 4, 5, 6])


def test_a_resume_keeps_the_length_and_the_export_that_it_leaves_out(config, tmp_path):
    train(config, "lora={}", "export.merge=true", "train.steps=5", "--stop-after", 1)
    train(config, "lora={}")
    assert len(history(tmp_path / "run")) == 5
    assert (tmp_path / "run/export/model.safetensors").is_file()
    train(config, "lora={}", "export.merge=null")
    assert (tmp_path / "run/export/adapter_model.safetensors").is_file()


def test_a_checkpoint_that_a_callback_asked_for_stays(config, tmp_path):
    run = tmp_path / "run"
    saving = {"every": 1, "keep": 1}
    call(settings(config, run, checkpoint=saving), callbacks=[lambda info: library.Control(save=info.step == 1)])
    assert steps(run) == [1, 3]
    train(config, "train.epochs=2")
    assert steps(run) == [1, 6]


@pytest.mark.parametrize("first", [(), ("lora={}",)])
def test_a_run_outlives_the_run_that_it_started_from(config, tmp_path, first):
    a, b, unbroken = (tmp_path / name for name in ("a", "b", "unbroken"))
    train(config, f"output={tmp_path}/root", "train.steps=1")
    train(config, f"output={a}", f"model.name={tmp_path}/root", *first)
    keys = f"model.name={a}", "lora={}"
    train(config, f"output={unbroken}", *keys)
    train(config, f"output={b}", *keys, "--stop-after", 1)
    train(config, f"output={a}", f"model.name={tmp_path}/root", *first, "train.epochs=2", "export.dtype=bf16")
    shutil.rmtree(tmp_path / "root")
    train(config, f"output={b}", *keys)
    assert_same_run(b, unbroken)

    shutil.rmtree(a)
    moved = b.rename(tmp_path / "moved")
    assert fstep("export", moved, tmp_path / "out", "--merge") == 0
    assert fstep("generate", moved / "export", "what", "--max-new-tokens", 1) == 0


def test_a_run_outlives_the_run_that_is_its_teacher(config, tmp_path):
    teacher = f"output={tmp_path}/teacher"
    train(config, teacher)
    keys = "objective.kind=distill", f"objective.teacher={tmp_path}/teacher"
    train(config, *keys, f"output={tmp_path}/unbroken")
    train(config, *keys, "--stop-after", 1)
    train(config, teacher, "train.epochs=2", "export.dtype=bf16")
    train(config, *keys)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory in which a config has only relative paths."""
    folder = tmp_path / "project"
    folder.mkdir()
    make_config(folder)
    write_rows(folder / "test.jsonl", make_rows(seed=1))
    (folder / "rows.py").write_text("def same(row):\n    return row\n")
    monkeypatch.chdir(folder)
    data = {"path": "rows.jsonl", "function": "rows.py:same"}
    keys = settings("config.json", "runs/a", model={"name": "model"}, data=data, eval={"path": "test.jsonl"})
    Path("config.json").write_text(json.dumps(keys))
    return folder


@pytest.mark.parametrize("moved", ["nothing", "the run", "the project"])
def test_a_run_finds_its_files_from_any_working_directory(project, tmp_path, capsys, moved):
    train("config.json", "output=runs/unbroken")
    unbroken = (project / "runs/unbroken").rename(tmp_path / "unbroken")
    train("config.json", "--stop-after", 1)
    run = project / "runs/a"
    os.chdir(tmp_path)
    write_rows(tmp_path / "test.jsonl", make_rows(seed=2))  # not the run's
    if moved == "the run":
        run = run.rename(tmp_path / "b")
    elif moved == "the project":
        run = project.rename(tmp_path / "elsewhere") / "runs/a"
    assert fstep("export", run, "out") == 0
    train(run / "config.json")
    assert_same_run(run, unbroken)
    assert evaluated(capsys, run)["eval/loss"] == pytest.approx(history(run)[-1]["eval/loss"])
    assert evaluated(capsys, run, "eval.path=test.jsonl") == evaluated(capsys, run, f"eval.path={tmp_path}/test.jsonl")


def test_a_users_code_may_change_the_working_directory(project, tmp_path):
    train("config.json", "output=runs/unbroken", "data.stream=true", "train.steps=4")
    keys = settings("config.json", "runs/a", train={"batch_size": 4, "steps": 4})
    keys["data"]["stream"] = True
    result = call(keys, callbacks=[lambda info: os.chdir(tmp_path)])
    assert_same_run(project / "runs/a", project / "runs/unbroken")
    assert (result.output / "export").is_dir()


@pytest.mark.parametrize("output", ["hf://me/run", "$SCRATCH/run"])
def test_an_output_that_is_no_local_path_is_refused(project, capsys, output):
    before = set(project.iterdir())
    assert "output:" in refusal(capsys, "train", "config.json", f"output={output}")
    with pytest.raises(library.InputError):
        library.models.export(*library.testing.tiny_model(), output)
    assert set(project.iterdir()) == before


def test_an_export_is_evaluated_as_its_run_was(config, tmp_path, capsys):
    run = tmp_path / "run"
    rows = f"eval.path={tmp_path}/rows.jsonl"
    train(config, "data.chat=true", rows, "eval.at_start=true")
    start, *_, last = (pytest.approx(row["eval/loss"], rel=1e-4) for row in history(run) if "eval/loss" in row)
    assert evaluated(capsys, run / "export", rows)["eval/loss"] == last
    assert evaluated(capsys, shutil.copytree(run / "export", tmp_path / "shipped"), rows)["eval/loss"] == last
    assert evaluated(capsys, run / "export", rows, "--step", 0)["eval/loss"] == start
    shutil.rmtree(run / "checkpoints")
    assert evaluated(capsys, run)["eval/loss"] == last


def test_an_export_of_dpo_is_evaluated_against_its_runs_reference(tmp_path, capsys):
    train(make_config(tmp_path, kind="dpo"), "lora={}", "eval.fraction=0.3")
    expected = history(tmp_path / "run")[-1]["eval/loss"]
    assert evaluated(capsys, tmp_path / "run/export")["eval/loss"] == pytest.approx(expected)


def test_an_export_is_prompted_as_plain_text_if_it_was_trained_so(config, tmp_path, capsys):
    train(config)
    assert fstep("export", tmp_path / "run", tmp_path / "shipped") == 0
    assert fstep("generate", tmp_path / "shipped", "what", "--max-new-tokens", 1) == 0
    assert "are continued as plain text" in capsys.readouterr().err


def test_turning_a_feature_off_drops_the_stored_keys_that_serve_it(config, tmp_path, capsys):
    train(config, "eval.fraction=0.3", "eval.samples=1", "eval.max_new_tokens=2")
    assert evaluated(capsys, tmp_path / "run", "eval.samples=0")["step"] == 2
    assert "only for answers" in refusal(capsys, "eval", tmp_path / "run", "eval.max_new_tokens=3", "eval.samples=0")


def test_a_stored_config_never_lets_a_models_code_run(config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    save_remote_model(tmp_path / "model")
    train(config, "model.trust_remote_code=true", "--stop-after", 1)
    stored = tmp_path / "run/config.json"
    copy = shutil.copy(stored, tmp_path / "copy.json")
    stored.write_text(stored.read_text().replace('"trust_remote_code": false', '"trust_remote_code": true'))
    for file in (stored, copy):
        assert "needs Python code that comes with it" in refusal(capsys, "train", file)
    train(stored, "model.trust_remote_code=true")


def test_leaving_out_the_rows_that_chose_the_best_weights_is_refused(config, tmp_path, capsys):
    train(config, f"eval.path={tmp_path}/rows.jsonl", *EARLY_STOPPING)
    before = exported(tmp_path / "run")
    assert "eval=null" in refusal(capsys, "train", config)
    assert same(exported(tmp_path / "run"), before)
    train(config, "eval=null")
    assert len(history(tmp_path / "run")) == 9


def test_a_shortened_run_ends_its_decay(config, tmp_path):
    train(config, "train.steps=8", "--stop-after", 2)
    train(config, "train.steps=4")
    assert [row["lr"] for row in history(tmp_path / "run")] == [cosine(1, 8), cosine(2, 8), cosine(3, 4), cosine(4, 4)]


def test_an_adapter_finds_the_base_that_moved_with_it(project, tmp_path):
    train("config.json", "lora={}")
    os.chdir(tmp_path)
    moved = project.rename(tmp_path / "elsewhere")
    assert fstep("eval", moved / "runs/a/export") == 0
    train(moved / "runs/a/config.json")
    settings = json.loads((moved / "runs/a/export/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(moved / "model")
