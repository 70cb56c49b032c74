"""Runs whose base or teacher is a run in an object store."""

import json
import shutil

import pytest

from tests.run.stores.jobs import assert_stored_as, output_of
from tests.runs import assert_same_run, fstep, train

full = pytest.mark.full


@full
def test_a_teacher_may_lie_in_a_store(bucket, stored, config, unbroken, wipe, tmp_path):
    train(config, f"output={tmp_path}/local", "objective.kind=distill", f"objective.teacher={unbroken}")
    student = config, f"output={bucket.url}/student", "objective.kind=distill", f"objective.teacher={stored}"
    train(*student, "--stop-after", 2)
    wipe()
    train(*student)
    assert_same_run(bucket.download("student", tmp_path / "copy"), tmp_path / "local")


@full
def test_an_adapter_on_a_branch_answers_on_another_machine(bucket, stored, config, monkeypatch, tmp_path, capsys):
    branch = f"{bucket.url}/branch"
    train(config, f"output={branch}", f"model.name={stored}", "lora={}")
    here = output_of(capsys, "generate", branch, "what is", "--max-new-tokens", 4)
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("FSTEP_CACHE", str(tmp_path / "elsewhere"))
    assert output_of(capsys, "generate", branch, "what is", "--max-new-tokens", 4) == here


@pytest.fixture
def adapter(bucket, config, unbroken, capsys):
    """The command of a finished run whose adapter's base is the run's own copy."""
    command = "train", config, f"output={bucket.url}/branch", f"model.name={unbroken}", "lora={}"
    output_of(capsys, *command)
    return command


@full
def test_an_adapter_names_its_base_by_its_url(adapter, bucket):
    stored = json.loads(bucket.read("branch/export/adapter_config.json"))
    assert stored["base_model_name_or_path"] == f"{bucket.url}/branch/start"


@full
def test_an_adapters_run_is_finished_on_another_machine_too(adapter, bucket, monkeypatch, tmp_path, capsys):
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("FSTEP_CACHE", str(tmp_path / "elsewhere"))
    said = output_of(capsys, *adapter)
    assert "already finished" in said
    assert f"fstep export {bucket.url}/branch FOLDER --merge" in said
    assert fstep("export", f"{bucket.url}/branch", tmp_path / "merged", "--merge") == 0
    assert fstep("generate", f"{bucket.url}/branch/export", "what is", "--max-new-tokens", 1) == 0


@full
@pytest.mark.parametrize("part", ["", "/export", "/checkpoints/step-000002"])
def test_a_branch_outlives_its_parent(part, bucket, stored, config, unbroken, wipe, tmp_path):
    train(config, f"output={tmp_path}/local", f"model.name={unbroken}{part}")
    branch = config, f"output={bucket.url}/branch", f"model.name={stored}{part}"
    train(*branch, "--stop-after", 2)
    for key in bucket.names("run/"):
        bucket.remove(f"run/{key}")
    wipe()
    train(*branch)
    assert_stored_as(bucket, tmp_path / "local", tmp_path, "branch")
