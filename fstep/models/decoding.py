"""The forward passes that sampling makes: with fstep's cache, with the model's own, or without one.

It also says how much memory they may take, and replays a step: on a GPU as a CUDA graph, and on a CPU by `replay`.
"""

import functools
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core import autograd
from fstep.core.loss_scale import overflow_error
from fstep.core.ranks import device_memory, to_device
from fstep.core.state import Params
from fstep.data.batch import Forest, forest
from fstep.data.example import Example, Tokens
from fstep.kernels.choice import Function, Shapes, fast
from fstep.kernels.decoding import Past
from fstep.kernels.linear import LINEAR
from fstep.models import layout, routing
from fstep.models.capabilities import LogitTransform, alone, with_pictures
from fstep.models.model import Model
from fstep.models.replay import Recording, Replays
from fstep.models.routing import Recorder, Trail
from fstep.models.runner import OwnCache

CPU_SHARE = 1 / 8
"""The most of a host's memory that sampling takes unasked, since other programs need it too."""
_WEIGHTS_SHARE = 0.6  # the most of sampling's memory that copies of weights take
_PREFILL_WIDTHS = 24  # one layer's activations for a token, as a multiple of the model's width
_LOGIT_COPIES = 6  # in fp32, while a token is drawn
STRIDE = 16  # a GPU draws this many tokens between two looks at which samples have ended
_RECORDED_STEPS = 16  # fewer tokens do not repay a recording
_RECORDED_WIDTH = 256  # a narrower model's step is short anyway
_CAPTURING = threading.Lock()  # the watch for syncs is a setting of the whole process


class Way(NamedTuple):
    """How one batch of samples gets its logits."""

    advance: Callable[[list[int], list[list[int]], Tensor | None], Tensor]
    """The next logits of the running slots, from all slots' tokens as last read, and the running ones' newest."""
    stride: int = 1
    """The tokens that may be drawn before they are read."""
    cache: layout.Cache | None = None
    trail: Trail | None = None
    """Where the routes go, if they are recorded."""


class Passes:
    """The passes of one turn of sampling. Ranks in lockstep make each of them together."""

    def __init__(self, model: Model, params: Params, steps: int, routes: bool = False) -> None:
        """`steps` is the most tokens that any sample may draw. With `routes`, a mixture's routing is recorded."""
        self._recorder = Recorder() if routes and model.capabilities.picks else None
        self._model = model
        self._capabilities = model.capabilities
        self._vocab_size = model.info.vocab_size  # a head may be padded beyond it
        self._finite: list[Tensor] = []
        self.room = _allowed_bytes(model)
        """The bytes that are left for caches and activations."""
        for_weights = _WEIGHTS_SHARE * self.room
        call = model.forward_pass(params)
        weights = attrs.evolve(call.weights, copies=autograd.copies())
        # On a CPU a recorded step rounds otherwise, so in an exact run neither memory nor sharding may decide on it.
        fixed = model.ranks.exact and model.device.type == "cpu"
        may_record = _may_record(model, steps) and not (fixed and any(map(weights.converts, weights.weights)))
        if not weights.placement.in_lockstep:
            weights, size = (weights.as_gathered() if model.ranks.exact else weights).converted(for_weights)
            self.room -= size
        elif size := _weight_bytes(model, params) if fixed else _gathered_bytes(model, params):
            weights = weights.gathered()
            self.room = max(self.room - size, (1 - _WEIGHTS_SHARE) * self.room)
        self._placement = weights.placement
        self._is_local = not (self._placement.in_lockstep or model.placement.splits_blocks)
        self._replays: Replays | None = None
        if self._is_local and may_record and not any(map(weights.converts, weights.weights)):
            copy = _weight_bytes(model, params)
            if fixed or size + copy <= for_weights:
                self._replays = Replays(weights.dtype)
                self.room -= copy
        execution = attrs.evolve(call.execution, compile=False)
        self._call = attrs.evolve(call, weights=weights, routers=False, routing=self._recorder, execution=execution)
        self._head = self._capabilities.head_weights(self._call)
        if self._head.keys() <= {"weight", "bias"}:
            self._head = {name: weights.matrix(weight).cast for name, weight in self._head.items()}

    def cached(self, prompts: list[Tokens], samples: int, steps: int, earlier: Sequence[layout.Earlier]) -> Way:
        """On the packed path. `earlier` is empty, or has the start of each prompt in an earlier turn's cache."""
        device, runner, to_head = self._model.device, self._capabilities.packed, self._capabilities.to_head
        assert runner is not None
        static = device.type == "cuda"
        batch = _uncached_tokens(prompts, earlier).to(device)
        cache = layout.Cache(batch, samples, steps, self._call.weights.dtype, static, earlier)
        first = (
            layout.Resuming(batch, earlier, cache) if earlier else layout.Packed(batch, layout.planner(batch), cache)
        )
        call = attrs.evolve(self._call, layout=first)
        # On a GPU a sample runs on past its limit, and so perhaps past the model's last position.
        context = self._model.info.context_length
        last = context - 1 if context and max(map(len, prompts)) + steps > context else None

        trail = Trail() if self._recorder else None
        # A replayed step runs no Python, so it leaves its routes here. It may compute up to twice its rows.
        shape = 2 * len(prompts) * samples, routing.width(self._capabilities.picks)
        routes = torch.zeros(shape, dtype=torch.long, device=device) if trail else None

        def prefill() -> Tensor:
            nonlocal call
            self._placement.runs(1)
            shown = with_pictures(self._capabilities, call, batch)
            if shown.media and shown.media.shifts is not None:
                cache.shift(shown.media.shifts)
            features = runner.run(shown, batch.tokens, batch.tokens, batch, to_head)[0][batch.lasts()]
            if trail:
                trail.prompts = self._routes().short()[batch.paths].split([span.length for span in batch.spans])
            call = self._call  # which lets go of the earlier turn's caches
            return self._logits(features).repeat_interleave(samples, 0)

        forward = functools.partial(self._forward, batch, last, routes)
        run = self._replays.of(forward, cache) if self._replays else functools.partial(forward, layout.Decoding(cache))

        def decode(newest: Tensor) -> Tensor:
            return run(newest, cache.advance())

        step: Callable[[Tensor], Tensor] = decode
        rows = 0

        def advance(running: list[int], tokens: list[list[int]], newest: Tensor | None) -> Tensor:
            nonlocal rows, step
            if newest is None:
                return prefill()
            if len(running) != rows:
                cache.keep(to_device(torch.tensor(running), device))
                rows = len(running)
                step = Replayed(decode) if static and self._is_local else decode
            logits = step(newest)
            if trail and routes is not None:
                trail.add(running, routes[:rows])
            return logits

        return Way(advance, STRIDE if static else 1, cache, trail)

    def of_changing_rows(self, cache: layout.Cache) -> Callable[[Tensor, Tensor], Tensor]:
        """The logits after a new token at each position, for a cache whose rows come and go."""
        batch = forest([Example((Tokens([0], [0]),))]).to(self._model.device)
        forward = functools.partial(self._forward, batch, None, None)
        if self._replays:
            return self._replays.of_changing_rows(forward, cache)
        return functools.partial(forward, layout.Decoding(cache))

    def _forward(
        self,
        batch: Forest,
        last: int | None,
        routes: Tensor | None,
        mixers: layout.Layout,
        tokens: Tensor,
        positions: Tensor,
    ) -> Tensor:
        """One step of decoding. No position goes beyond `last`."""
        runner = self._capabilities.packed
        assert runner is not None
        nodes = attrs.evolve(batch, tokens=tokens, depth=positions.clamp(max=last) if last else positions)
        self._placement.runs(1)
        call = attrs.evolve(self._call, layout=mixers)
        features = runner.run(call, tokens, tokens, nodes, self._capabilities.to_head)[0]
        if routes is not None:
            routes[: len(tokens)].copy_(self._routes())
        return self._logits(features, mixers.linear if isinstance(mixers, Recording) else None)

    def _routes(self) -> Tensor:
        """Those of the last pass, a row a token."""
        assert self._recorder is not None
        return self._recorder.routes()

    def own_cache(self, prompt: Tokens, samples: int) -> Way:
        """Through the model's own cache, which serves one prompt."""
        device = self._model.device
        cache = OwnCache(self._capabilities.plain, self._call, self._capabilities.to_head)
        rows = dict.fromkeys(range(samples), 0)  # each slot's, in the cache
        trail = Trail() if self._recorder else None

        def feed(tokens: Tensor, running: list[int] | None = None) -> Tensor:
            self._placement.runs(1)
            logits = cache.feed(tokens)[:, : self._vocab_size]
            if trail and running:
                trail.add(running, self._routes())
            elif trail:
                trail.prompts = [self._routes()]
            return logits

        def advance(running: list[int], tokens: list[list[int]], newest: Tensor | None) -> Tensor:
            nonlocal rows
            if newest is None:
                return feed(torch.tensor([prompt.ids.tolist()], device=device)).expand(samples, -1)
            if len(running) < len(rows) or len(tokens[running[0]]) == 1:
                cache.select([rows[slot] for slot in running], device)
                rows = {slot: row for row, slot in enumerate(running)}
            return feed(newest[:, None], running)

        return Way(advance, trail=trail)

    def uncached(self, prompts: list[Tokens], samples: int) -> Way:
        """By running each whole sequence for each token."""
        trail = Trail() if self._recorder else None

        def last_features(slot: int, drawn: list[int]) -> Tensor:
            self._placement.runs(1)
            prompt = prompts[slot // samples]
            ids = [*prompt.ids, *drawn]
            row = torch.tensor(ids, device=self._model.device)
            features = alone(self._capabilities, self._call, Tokens(ids, [0] * len(ids), prompt.media), row, row)[0]
            if trail and drawn:
                trail.add([slot], self._routes()[-1:])
            elif trail and slot % samples == 0:
                trail.prompts = [*trail.prompts, self._routes()]
            return features[-1]

        def advance(running: list[int], tokens: list[list[int]], newest: Tensor | None) -> Tensor:
            return self._logits(torch.stack([last_features(slot, tokens[slot]) for slot in running]))

        return Way(advance, trail=trail)

    def watching(self, way: Way) -> Way:
        """In fp16, `way` with a look at its logits, which `finish` reads. From NaN it would draw token 0 for good."""

        def advance(running: list[int], tokens: list[list[int]], newest: Tensor | None) -> Tensor:
            logits = way.advance(running, tokens, newest)
            self._finite.append(logits.amax().isfinite())
            return logits

        return way._replace(advance=advance) if self._call.execution.precision == "fp16" else way

    def finish(self) -> None:
        """Go on in lockstep until every rank is done, and then raise if any logits overflowed."""
        filler = torch.zeros(1, dtype=torch.long, device=self._model.device)
        while self._placement.runs(0):
            self._capabilities.plain.run(self._call, filler, filler, None, self._capabilities.to_head)
        if self._finite and not torch.stack(self._finite).all():
            raise overflow_error(f"Sampling from {self._model.info.name}")

    def _logits(self, features: Tensor, kernel: Function | None = None) -> Tensor:
        dtype = self._call.weights.dtype
        if not kernel and features.is_cpu and features.dtype == dtype:
            kernel = fast(LINEAR, Shapes.of(features, False))
        if kernel and (make_head := self._capabilities.linear_head(self._call, features)):
            head = make_head()
            logits = LogitTransform(head.scale, head.cap)(kernel(features, head.weight, head.bias, None).float())
        else:
            logits = self._capabilities.logits(dtype, self._head, features)
        return logits[:, : self._vocab_size]


def _uncached_tokens(prompts: list[Tokens], earlier: Sequence[layout.Earlier]) -> Forest:
    """The tokens that no cache holds, at their positions in the prompts."""
    if not earlier:
        return forest([Example((prompt,)) for prompt in prompts])
    starts = [part.length for part in earlier]
    rests = [Tokens(p.ids[start:], p.weights[start:]) for p, start in zip(prompts, starts, strict=True)]
    batch = forest([Example((rest,)) for rest in rests], sharing="none")
    offsets = torch.tensor(starts).repeat_interleave(torch.tensor([len(rest) for rest in rests]))
    return attrs.evolve(batch, depth=batch.depth + offsets)


def prompt_bytes(model: Model, length: int, uncached: int, samples: int, steps: int) -> int:
    """The bytes for `samples` of `steps` tokens, after a prompt of which `uncached` tokens are in no cache yet."""
    capabilities, itemsize = model.capabilities, model.execution.dtype.itemsize
    cache = itemsize * capabilities.cached_per_token * Past.tokens(model.device, length, samples, steps)
    states = 4 * capabilities.cached_per_sequence * (1 + 3 * samples)  # a step holds the old ones and makes new ones
    prefill = itemsize * _PREFILL_WIDTHS * model.width * uncached
    logits = 4 * _LOGIT_COPIES * capabilities.width * samples
    layers = len(capabilities.plain.layer_weight_names) if _may_record(model, steps) else 0
    recorded = 4 * _PREFILL_WIDTHS * model.width * layers * samples  # a recording keeps every layer's activations
    return cache + states + max(prefill, logits + recorded)


def _may_record(model: Model, steps: int) -> bool:
    """Whether a CPU gains by recording a step, if there is room for a copy of the weights."""
    suits = model.device.type == "cpu" and model.execution.precision in ("fp32", "bf16")
    packed = model.capabilities.packs_without_padding
    return suits and packed and steps >= _RECORDED_STEPS and model.width >= _RECORDED_WIDTH


def _weight_bytes(model: Model, params: Params) -> int:
    """The bytes of all the weights, in the dtype of the matmuls."""
    return sum(weight.shape.numel() for weight in model.weights(params).values()) * model.execution.dtype.itemsize


def _allowed_bytes(model: Model) -> float:
    """The bytes that sampling may hold. A run has them in its settings, and otherwise they follow what is free."""
    if gigabytes := model.execution.sampling_gb:
        return gigabytes * 1e9
    memory = device_memory(model.device)
    if model.device.type != "cuda":
        return CPU_SHARE * memory
    free = max(memory - torch.cuda.memory_allocated(model.device), 2**20)
    return float(2 ** math.floor(math.log2(0.75 * free)))  # coarse, so that one call batches as the last did


def _gathered_bytes(model: Model, params: Params) -> int:
    """The bytes of the gathered weights, or 0 if they would take more than a quarter of any rank's memory."""
    size = _weight_bytes(model, params)
    return 0 if model.ranks.all_reduce_max(int(size > device_memory(model.device) / 4), everyone=True) else size


class _LastGraphs(threading.local):
    """A thread's last graph on each device. The next takes over its memory, which torch would otherwise keep."""

    def __init__(self) -> None:
        self.by_device: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


class Replayed:
    """`step` as a CUDA graph, which the host launches in one call in place of thousands.

    `step` must keep its shapes, and change its state only in place. Each result is overwritten by the next call.
    It is captured after a call that does not wait for the device. The first may wait while it chooses its kernels. If
    the second waits too, as a dynamic RoPE does, the step goes on being run.
    """

    _last = _LastGraphs()

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self._step = step
        self._calls = 0
        self._waits = True
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        self._calls += 1
        if self._waits:
            return self._watched(x) if self._calls <= 2 else self._step(x)
        self._captured = self._captured or self._capture(x.clone())
        graph, argument, result = self._captured
        argument.copy_(x)
        graph.replay()
        return result

    def _watched(self, x: Tensor) -> Tensor:
        with _CAPTURING, warnings.catch_warnings(record=True, action="always") as caught:
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._step(x)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        self._waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        return result

    def _capture(self, x: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        """Record the step by hand: `torch.cuda.graph` would wait for the device and empty the allocator's cache."""
        stream, last = self._last.by_device.get(x.device) or (torch.cuda.Stream(x.device), None)
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.stream(stream):
            graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
            try:
                result = self._step(x)
            finally:
                graph.capture_end()
        self._last.by_device[x.device] = stream, graph
        return graph, x, result
