"""Each tracker against its real library, by reading back what that stored."""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys

import pytest

from tests.runs import ROOT, assert_same_run, fstep, history, make_config, train

CRASH = """
import os, signal
class Crash:
    def __init__(self, run):
        self.armed = run.step == 0
    def log(self, step, metrics):
        if self.armed and step == 4:
            {crash}
    def close(self, status):
        pass
"""
BUILT_IN = ["tensorboard", "wandb", "mlflow"]


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    """Nothing leaves this machine, or lands in the user's own folders."""
    home = tmp_path_factory.mktemp("trackers")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
        settings |= {"WANDB_X_DISABLE_STATS": "true"}
        settings |= {f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")}
        for name, value in (settings | {"MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db"}).items():
            patch.setenv(name, value)
        patch.chdir(home)
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture(scope="module", params=["interrupted", pytest.param("killed", marks=pytest.mark.full)])
def run(request, tmp_path_factory):
    """It saved at step 2, crashed after logging step 4, and was resumed with one more step than it first had."""
    folder = tmp_path_factory.mktemp(request.param)
    killed = request.param == "killed"
    crash = "os.kill(os.getpid(), signal.SIGKILL)" if killed else "raise KeyboardInterrupt"
    (folder / "own.py").write_text(
        CRASH.format(crash=crash) + "import fstep\nloss = lambda model, api_key: fstep.objectives.sft(model)\n"
    )
    keys = [make_config(folder), f"log.trackers={json.dumps([*BUILT_IN, f'{folder}/own.py:Crash'])}"]
    keys += [f"objective.kind={folder}/own.py:loss", "objective.options.api_key=s3cret", "optimizer.schedule=constant"]
    keys += [f"log.project={request.param}", "checkpoint.every=2", "checkpoint.background=false", "eval.fraction=0.1"]
    first = ["train", *keys, "train.steps=5", "eval.every=3", "log.names=true"]
    if killed:
        env = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}  # a client to die with it
        assert subprocess.run([sys.executable, "-m", "fstep", *first], env=env).returncode == -signal.SIGKILL
    else:
        assert fstep(*first) == 130
    assert len(history(folder / "run")) == 4
    train(*keys, "train.steps=6", "eval.every=3", "log.names=true")
    assert [row["step"] for row in history(folder / "run")] == [1, 2, 3, 4, 5, 6]
    return folder / "run"


def assert_curves(curves, run):
    """`curves` holds each key's steps and values, in the order that they were stored."""
    rows = history(run)
    assert curves.keys() == history(run, without=("step",))[-1].keys()
    for key in rows[-1].keys() - {"step"}:
        assert curves[key] == [(row["step"], pytest.approx(row[key], rel=1e-6)) for row in rows if key in row], key


def stored_config(run):
    """The run's config, without what is private in it."""
    config = json.loads((run / "run.json").read_text())["config"]
    config["output"] = config["model"]["name"] = config["data"]["path"] = config["log"]["trackers"][-1] = "<hidden>"
    config["objective"] |= {"kind": "<hidden>", "options": "<hidden>"}
    return config


def test_tensorboard_has_each_step_once(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert_curves({tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}, run)
    text = events.Tensors("config/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert json.loads(text.removeprefix("```json").removesuffix("```")) == stored_config(run)


def test_mlflow_has_one_run_with_each_step_once(run):
    from mlflow import MlflowClient

    client = MlflowClient()
    (entry,) = client.search_runs([client.get_experiment_by_name(stored_config(run)["log"]["project"]).experiment_id])
    curves = {key: client.get_metric_history(entry.info.run_id, key) for key in entry.data.metrics}
    assert_curves({key: sorted((m.step, m.value) for m in points) for key, points in curves.items()}, run)
    assert (entry.info.status, entry.info.run_name) == ("FINISHED", "run")
    assert (entry.data.params["train.steps"], entry.data.tags["resumed.train.steps"]) == ("5", "6")
    assert entry.data.params["execution.precision"] == "fp32"
    assert "s3cret" not in str(entry.data.params)


def wandb_records(path):
    """W&B's file is a LevelDB log: blocks of 32 KB, which hold whole records or parts of them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def test_wandb_has_one_run_with_each_step_once(run):
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    records = [record for path in files for record in wandb_records(path)]
    curves = {}
    starts = [record.run for record in records if record.HasField("run")]
    assert {(start.run_id, start.project) for start in starts} == {
        ((run / "tracker-id").read_text(), stored_config(run)["log"]["project"])
    }
    config = {item.key: json.loads(item.value_json) for item in starts[-1].config.update if item.key != "_wandb"}
    assert config == stored_config(run)
    for point in (record.history for record in records if record.HasField("history")):
        for item in point.item:
            if not (key := item.key or item.nested_key[0]).startswith("_"):
                curves.setdefault(key, []).append((point.step.num, json.loads(item.value_json)))
    if run.parent.name.startswith("killed"):  # on a slow machine, the killed client may have written some steps
        curves = {key: sorted(set(points)) for key, points in curves.items()}
    assert_curves(curves, run)
    assert not any(b"s3cret" in path.read_bytes() for path in run.glob("wandb/**/*") if path.is_file())


FLAKY = """
class Flaky:
    def __init__(self, run):
        self.path, self.calls = run.folder / "got", 0
        assert not (run.folder.parent / "down").exists(), "no connection"
    def log(self, step, metrics):
        self.calls += 1
        if self.calls in (2, 3, 4):
            raise OSError("no connection")
        print(step, file=self.path.open("a"), flush=True)
    def close(self, status):
        raise OSError("no connection")
"""


def test_a_tracker_that_fails_warns_catches_up_and_leaves_training_as_it_was(tmp_path, capsys):
    (tmp_path / "own.py").write_text(FLAKY)
    keys = make_config(tmp_path), "train.steps=8"
    train(*keys, f"output={tmp_path / 'alone'}")
    train(*keys, f'log.trackers=["{tmp_path}/own.py:Flaky"]')
    assert re.findall(r"warning .*Flaky failed (on step \d|to close)", capsys.readouterr().err) == [
        *(f"on step {step}" for step in (2, 3, 4)),
        "to close",
    ]
    assert (tmp_path / "run/got").read_text().split() == ["1", "5", "6", "7", "8"]
    assert_same_run(tmp_path / "run", tmp_path / "alone")


def test_a_tracker_that_cannot_start_refuses_a_new_run_and_not_a_resume(tmp_path, capsys):
    (tmp_path / "own.py").write_text(FLAKY)
    (tmp_path / "down").touch()
    config, tracker = make_config(tmp_path), f'log.trackers=["{tmp_path}/own.py:Flaky"]'
    assert fstep("train", config, tracker) == 2
    assert "error: log.trackers" in capsys.readouterr().err
    train(config, "--stop-after", 1)
    train(config, tracker)
    assert "goes on without it" in capsys.readouterr().err


def test_a_new_start_is_a_new_tracked_run_and_the_documented_tracker_works(tmp_path):
    (tmp_path / "notes.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/metrics.md").read_text(), re.S)[-1]
    )
    keys, run = (make_config(tmp_path), f'log.trackers=["{tmp_path}/notes.py:Notes"]'), tmp_path / "run"
    train(*keys, "--stop-after", 1)
    first = (run / "tracker-id").read_text()
    shutil.rmtree(run / "checkpoints")
    train(*keys, "seed=1")
    assert (run / "tracker-id").read_text() != first
    lines = (run / "notes.txt").read_text().splitlines()
    assert lines[1:] == ["stopped", *(f"{row['step']} {row['loss']}" for row in history(run)), "finished"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("log.trackers=[wandb]", "wandb needs fstep's extra named wandb. Install it: pip install wandb"),
        ("log.trackers=[mlflow]", "pip install mlflow-skinny"),
        ("log.trackers=[tensorboard]", "pip install tensorboard"),
        ("log.trackers=[wand]", "Did you mean wandb?"),
        ("log.trackers=[wandb,wandb]", "twice"),
        ("log.trackers=[absent.py:f]", "there is no file absent.py"),
        ("log.trackers=[own.py:f]", "must take one argument"),
        ("log.project=mine", "log.project is for wandb and mlflow"),
    ],
)
def test_a_missing_or_wrong_tracker_is_reported_before_training(keys, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("def f(): pass\n")
    for name in BUILT_IN:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr("fstep.hf.weights.read_model", lambda *_: pytest.fail("weights were read"))
    assert fstep("train", make_config(tmp_path), keys) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
