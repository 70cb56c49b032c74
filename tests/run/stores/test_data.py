"""Rows that are read from an object store."""

import json
from pathlib import Path

import pytest

import fstep as library
from tests.runs import assert_same_run, make_rows, train, write_rows

full = pytest.mark.full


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
