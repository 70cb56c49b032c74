"""`fstep export --hub`, over HTTP to a stand-in for the hub on loopback."""

import base64
import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from tests.hub import serving
from tests.runs import fstep, make_config, train

TOKEN = "hf_madeUpForThisTest"
NAME = "me/tuned"


class Repository(BaseHTTPRequestHandler):
    """The routes that write one repository. As on the hub, weights go by way of Git LFS."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.answer(self.server, urlsplit(self.path).path, body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def answer(self, hub, route, body):
        if route.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if hub.refused and route.endswith(hub.refused):
            return 403, {"error": "No rights"}
        if route == "/api/repos/create":
            exists = hub.private is not None
            request = json.loads(body)
            hub.private = hub.private if exists else request.get("private", request.get("visibility") == "private")
            return 409 if exists else 200, {"url": f"{constants.ENDPOINT}/{NAME}"}
        if route.endswith("/tree/main"):
            return 200, [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.files]
        if route.endswith("/preupload/main"):
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            return 200, {"files": [{"path": name, "uploadMode": modes[name], "shouldIgnore": False} for name in names]}
        if route.endswith("/objects/batch"):
            actions = {"upload": {"href": f"{constants.ENDPOINT}/blobs/"}}
            return 200, {"objects": [blob | {"actions": actions} for blob in json.loads(body)["objects"]]}
        if route.endswith("/commit/main"):
            self.commit(hub, map(json.loads, body.splitlines()))
            return 200, {"commitUrl": f"{constants.ENDPOINT}/{NAME}/commit/1", "commitOid": "1"}
        return 200, {"id": NAME, "sha": "0", "private": hub.private}

    def commit(self, hub, lines):
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                hub.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                hub.files[value["path"]] = hub.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del hub.files[value["path"]]

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "cache") as server:
        server.RequestHandlerClass = Repository
        vars(server).update(private=None, refused=None, files={}, blobs={})
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # Xet has a client of its own
        with monkeypatch.context() as patch:  # undone before `serving` restores it
            patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
            yield server


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Zq7Private")
    train(make_config(folder), "train.steps=1", "lora.rank=2")
    return folder / "run"


@pytest.fixture
def export(run, tmp_path):
    return shutil.copytree(run / "export", tmp_path / "export")


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_new_export_arrives_whole_in_a_private_repository(hub, run, tmp_path):
    assert fstep("export", run, tmp_path / "out", "--merge", "--hub", NAME) == 0
    assert hub.private is True
    assert hub.files == files_in(tmp_path / "out")


def test_public_makes_it_public(hub, export):
    assert fstep("export", export, "--hub", NAME, "--public") == 0
    assert hub.private is False


def test_the_users_own_files_stay_here(hub, export):
    own = set(files_in(export))
    (export / "notes.txt").write_text("mine")
    assert fstep("export", export, "--hub", NAME) == 0
    assert set(hub.files) == own


def test_an_adapter_names_its_local_base_only_here(hub, export):
    assert fstep("export", export, "--hub", NAME) == 0
    assert not any(b"Zq7Private" in content for content in hub.files.values())
    assert b"Zq7Private" in (export / "adapter_config.json").read_bytes()
    listed = json.loads(hub.files["fstep.json"])["files"]
    assert listed == {name: hashlib.sha256(hub.files[name]).hexdigest() for name in listed}


def test_an_adapter_keeps_a_base_that_is_on_the_hub(hub, export):
    (export / "adapter_config.json").write_text('{"base_model_name_or_path": "they/base"}')
    assert fstep("export", export, "--hub", NAME) == 0
    assert b"they/base" in hub.files["adapter_config.json"]


def test_an_earlier_models_weights_go_and_other_files_stay(hub, export):
    hub.private = True
    hub.files = {"model-00001-of-00002.safetensors": b"old", "paper.pdf": b"theirs"}
    assert fstep("export", export, "--hub", NAME) == 0
    assert set(hub.files) == {*files_in(export), "paper.pdf"}


@pytest.mark.parametrize(
    ("state", "token", "flags", "message"),
    [
        ({}, "", [], "needs a token. Log in"),
        ({}, "hf_another", [], "HTTP 401: Invalid credentials"),
        ({"private": True, "refused": "/auth-check/write"}, TOKEN, [], "HTTP 403: No rights"),
        ({"private": False}, TOKEN, [], "everyone can read it"),
        ({"private": True}, TOKEN, ["--public"], "is private"),
    ],
)
def test_a_repository_is_refused_before_the_export(
    hub, run, tmp_path, monkeypatch, capsys, state, token, flags, message
):
    vars(hub).update(state)
    monkeypatch.setenv("HF_TOKEN", token)
    assert fstep("export", run, tmp_path / "out", "--hub", NAME, *flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_failed_upload_leaves_the_export_whole_and_says_how_to_go_on(hub, run, tmp_path, capsys):
    hub.refused = "/commit/main"
    assert fstep("export", run, tmp_path / "out", "--hub", NAME) == 2
    assert f"run: fstep export {tmp_path / 'out'} --hub {NAME}" in capsys.readouterr().err
    assert set(files_in(tmp_path / "out")) == set(files_in(run / "export"))


@pytest.mark.parametrize("name", ["../secret", "link", "missing"])
def test_a_list_cannot_name_a_file_outside_the_export(hub, export, capsys, name):
    (export.parent / "secret").write_text("mine")
    (export / "link").symlink_to(export.parent / "secret")
    (export / "fstep.json").write_text(json.dumps({"files": {name: "0"}}))
    assert fstep("export", export, "--hub", NAME) == 2
    assert "not a plain file inside it" in capsys.readouterr().err
    assert hub.private is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs OUTPUT"),
        (["--public"], "--public is for --hub"),
        (["--hub", NAME, "--merge"], "--merge is for writing an export"),
        (["--hub", "a/b/c"], "cannot write to a/b/c"),
    ],
)
def test_options_that_would_do_nothing_are_refused(hub, export, capsys, flags, message):
    assert fstep("export", export, *flags) == 2
    assert message in capsys.readouterr().err
