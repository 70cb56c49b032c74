"""`fstep compare`, what `fstep plot` marks, and runs that are measured in epochs."""

import json

import pytest

from fstep.cli import plot
from tests.families import save_model
from tests.runs import fstep, history, make_config, make_rows, train, write_rows
from tests.test_docs import blocks


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    given = make_config(folder, kind="dpo"), "eval.fraction=0.3", "eval.every=1", "train.steps=4"
    train(*given, "optimizer.lr=0.05", "checkpoint.lowest=eval/loss", f"output={folder / 'fast'}")
    train(*given, "optimizer.lr=0.001", f"output={folder / 'slow'}", "--stop-after", 2)
    return folder


def test_the_table_has_the_settings_that_differ_and_the_best_and_last_figures(sweep, capsys):
    assert fstep("compare", sweep / "fast", sweep / "slow", "--json") == 0
    runs = json.loads(capsys.readouterr().out)
    assert runs["fast"]["settings"] == {"optimizer.lr": 0.05, "checkpoint.lowest": "eval/loss"}
    for name, run in runs.items():
        rows = history(sweep / name, without=())
        assert (run["best"], run["last"]) == (min(rows, key=lambda row: row["eval/loss"]), rows[-1])
    assert fstep("compare", sweep / "fast", sweep / "slow") == 0
    header, fast, slow, footer = capsys.readouterr().out.splitlines()
    assert (slow.split()[:2] + slow.split()[-2:], footer) == (["slow", "2*", "0.001", "-"], "* not finished")
    assert fast[header.index("best eval/loss") :].startswith(
        "{eval/loss:.4g} at {step} ".format_map(runs["fast"]["best"])
    )
    assert fstep("compare", sweep) == 2


def test_a_plot_has_the_objectives_own_metrics_and_marks_the_best_checkpoint(sweep):
    panels = {axes.get_title(): axes for axes in plot.figure({"fast": plot._run(str(sweep / "fast"))}, [], "step").axes}
    assert {"reward/accuracy", "eval/reward/margin"} <= panels.keys()
    best = min(history(sweep / "fast"), key=lambda row: row["eval/loss"])
    assert panels["eval/loss"].collections[0].get_offsets().tolist() == [[best["step"], best["eval/loss"]]]


def test_a_run_may_have_a_fraction_of_an_epoch_a_limit_on_rows_and_evaluate_and_save_each_epoch(tmp_path):
    config = make_config(tmp_path, rows=make_rows(count=40))
    keys = "data.max_rows=12", "train.epochs=2.5", "eval.every=epoch", "checkpoint.every=epoch", "checkpoint.keep=9"
    train(config, *keys, f"eval.path={write_rows(tmp_path / 'test.jsonl', make_rows(count=14))}")
    rows = history(tmp_path / "run")
    assert [row["step"] for row in rows if "eval/loss" in row] == [3, 6, 8]
    assert sorted(path.name[-1] for path in tmp_path.glob("run/checkpoints/step-*")) == ["3", "6", "8"]
    first = write_rows(tmp_path / "first.jsonl", make_rows(count=40)[:12])
    train(config, *keys[1:], f"data.path={first}", f"eval.path={tmp_path / 'test.jsonl'}", f"output={tmp_path / 'cut'}")
    assert history(tmp_path / "cut") == rows


def test_the_documented_sweep_trains_each_rate_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, rows = save_model(tmp_path / "model"), write_rows(tmp_path / "rows.jsonl", make_rows())
    (tmp_path / "my.toml").write_text(f'model.name = "{model}"\ndata.path = "{rows}"\neval.fraction = 0.3\n')
    (code,) = (code for code in blocks("docs/metrics.md", "python") if "optuna" in code)
    exec(code, {})
    logs = {path: path.read_text() for path in tmp_path.glob("runs/sweep/*/metrics.jsonl")}
    exec(code, {})
    assert len({history(path.parent)[0]["lr"] for path in logs}) == 4
    assert all(path.read_text() == text for path, text in logs.items())
