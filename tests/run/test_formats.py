"""What an earlier fstep stored, and what the docs say of it."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file

from fstep import optim
from fstep.models import loading as loader
from fstep.run.folder import FORMAT, Record, RunFolder
from fstep.storage import checkpoint
from tests import nf4
from tests.damage import files
from tests.families import assert_same_tensors
from tests.remote import edit_json
from tests.runs import ROOT, exported, fstep, history, make_config, train

FIXTURES = ROOT / "tests/fixtures"
# These depend on how a model is loaded: what its adapter lies on, its class, and its 4-bit weights.
BY_CONVENTIONS = ["mixture", "text-class", "text-class-full", "tower", "four-bit"]
OF_FORMAT_2 = ["muon", "stream", "pictures", "tools", "ppo", "new-tokens", "shared-prompts"]
LATER_FORMATS = dict.fromkeys(OF_FORMAT_2, 2) | {"fp16": 3}


@pytest.fixture
def folder(kind, tmp_path, monkeypatch):
    if kind == "four-bit":
        nf4.as_with_avx512(monkeypatch)
    stored = FIXTURES / f"format-{LATER_FORMATS.get(kind, 1)}" / kind
    monkeypatch.chdir(folder := shutil.copytree(stored, tmp_path / kind))
    return folder


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.full] * (kind == "tools"))
        for kind in ("full", "lora", "two-ranks", *BY_CONVENTIONS, *LATER_FORMATS)
    ],
)
def test_a_stored_run_resumes_and_ends_as_it_did_then(kind, folder):
    run, stored = folder / "run", history(folder / "run", without=())
    assert RunFolder(run).best() == run / "checkpoints/step-000002"
    assert len(list(run.glob("checkpoints/*/tensors-*"))) == (2 if kind == "two-ranks" else 1)
    train("config.toml")
    assert history(run, without=())[:2] == stored, "it started afresh"
    expected = map(json.loads, (folder / "expected.jsonl").read_text().splitlines())
    tolerance = 1e-2 if kind == "fp16" else 1e-3  # CPUs round fp16's matmuls in different ways
    for row, then in zip(history(run), expected, strict=True):
        assert {key: row[key] for key in then} == pytest.approx(then, rel=tolerance)
    expected, found = load_file(folder / "expected.safetensors"), exported(run)
    if kind == "text-class-full":  # the export may hold the tower too
        found = {name: tensor for name, tensor in found.items() if ".visual." not in name}
    assert_same_tensors(found, expected, tolerance=tolerance)
    assert RunFolder(run).record().conventions == (2 if kind in LATER_FORMATS else 1)


@pytest.mark.parametrize("kind", ["lora"])
def test_a_run_of_format_1_is_left_as_it_is_until_it_trains_on_and_then_has_the_latest(kind, folder):
    def formats():
        paths = "run.json", "checkpoints/*/manifest.json", "export/fstep.json"
        return [json.loads(file.read_text())["format"] for path in paths for file in sorted(folder.glob(f"run/{path}"))]

    before = files(folder / "run")
    assert fstep("export", "run", "out") == fstep("replay", "run", "--step=2") == 0
    assert (files(folder / "run"), formats()) == (before, [1, 1])
    train("config.toml", "checkpoint.keep=9")
    assert formats() == [3, 1, 3, 3, 2]


def test_a_stored_checkpoint_of_format_3_has_its_loss_scale():
    stored = FIXTURES / "format-3/fp16/run"
    scale = checkpoint.load(stored / "checkpoints/step-000002").loss_scale
    assert scale.value == history(stored)[-1]["loss_scale"]


def test_a_stored_checkpoint_of_format_2_has_its_optimizers_and_its_schedule():
    state = checkpoint.load(FIXTURES / "format-2/muon/run/checkpoints/step-000002")
    assert (type(state.rule.optimizer), type(state.rule.schedule)) == (optim.Muon, optim.WarmupStableDecay)
    slots = (state.opt_state[f"model.layers.0.mlp.{name}_proj.weight"] for name in ("up", "down"))
    assert [{key: slot.itemsize for key, slot in each.items()} for each in slots] == [
        {"momentum_buffer": 4},
        {"step": 4, "exp_avg": 1, "exp_avg_sq": 1},
    ]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.full] * (kind != "four-bit")) for kind in BY_CONVENTIONS]
)
def test_a_released_run_is_evaluated_sampled_exported_and_branched_as_it_was_trained(kind, folder, capsys):
    loss = pytest.approx(history(folder / "run")[-1]["eval/loss"], rel=1e-4)

    def printed(*arguments):
        assert fstep(*arguments) == 0
        return capsys.readouterr().out

    assert json.loads(printed("eval", "run"))["eval/loss"] == loss
    ((prompt, answer),) = json.loads((folder / "expected.json").read_text()).items()
    assert printed("generate", "run", prompt, "--max-new-tokens=8") == answer
    whole = "output=other", "lora=null", "model.quantize=null"
    printed("export", "run", "merged", *["--merge"] * (kind != "text-class-full"))
    assert json.loads(printed("eval", "config.toml", "model.name=merged", *whole))["eval/loss"] == loss
    if kind != "four-bit":  # a new run quantizes by its own conventions
        branch = "output=other", "model.name=run/checkpoints/step-000002"
        assert json.loads(printed("eval", "config.toml", *branch))["eval/loss"] == loss


def test_every_model_of_a_run_is_loaded_by_the_conventions_that_it_began_with(tmp_path, monkeypatch, capsys):
    config, record, used = make_config(tmp_path, kind="distill"), tmp_path / "run/run.json", []
    build = loader.build
    monkeypatch.setattr(
        loader, "build", lambda source, *a, **k: used.append(source.conventions) or build(source, *a, **k)
    )

    def conventions(*arguments):
        used.clear()
        assert fstep(*arguments) == 0
        return used

    assert conventions("train", config, "--stop-after=1") == [2, 2]
    assert conventions("eval", tmp_path / "run") == [2, 2]
    stored = json.loads(record.read_text())
    record.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"conventions", "commits"}}))
    assert conventions("eval", tmp_path / "run") == [1, 1]
    assert conventions("train", config, "--stop-after=2") == [1, 1]
    branch = f"output={tmp_path}/branch", f"model.name={tmp_path}/run/checkpoints/step-000002"
    assert conventions("train", config, *branch, "--stop-after=1") == [1, 2, 2]
    edit_json(record, conventions=3)
    assert fstep("train", config) == 2
    assert "Upgrade fstep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("title", "file", "written", "version"),
    [
        ("manifest key", "checkpoints/step-000002/manifest.json", checkpoint._Manifest, checkpoint.FORMAT),
        ("`run.json` key", "run.json", Record, FORMAT),
    ],
)
def test_what_is_written_has_the_keys_of_the_latest_fixture_and_the_docs_list_them(title, file, written, version):
    table = (ROOT / "docs/formats.md").read_text().partition(f"| {title} |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    stored = json.loads((FIXTURES / "format-3/fp16/run" / file).read_text())
    assert sorted(written.__struct_fields__) == sorted(stored) == sorted(listed), "a new key needs a new format"
    assert stored["format"] == version, "a new format needs a fixture"
    assert f"| `format` | {version} |" in table
