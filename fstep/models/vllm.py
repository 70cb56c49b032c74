"""A vLLM server as the engine. It is sent the weights before each rollout, and must show that it samples with them.

A server does not say which weights it has: its model keeps its name when it restarts, or when any client replaces them.
So it scores a fixed text, the probe. That must give what fstep computes once the weights are sent, and must give the
same again after each batch of requests. Otherwise the weights are sent again, and the batch is drawn again.

The rollouts that are under way with a lag have different weights, so they take turns on the server.
"""

import functools
import math
import shutil
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

from fstep import waiting
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.tasks import aside_on_first_rank
from fstep.data.cache import file_digest
from fstep.data.example import Example, Tokens
from fstep.errors import InputError
from fstep.hf import pretrained
from fstep.hf.pretrained import Pretrained
from fstep.hf.quantized import Quantized
from fstep.models.exporting import export
from fstep.models.model import VALUE_HEAD, Model
from fstep.models.sampler import Decoding, Generate, Reply, Request, refuse_pictures
from fstep.models.scratch import Scratch
from fstep.models.vllm_server import PROBE, Server, UnavailableError

Scores = list[float]
"""The log-probabilities of the probe's tokens."""

_REQUESTS_AT_ONCE = 256
_DRAWS = 3  # of one batch, while the server's weights keep changing
# Mean gaps between two sets of scores. They allow for fp32, for bf16, and for 4 bits.
_FP32_GAP = 1e-4
_BF16_GAP = 0.1
_QUANTIZED_GAP = 0.5


@attrs.define(eq=False)
class _Held:
    """What a run has on the server and on the disk, to take back when it ends."""

    scratch: Scratch
    adapters: list[str] = attrs.field(factory=list)
    scores: Scores = attrs.field(factory=list)
    """The server's, once it had the latest weights."""


@attrs.frozen(eq=False)
class _Weights:
    """One rollout's weights, as written for the server."""

    folder: Path
    adapter: str | None
    """Their name on the server, if they are an adapter."""
    ours: Scores


class Vllm:
    """An `Engine` that samples on a server. Every rank writes the weights, and the first alone talks to it."""

    def __init__(self, model: Model, server: Server, folder: str | None) -> None:
        self._model = model
        self._server = server
        self._probe = model.tokenizer.encode(PROBE)[: (model.info.context_length or 1000) - 1]
        self._name = f"fstep-{uuid.uuid4().hex[:8]}"
        self._can_reload = _can_reload(model.pretrained)
        self._rollouts = 0
        self._spent: list[Path] = []
        """The folders of the rollouts that have ended."""
        self._sent: Path | None = None
        self._turn = threading.Lock()
        self._allowed_gap = _QUANTIZED_GAP
        self._rounding = 0.0
        """The gap that was left when all had been loaded twice, and so is the server's own."""
        self._last: tuple[Scores, Scores] | None = None
        """Its scores when they last changed, and ours then."""
        self._root = Path(model.ranks.group.from_first_rank(lambda: self._open(folder)))

    def _open(self, folder: str | None) -> str:
        """Make this run's folder, and remove the weights and the adapters of runs that were killed."""
        scratch = Scratch(folder)
        self._held = _Held(scratch)
        weakref.finalize(self, _clean_up, self._server, self._held, self._probe, self._can_reload)
        with suppress(InputError):  # the first rollout reports a server that is down
            orphans = [m.id for m in self._server.models() if m.parent and m.root and scratch.was_swept(Path(m.root))]
            self._server.unload_adapters(orphans)
        return str(scratch.path)

    def __call__(self, params: Params, decoding: Decoding, turns: float) -> Generate:
        model = self._model
        with torch.no_grad():
            batch = model.batch([Example((Tokens(self._probe, [1] * len(self._probe)),))])
            ours = model(params, batch).logprobs().tolist()
        # vLLM takes plain LoRA matrices as an adapter. DoRA and modules that train in full go merged.
        is_adapter = all(".lora_A." in name or ".lora_B." in name or name in VALUE_HEAD for name in params)
        if not self._rollouts:
            model.ranks.group.on_first_rank(lambda: self._persist(self._check_model, ours, decoding, is_adapter))
        self._rollouts += 1
        in_bf16 = model.execution.dtype == torch.bfloat16 and not is_adapter
        folder = self._root / str(self._rollouts)
        # A new name each time, since the server's prefix cache may outlive a change of an adapter in place.
        weights = _Weights(folder, f"{self._name}-{self._rollouts}" if is_adapter else None, ours)
        weakref.finalize(weights, self._spent.append, folder)
        export(model, params, folder, dtype="bf16" if in_bf16 else "fp32", merge=not is_adapter)

        def complete(request: Request, key: Key) -> Reply:
            limited = attrs.evolve(decoding, max_new_tokens=request.limit)
            seed = key.fold(*request.name).seed
            return self._server.complete(weights.adapter or self._server.base.id, request.ids, limited, seed)

        def generate(requests: Sequence[Request], key: Key) -> list[Reply]:
            refuse_pictures(requests)
            jobs = [functools.partial(complete, request, key) for request in requests]
            replies = aside_on_first_rank(model.ranks.group, lambda: self._persist(self._draw, jobs, weights))
            return [Reply(*reply) for reply in replies]

        return generate

    def _draw(self, jobs: Sequence[Callable[[], Reply]], weights: _Weights) -> list[Reply]:
        """Run the requests until the server still has our weights after them. No other client can have sent those."""
        adapter = weights.adapter
        for attempt in range(_DRAWS):
            if attempt or self._sent != weights.folder:
                self._send(weights)
            replies = waiting.run_all(jobs, _REQUESTS_AT_ONCE)
            # A server repeats its scores unless other requests share their batch, as those for other adapters may.
            noise = min(2 * self._rounding, _BF16_GAP) if adapter or attempt else 0
            if _gap(self._scores(adapter), self._held.scores) <= noise + _FP32_GAP:
                return replies
        raise self._server.error(
            f"lost our weights while it sampled, {_DRAWS} times in a row",
            "Another run is sending it whole weights, or it keeps restarting. Give this run a server of its own.",
        )

    def _persist(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run `work` when it is its turn. A server that has worked is retried, and is then sent the weights again."""

        def persist() -> Any:
            deadline = math.inf
            pause = 0.0
            while True:
                try:
                    with self._turn:
                        waiting.raise_after_grace(started)
                        return work(*arguments)
                except UnavailableError as error:
                    self._sent = None  # it may have restarted
                    if self._last is None:
                        raise
                    deadline = min(deadline, time.monotonic() + self._server.seconds)
                    pause = min(2 * pause or 0.1, 5)
                    if time.monotonic() + pause > deadline:
                        raise InputError(
                            f"{error} It was tried again for objective.engine_timeout, {self._server.seconds:g} "
                            "seconds. The same command goes on once it is back."
                        ) from None
                time.sleep(pause)

        started = time.monotonic()
        return waiting.call_with_limit(persist, math.inf)

    def _check_model(self, ours: Scores, decoding: Decoding, is_adapter: bool) -> None:
        """Refuse a wrong server before anything is sent, since whole weights would overwrite its model."""
        model = self._model
        server = self._server
        name = model.info.name
        server.check(model.tokenizer, decoding.max_new_tokens, decoding.temperature)
        theirs = server.base.root or server.base.id
        same_files = _is_same_name(theirs, name) or _has_same_files(Path(theirs), model.pretrained)
        if is_adapter and same_files is False:
            raise server.error(f"serves another model, {theirs}: its weights are not ours", f"Start it with {name}.")
        gap = 0 if same_files or _is_same_name(server.base.id, name) else _gap(self._scores(None), ours)
        if gap > _BF16_GAP:
            raise server.error(
                f"serves another model, {theirs}: its log-probabilities differ from ours by {gap:.2g}",
                f"Start it with {name}. If it is a copy of that, add --served-model-name {name}.",
            )
        # An adapter runs on the server's own weights. Unless they are known to be ours, a wide gap is no rounding.
        is_quantized = model.execution.precision == "fp8" or Quantized in map(type, model.frozen.values())
        if is_adapter and not is_quantized and not (same_files and self._can_reload):
            self._allowed_gap = _BF16_GAP

    def _send(self, weights: _Weights) -> None:
        """Have the server load the weights, and check by the probe that it now computes what we do."""
        server = self._server
        folder, adapter, ours = attrs.astuple(weights, recurse=False)
        self._sent = None
        theirs = self._load(folder, adapter)
        if _gap(theirs, ours) > 2 * self._rounding + _FP32_GAP:
            # This is its rounding, or else it has just restarted, or has another run's weights.
            if adapter and self._can_reload:
                server.reload_own_weights()
            theirs = self._load(folder, adapter)
            self._rounding = _gap(theirs, ours)
        self._held.scores = theirs
        while self._spent:
            shutil.rmtree(self._spent.pop(), ignore_errors=True)

        advice = "It must serve the model that trains, reload every weight that trains, and have no other client."
        gap = _gap(theirs, ours)
        if not gap <= self._allowed_gap:
            raise server.error(f"was sent our weights, but its log-probabilities differ from ours by {gap:.2g}", advice)
        if self._last is None:  # this is its rounding, so a far larger gap means that it took only some of the weights
            self._allowed_gap = min(_QUANTIZED_GAP, 10 * gap + 1e-3)
        # An update can be smaller than the server's rounding, so ours must first have moved well beyond that.
        if self._last is None or np.abs(np.subtract(theirs, self._last[0])).max() > 1e-5:
            self._last = theirs, ours
        elif gap > 4 * _gap(*self._last) + _FP32_GAP:
            raise server.error("did not take the new weights: its log-probabilities have not changed", advice)
        self._sent = folder

    def _load(self, folder: Path, adapter: str | None) -> Scores:
        server = self._server
        adapters = self._held.adapters
        server.check_same_model()
        if adapter:
            server.load_adapter(adapter, folder)
            server.unload_adapters([older for older in adapters if older != adapter])
            adapters[:] = [adapter]
        else:
            server.load_weights(folder)
        return self._scores(adapter)

    def _scores(self, adapter: str | None) -> Scores:
        return self._server.score(adapter or self._server.base.id, self._probe)


def _gap(first: Scores, second: Scores) -> float:
    return float(np.abs(np.subtract(first, second)).mean())


def _is_same_name(first: str, second: str) -> bool:
    return Path(first).resolve() == Path(second).resolve()


def _has_same_files(folder: Path, source: Pretrained) -> bool | None:
    """Whether the weights in `folder` are the base's. None if they cannot be read here, or are stored another way."""
    with suppress(OSError, InputError):
        pairs = [(file, folder / file.name) for file in source.weight_files()]
        if all(ours.stat().st_size == theirs.stat().st_size for ours, theirs in pairs):
            return all(file_digest(ours) == file_digest(theirs) for ours, theirs in pairs)
    return None


def _can_reload(source: Pretrained) -> bool:
    """Whether a server can load this base again. It would forget a revision, and may fail on quantized weights."""
    revisions = {
        label.removeprefix(f"{source.base}@") for label in source.commits if label.startswith(f"{source.base}@")
    }
    return revisions <= {"main"} and not pretrained.quantization(source.config)


def _clean_up(server: Server, held: _Held, probe: list[int], can_reload: bool) -> None:
    """Leave the server as it was started, unless it has another run's weights by now."""
    impatient = Server(server.url, 5)
    impatient.unload_adapters(held.adapters)
    with suppress(InputError):
        sent_whole = held.scores and not held.adapters
        if can_reload and sent_whole and _gap(impatient.score(server.base.id, probe), held.scores) <= _FP32_GAP:
            server.reload_own_weights()
    held.scratch.remove()
