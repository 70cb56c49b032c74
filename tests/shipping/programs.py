"""The real llama.cpp and Ollama, for the tests that need them. FSTEP_TEST_LLAMA_CPP names a clone of llama.cpp."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request

import pytest

LLAMA_CPP = os.environ.get("FSTEP_TEST_LLAMA_CPP")
needs_llama_cpp = pytest.mark.skipif(
    not (LLAMA_CPP and shutil.which("llama-server")), reason="it needs FSTEP_TEST_LLAMA_CPP, and llama-server on PATH"
)
needs_ollama = pytest.mark.skipif(not shutil.which("ollama"), reason="it needs ollama on PATH")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Client:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.environment = dict(os.environ)

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{route}", data)
        with _DIRECT.open(request, timeout=120) as response:
            return json.load(response)

    @contextlib.contextmanager
    def running(self, command, health):
        with subprocess.Popen(
            command, env=self.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            try:
                deadline = time.monotonic() + 60
                while not self._answers(health):
                    assert process.poll() is None and time.monotonic() < deadline
                    time.sleep(0.1)
                yield self
            finally:
                process.terminate()

    def _answers(self, route):
        with contextlib.suppress(OSError):
            return self.ask(route)
        return None


def llama_server(file):
    client = Client()
    command = ["llama-server", "-m", str(file), "--port", str(client.port), "--offline", "-c", "1024"]
    return client.running(command, "/health")


class Ollama(Client):
    def create(self, name, modelfile):
        command = ["ollama", "create", name, "-f", str(modelfile)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    def prompt(self, name, messages, tools=None):
        answer = self.ask(
            "/api/chat", model=name, messages=messages, tools=tools, stream=False, _debug_render_only=True
        )
        return answer["_debug_info"]["rendered_template"]


def ollama(home):
    client = Ollama()
    client.environment |= {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": f"127.0.0.1:{client.port}",
        "OLLAMA_NO_CLOUD": "1",
    }
    return client.running(["ollama", "serve"], "/api/version")
