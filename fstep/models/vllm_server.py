"""A vLLM server's HTTP interface, as far as a rollout needs it."""

import functools
import http.client
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from fstep.errors import InputError
from fstep.models.sampler import Decoding, Reply

PROBE = "On Tuesday, 14 of the 370 ferries left Tromsø late. Nobody knew why,\nso the clerk wrote: def f(x): return"
_DEV_MODE = "VLLM_SERVER_DEV_MODE=1"
_ENABLED_BY = {
    "/collective_rpc": _DEV_MODE,
    "/reset_prefix_cache": _DEV_MODE,
    "/v1/load_lora_adapter": "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora",
}
_NEUTRAL = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""Settings that the server would otherwise take from the model's generation config."""


class UnavailableError(InputError):
    """Trying again may help."""


class BusyError(UnavailableError):
    """Another client's requests are running."""


class DisabledError(InputError):
    """The server was started without this route."""


class Served(msgspec.Struct):
    id: str
    root: str | None = None
    """The hub name or folder that it was first loaded from. It stays when the weights are replaced."""
    parent: str | None = None
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[Served]


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Logprob(msgspec.Struct):
    logprob: float


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]


class _Choice(msgspec.Struct):
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str
    prompt_logprobs: list[dict[int, _Logprob] | None] | None = None


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


class Server:
    """The server at `url`. A request may take `seconds`."""

    def __init__(self, url: str, seconds: float) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.seconds = seconds
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a cluster's proxy leads outside

    @functools.cached_property
    def base(self) -> Served:
        """The model that it served when it was first asked."""
        served = next((model for model in self.models() if not model.parent), None)
        if served is None:
            raise self.error("serves no model", "Start vLLM with the model that trains.")
        return served

    def models(self) -> list[Served]:
        """Its model, and the adapters on it."""
        models: _Models = self._ask("/v1/models", None, _Models)
        return models.data

    def check(self, tokenizer: Any, length: int, temperature: float) -> None:
        """Refuse a server that is down, has another tokenizer, cannot hold `length` tokens, or cannot score them."""
        text = PROBE + (tokenizer.eos_token or "")
        body = {"model": self.base.id, "prompt": text, "add_special_tokens": False}
        if self._ask("/tokenize", body, _Tokenized).tokens != tokenizer.encode(text, add_special_tokens=False):
            raise self.error(
                f"serves {self.base.id}, which has another tokenizer", "Start it with the model that trains."
            )
        if (most := self.base.max_model_len) and most < length:
            raise self.error(f"takes {most:,} tokens, and an episode may have {length:,}", "Raise its --max-model-len.")
        if temperature != 1:
            # With one token to choose from, that token's processed log-probability is 0.
            starts = (tokenizer.encode(PROBE)[:end] for end in (2, 3, 4))
            replies = (self.complete(self.base.id, ids, Decoding(1, top_k=1), 0) for ids in starts)
            if any(reply.logprobs and reply.logprobs[0] < -1e-4 for reply in replies):
                raise self.error(
                    "gives log-probabilities that leave out objective.temperature",
                    "Start it with --logprobs-mode processed_logprobs.",
                )

    def check_same_model(self) -> None:
        """Refuse a server that was restarted with another model."""
        if (self.base.id, self.base.root) not in [(model.id, model.root) for model in self.models()]:
            raise self.error(f"no longer serves {self.base.root or self.base.id}", "Start it with that model again.")

    def complete(self, model: str, ids: Sequence[int], decoding: Decoding, seed: int) -> Reply:
        choice = self._choice(model, ids, decoding, seed)
        tokens, logprobs = choice.token_ids, choice.logprobs.token_logprobs
        if choice.finish_reason not in ("stop", "length") or not 0 < len(tokens) == len(logprobs):
            raise self.error(f"gave up a completion ({choice.finish_reason})", "See its log.", UnavailableError)
        return Reply(tokens, tokens[-1] in decoding.stop, logprobs)

    def score(self, model: str, ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first, at a temperature of 1."""
        rows = self._choice(model, ids, Decoding(1, temperature=0), 0, prompt_logprobs=0).prompt_logprobs or []
        scores = [row[token].logprob for token, row in zip(ids, rows, strict=False) if row and token in row]
        if len(scores) != len(ids) - 1:
            raise self.error("gave no log-probabilities for a prompt", "It must be a vLLM server.")
        return scores

    def load_adapter(self, name: str, folder: Path) -> None:
        self._ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder), "load_inplace": True}, None)

    def unload_adapters(self, names: list[str]) -> None:
        for name in names:
            with suppress(InputError):  # a server that was restarted no longer has it
                self._ask("/v1/unload_lora_adapter", {"lora_name": name}, None)

    def load_weights(self, folder: Path | str) -> None:
        self._ask("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}, None)
        if b"false" in self._ask("/reset_prefix_cache", {}, None):
            raise self.error("cannot empty its prefix cache", "No other client may use it meanwhile.", BusyError)

    def reload_own_weights(self) -> None:
        """Undo any `load_weights`. Where that route is off, nobody can have replaced them."""
        with suppress(DisabledError, BusyError):  # only an adapter's new name is asked for next, which has no cache
            self.load_weights(self.base.root or self.base.id)

    def error(self, what: str, advice: str, kind: type[InputError] = InputError) -> InputError:
        return kind(f"objective.engine: the server at {self.url} {what}. {advice}")

    def _choice(self, model: str, ids: Sequence[int], decoding: Decoding, seed: int, **more: Any) -> _Choice:
        body = {
            "model": model,
            "prompt": list(ids),
            "seed": seed,
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "top_k": decoding.top_k,
            "top_p": decoding.top_p,
            "stop_token_ids": sorted(decoding.stop),
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
        }
        completion: _Completion = self._ask("/v1/completions", body | _NEUTRAL | more, _Completion)
        return completion.choices[0]

    def _ask(self, path: str, body: Any, kind: type | None) -> Any:
        """The answer as a `kind`, or else its bytes."""
        data = None if body is None else msgspec.json.encode(body)
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with self._opener.open(request, timeout=self.seconds) as response:
                content = response.read()
            return msgspec.json.decode(content, type=kind) if kind else content
        except urllib.error.HTTPError as error:
            with error:
                raise self._refusal(path, error.code, error.read(600).decode(errors="replace").strip()) from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise self.error(f"does not answer ({cause})", "Start it, or mend the URL.", UnavailableError) from None
        except msgspec.DecodeError as error:
            raise self.error(f"does not answer {path} as vLLM does ({error})", "Check the URL.") from None

    def _refusal(self, path: str, status: int, text: str) -> InputError:
        advice = "See its log."
        if status in (401, 403):
            advice = "Set VLLM_API_KEY to its key."
        elif path in _ENABLED_BY:
            advice = f"Start it with {_ENABLED_BY[path]}, on a host that sees objective.engine_folder."
        # After a restart, the adapter is not found.
        transient = status >= 500 or status == 429 or (status == 404 and path == "/v1/completions")
        kind = UnavailableError if transient else DisabledError if status in (403, 404) else InputError
        return self.error(f"answers {path} with {status}: {text!r}", advice, kind)
