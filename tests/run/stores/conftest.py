"""A real S3 server on loopback, and a small run to keep in it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.runs import make_config, settings, train
from tests.stores import SHORT_WAITS, Bucket, Server

SECTIONS = {
    "train": {"batch_size": 4, "steps": 6},
    "eval": {"fraction": 0.2, "every": 2},
    "checkpoint": {"every": 2, "keep": 1, "highest": "eval/loss"},
}
"""The loss falls, so the checkpoint of step 2 stays as the best."""


@pytest.fixture(scope="session")
def server():
    """One for the whole process, since fsspec reads its endpoint from the environment only once."""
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


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    path = Path(make_config(folder))
    path.write_text(json.dumps(settings(path, folder / "run", **SECTIONS)))
    return path


@pytest.fixture(scope="session")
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
