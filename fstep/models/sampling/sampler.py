"""Sampling: a pure function of the weights, the prompts and a key."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from fstep.core import rng
from fstep.core.state import Params
from fstep.data.batch.forest import to_device
from fstep.data.example import Tokens
from fstep.models.model import Model
from fstep.models.sampling.decoding import Decoding, draw
from fstep.models.sampling.passes import Passes, Way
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
    ranks, can, run = model.ranks, model.capabilities, Passes(model, params)
    own: dict[int, list[list[int]]] = {}
    share = range(ranks.data_rank, len(prompts), ranks.data_size)
    packed = bool(can.packed) and not can.pads
    held = samples * (decoding.max_new_tokens + _STATE_TOKENS * can.recurrent)
    for indices in _batches(share, prompts, held, model.execution.microbatch_tokens if packed else 0):
        batch = [Tokens(prompts[index], [0] * len(prompts[index])) for index in indices]
        if max(map(len, batch)) + decoding.max_new_tokens > can.max_packed_length or not (packed or can.own_cache):
            way = run.uncached(batch, samples)
        else:
            way = run.cached(batch, samples, decoding.max_new_tokens) if packed else run.own_cache(batch[0], samples)
        slots = rng.combine(torch.tensor(indices)[:, None], torch.arange(samples)).flatten()
        tokens = _decode(way, to_device(slots, model.device), decoding, key)
        own |= {index: tokens[n * samples : (n + 1) * samples] for n, index in enumerate(indices)}
    run.until_all_finish()
    found = {index: group for part in ranks.all_gather_json(list(own.items())) for index, group in part}
    return [found[index] for index in range(len(prompts))]


def _decode(way: Way, slots: Tensor, decoding: Decoding, key: rng.Key) -> list[list[int]]:
    """A sample that has ended may run on for a while. What it draws then is thrown away, and changes no other's."""
    tokens: list[list[int]] = [[] for _ in range(len(slots))]
    running, newest = list(range(len(slots))), None
    for start in range(0, decoding.max_new_tokens, way.stride):
        drawn = []
        for position in range(start, min(start + way.stride, decoding.max_new_tokens)):
            drawn.append(newest := draw(way.advance(running, tokens, newest), decoding, key.fold(position), slots))
        for slot, row in zip(running, torch.stack(drawn, 1).tolist(), strict=True):
            for token in row:
                tokens[slot] += [] if decoding.stop.intersection(tokens[slot][-1:]) else [token]
        live = [row for row, slot in enumerate(running) if tokens[slot][-1] not in decoding.stop]
        if not live:
            break
        # New shapes cost a GPU a new graph, so there the batch shrinks only by half or more.
        if len(live) < len(running) and (way.stride == 1 or 2 * len(live) <= len(running)):
            rows = to_device(torch.tensor(live), slots.device)
            running, slots, newest = [running[row] for row in live], slots[rows], drawn[-1][rows]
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
