"""A vLLM server as the engine. Before each rollout it is sent the weights, and must show that it took them."""

import functools
import math
import shutil
import tempfile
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
from numpy.typing import NDArray

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.example import Example, Tokens
from fstep.models.exporting.exporter import export
from fstep.models.model import VALUE_HEAD, Model
from fstep.models.sampling.decoding import Decoding
from fstep.models.sampling.engine import Generate, Reply, Request, from_first_rank, refuse_pictures
from fstep.models.sampling.vllm_server import PROBE, Server, UnavailableError
from fstep.validation import settings, waiting
from fstep.validation.errors import InputError

Floats = NDArray[np.float64]
_AT_ONCE = 256
# Mean gaps between the server's log-probabilities and ours: the first allows for bf16, and the second for 4 bits.
_SAME_MODEL, _SAME_WEIGHTS = 0.1, 0.5


class Vllm:
    """Every rank writes the weights together, and the first alone talks to the server."""

    def __init__(self, model: Model, server: Server, folder: str | None) -> None:
        self._model, self._server, self._sent, self._allowed = model, server, 0, _SAME_WEIGHTS
        self._probe = model.tokenizer.encode(PROBE)[: (model.info.context_length or 1000) - 1]
        self._root = Path(from_first_rank(model.ranks, lambda: _scratch(folder)))
        self._name = f"fstep-{uuid.uuid4().hex[:8]}"
        self._adapters: list[str] = []
        """Those of ours that the server holds."""
        self._last: tuple[Floats, Floats] | None = None
        """Its log-probabilities of the probe when they last changed, and ours then."""
        if model.ranks.rank == 0:
            weakref.finalize(self, _clean_up, Server(server.url, 5), self._adapters, self._root)

    def __call__(self, params: Params, decoding: Decoding, turns: bool) -> Generate:
        model, server, first = self._model, self._server, not self._sent
        with torch.no_grad():
            batch = model.batch([Example((Tokens(self._probe, [1] * len(self._probe)),))])
            ours = model(params, batch).logprobs().double().cpu().numpy()
        if first:
            self._on_server(lambda: self._check_model(ours, decoding))
        # vLLM takes plain LoRA matrices as an adapter. DoRA and modules that train in full go merged.
        adapter = all(".lora_A." in name or ".lora_B." in name or name in VALUE_HEAD for name in params)
        self._sent += 1
        folder, narrow = self._root / str(self._sent), model.execution.dtype == torch.bfloat16 and not adapter
        export(model, params, folder, dtype="bf16" if narrow else "fp32", merge=not adapter, rounding="nearest")
        # A new name each time, since the server's prefix cache may outlive a change of an adapter in place.
        name = f"{self._name}-{self._sent}" if adapter else None
        send = functools.partial(self._send, folder, name, ours)
        self._on_server(send)

        def generate(requests: Sequence[Request], key: Key) -> list[Reply]:
            refuse_pictures(requests)

            def complete(request: Request) -> Reply:
                how, seed = attrs.evolve(decoding, max_new_tokens=request.limit), key.fold(*request[:2]).seed
                return server.complete(name or server.base.id, request.ids, how, seed)

            jobs = [functools.partial(complete, request) for request in requests]
            return [Reply(*reply) for reply in self._on_server(lambda: waiting.each(jobs, _AT_ONCE), send)]

        return generate

    def _on_server(self, work: Callable[[], Any], restore: Callable[[], None] = lambda: None) -> Any:
        """A server that has worked is tried again for a while. If it was restarted, it needs `restore` first."""

        def persist() -> Any:
            deadline, pause = math.inf, 0.0
            while True:
                try:
                    if pause:
                        restore()
                    return work()
                except UnavailableError as error:
                    if self._last is None:
                        raise
                    deadline, pause = min(deadline, time.monotonic() + self._server.seconds), min(2 * pause or 0.1, 5)
                    if time.monotonic() + pause > deadline:
                        raise InputError(
                            f"{error} It was tried again for objective.engine_timeout, {self._server.seconds:g} "
                            "seconds. The same command goes on once it is back."
                        ) from None
                time.sleep(pause)

        return from_first_rank(self._model.ranks, lambda: waiting.call(persist, math.inf))

    def _check_model(self, ours: Floats, decoding: Decoding) -> None:
        """Before anything is sent, since whole weights would overwrite whichever model the server has."""
        server, base, name = self._server, self._server.base, self._model.info.name
        server.check(self._model.tokenizer, decoding.max_new_tokens)
        named = any(each and Path(each).resolve() == Path(name).resolve() for each in (base.id, base.root))
        if not named and (gap := np.abs(server.score(base.id, self._probe) - ours).mean()) > _SAME_MODEL:
            raise server.error(
                f"serves another model, {base.root or base.id}: its log-probabilities differ from ours by {gap:.2g}",
                f"Start it with {name}. If it is a copy of that, add --served-model-name {name}.",
            )
        if decoding.temperature != 1:
            # With one token to choose from, that token's processed log-probability is 0.
            starts = (self._probe[:end] for end in (2, 3, 4))
            replies = (server.complete(base.id, ids, Decoding(1, top_k=1), 0) for ids in starts)
            if any(reply.logprobs and reply.logprobs[0] < -1e-4 for reply in replies):
                raise server.error(
                    "gives log-probabilities that leave out objective.temperature",
                    "Start it with --logprobs-mode processed_logprobs.",
                )

    def _send(self, folder: Path, name: str | None, ours: Floats) -> None:
        server = self._server
        if name:
            server.load_adapter(name, folder)
            _unload(server, [older for older in self._adapters if older != name])
            self._adapters[:] = [name]
        else:
            server.load_weights(folder)
        for older in set(self._root.iterdir()) - {folder}:
            shutil.rmtree(older, ignore_errors=True)
        theirs = np.array(server.score(name or server.base.id, self._probe))
        advice = "It must serve the model that trains, reload every weight that trains, and have no other client."
        if not (gap := np.abs(theirs - ours).mean()) <= self._allowed:
            raise server.error(f"was sent our weights, but its log-probabilities differ from ours by {gap:.2g}", advice)
        if self._last is None:  # this is its rounding, so a far larger gap means that it took only some of the weights
            self._allowed = min(_SAME_WEIGHTS, 10 * gap + 1e-3)
        # An update can be smaller than the server's rounding, so ours must first have moved well beyond that.
        if self._last is None or np.abs(theirs - self._last[0]).max() > 1e-5:
            self._last = theirs, ours
        elif gap > 4 * np.abs(self._last[0] - self._last[1]).mean() + 1e-4:
            raise server.error("did not take the new weights: its log-probabilities have not changed", advice)


def _scratch(folder: str | None) -> str:
    """The server may run as another user."""
    parent = Path(folder or tempfile.gettempdir()).expanduser()
    with settings.using_path(str(parent), "objective.engine_folder"):
        (path := parent.resolve() / f"fstep-engine-{uuid.uuid4().hex}").mkdir(parents=True)
    return str(path)


def _unload(server: Server, adapters: list[str]) -> None:
    for name in adapters:
        with suppress(InputError):  # a server that was restarted no longer has it
            server.unload_adapter(name)


def _clean_up(server: Server, adapters: list[str], root: Path) -> None:
    _unload(server, adapters)
    shutil.rmtree(root, ignore_errors=True)
