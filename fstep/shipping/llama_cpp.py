"""Finding and running llama.cpp's programs: its converter, its quantizer and its server. No torch is imported."""

import http.client
import importlib.util
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

import attrs

from fstep.errors import InputError, suggest

CONVERTER = "convert_hf_to_gguf.py"
_CONVERTED_TYPES = ("F32", "F16", "BF16", "Q8_0")
"""The converter writes these itself."""
_CLONE = "git clone https://github.com/ggml-org/llama.cpp"
BUILD = (
    "Build llama.cpp in its folder (cmake -B build && cmake --build build), or install it, such as with "
    "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`."
)
_PATIENCE = 600  # seconds, for the server to load a file or to answer


@attrs.frozen
class LlamaCpp:
    """The programs that make and check one type of GGUF file."""

    type: str
    converter: Path
    quantizer: Path | None
    """None if the type needs none."""
    server: Path | None
    """None if it is not installed."""

    def convert(self, export: Path, scratch: Path) -> Path:
        """Make the GGUF file of a transformers folder, in the empty folder `scratch`."""
        # The converter writes its folder's name into the file, and that name is the user's own text.
        link = scratch / "model"
        link.symlink_to(export.resolve())
        converted = scratch / "converted.gguf"
        first_type = "auto" if self.quantizer else self.type.lower()
        _run(CONVERTER, sys.executable, self.converter, link, "--outfile", converted, "--outtype", first_type)
        if not self.quantizer:
            return converted
        quantized = scratch / "quantized.gguf"
        _run(self.quantizer.name, self.quantizer, converted, quantized, self.type)
        return quantized


def find(folder: Path | None, gguf_type: str) -> LlamaCpp:
    """Find the programs for a type of file, in llama.cpp's `folder` or on PATH, and see that they start."""
    if folder is None:
        raise InputError(f"--gguf runs llama.cpp's {CONVERTER}. Get it with `{_CLONE}`, and add --llama-cpp llama.cpp.")
    folder = folder.expanduser().resolve()
    if not (converter := folder / CONVERTER).is_file():
        raise InputError(f"--llama-cpp: {folder} has no {CONVERTER}. Give the folder that `{_CLONE}` makes.")
    gguf_type = gguf_type.upper()
    quantizer = None if gguf_type in _CONVERTED_TYPES else _quantizer(folder, gguf_type)
    if not importlib.util.find_spec("sentencepiece"):  # it is imported only once the weights have been read
        raise InputError(f"llama.cpp's {CONVERTER} needs sentencepiece. Install it with: pip install sentencepiece")
    _run(CONVERTER, sys.executable, converter, "--help")
    return LlamaCpp(gguf_type, converter, quantizer, _program(folder, "llama-server"))


def _quantizer(folder: Path, gguf_type: str) -> Path:
    if not (quantizer := _program(folder, "llama-quantize")):
        raise InputError(
            f"--gguf {gguf_type} needs llama-quantize, which is neither in {folder / 'build/bin'} nor on PATH. {BUILD} "
            f"These types need only the converter: {', '.join(_CONVERTED_TYPES)}."
        )
    usage = _finished(quantizer.name, quantizer, "--help").stdout  # its exit status is 1 even so
    if not (types := re.findall(r"^ *\d+ +or +(\w+) *:", usage, re.MULTILINE)):
        raise InputError(f"{quantizer} does not list its types. {BUILD} It said:\n{_last_lines(usage)}")
    if gguf_type not in types:
        raise InputError(f"--gguf: llama-quantize has no type {gguf_type}. {suggest(gguf_type, types)}")
    return quantizer


def _program(folder: Path, name: str) -> Path | None:
    places = os.pathsep.join([str(folder / "build/bin"), str(folder), *os.get_exec_path()])
    program = shutil.which(name, path=places)
    return Path(program) if program else None


def _run(name: str, *command: str | Path) -> None:
    done = _finished(name, *command)
    if done.returncode:
        raise InputError(f"llama.cpp's {name} failed with status {done.returncode}:\n{_last_lines(done.stdout)}")


def _finished(name: str, *command: str | Path) -> subprocess.CompletedProcess[str]:
    with _starting(name):
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        )


@contextmanager
def _starting(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot start llama.cpp's {name}: {error}. {BUILD}") from None


def _last_lines(output: str) -> str:
    return "\n".join(line[:300] for line in output.strip().splitlines()[-6:])


class Server:
    """A llama-server that `serving` has started."""

    def __init__(self, address: Path) -> None:
        self._address = address

    def tokens(self, text: str) -> list[int]:
        """Tokenize a prompt."""
        return list(self._post("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"])

    def prompt(self, messages: Sequence[dict[str, str]], options: dict[str, Any]) -> list[int]:
        """The tokens with which it asks for the answer to these messages."""
        answer = self._post("/apply-template", {"messages": messages, "chat_template_kwargs": options})
        return self.tokens(answer["prompt"])

    def logprob(self, context: Sequence[int], token: int) -> float:
        """The log-probability of `token` after `context`. The token must consist of whole characters."""
        # The server scores only what it samples. The bias makes it sample the token, and is not part of the score.
        forced = {"logit_bias": [[token, 1e4]], "temperature": 0, "n_predict": 1}
        answer = self._post("/completion", {"prompt": context, "n_probs": 1, "cache_prompt": True, **forced})
        scores = {score["id"]: score["logprob"] for score in answer.get("completion_probabilities", ())}
        if token not in scores:
            raise InputError(f"llama-server gave no log-probability for the token {token}.")
        return math.nan if scores[token] is None else float(scores[token])  # JSON has no NaN

    def is_ready(self) -> bool:
        with suppress(OSError, http.client.HTTPException):
            return self._request("GET", "/health", None)[0] == HTTPStatus.OK
        return False

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        try:
            status, answer = self._request("POST", route, json.dumps(body))
        except (OSError, http.client.HTTPException) as error:
            raise InputError(f"llama-server did not answer {route}: {error}") from None
        if status != HTTPStatus.OK:
            raise InputError(f"llama-server refused {route}: {answer[:300]}")
        return json.loads(answer)

    def _request(self, method: str, route: str, body: str | None) -> tuple[int, str]:
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(_PATIENCE)
            stream.connect(str(self._address))
            connection = http.client.HTTPConnection("localhost")
            connection.sock = stream
            connection.request(method, route, body, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                return response.status, response.read().decode(errors="replace")


@contextmanager
def serving(program: Path, file: Path, context: int) -> Iterator[Server]:
    """Run llama-server on a file, for sequences of up to `context` tokens. Only this user can reach it."""
    # These variables are the settings of the user's own server, such as its key or an adapter.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API"))
    }
    with tempfile.TemporaryDirectory(prefix="fstep-") as scratch:
        address = Path(scratch, "server.sock")
        log = Path(scratch, "log")
        options = ["--ctx-size", str(context), "--parallel", "1", "--jinja", "--offline"]
        options += ["--n-gpu-layers", "0"]  # a run that is going on keeps its device
        with log.open("wb") as output, _starting(program.name):
            process = subprocess.Popen(
                [str(program), "--model", str(file), "--host", str(address), *options],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
            )
        try:
            server = Server(address)
            deadline = time.monotonic() + _PATIENCE
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise InputError(f"llama-server did not load it:\n{_last_lines(log.read_text(errors='replace'))}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()
