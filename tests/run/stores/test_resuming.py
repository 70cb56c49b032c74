"""Saving a run to an object store, and resuming it from there."""

import json
import os
import random
import re
import shutil
import signal
from pathlib import Path

import pytest

import fstep as library
from fstep.errors import InputError
from fstep.run import mirror
from fstep.storage.store import Store
from tests.run.stores.jobs import assert_stored_as, at_step, finish, job, launch, output_of, until
from tests.runs import assert_same_run, call, history, settings, train

full = pytest.mark.full


def test_a_machine_with_nothing_of_the_run_resumes_it(bucket, url, config, unbroken, wipe, tmp_path, capsys):
    train(config, f"output={url}", "--stop-after", 3)
    assert bucket.steps() == [2, 3]
    wipe()
    said = output_of(capsys, "train", config, f"output={url}")
    assert "resumed from step 3" in said
    assert f"The result is in {url}/export" in said
    assert_stored_as(bucket, unbroken, tmp_path)
    assert not any(b"made-up" in bucket.read(key) for key in bucket.names())


def test_a_checkpoint_without_its_last_file_does_not_count(bucket, stored, capsys):
    for key in ("checkpoints/step-000006/SHA256SUMS", "export/fstep.json"):
        bucket.remove(f"run/{key}")
    assert json.loads(output_of(capsys, "eval", stored))["step"] == 2


@full
def test_a_damaged_checkpoint_is_set_aside_in_the_store(bucket, url, config, unbroken, wipe, tmp_path, capsys):
    train(config, f"output={url}", "--stop-after", 4)
    bucket.write("run/checkpoints/step-000004/tensors-0.safetensors", b"cut")
    wipe()
    assert "resumed from step 2" in output_of(capsys, "train", config, f"output={url}")
    assert bucket.read("run/checkpoints/damaged-step-000004/tensors-0.safetensors") == b"cut"
    assert_same_run(bucket.download("run", tmp_path / "copy"), unbroken)


@full
def test_a_damaged_local_copy_is_downloaded_again(url, config, tmp_path, capsys):
    train(config, f"output={url}", "--stop-after", 4)
    (file,) = tmp_path.glob("cache/**/step-000004/tensors-0.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert "resumed from step 4" in output_of(capsys, "train", config, f"output={url}")


@full
@pytest.mark.parametrize("is_wiped", [False, True])
def test_weights_that_were_deleted_from_the_export_come_back(is_wiped, bucket, url, config, wipe):
    train(config, f"output={url}")
    weights = bucket.read("run/export/model.safetensors")
    bucket.remove("run/export/model.safetensors")
    if is_wiped:
        wipe()
    train(config, f"output={url}")
    assert bucket.read("run/export/model.safetensors") == weights


@full
def test_a_large_file_goes_up_in_parts_and_comes_back(bucket, url, tmp_path):
    content = random.Random(0).randbytes(2**20) * 110
    (tmp_path / "large").write_bytes(content)
    Store(url).upload(tmp_path / "large", "large")
    assert "-" in bucket.client.head_object(Bucket=bucket.name, Key="run/large")["ETag"]
    Store(url).download("large", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content


@full
def test_a_signal_is_answered_once_the_step_is_in_the_store(bucket, url, config, tmp_path, forks):
    running = job(forks, tmp_path / "other", config, f"output={url}", "train.steps=100000", "checkpoint.every=20")
    until(bucket.steps)
    os.kill(running.process.pid, signal.SIGTERM)
    done = running.wait(60)
    assert done.returncode == 75
    assert f"at step {max(bucket.steps())} of" in done.stderr


@full
def test_a_local_copy_that_is_deleted_under_a_job_takes_nothing_from_the_store(bucket, url, config, wipe):
    def wipe_after_the_upload():
        until(bucket.steps)
        wipe()

    with pytest.raises(InputError):
        call(settings(config, url), callbacks=[at_step(3, wipe_after_the_upload)])
    assert bucket.steps() == [2]
    assert json.loads(bucket.read("run/metrics.jsonl").splitlines()[-1])["step"] >= 2


@full
def test_a_run_goes_on_from_its_stored_config(bucket, url, config, unbroken, wipe, tmp_path):
    train(config, f"output={url}", "--stop-after", 2)
    wipe()
    train(f"{url}/config.json")
    assert_stored_as(bucket, unbroken, tmp_path)


@full
def test_a_machine_with_an_old_copy_takes_the_later_steps(url, config, monkeypatch, tmp_path, capsys):
    for machine, step in ("first", 1), ("second", 3), ("first", 5):
        monkeypatch.setenv("FSTEP_CACHE", str(tmp_path / machine))
        said = output_of(capsys, "train", config, f"output={url}", "--stop-after", step)
    assert "resumed from step 3" in said


@full
def test_a_run_that_was_removed_from_the_store_begins_afresh(bucket, url, config, capsys):
    train(config, f"output={url}", "--stop-after", 2)
    for key in bucket.names():
        bucket.remove(key)
    assert "resumed" not in output_of(capsys, "train", config, f"output={url}", "seed=5", "--stop-after", 1)
    assert bucket.steps() == [1]


@full
def test_a_longer_run_replaces_the_export_and_keeps_the_users_file(bucket, stored, config, unbroken, tmp_path):
    bucket.write("run/export/notes.txt", b"mine")
    local = shutil.copytree(unbroken, tmp_path / "local")
    for output in (stored, local):
        train(config, f"output={output}", "train.steps=8")
    assert_same_run(bucket.download("run", tmp_path / "copy"), local)
    assert bucket.read("run/export/notes.txt") == b"mine"
    assert not bucket.names("run/.spare")


@full
def test_after_every_write_the_store_has_a_whole_checkpoint_and_a_whole_export(
    bucket, stored, config, unbroken, tmp_path, monkeypatch, capsys
):
    """Each state that a kill could leave, while a finished run is lengthened, is copied to a folder of its own."""
    states = []

    def followed(write):
        def write_and_copy(store, *arguments):
            write(store, *arguments)
            if not any(".lease" in str(argument) for argument in arguments[:1]):
                states.append(bucket.download("run", tmp_path / f"state-{len(states)}"))

        return write_and_copy

    local = shutil.copytree(unbroken, tmp_path / "local")
    train(config, f"output={local}", "train.steps=8")
    with monkeypatch.context() as patch:
        for name in ("write", "upload", "remove"):
            patch.setattr(Store, name, followed(getattr(Store, name)))
        train(config, f"output={stored}", "train.steps=8")
    assert len(states) > 20
    weights = {(run / "export/model.safetensors").read_bytes() for run in (unbroken, local)}
    for state in states:
        shutil.rmtree(state / ".lease")
        assert Path(mirror.local(f"file://{state}/export"), "model.safetensors").read_bytes() in weights
        assert re.search(
            "resumed from step [68]|already",
            output_of(capsys, "train", config, f"output=file://{state}", "train.steps=8"),
        )
        assert_same_run(state, local)


@full
def test_the_steps_before_an_error_are_uploaded(bucket, url, config):
    fails = []

    def objective(model):
        loss_fn = library.objectives.sft(model)
        return lambda params, batch: {}["mine"] if fails else loss_fn(params, batch)

    with pytest.raises(Exception, match="mine"):
        call(settings(config, url), objective=objective, callbacks=[at_step(3, lambda: fails.append(True))])
    assert bucket.steps() == [2, 3]


@full
def test_uploads_keep_up_with_a_run_that_prunes_at_every_step(bucket, config, tmp_path):
    sections = {"train": {"batch_size": 4, "steps": 400}, "eval": None, "checkpoint": {"every": 1, "keep": 1}}
    call(settings(config, f"file://{tmp_path}/store", **sections))
    assert [path.parent.name for path in tmp_path.glob("store/checkpoints/*/SHA256SUMS")] == ["step-000400"]
    assert len(history(tmp_path / "store")) == 400


@full
def test_a_run_resumes_on_other_ranks(bucket, url, config, tmp_path, forks):
    keys = config, "execution.exact=true", "execution.shard=true", "execution.microbatch_tokens=40"
    train(*keys, f"output={tmp_path}/local")
    finish(launch(forks, tmp_path / "other", 2, *keys, f"output={url}", "--stop-after", 3))
    assert "tensors-1.safetensors" in bucket.names("run/checkpoints/step-000003/")
    train(*keys, f"output={url}")
    assert_same_run(bucket.download("run", tmp_path / "copy"), tmp_path / "local")
