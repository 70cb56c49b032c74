"""Runs and data in an object store, against a real S3 server on loopback."""

import importlib
import io
import json
import os
import random
import re
import shutil
import signal
import socket
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from safetensors.torch import load_file

import fstep as library
from fstep.cli.preview import Planner
from fstep.errors import InputError
from fstep.run import disk, mirror, origin, recipe, request, uploads
from fstep.run.callbacks import Control
from fstep.storage import lease
from fstep.storage.store import Store, StoreError
from tests.cli.test_tasks import write_task
from tests.runs import ROOT, assert_same_run, call, fstep, history, make_config, make_rows, settings, train, write_rows
from tests.stores import SHORT_WAITS, Bucket, Server

full = pytest.mark.full
SECTIONS = {
    "train": {"batch_size": 4, "steps": 6},
    "eval": {"fraction": 0.2, "every": 2},
    "checkpoint": {"every": 2, "keep": 1, "highest": "eval/loss"},
}
"""The loss falls, so the checkpoint of step 2 stays as the best."""


@pytest.fixture(scope="module")
def server():
    server = Server()
    yield server
    server.go_away()


@pytest.fixture
def bucket(server, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    for wait in SHORT_WAITS:
        monkeypatch.setattr(*wait)
    monkeypatch.setenv("FSTEP_CACHE", str(tmp_path / "cache"))
    return Bucket(server)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    path = Path(make_config(folder))
    path.write_text(json.dumps(settings(path, folder / "run", **SECTIONS)))
    return path


@pytest.fixture(scope="module")
def unbroken(config):
    train(config)
    return config.parent / "run"


@pytest.fixture
def url(bucket):
    return f"{bucket.url}/run"


@pytest.fixture
def wipe(tmp_path):
    """Leave this machine with nothing of the run."""
    return lambda: shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.fixture
def stored(bucket, unbroken, url):
    """The URL of a finished run, which another client has copied there."""
    for path in unbroken.rglob("[!.]*"):
        if path.is_file():
            bucket.write(f"run/{path.relative_to(unbroken)}", path.read_bytes())
    return url


def output_of(capsys, *arguments, status=0):
    capsys.readouterr()
    assert fstep(*arguments) == status
    captured = capsys.readouterr()
    return captured.err if status or arguments[0] == "train" else captured.out


def checkpoints(run):
    return {path.relative_to(run): path.read_bytes() for path in run.glob("checkpoints/*/*")}


def assert_stored_as(bucket, unbroken, folder, run="run"):
    copy = bucket.download(run, folder / f"copy-of-{run}")
    assert_same_run(copy, unbroken)
    assert checkpoints(copy) == checkpoints(unbroken)
    assert json.loads((copy / "run.json").read_text())["exported"]["step"] == 6


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def at_step(step, action):
    def callback(info):
        if info.step == step:
            action()

    return callback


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


@pytest.mark.parametrize(
    "command",
    [
        ("eval", "{}", "--step", "best"),
        ("compare", "{}", "--json"),
        *(
            pytest.param(command, marks=full)
            for command in (
                ("eval", "{}"),
                ("eval", "{}", "--step", 0),
                ("eval", "{}/export"),
                ("eval", "{}/checkpoints/step-000002"),
                ("generate", "{}", "what is", "--max-new-tokens", 4),
                ("generate", "{}/export", "what is", "--max-new-tokens", 4),
                ("generate", "{}/checkpoints/step-000002", "what is", "--max-new-tokens", 4),
                ("replay", "{}", "--step", 4, "--json"),
            )
        ),
    ],
)
def test_a_command_prints_for_a_url_what_it_does_for_a_folder(command, stored, unbroken, capsys):
    of_url, of_folder = (output_of(capsys, *(str(word).format(run) for word in command)) for run in (stored, unbroken))
    assert of_url == of_folder


@full
def test_chat_answers_from_a_url_as_from_a_folder(stored, unbroken, monkeypatch, capsys):
    answers = []
    for run in (stored, unbroken):
        monkeypatch.setattr(sys, "stdin", io.StringIO("what is one?\n"))
        answers.append(output_of(capsys, "chat", run, "--chat", "--max-new-tokens", 4))
    assert answers[0] == answers[1] != ""


@full
def test_a_server_starts_from_a_url(stored, forks):
    serving = forks.Python("-m", "fstep", "serve", stored, "--port", 0)
    try:
        until(lambda: "/v1" in serving.output("stderr"))
        address = re.search(r"http://127\.0\.0\.1:\d+/v1", serving.output("stderr"))[0]
        with urllib.request.urlopen(f"{address}/models") as answer:
            assert json.load(answer)["data"][0]["id"] == stored
    finally:
        serving.wait(0)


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
@pytest.mark.parametrize("override", ["seed=1", "nonsense=1"])
def test_a_refusal_names_the_url_and_not_the_cache(override, stored, tmp_path, capsys):
    said = output_of(capsys, "replay", stored, "--step", 2, override, status=2)
    assert said.startswith(f"error: {stored}")
    assert str(tmp_path / "cache") not in said


@full
def test_tasks_score_a_url_as_they_do_a_folder(stored, unbroken, tmp_path, capsys):
    options = "--tasks", write_task(tmp_path, "choose"), "--limit", 4
    assert output_of(capsys, "eval", stored, *options) == output_of(capsys, "eval", unbroken, *options)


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


def test_a_command_downloads_only_the_weights_that_it_uses(stored, unbroken, tmp_path):
    assert fstep("export", stored, tmp_path / "out") == 0
    assert [path.parent.name for path in tmp_path.glob("cache/**/*.safetensors")] == ["step-000006"]
    assert (tmp_path / "out/model.safetensors").read_bytes() == (unbroken / "export/model.safetensors").read_bytes()


@full
def test_a_plot_needs_no_weights(stored, tmp_path):
    assert fstep("plot", stored, "-o", tmp_path / "plot.svg") == 0
    assert "eval/loss" in (tmp_path / "plot.svg").read_text()
    assert not list(tmp_path.glob("cache/**/*.safetensors"))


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


def test_data_in_a_store_is_read_as_the_same_files_are_here(bucket, tmp_path):
    tokenizer = library.testing.tiny_model()[0].tokenizer
    (tmp_path / "rows").mkdir()
    for number, name in enumerate(("a.jsonl", "b.jsonl", "c.json")):
        bucket.write(f"rows/{name}", Path(write_rows(tmp_path / "rows" / name, make_rows(seed=number))).read_bytes())

    def fingerprints(path):
        return {library.data.load(f"{root}/{path}", tokenizer).fingerprint for root in (bucket.url, tmp_path)}

    for path in ("rows", "rows/a.jsonl", "rows/*.jsonl"):
        assert len(fingerprints(path)) == 1
    bucket.write("rows/a.jsonl", Path(write_rows(tmp_path / "rows/a.jsonl", make_rows()[::-1])).read_bytes())
    bucket.remove("rows/b.jsonl")
    (tmp_path / "rows/b.jsonl").unlink()
    assert len(fingerprints("rows")) == 1


@full
@pytest.mark.parametrize("stream", ["false", "true"])
def test_a_run_on_data_in_a_store_resumes_elsewhere(stream, bucket, url, config, monkeypatch, tmp_path):
    rows = config.parent / "rows.jsonl"
    bucket.write("rows.jsonl", rows.read_bytes())

    def keys(path):
        return config, f"data.path={path}", f"eval={json.dumps({'path': str(path)})}", f"data.stream={stream}"

    train(*keys(rows), f"output={tmp_path}/local")
    train(*keys(f"{bucket.url}/rows.jsonl"), f"output={url}", "--stop-after", 3)
    monkeypatch.setenv("FSTEP_CACHE", str(tmp_path / "elsewhere"))
    train(*keys(f"{bucket.url}/rows.jsonl"), f"output={url}")
    assert_same_run(bucket.download("run", tmp_path / "copy"), tmp_path / "local")


def test_a_key_cannot_lead_out_of_the_local_copy(bucket):
    for key in ("rows/a.jsonl", "rows/../b.jsonl", "rows//c.jsonl", "rows/folder/"):
        bucket.write(key, b"{}")
    assert list(Store(f"{bucket.url}/rows").list()) == ["a.jsonl"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output=s3://no-such-bucket/run", "output: Cannot list s3://no-such-bucket/run .*does not exist"),
        ("output={}/notes", "holds files that are not an fstep run, such as mine.txt"),
        ("output=nonsense://bucket/run", "fsspec knows no store called nonsense"),
        ("output=s3://me:swordfish@bucket/run", "s3://<hidden>@bucket/run holds a credential"),
        ("output={}/../run", "a part of dots"),
        ("data.path={}/rows.jsonl", r"There is no file at s3://\S+/rows.jsonl"),
        ("model.name={}/notes", "/notes is not a run"),
    ],
)
def test_a_bad_url_is_refused_and_nothing_is_written(override, message, bucket, config, capsys):
    bucket.write("notes/mine.txt", b"mine")
    assert re.search(message, output_of(capsys, "train", config, override.format(bucket.url), status=2))
    assert bucket.names() == ["notes/mine.txt"]


def test_a_bucket_that_cannot_be_written_is_named_before_training(bucket, url, config, capsys):
    rule = {"Effect": "Deny", "Principal": "*", "Action": "s3:PutObject", "Resource": f"arn:aws:s3:::{bucket.name}/*"}
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=json.dumps({"Statement": [rule]}))
    said = output_of(capsys, "train", config, f"output={url}", status=2)
    assert said.startswith(f"error: output: Cannot write {url}/")


@pytest.mark.parametrize("package", ["fsspec", "s3fs"])
def test_a_missing_package_is_named(package, url, config, monkeypatch, capsys):
    monkeypatch.delitem(importlib.import_module("fsspec.registry")._registry, "s3", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in output_of(capsys, "train", config, f"output={url}", status=2)


def test_a_lease_that_is_not_renewed_goes_to_the_next_job_for_good(url, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    first = lease.Lease(Store(url), "first", print)
    second = lease.Lease(Store(url), "second", print)
    second.release()
    with pytest.raises(lease.LostError):
        first.renew()


def test_of_two_jobs_that_find_the_lease_free_one_gets_it(url):
    first, second = Store(url), Store(url)
    first.create("file", b"first")
    second.create("file", b"second")
    assert second.read("file") == b"first"


@full
def test_a_second_job_is_refused_while_the_first_lives(bucket, url, config, unbroken, tmp_path, forks):
    def second_job():
        done = job(forks, tmp_path / "other", config, f"output={url}").wait()
        assert done.returncode == 2
        assert f"another run is using {url}" in done.stderr

    call(settings(config, url), callbacks=[at_step(3, second_job)])
    assert_stored_as(bucket, unbroken, tmp_path)


@full
def test_a_job_that_was_frozen_writes_nothing_after_another_took_over(bucket, url, config, tmp_path, forks):
    first = job(forks, tmp_path / "other", config, f"output={url}", "train.steps=100000", "checkpoint.every=20")
    until(bucket.steps)
    os.kill(first.process.pid, signal.SIGSTOP)
    try:
        call(settings(config, url, train={"batch_size": 4, "steps": 100000}), callbacks=[lambda _: Control(stop=True)])
        before = {key: bucket.read(key) for key in bucket.names()}
    finally:
        os.kill(first.process.pid, signal.SIGCONT)
        done = first.wait(60)
    assert done.returncode == 2
    assert "another job has taken over" in done.stderr
    after = {key: bucket.read(key) for key in bucket.names()}
    assert len({key for key, _ in before.items() ^ after.items() if ".lease" not in key}) <= 1  # one was under way


@full
def test_a_run_trains_on_while_the_store_is_away(server, bucket, url, config, unbroken, tmp_path, capsys):
    said = []

    def come_back_after_the_warning():
        until(lambda: said.append(capsys.readouterr().err) or "Until the store answers" in "".join(said))
        server.come_back()

    call(settings(config, url), callbacks=[at_step(1, server.go_away), at_step(6, come_back_after_the_warning)])
    assert_stored_as(bucket, unbroken, tmp_path)


@pytest.fixture
def stranded(server, bucket, url, config, monkeypatch, capsys):
    """What a run said that reached its end while the store was away. The store has step 2."""

    def go_away():
        until(bucket.steps)
        server.go_away()

    with monkeypatch.context() as patch, pytest.raises(InputError) as caught:
        patch.setattr(uploads, "PATIENCE_SECONDS", 0.1)
        call(settings(config, url), callbacks=[at_step(3, go_away)])
    server.come_back()
    return f"{capsys.readouterr().err}{caught.value}"


@full
def test_what_did_not_arrive_is_not_called_saved(stranded, bucket, url, config, unbroken, tmp_path, capsys):
    assert f"not saved in {url}. Its last checkpoint is of step 2" in stranded
    assert "finished" not in stranded
    assert "resumed from step 6" in output_of(capsys, "train", config, f"output={url}")
    assert_stored_as(bucket, unbroken, tmp_path)


@full
def test_steps_that_never_arrived_outlive_another_jobs_turn(stranded, url, config, monkeypatch, tmp_path, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("FSTEP_CACHE", str(tmp_path / "other"))
        train(config, f"output={url}", "--stop-after", 3)
    assert "resumed from step 3" in output_of(capsys, "train", config, f"output={url}")
    assert list(tmp_path.glob("cache/**/kept-run/checkpoints/step-000006/SHA256SUMS"))


@full
def test_a_store_that_is_away_is_never_taken_for_an_empty_one(server, stored):
    server.go_away()
    try:
        with pytest.raises(StoreError, match="Cannot list"):
            Store(stored).list()
    finally:
        server.come_back()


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


def job(forks, cache, *arguments, env=None):
    return forks.Python(ROOT / "tests/stores.py", "train", *arguments, env={"FSTEP_CACHE": str(cache), **(env or {})})


def launch(forks, cache, ranks, *arguments):
    if ranks == 1:
        return [job(forks, cache, *arguments)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return [job(forks, cache, *arguments, env=shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(ranks)]


def finish(jobs):
    for done in [each.wait(120) for each in jobs]:
        assert done.returncode == 0, done.stderr


@full
def test_a_run_resumes_on_other_ranks(bucket, url, config, tmp_path, forks):
    keys = config, "execution.exact=true", "execution.shard=true", "execution.microbatch_tokens=40"
    train(*keys, f"output={tmp_path}/local")
    finish(launch(forks, tmp_path / "other", 2, *keys, f"output={url}", "--stop-after", 3))
    assert "tensors-1.safetensors" in bucket.names("run/checkpoints/step-000003/")
    train(*keys, f"output={url}")
    assert_same_run(bucket.download("run", tmp_path / "copy"), tmp_path / "local")


@full
@pytest.mark.parametrize(
    ("ranks", "wiped", "outages"),
    [(1, 1.0, False), (1, 1.0, True), (1, 0.5, True), (2, 1.0, False), (2, 1.0, True)],
)
def test_runs_that_are_killed_end_like_the_unbroken_one(ranks, wiped, outages, server, bucket, config, tmp_path, forks):
    """`wiped` is the share of kills that take the machine's files with them."""
    kills = int(os.environ.get("FSTEP_TEST_KILLS", 10))
    generator = random.Random(f"{ranks} {wiped} {outages} {kills}")
    cache = tmp_path / "cache"
    keys = config, "execution.shard=true", "checkpoint.every=1"
    finish(launch(forks, cache, ranks, *keys, f"output={tmp_path}/local"))

    def begin(run):
        jobs = launch(forks, cache, ranks, *keys, f"output={bucket.url}/{run}")
        until(lambda: re.search("^(run|finished|error)", jobs[0].output("stderr"), re.MULTILINE))
        return jobs, time.monotonic()

    jobs, started = begin("timed")
    finish(jobs)
    seconds = time.monotonic() - started
    landings = []
    while len(landings) < kills:
        run = f"run-{len(landings)}-{generator.getrandbits(20)}"
        for earlier in range(4):
            jobs, _ = begin(run)
            time.sleep(generator.uniform(0, seconds / (1 + earlier / 2)))
            if outages:
                server.go_away()
                time.sleep(generator.uniform(0, 3))
                server.come_back()
                time.sleep(generator.uniform(0, seconds / 2))
            if not jobs[0].process.is_alive():
                finish(jobs)
                break
            for each in jobs:
                each.process.kill()
            for each in jobs:
                each.wait()
            landings.append((max(bucket.steps(run), default=0), len(bucket.names(f"{run}/export/"))))
            if generator.random() < wiped:
                shutil.rmtree(cache)
        finish(begin(run)[0])
        assert_stored_as(bucket, tmp_path / "local", tmp_path, run)
    print(f"{len(landings)} kills. The store's last step and its export's files: {sorted(landings)}")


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


@pytest.mark.parametrize("lost", ["checkpoints/step-000006/SHA256SUMS", "export/fstep.json"])
def test_a_folder_that_lost_its_checksums_otherwise_than_by_an_upload_is_left_alone(
    lost, bucket, stored, config, capsys
):
    bucket.remove(f"run/{lost}")
    before = [name for name in bucket.names("run/") if not name.startswith(".")]
    assert fstep("train", config, f"output={stored}", "train.steps=8") == 2
    assert "Nothing has been changed" in capsys.readouterr().err
    assert [name for name in bucket.names("run/") if not name.startswith(".")] == before


def test_a_users_own_start_folder_is_not_taken_for_a_runs(bucket, url, config, capsys):
    bucket.write("run/start/model.safetensors", b"mine")
    assert fstep("train", config, f"output={url}") == 2
    assert "not an fstep run" in capsys.readouterr().err
    assert bucket.names("run/") == ["start/model.safetensors"]
