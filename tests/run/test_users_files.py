"""What a user adds to a run's folder or changes in it outlives the run's later writes."""

import json
import shutil
from pathlib import Path

import pytest

from tests.damage import SPOIL, files
from tests.remote import edit_json
from tests.runs import ROOT, fstep, history, make_config, train
from tests.saves import kept, run


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(make_config(folder))
    return folder / "run"


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_a_copy_of_a_run_goes_on_by_itself_and_nothing_is_set_aside(finished, copy):
    before = files(finished)
    train(copy / "config.json", "train.steps=4")
    assert (files(finished), len(history(copy)), list(copy.glob("kept-*"))) == (before, 4, [])


def test_an_output_that_was_edited_in_a_runs_config_is_obeyed(copy, tmp_path):
    edit_json(copy / "config.json", output=str(tmp_path / "other"))
    train(copy / "config.json", "--stop-after=1")
    assert (len(history(tmp_path / "other")), len(history(copy))) == (1, 3)


@pytest.mark.parametrize("change", ["export.dtype=bf16", pytest.param("train.steps=4", marks=pytest.mark.full)])
def test_every_edit_is_kept_and_the_user_is_told_where(change, finished, copy, capsys):
    places = {"export/notes.txt": "export/notes.txt", "export/README.md": "kept-export/README.md"}
    places |= {name: f"kept-{name}" for name in ("config.json", "prompting.json", "metrics.jsonl")}
    edit_json(copy / "config.json", seed=7)
    edit_json(copy / "prompting.json", stop_tokens=[5])
    for name in ("export/notes.txt", "export/README.md", "metrics.jsonl"):
        with (copy / name).open("a") as stream:
            stream.write("The rate was too high.\n")
    mine = {place: (copy / name).read_bytes() for name, place in places.items()}
    train(finished.parent / "config.json", f"output={copy}", change)
    assert {place: (copy / place).read_bytes() for place in mine} == mine
    told = capsys.readouterr().err
    assert all(Path(place).name in told and f"{copy / Path(place).parts[0]}" in told for place in mine)


def test_a_released_runs_export_is_kept_whole_since_it_has_no_list(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1/full", tmp_path / "full"))
    train("config.toml")
    assert not list(Path("run").glob("kept-*"))
    Path("run/export/fstep.json").write_text(json.dumps({"format": 1}))
    Path("run/export/Modelfile").unlink()  # that release wrote none
    before = {path.name: content for path, content in files(Path("run/export")).items()}
    train("config.toml", "export.dtype=bf16")
    assert {path.name: content for path, content in files(Path("run/kept-export")).items()} == before


@pytest.mark.parametrize("file", ["manifest.json", "tensors-0.safetensors"])
def test_pruning_leaves_a_checkpoint_that_was_changed(file, tmp_path):
    state = run(tmp_path, [{}] * 2, every=1)
    SPOIL["altered at the end"](tmp_path / "checkpoints/step-000001" / file)
    run(tmp_path, [{}], state, keep=1)
    assert kept(tmp_path) == ["1", "3"]


def test_plot_and_init_replace_only_their_own_files(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("plot.png", "plot.svg", "fstep.schema.json"):
        Path(name).write_text("mine")
    for key in ("loss", "lr"):
        assert fstep("plot", finished, "--keys", key) == fstep("plot", finished, "--keys", key, "-o", "plot.svg") == 0
        assert fstep("init", "sft", f"{key}.toml") == 0
    assert [path.read_text() for path in tmp_path.glob("kept-*")] == ["mine"] * 3
