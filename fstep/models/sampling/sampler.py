"""Sampling: a pure function of the weights, the prompts and a key."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import attrs
import torch
from torch import Tensor

from fstep.core import rng
from fstep.core.state import Params
from fstep.data.batch.forest import Forest, forest
from fstep.data.example import Example, Tokens
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.forward.own_cache import OwnCache
from fstep.models.forward.runner import Runner
from fstep.models.mixers.cache import Cache
from fstep.models.model import Model
from fstep.models.sampling.decoding import Decoding, draw
from fstep.validation.errors import InputError

_STATE_TOKENS = 64  # what a recurrent state counts for, in the budget for cached tokens

Completions = list[list[list[int]]]
"""For each prompt, each sample's tokens, with the stop token if it reached one."""


class Sampler(Protocol):
    """What a rollout needs, of `sample` or of an inference engine. On a mesh, every rank gets every completion.

    Example:
        >>> def always_yes(model, params, prompts, samples, decoding, key):
        ...     return [[model.tokenizer.encode("yes")] * samples for _ in prompts]
        >>> model, params = fstep.testing.tiny_model()
        >>> grpo = fstep.objectives.grpo(model, [lambda completions: [1.0] * len(completions)], sampler=always_yes)
        >>> grpo.prepare(params, fstep.testing.ragged_examples("prompt"), fstep.Key(0)).metrics["completion_length"]
        3.0
    """

    def __call__(
        self,
        model: Model,
        params: Params,
        prompts: Sequence[Sequence[int]],
        samples: int,
        decoding: Decoding,
        key: rng.Key,
    ) -> Completions:
        """`model`, `params`, `prompts`, `samples`, `decoding` and `key` are as for `sample`."""


@torch.no_grad()
def sample(
    model: Model, params: Params, prompts: Sequence[Sequence[int]], samples: int, decoding: Decoding, key: rng.Key
) -> Completions:
    """For each prompt, the tokens of each of its completions, with the stop token if it reached one.

    A prompt is computed once for its samples, and a finished sequence leaves the batch. Off the packed path the
    model's own cache serves one prompt at a time. Where there is none, each whole sequence runs for each token.

    Args:
        model: From `fstep.models.load`.
        params: Its weights.
        prompts: Lists of token ids.
        samples: The completions of each prompt.
        decoding: The length, the temperature and the stop tokens.
        key: Each draw is keyed by it, the prompt's index, the sample and the position, so batching changes no token.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> (group,) = fstep.models.sample(model, params, [[4, 5]], 2, fstep.models.Decoding(3), fstep.Key(0))
        >>> [len(tokens) for tokens in group]
        [3, 3]
    """
    longest, context = max(map(len, prompts), default=0), model.info.context_length or math.inf
    if longest + decoding.max_new_tokens > context:
        raise InputError(
            f"A prompt of {longest} tokens and {decoding.max_new_tokens} more exceed the context of {context}."
        )
    ranks, can, run = model.ranks, model.capabilities, _Passes(model, params)
    own: dict[int, list[list[int]]] = {}
    share = range(ranks.data_rank, len(prompts), ranks.data_size)
    packed = bool(can.packed) and not can.pads
    held = samples * (decoding.max_new_tokens + _STATE_TOKENS * can.recurrent)
    for indices in _batches(share, prompts, held, model.execution.microbatch_tokens if packed else 0):
        batch = [Tokens(prompts[index], [0] * len(prompts[index])) for index in indices]
        if max(map(len, batch)) + decoding.max_new_tokens > can.max_packed_length or not (packed or can.own_cache):
            advance = run.uncached(batch, samples)
        else:
            advance = run.cached(batch, samples, decoding) if packed else run.own_cache(batch[0], samples)
        slots = rng.combine(torch.tensor(indices)[:, None], torch.arange(samples)).flatten().to(model.device)
        tokens = _decode(advance, slots, decoding, key)
        own |= {index: tokens[n * samples : (n + 1) * samples] for n, index in enumerate(indices)}
    run.until_all_finish()
    found = {index: group for part in ranks.all_gather_json(list(own.items())) for index, group in part}
    return [found[index] for index in range(len(prompts))]


Advance = Callable[[list[int], list[list[int]]], Tensor]
"""The next logits of the live slots, given the tokens so far of all slots."""


def _decode(advance: Advance, slots: Tensor, decoding: Decoding, key: rng.Key) -> list[list[int]]:
    tokens: list[list[int]] = [[] for _ in slots]
    live = list(range(len(slots)))
    for position in range(decoding.max_new_tokens):
        if not live:
            break
        drawn = draw(advance(live, tokens), decoding, key.fold(position), slots[live])
        for slot, token in zip(live, drawn.tolist(), strict=True):
            tokens[slot].append(token)
        live = [slot for slot in live if tokens[slot][-1] not in decoding.stop]
    return tokens


def _batches(indices: Sequence[int], prompts: Sequence[Sequence[int]], held: int, budget: int) -> Iterator[list[int]]:
    """Whole groups, with prompts within the budget. A group caches `held` tokens, far smaller than trained ones."""
    batch: list[int] = []
    for index in indices:
        prefill = max(len(prompts[i]) for i in (*batch, index)) * (len(batch) + 1)
        if batch and max(prefill, (len(batch) + 1) * held / 8) > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class _Passes:
    """The forward passes of one call of `sample`. Sharded ranks make each of them together."""

    def __init__(self, model: Model, params: Params) -> None:
        self._model, self._can, self._real = model, model.capabilities, model.info.vocab_size
        call = model.forward_pass(params)
        self._call = attrs.evolve(call, routers=False, execution=attrs.evolve(call.execution, compile=False))
        self._head = self._can.head_weights(self._call)

    def cached(self, prompts: list[Tokens], samples: int, decoding: Decoding) -> Advance:
        device, runner = self._model.device, self._can.packed
        batch = forest([Example((prompt,)) for prompt in prompts]).to(device)
        cache = Cache(batch, samples, decoding.max_new_tokens)
        call = attrs.evolve(self._call, cache=cache)
        assert runner is not None

        def advance(live: list[int], tokens: list[list[int]]) -> Tensor:
            if not tokens[live[0]]:
                features = self._run(runner, call, batch.tokens, batch)[batch.lasts()]
                return self._logits(features).repeat_interleave(samples, 0)
            depth = cache.advance(torch.tensor(live, device=device))
            newest = torch.tensor([tokens[slot][-1] for slot in live], device=device)
            return self._logits(self._run(runner, call, newest, attrs.evolve(batch, tokens=newest, depth=depth)))

        return advance

    def own_cache(self, prompt: Tokens, samples: int) -> Advance:
        device, cache = self._model.device, OwnCache(self._can.plain, self._call, self._can.to_head)
        rows = dict.fromkeys(range(samples), 0)  # each slot's, in the cache

        def feed(tokens: list[list[int]]) -> Tensor:
            self._model.placement.runs(1)
            return cache.feed(torch.tensor(tokens, device=device))[:, : self._real]

        def advance(live: list[int], tokens: list[list[int]]) -> Tensor:
            nonlocal rows
            if not tokens[live[0]]:
                return feed([prompt.ids.tolist()]).expand(samples, -1)
            if len(live) < len(rows) or len(tokens[live[0]]) == 1:
                cache.select([rows[slot] for slot in live], device)
                rows = {slot: row for row, slot in enumerate(live)}
            return feed([tokens[slot][-1:] for slot in live])

        return advance

    def uncached(self, prompts: list[Tokens], samples: int) -> Advance:
        def advance(live: list[int], tokens: list[list[int]]) -> Tensor:
            rows = (torch.tensor([*prompts[s // samples].ids, *tokens[s]], device=self._model.device) for s in live)
            return self._logits(torch.stack([self._run(self._can.plain, self._call, row, None)[-1] for row in rows]))

        return advance

    def until_all_finish(self) -> None:
        filler = torch.zeros(1, dtype=torch.long, device=self._model.device)
        while self._model.placement.runs(0):
            self._can.plain.run(self._call, filler, filler, None, self._can.to_head)

    def _run(self, runner: Runner, call: ForwardPass, tokens: Tensor, nodes: Forest | None) -> Tensor:
        self._model.placement.runs(1)
        return runner.run(call, tokens, tokens, nodes, self._can.to_head)[0]

    def _logits(self, features: Tensor) -> Tensor:
        return self._can.logits(self._call.weights.dtype, self._head, features)[:, : self._real]  # a head may be padded
