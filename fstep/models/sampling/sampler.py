"""Sampling: a pure function of the weights, the prompts and a key."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from fstep.core import rng
from fstep.core.state import Params
from fstep.data.batch.forest import Forest, forest
from fstep.data.example import Example, Tokens
from fstep.models.forward.runner import Call, Runner
from fstep.models.mixers.kv_cache import KVCache
from fstep.models.model import Model
from fstep.validation.errors import InputError

_BLOCK = 128

Completions = list[list[list[int]]]
"""For each prompt, each sample's tokens, with the stop token if it reached one."""


@attrs.frozen
class Decoding:
    """A temperature of 0 is greedy. A `top_k` of 0 and a `top_p` of 1 are off."""

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop: frozenset[int] = attrs.field(factory=frozenset, converter=frozenset)


class Sampler(Protocol):
    """What a rollout needs, of `sample` or of an inference engine. On a mesh, every rank gets every completion."""

    def __call__(
        self,
        model: Model,
        params: Params,
        prompts: Sequence[Sequence[int]],
        samples: int,
        decoding: Decoding,
        key: rng.Key,
    ) -> Completions: ...


@torch.no_grad()
def sample(
    model: Model, params: Params, prompts: Sequence[Sequence[int]], samples: int, decoding: Decoding, key: rng.Key
) -> Completions:
    """Each draw is keyed by (key, prompt's index, sample, position), so batching and layout change no token.

    A prompt is computed once for its samples, and a finished sequence leaves the batch. A model on the plain path has
    no cache, and runs each whole sequence for each token.
    """
    longest, context = max(map(len, prompts), default=0), model._source.context_length or math.inf
    if longest + decoding.max_new_tokens > context:
        raise InputError(
            f"A prompt of {longest} tokens and {decoding.max_new_tokens} more exceed the context of {context}."
        )
    ranks, run = model._placement.ranks, _Passes(model, params)
    own: dict[int, list[list[int]]] = {}
    share = range(ranks.data_rank, len(prompts), ranks.data_size)
    for indices in _batches(share, prompts, samples, decoding, model._execution.microbatch_tokens):
        batch = [Tokens(prompts[index], [0] * len(prompts[index])) for index in indices]
        cached = (
            model._route.packed and max(map(len, batch)) + decoding.max_new_tokens <= model._route.max_packed_length
        )
        advance = run.cached(batch, samples, decoding) if cached else run.uncached(batch, samples)
        slots = rng.combine(torch.tensor(indices)[:, None], torch.arange(samples)).flatten().to(model.device)
        tokens = _decode(advance, slots, decoding, key)
        own |= {index: tokens[n * samples : (n + 1) * samples] for n, index in enumerate(indices)}
    run.until_all_finish()
    found = {index: group for part in ranks.all_gather_json(list(own.items())) for index, group in part}
    return [found[index] for index in range(len(prompts))]


def draw(logits: Tensor, decoding: Decoding, key: rng.Key, ids: Tensor) -> Tensor:
    """One token a row: a block of the vocabulary, and then a token in it, so that few random numbers are needed."""
    if decoding.temperature == 0:
        return logits.argmax(-1)
    logits = logits if decoding.temperature == 1 else logits / decoding.temperature
    if decoding.top_k:
        lowest = logits.topk(min(decoding.top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < lowest, -torch.inf)
    if decoding.top_p < 1:
        ordered = logits.sort(descending=True).values
        probabilities = ordered.softmax(-1)
        kept = (probabilities.cumsum(-1) - probabilities < decoding.top_p).sum(-1, keepdim=True)
        logits = logits.masked_fill(logits < ordered.gather(-1, kept - 1), -torch.inf)
    blocks = functional.pad(logits.softmax(-1), (0, -logits.shape[-1] % _BLOCK)).unflatten(-1, (-1, _BLOCK))
    block = _race(blocks.sum(-1), key.fold("block"), ids)
    return block * _BLOCK + _race(blocks[torch.arange(len(ids), device=ids.device), block], key.fold("token"), ids)


def _race(weights: Tensor, key: rng.Key, ids: Tensor) -> Tensor:
    """An index a row, by a race of exponentials. Unlike a cumulative sum's, it changes only at a rounding tie."""
    bits = rng.random_bits(key, ids, torch.arange(weights.shape[-1], device=weights.device))
    uniform = ((bits & 0x7FFFFFFF).float() + 0.5).div(2**31).clamp(max=1 - 2**-24)
    return (weights / uniform.neg().log1p().neg()).argmax(-1)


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


def _batches(
    indices: Sequence[int], prompts: Sequence[Sequence[int]], samples: int, decoding: Decoding, budget: int
) -> Iterator[list[int]]:
    """Whole groups, with prompts within the budget. A cached token takes far less memory than a trained one."""
    batch: list[int] = []
    for index in indices:
        prefill = max(len(prompts[i]) for i in (*batch, index)) * (len(batch) + 1)
        if batch and max(prefill, (len(batch) + 1) * samples * decoding.max_new_tokens / 8) > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


class _Passes:
    """The forward passes of one call of `sample`. Sharded ranks make each of them together."""

    def __init__(self, model: Model, params: Params) -> None:
        self._model, self._route = model, model._route
        self._call = Call(model._supply(params), dropout=model._route.dropout)
        self._head = self._route.plain.head_weights(self._call) if self._route.logit_transform else {}
        self._real = max(model.tokenizer.get_vocab().values()) + 1  # a head may be padded beyond the tokens

    def cached(self, prompts: list[Tokens], samples: int, decoding: Decoding) -> Advance:
        device, runner = self._model.device, self._route.packed
        batch = forest([Example((prompt,)) for prompt in prompts], device=device)
        cache = KVCache(batch, samples, decoding.max_new_tokens)
        call = attrs.evolve(self._call, cache=cache)
        assert runner is not None

        def advance(live: list[int], tokens: list[list[int]]) -> Tensor:
            if not tokens[live[0]]:
                last = batch.paths[cache.lengths.cumsum(0) - 1]
                return self._logits(self._run(runner, call, batch.tokens, batch)[last]).repeat_interleave(samples, 0)
            cache.live, cache.step = torch.tensor(live, device=device), len(tokens[live[0]]) - 1
            newest = torch.tensor([tokens[slot][-1] for slot in live], device=device)
            nodes = attrs.evolve(batch, tokens=newest, depth=cache.lengths[cache.live // samples] + cache.step)
            return self._logits(self._run(runner, call, newest, nodes))

        return advance

    def uncached(self, prompts: list[Tokens], samples: int) -> Advance:
        def advance(live: list[int], tokens: list[list[int]]) -> Tensor:
            rows = (torch.tensor([*prompts[s // samples].ids, *tokens[s]], device=self._model.device) for s in live)
            return self._logits(torch.stack([self._run(self._route.plain, self._call, row, None)[-1] for row in rows]))

        return advance

    def until_all_finish(self) -> None:
        filler = torch.zeros(1, dtype=torch.long, device=self._model.device)
        while self._model._placement.runs(0):
            self._route.plain.run(self._call, filler, filler, None, to_head=self._route.logit_transform is not None)

    def _run(self, runner: Runner, call: Call, tokens: Tensor, nodes: Forest | None) -> Tensor:
        self._model._placement.runs(1)
        return runner.run(call, tokens, tokens, nodes, to_head=self._route.logit_transform is not None)[0]

    def _logits(self, features: Tensor) -> Tensor:
        if self._route.logit_transform:
            features = self._route.logit_transform(
                self._route.plain.apply_head(self._call.supply.dtype, self._head, features)
            )
        return features[:, : self._real].float()
