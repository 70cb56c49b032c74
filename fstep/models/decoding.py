"""The forward passes that sampling makes, in each of its ways: with fstep's cache, with the model's own, or without."""

import math
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core import autograd as constancy
from fstep.core.loss_scale import overflow_error
from fstep.core.ranks import device_memory
from fstep.core.state import Params
from fstep.data.batch import Forest, forest, to_device
from fstep.data.example import Example, Tokens
from fstep.kernels.choice import Shapes, fast
from fstep.kernels.linear import LINEAR
from fstep.models.cache import Cache, Earlier
from fstep.models.capabilities import LogitTransform
from fstep.models.features import alone, with_pictures
from fstep.models.forward_pass import ForwardPass
from fstep.models.model import Model
from fstep.models.own_cache import OwnCache
from fstep.models.runner import Runner

# What a batch of samples takes of the device's memory, and how much of that sampling may use.


CPU_SHARE = 1 / 8
"""The most of a host's memory that sampling takes unasked, since other programs need it too."""
_PREFILL_WIDTHS = 24  # one layer's activations for a token, as a multiple of the model's width
_LOGIT_COPIES = 6  # in fp32, while a token is drawn


def allowed(model: Model) -> float:
    """The bytes that sampling may hold. A run has them in its settings, and otherwise they follow what is free."""
    if gigabytes := model.execution.sampling_gb:
        return gigabytes * 1e9
    memory = device_memory(model.device)
    if model.device.type != "cuda":
        return CPU_SHARE * memory
    free = max(memory - torch.cuda.memory_allocated(model.device), 2**20)
    return float(2 ** math.floor(math.log2(0.75 * free)))  # coarse, so that one call batches as the last did


def of_prompt(model: Model, length: int, unseen: int, samples: int, steps: int) -> int:
    """The bytes for `samples` of `steps` tokens, after a prompt of which `unseen` tokens are in no cache yet."""
    can, itemsize = model.capabilities, model.execution.dtype.itemsize
    cache = itemsize * can.cached_per_token * (length + samples * steps)
    states = 4 * can.cached_per_sequence * (1 + 3 * samples)  # a step holds the old ones and makes new ones
    prefill = itemsize * _PREFILL_WIDTHS * model.width * unseen
    logits = 4 * _LOGIT_COPIES * can.width * samples
    return cache + states + max(prefill, logits)


# Replaying a step of sampling as a CUDA graph, which the host launches in one call in place of thousands.


_CAPTURING = threading.Lock()  # the watch for syncs is a setting of the whole process


class _Own(threading.local):
    """A thread's last graph on each device. The next takes over its memory, which torch would otherwise keep."""

    def __init__(self) -> None:
        self.last: dict[torch.device, tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]] = {}


_OWN = _Own()


class Replayed:
    """`step` must keep its shapes, and change its state only in place. Each result is overwritten by the next call.

    The first call chooses the kernels, and the second is watched. If that one waits for the device, as a dynamic RoPE
    does, the step cannot be captured and goes on being run.
    """

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self._step, self._calls, self._waits = step, 0, False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        self._calls += 1
        if self._calls == 2:
            return self._watched(x)
        if self._calls == 1 or self._waits:
            return self._step(x)
        graph, given, result = self._captured = self._captured or self._capture(x.clone())
        given.copy_(x)
        graph.replay()
        return result

    def _watched(self, x: Tensor) -> Tensor:
        with _CAPTURING, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._step(x)
            finally:
                torch.cuda.set_sync_debug_mode(before)
        self._waits = any("called a synchronizing" in str(warning.message) for warning in caught)
        return result

    def _capture(self, x: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        """`torch.cuda.graph` would first wait for the device and empty the allocator's cache."""
        stream, last = _OWN.last.get(x.device) or (torch.cuda.Stream(x.device), None)
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.stream(stream):
            graph.capture_begin(last.pool() if last else None, capture_error_mode="thread_local")
            try:
                result = self._step(x)
            finally:
                graph.capture_end()
        _OWN.last[x.device] = stream, graph
        return graph, x, result


_STRIDE = 16  # a GPU draws this many tokens between two looks at which samples have ended
_WEIGHTS_SHARE = 0.6  # the most of sampling's memory that dequantized weights take


class Way(NamedTuple):
    advance: Callable[[list[int], list[list[int]], Tensor | None], Tensor]
    """The next logits of the running slots, from all slots' tokens as last read, and the running ones' newest."""
    stride: int = 1
    """The tokens that may be drawn before they are read."""
    cache: Cache | None = None


class Passes:
    """Those of one turn of sampling. Ranks that gather their weights for each pass make it together."""

    def __init__(self, model: Model, params: Params) -> None:
        self._model, self._can, self._real = model, model.capabilities, model.info.vocab_size
        call = model.forward_pass(params)
        weights = attrs.evolve(call.weights, copies=constancy.copies())
        self._finite: list[Tensor] = []
        self.room = allowed(model)
        """The bytes that are left for caches and activations."""
        if not weights.placement.sharded:
            weights, size = weights.converted(_WEIGHTS_SHARE * self.room)
            self.room -= size
        elif size := _whole_size(model, params):
            weights = weights.gathered()
            self.room = max(self.room - size, (1 - _WEIGHTS_SHARE) * self.room)
        execution = attrs.evolve(call.execution, compile=False)
        self._call = attrs.evolve(call, weights=weights, routers=False, execution=execution)
        self._head = self._can.head_weights(self._call)
        if self._head.keys() <= {"weight", "bias"}:
            self._head = {place: weights.matrix(weight).narrow for place, weight in self._head.items()}

    def cached(self, prompts: list[Tokens], samples: int, steps: int, earlier: Sequence[Earlier]) -> Way:
        """`earlier` is empty, or has the start of each prompt in an earlier turn's cache."""
        device, runner, placement = self._model.device, self._can.packed, self._call.weights.placement
        batch, static = _unseen(prompts, earlier).to(device), device.type == "cuda"
        cache = Cache(batch, samples, steps, self._call.weights.dtype, static, earlier)
        # On a GPU a sample runs on past its limit, and so perhaps past the model's last position.
        context = self._model.info.context_length
        last = context - 1 if context and max(map(len, prompts)) + steps > context else None
        call, rows = attrs.evolve(self._call, cache=cache), 0
        replays = static and not (placement.sharded or self._model.placement.splits_blocks)
        assert runner is not None

        def decode(newest: Tensor) -> Tensor:
            positions = cache.advance()
            nodes = attrs.evolve(batch, tokens=newest, depth=positions.clamp(max=last) if last else positions)
            return self._logits(self._run(runner, call, newest, nodes))

        step: Callable[[Tensor], Tensor] = decode

        def advance(running: list[int], tokens: list[list[int]], newest: Tensor | None) -> Tensor:
            nonlocal rows, step
            if newest is None:
                placement.runs(1)
                shown = with_pictures(self._can, call, batch)
                if shown.media and shown.media.shifts is not None:
                    cache.shift(shown.media.shifts)
                features = runner.run(shown, batch.tokens, batch.tokens, batch, self._can.to_head)[0][batch.lasts()]
                return self._logits(features).repeat_interleave(samples, 0)
            if len(running) != rows:
                cache.keep(to_device(torch.tensor(running), device))
                rows, step = len(running), Replayed(decode) if replays else decode
            return step(newest)

        return Way(advance, _STRIDE if static else 1, cache)

    def own_cache(self, prompt: Tokens, samples: int) -> Way:
        device, cache = self._model.device, OwnCache(self._can.plain, self._call, self._can.to_head)
        rows = dict.fromkeys(range(samples), 0)  # each slot's, in the cache

        def feed(tokens: Tensor) -> Tensor:
            self._call.weights.placement.runs(1)
            return cache.feed(tokens)[:, : self._real]

        def advance(running: list[int], tokens: list[list[int]], newest: Tensor | None) -> Tensor:
            nonlocal rows
            if newest is None:
                return feed(torch.tensor([prompt.ids.tolist()], device=device)).expand(samples, -1)
            if len(running) < len(rows) or len(tokens[running[0]]) == 1:
                cache.select([rows[slot] for slot in running], device)
                rows = {slot: row for row, slot in enumerate(running)}
            return feed(newest[:, None])

        return Way(advance)

    def uncached(self, prompts: list[Tokens], samples: int) -> Way:
        def advance(running: list[int], tokens: list[list[int]], newest: Tensor | None) -> Tensor:
            return self._logits(torch.stack([last(prompts[slot // samples], tokens[slot]) for slot in running]))

        def last(prompt: Tokens, drawn: list[int]) -> Tensor:
            self._call.weights.placement.runs(1)
            row = torch.tensor(ids := [*prompt.ids, *drawn], device=self._model.device)
            return alone(self._can, self._call, Tokens(ids, [0] * len(ids), prompt.media), row, row)[0][-1]

        return Way(advance)

    def watching(self, way: Way) -> Way:
        """In fp16, `way` with a look at its logits, which `check` reads. From NaN it would draw token 0 for good."""

        def advance(running: list[int], tokens: list[list[int]], newest: Tensor | None) -> Tensor:
            logits = way.advance(running, tokens, newest)
            self._finite.append(logits.amax().isfinite())
            return logits

        return way._replace(advance=advance) if self._call.execution.precision == "fp16" else way

    def check(self) -> None:
        if self._finite and not torch.stack(self._finite).all():
            raise overflow_error(f"Sampling from {self._model.info.name}")

    def until_all_finish(self) -> None:
        filler = torch.zeros(1, dtype=torch.long, device=self._model.device)
        while self._call.weights.placement.runs(0):
            self._can.plain.run(self._call, filler, filler, None, self._can.to_head)

    def _run(self, runner: Runner, call: ForwardPass, tokens: Tensor, nodes: Forest | None) -> Tensor:
        call.weights.placement.runs(1)
        return runner.run(call, tokens, tokens, nodes, self._can.to_head)[0]

    def _logits(self, features: Tensor) -> Tensor:
        can, kernel = self._can, fast(LINEAR, Shapes.of(features, False)) if features.is_cpu else None
        if kernel and self._call.weights.dtype == features.dtype and (parts := can.linear_head(self._call, features)):
            head = parts()
            logits = LogitTransform(head.scale, head.cap)(kernel(features, head.weight, head.bias, None))
        else:
            logits = can.logits(self._call.weights.dtype, self._head, features)
        return logits[:, : self._real]  # a head may be padded


def _unseen(prompts: list[Tokens], earlier: Sequence[Earlier]) -> Forest:
    """The tokens that no cache holds, at their positions in the prompts."""
    if not earlier:
        return forest([Example((prompt,)) for prompt in prompts])
    rests = [Tokens(p.ids[e.length :], p.weights[e.length :]) for p, e in zip(prompts, earlier, strict=True)]
    batch = forest([Example((rest,)) for rest in rests], sharing="none")
    starts = torch.tensor([e.length for e in earlier]).repeat_interleave(torch.tensor([len(rest) for rest in rests]))
    return attrs.evolve(batch, depth=batch.depth + starts)


def _whole_size(model: Model, params: Params) -> int:
    """The bytes of the gathered weights, or 0 if they would take more than a quarter of any rank's memory."""
    size = sum(weight.shape.numel() for weight in model.weights(params).values()) * model.execution.dtype.itemsize
    return 0 if model.ranks.all_reduce_max(int(size > device_memory(model.device) / 4), everyone=True) else size
