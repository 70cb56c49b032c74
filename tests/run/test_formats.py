"""What an earlier fstep stored, and what the docs say of it."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file

from fstep.run.folder import RunFolder
from tests.families import assert_same_tensors
from tests.runs import ROOT, exported, history, train

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("kind", ["full", "lora", "two-ranks"])
def test_a_stored_run_of_format_1_resumes_and_ends_as_it_did_then(kind, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(folder := shutil.copytree(FIXTURES / "format-1" / kind, tmp_path / kind))
    run, stored = folder / "run", history(folder / "run", without=())
    assert RunFolder(run).best() == run / "checkpoints/step-000002"
    assert len(list(run.glob("checkpoints/*/tensors-*"))) == (2 if kind == "two-ranks" else 1)
    train("config.toml")
    assert history(run, without=())[:2] == stored, "it started afresh"
    expected = map(json.loads, (folder / "expected.jsonl").read_text().splitlines())
    for row, then in zip(history(run), expected, strict=True):
        assert {key: row[key] for key in then} == pytest.approx(then, rel=1e-3)
    assert_same_tensors(exported(run), load_file(folder / "expected.safetensors"), tolerance=1e-3)


@pytest.mark.parametrize(
    ("title", "file"), [("manifest key", "checkpoints/step-000002/manifest.json"), ("`run.json` key", "run.json")]
)
def test_the_docs_list_each_stored_key(title, file):
    table = (ROOT / "docs/formats.md").read_text().partition(f"| {title} |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    assert sorted(listed) == sorted(json.loads((FIXTURES / "format-1/full/run" / file).read_text()))
