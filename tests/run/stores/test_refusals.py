"""URLs, buckets and stored folders that are refused."""

import importlib
import json
import re
import sys

import pytest

from fstep.storage.store import Store
from tests.run.stores.jobs import output_of
from tests.runs import fstep

full = pytest.mark.full


@full
@pytest.mark.parametrize("override", ["seed=1", "nonsense=1"])
def test_a_refusal_names_the_url_and_not_the_cache(override, stored, tmp_path, capsys):
    said = output_of(capsys, "replay", stored, "--step", 2, override, status=2)
    assert said.startswith(f"error: {stored}")
    assert str(tmp_path / "cache") not in said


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
