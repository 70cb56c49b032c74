"""The forward passes that sampling makes, in each of its ways: with fstep's cache, with the model's own, or without."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core import constancy
from fstep.core.loss_scale import overflow_error
from fstep.core.ranks import device_memory
from fstep.core.state import Params
from fstep.data.batch.forest import Forest, forest, to_device
from fstep.data.example import Example, Tokens
from fstep.kernels.choice import Shapes, fast
from fstep.kernels.linear import LINEAR
from fstep.models.forward.capabilities import LogitTransform
from fstep.models.forward.features import alone, with_pictures
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.forward.own_cache import OwnCache
from fstep.models.forward.runner import Runner
from fstep.models.mixers.cache import Cache, Earlier
from fstep.models.model import Model
from fstep.models.sampling import memory
from fstep.models.sampling.replay import Replayed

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
        self.room = memory.allowed(model)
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
