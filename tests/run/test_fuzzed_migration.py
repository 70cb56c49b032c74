"""However a stored run of an earlier format is damaged, it is read or refused, and loses nothing."""

import json
import random
import shutil
from pathlib import Path

import pytest

from fstep.run import migrate
from fstep.run.folder import RunFolder, find
from fstep.storage import checkpoint
from tests.cases import full
from tests.damage import files, reseal
from tests.fuzzing import ODD_VALUES, damaged_bytes, damaged_value, read_or_refused, within_caps
from tests.runs import ROOT, fstep

RUNS = sorted(f"{path.parent.name}/{path.name}" for path in ROOT.glob("tests/fixtures/format-[12]/*"))
RECORD = Path("run/run.json")
CHECKPOINT = Path("run/checkpoints/step-000002")
MANIFEST = CHECKPOINT / "manifest.json"
NAMES = ["format", "conventions", "exported", "commits", "step", "ends", "dict", "tensor", "chunked", "path", "files"]
ODD = [*ODD_VALUES, "model", "run", "rows.jsonl", "a.lora_B.weight", "a.trainable_tokens_delta", {"step": 2}]


@pytest.fixture
def folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "tests/fixtures" / run, tmp_path / "copy"))
    return folder


def damage(path, content, generator):
    """Write `content` to `path` with damage, most often under one of its keys."""
    stored = json.loads(content)
    if generator.random() < 0.2:
        damaged = damaged_bytes(content, generator)
    else:
        key = generator.choice([*stored, "format", "conventions", "exported"] if path == RECORD else list(stored))
        damaged = json.dumps(stored | {key: damaged_value(stored.get(key), generator, NAMES, ODD)}).encode()
    path.write_bytes(damaged)
    return damaged


@pytest.mark.parametrize("path", [RECORD, MANIFEST], ids=["record", "manifest"])
@pytest.mark.parametrize(
    ("run", "attempts"), [("format-1/tower", 20), ("format-2/stream", 20), *(full(run, 200) for run in RUNS)]
)
def test_a_damaged_run_is_read_or_refused(run, attempts, path, folder):
    generator = random.Random(f"{run} {path} {attempts}")
    content = path.read_bytes()
    names = list(checkpoint.load_params(CHECKPOINT, "cpu"))[1:]  # so that one weight is looked for under other names
    for _ in range(attempts):
        damaged = damage(path, content, generator)
        reseal(CHECKPOINT)
        with read_or_refused(damaged):
            find("run")
            checkpoint.restore(CHECKPOINT, None, upgrade=migrate.checkpoint(CHECKPOINT, names))


@pytest.mark.full
@pytest.mark.parametrize("path", [RECORD, MANIFEST], ids=["record", "manifest"])
@pytest.mark.parametrize("run", ["format-1/tower", "format-1/text-class", "format-2/stream", "format-2/new-tokens"])
def test_a_damaged_run_trains_on_or_is_refused_and_keeps_its_weights(run, path, folder):
    generator = random.Random(f"{run} {path}")
    shutil.copytree("run", "intact")
    weights = (CHECKPOINT / "tensors-0.safetensors").read_bytes()
    for _ in range(25):
        shutil.rmtree("run")
        shutil.copytree("intact", "run")
        damaged = damage(path, path.read_bytes(), generator)
        with within_caps(damaged):
            assert fstep("train", "config.toml", "checkpoint.keep=9", "--stop-after=3") in (0, 2)
            assert weights in files(Path("run")).values()


@pytest.mark.parametrize("run", ["format-1/tower"])
def test_a_name_that_is_damaged_in_a_manifest_does_not_get_into_the_plan(run, folder):
    targets = RunFolder(Path("run")).record.plan.config.lora.targets
    later = shutil.copytree(CHECKPOINT, CHECKPOINT.with_name("step-000004")) / "manifest.json"
    stored = json.loads(later.read_text())
    stored["params"]["dict"] = [[name.replace("q_proj", "q_qroj"), entry] for name, entry in stored["params"]["dict"]]
    later.write_text(json.dumps(stored))
    assert "self_attn.q_proj" in targets
    assert RunFolder(Path("run")).record.plan.config.lora.targets == targets


@pytest.mark.parametrize("run", ["format-2/stream"])
@pytest.mark.parametrize("path", ["x" * 300, "~nobody9/x", "a\0"], ids=["long", "no home", "null"])
def test_a_stored_path_that_the_system_refuses_does_not_keep_the_run_from_opening(run, path, folder):
    stored = json.loads(RECORD.read_text())
    stored["config"]["data"]["path"] = stored["base"] = path
    RECORD.write_text(json.dumps(stored))
    assert find("run").step == 2
