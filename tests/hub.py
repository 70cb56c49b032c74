"""A stand-in for the hub, served on loopback. While it is in use, huggingface_hub can reach nothing else."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.refs = {}, {}
        self.failures = []
        """The statuses of the next answers."""
        self.gated = False
        self.mirror = False
        """Whether a missing file gets a bare 404, which names no cause and no commit."""

    def push(self, name, folder, *tags):
        """The commit, which is now main."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
        commit = hashlib.sha1(repr((name, len(self.commits))).encode()).hexdigest()
        self.commits[commit] = files
        self.refs.setdefault(name, {}).update(dict.fromkeys(("main", commit, *tags), commit))
        return commit

    def unplug(self):
        self.shutdown()
        self.server_close()

    def answer(self, path):
        if self.failures:
            return self.failures.pop(0), {}, b""
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        kind, revision, file = [*rest, *("revision", "main", "")[len(rest) :]]
        if (refs := self.refs.get(f"{owner}/{model}")) is None:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if self.gated and kind != "revision":  # anyone may ask what a gated model is
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if (commit := refs.get(revision)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        if kind == "revision":
            listed = {"id": f"{owner}/{model}", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(listed).encode()
        if kind == "tree" and not file:
            listed = [{"type": "file", "path": n, "size": len(c), "oid": _etag(c)} for n, c in files.items()]
            return 200, {}, json.dumps(listed).encode()
        if file not in files:
            return 404, {} if self.mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{_etag(files[file])}"'}, files[file]


def _etag(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(unquote(urlsplit(self.path).path))
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(cache):
    hub = Hub()

    def divert(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=hub.server_port)

    def client():
        hooks = {"request": [_http.hf_request_event_hook, divert]}
        return kind(event_hooks=hooks, follow_redirects=True, trust_env=False, verify=False)

    kind = type(huggingface_hub.get_session())
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    huggingface_hub.set_client_factory(client)
    settings = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    try:
        with mock.patch.multiple(constants, **settings), mock.patch.object(_http, "time"):  # no waits between tries
            yield hub
    finally:
        huggingface_hub.set_client_factory(_http.default_client_factory)
        hub.unplug()
