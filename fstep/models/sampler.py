"""Sampling: a pure function of the weights, the prompts and a key.

A rollout sends `Request`s to whatever draws its tokens: fstep's own `Session`, a user's `Sampler`, or a server.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import torch
from torch import Tensor

from fstep.core import rng
from fstep.core.ranks import to_device
from fstep.core.state import Params
from fstep.data.encode.tokenizer import shared_length
from fstep.data.example import Tokens
from fstep.data.pictures import Media
from fstep.errors import InputError
from fstep.kernels.choice import Shapes, choose
from fstep.kernels.draw import DRAW
from fstep.models.decoding import STRIDE, Passes, Way, prompt_bytes
from fstep.models.layout import Cache, Earlier
from fstep.models.model import Model
from fstep.models.routing import Passage, Trail

T = TypeVar("T")
Completions = list[list[list[int]]]
"""For each prompt, each sample's tokens, with the stop token if it reached one."""
_GPU_BUDGETS = 8  # in an exact run, a GPU samples for so many microbatches' tokens at once


def _token_set(ids: Iterable[int]) -> frozenset[int]:
    return frozenset(ids)


@attrs.frozen
class Decoding:
    """How to sample.

    Args:
        max_new_tokens: The most tokens in a completion.
        temperature: The logits are divided by it. 0 is greedy.
        top_k: Sample among this many likeliest tokens. 0 is off.
        top_p: Sample among the fewest tokens that hold this probability. 1 is off.
        stop: The ids that end a completion. There are none by default, not even EOS: pass `model.info.stop_ids`.

    Example:
        >>> fstep.models.Decoding(64, temperature=0.7, stop=[2]).stop
        frozenset({2})
    """

    max_new_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop: frozenset[int] = attrs.field(factory=frozenset, converter=_token_set)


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


def sample(
    model: Model,
    params: Params,
    prompts: Sequence[Sequence[int] | Tokens],
    samples: int,
    decoding: Decoding,
    key: rng.Key,
) -> Completions:
    """For each prompt, the tokens of each of its completions, with the stop token if it reached one.

    A prompt is computed once for its samples, and a finished sequence leaves the batch. Off the packed path the
    model's own cache serves one prompt at a time. Where there is none, each whole sequence runs for each token.
    On a mesh, every rank passes all the prompts, and gets all the completions.

    Args:
        model: From `fstep.models.load`.
        params: Its weights.
        prompts: Lists of token ids, or examples' `Tokens`, which may have pictures.
        samples: The completions of each prompt.
        decoding: The length, the temperature and the stop tokens. It stops at no others, not even at EOS.
        key: Each draw is keyed by it, the prompt's index, the sample and the position, so batching changes no token.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> (group,) = fstep.models.sample(model, params, [[4, 5]], 2, fstep.models.Decoding(3), fstep.Key(0))
        >>> [len(tokens) for tokens in group]
        [3, 3]
    """
    requests = []
    for index, prompt in enumerate(prompts):
        ids, media = (prompt.ids.tolist(), prompt.media) if isinstance(prompt, Tokens) else (prompt, ())
        requests += [Request(index, n, ids, decoding.max_new_tokens, media) for n in range(samples)]
    replies = iter(Session(model, params, decoding, remember=False)(requests, key))
    return [[next(replies).ids for _ in range(samples)] for _ in prompts]


class Request(NamedTuple):
    """One turn of one episode. Its draws are keyed by `prompt` and `sample`, which name the episode, and by `call`."""

    prompt: int
    sample: int
    ids: Sequence[int]
    limit: int
    """The most tokens to draw."""
    media: tuple[Media, ...] = ()
    """The pictures among `ids`."""
    call: int | None = None
    """What tells it from the episode's other requests, where an agent may make several at once."""
    until: Sequence[str] = ()
    """Once its text has one of these, no more tokens are needed. An engine may still give more."""

    @property
    def name(self) -> tuple[int, ...]:
        return self.episode if self.call is None else (*self.episode, self.call)

    @property
    def episode(self) -> tuple[int, int]:
        return self.prompt, self.sample


class Reply(NamedTuple):
    ids: list[int]
    finished: bool
    """Whether it ends in a stop token, and not at the limit."""
    logprobs: list[float] | None = None
    """The engine's own for these ids, at the temperature. A user's `Sampler` gives none."""
    passage: Passage | None = None
    """The routing of a mixture of experts, which only fstep's own sampler records."""


Generate = Callable[[Sequence[Request], rng.Key], list[Reply]]
"""A reply to each request. On a mesh, every rank makes the call and gets every reply."""

Engine = Callable[[Params, Decoding, float], Generate]
"""It takes a rollout's weights, and its share of the memory for caches between turns, or 0 if there is one turn."""


def engine_of(model: Model, sampler: Sampler) -> Engine:
    """`sampler` as an engine. A user's is asked afresh for each turn, and fstep's own keeps its cache."""

    def start(params: Params, decoding: Decoding, turns: float) -> Generate:
        def generate(requests: Sequence[Request], key: rng.Key) -> list[Reply]:
            refuse_pictures(requests)
            groups = _grouped(requests)
            longest = attrs.evolve(decoding, max_new_tokens=max(request.limit for request in requests))
            completions = sampler(model, params, [group[0].ids for group in groups], len(groups[0]), longest, key)
            pairs = zip(itertools.chain.from_iterable(completions), requests, strict=True)
            return [_reply(list(ids[: request.limit] if turns else ids), decoding) for ids, request in pairs]

        return Session(model, params, decoding, remember=turns, routes=True) if sampler is sample else generate

    return start


def refuse_pictures(requests: Sequence[Request]) -> None:
    """Raise if a request has a picture. It is for an engine that is given ids alone."""
    if any(request.media for request in requests):
        raise InputError("A prompt has a picture, which only fstep's own sampler is given. Use that one.")


def _grouped(requests: Sequence[Request]) -> list[list[Request]]:
    """Each prompt's requests together, if all prompts have equally many that are alike; otherwise each alone."""
    groups = [list(group) for _, group in itertools.groupby(requests, lambda r: (r.prompt, r.ids, r.limit))]
    return groups if len(set(map(len, groups))) == 1 else [[request] for request in requests]


class Session:
    """The turns of one rollout. An episode stays on the rank of its prompt, which holds its cache."""

    def __init__(self, model: Model, params: Params, decoding: Decoding, remember: float, routes: bool = False) -> None:
        """`remember` is its share of the memory for caches between turns. With `routes`, replies have a `passage`."""
        self._routes = routes
        self._model = model
        self._params = params
        self._decoding = decoding
        self._remember = remember
        self._packed = model.capabilities.packs_without_padding
        self._kept: dict[tuple[int, int], list[tuple[Earlier, list[int]]]] = {}
        """For each of an episode's last requests: where its cache lies, and the tokens that are in it."""
        self._cohorts: dict[int, int] = {}  # by prompt

    @torch.inference_mode(False)  # in which a recording could not tell a cast from a view
    @torch.no_grad()
    def __call__(self, requests: Sequence[Request], key: rng.Key) -> list[Reply]:
        ranks = self._model.ranks
        context = self._model.info.context_length or math.inf
        for _, _, ids, limit, *_ in requests:
            if len(ids) + limit > context:
                raise InputError(f"A prompt of {len(ids)} tokens and {limit} more exceed the context of {context}.")
        cohorts = self._local_cohorts(requests)
        local = [request for cohort in cohorts for request in cohort]
        earlier = {request.name: self._earlier(request) for request in local}
        self._kept = {}
        steps = max((request.limit for request in (requests if ranks.exact else local)), default=0)
        passes = Passes(self._model, self._params, steps, self._routes)
        # The last turn's caches, this turn's and the running batch may all be held at once.
        for_batch = math.inf if ranks.exact else passes.room / 3 if self._remember else passes.room
        room = for_batch * self._remember if self._remember else 0  # beyond it, a context is computed again
        batches: list[list[list[Request]]] = []
        for cohort in cohorts:
            fresh = _grouped([request for request in cohort if not earlier[request.name]])
            resumed = [[request] for request in cohort if earlier[request.name]]
            batches += [*self._batches(fresh, earlier, for_batch), *self._batches(resumed, earlier, for_batch)]
        drawn: list[tuple[tuple[int, ...], list[int], list[float]]] = []
        trails: list[Any] = []
        for batch in batches:
            members = [request for group in batch for request in group]
            way = self._way(passes, batch, [*filter(None, (earlier.pop(request.name, None) for request in members))])
            names = torch.tensor([request.name for request in members])
            slots = to_device(functools.reduce(rng.combine, names.T), self._model.device)
            limits = [request.limit for request in members]
            has_enough = functools.partial(self._has_enough, members)
            tokens, logprobs = _decode(passes.watching(way), slots, limits, self._decoding, key, has_enough)
            drawn += zip((request.name for request in members), tokens, logprobs, strict=True)
            if way.trail:
                trails.append([[request.name for request in members], way.trail.as_text(list(map(len, tokens)))])
            room -= way.cache.bytes if way.cache else 0
            if way.cache and room > 0:
                self._keep(way.cache, members, tokens)
            del way  # or its cache would stay while the next is made
        passes.finish()
        asked = hash(tuple((request.name, tuple(request.ids)) for request in requests)) if ranks.size > 1 else 0
        by_rank, all_asked = zip(*ranks.all_gather_json([drawn, asked]), strict=True)
        if len(set(all_asked)) > 1:
            raise InputError(
                "The ranks sample different prompts. Give every rank all of them, and each takes its share."
            )
        of_all_ranks = itertools.chain.from_iterable(by_rank)
        replies = {tuple(name): _reply(ids, self._decoding, logprobs) for name, ids, logprobs in of_all_ranks}
        if self._routes and (picks := self._model.capabilities.picks):
            contexts = {request.name: request.ids for request in requests}
            for names, text in itertools.chain.from_iterable(ranks.all_gather_json(trails)):
                for name, routes in zip(map(tuple, names), Trail.from_text(text), strict=True):
                    passage = Passage([*contexts[name], *replies[name].ids[:-1]], *routes, picks)
                    replies[name] = replies[name]._replace(passage=passage)
        return [replies[request.name] for request in requests]

    def _keep(self, cache: Cache, members: Sequence[Request], tokens: Sequence[list[int]]) -> None:
        for slot, (request, ids) in enumerate(zip(members, tokens, strict=True)):
            cached = Earlier(cache, slot, len(request.ids)), [*request.ids, *ids[:-1]]
            self._kept.setdefault(request.episode, []).append(cached)

    def _has_enough(self, members: Sequence[Request], slot: int, tokens: list[int]) -> bool:
        if not (until := members[slot].until):
            return False
        text = self._model.tokenizer.decode(tokens[-STRIDE - max(len(end.encode()) for end in until) :])
        return any(end in text for end in until)

    def _local_cohorts(self, requests: Sequence[Request]) -> list[list[Request]]:
        """This rank's requests, in the sets that may share a batch. A prompt stays in its set for all its turns.

        A row's bits depend on its batch. So an exact run cuts the prompts by their tokens, and deals whole sets.
        """
        ranks = self._model.ranks
        if not ranks.exact:
            return [[request for request in requests if request.prompt % ranks.data_size == ranks.data_rank]]
        most = self._model.execution.microbatch_tokens * (1 if self._model.device.type == "cpu" else _GPU_BUDGETS)
        cohort, held = max(self._cohorts.values(), default=-1), math.inf
        for prompt, (first, *others) in itertools.groupby(requests, lambda request: request.prompt):
            if prompt not in self._cohorts:
                tokens = len(first.ids) + first.limit * (1 + len(others))
                cohort, held = (cohort + 1, tokens) if held + tokens > most else (cohort, held + tokens)
                self._cohorts[prompt] = cohort
        local = range(ranks.data_rank, cohort + 1, ranks.data_size)
        return [[request for request in requests if self._cohorts[request.prompt] == number] for number in local]

    def _earlier(self, request: Request) -> Earlier | None:
        """The part of its context that is cached. A recurrent state is known only where the last context ended."""
        if request.episode not in self._kept or not self._packs(request):
            return None
        context = list(request.ids[:-1])
        parts = []
        for earlier, ids in self._kept[request.episode]:
            shared = shared_length(ids, context)
            if not earlier.cache.recurrent:
                parts.append(earlier._replace(length=shared))
            elif shared >= earlier.length:
                parts.append(earlier)
        longest = max(parts, key=lambda part: part.length, default=None)
        # A call that begins anew gains more from sharing its start with the others' than from a few cached tokens.
        least = 1 if request.call is None else max(1, len(context) // 4)
        return longest if longest and longest.length >= least else None

    def _packs(self, request: Request) -> bool:
        return len(request.ids) + request.limit <= self._model.capabilities.max_packed_length

    def _way(self, passes: Passes, batch: list[list[Request]], earlier: list[Earlier]) -> Way:
        capabilities = self._model.capabilities
        firsts = [group[0] for group in batch]
        samples = len(batch[0])
        prompts = [Tokens(request.ids, [0] * len(request.ids), request.media) for request in firsts]
        plain_pictures = any(p.media for p in prompts) and (capabilities.seeing().why_plain or not self._packed)
        if plain_pictures or not all(map(self._packs, firsts)) or not (self._packed or capabilities.own_cache):
            return passes.uncached(prompts, samples)
        if self._packed:
            return passes.cached(prompts, samples, max(request.limit for request in firsts), earlier)
        return passes.own_cache(prompts[0], samples)

    def _batches(
        self, groups: list[list[Request]], earlier: dict[tuple[int, ...], Earlier | None], room: float
    ) -> Iterator[list[list[Request]]]:
        """Whole groups, as many as fit in `room` bytes. A cache is as long for each as for its longest."""
        batch: list[list[Request]] = []
        length = uncached = steps = 0
        for group in groups:
            first = group[0]
            cached = earlier[first.name]
            sizes = len(first.ids), len(first.ids) - (cached.length if cached else 0), first.limit
            length, uncached, steps = map(max, (length, uncached, steps), sizes)
            needed = (len(batch) + 1) * prompt_bytes(self._model, length, uncached, len(group), steps)
            if batch and (needed > room or not self._packed):
                yield batch
                batch = []
                length, uncached, steps = sizes
            batch.append(group)
        if batch:
            yield batch


def _reply(ids: list[int], decoding: Decoding, logprobs: list[float] | None = None) -> Reply:
    return Reply(ids, bool(decoding.stop.intersection(ids[-1:])), logprobs)


def _decode(
    way: Way,
    slots: Tensor,
    limits: list[int],
    decoding: Decoding,
    key: rng.Key,
    has_enough: Callable[[int, list[int]], bool],
) -> tuple[list[list[int]], list[list[float]]]:
    """Draw each slot's tokens, and give their log-probabilities too.

    A slot that has ended may run on: what it draws is dropped, and changes no other's.
    """
    tokens: list[list[int]] = [[] for _ in limits]
    logprobs: list[list[float]] = [[] for _ in limits]
    running = list(range(len(slots)))
    newest = None
    steps = max(limits)
    wanted = list(limits)  # the most tokens that each slot may still draw
    for start in range(0, steps, way.stride):
        drawn = []
        scores = []
        for position in range(start, min(start + way.stride, steps)):
            newest, score = draw(way.advance(running, tokens, newest), decoding, key.fold(position), slots)
            drawn.append(newest)
            scores.append(score)
        both = torch.stack([torch.stack(drawn, 1).float(), torch.stack(scores, 1).float()]).cpu()  # one read
        for slot, ids, values in zip(running, both[0].long().tolist(), both[1].tolist(), strict=True):
            if stops := decoding.stop.intersection(ids):
                wanted[slot] = min(wanted[slot], 1 + min(map(ids.index, stops)))
            tokens[slot] += ids[: wanted[slot]]
            logprobs[slot] += values[: wanted[slot]]
            wanted[slot] = 0 if has_enough(slot, tokens[slot]) else max(0, wanted[slot] - len(ids))
        live = [row for row, slot in enumerate(running) if wanted[slot]]
        if not live:
            break
        # New shapes cost a GPU a new graph, so there the batch shrinks only by half or more.
        if len(live) < len(running) and (way.stride == 1 or 2 * len(live) <= len(running)):
            rows = to_device(torch.tensor(live), slots.device)
            running = [running[row] for row in live]
            slots, newest = slots[rows], drawn[-1][rows]
    return tokens, logprobs


def draw(logits: Tensor, decoding: Decoding, key: rng.Key, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a token for each row, and give its log-probability at the temperature, before `top_k` and `top_p`."""
    if decoding.temperature == 0:
        return logits.argmax(-1), logits.new_zeros(len(logits))
    logits = logits if decoding.temperature == 1 else logits / decoding.temperature
    narrowed = _narrowed(logits, decoding)
    tokens, logprobs = choose(DRAW, Shapes(logits.device, logits.dtype))(narrowed, key, ids)
    if narrowed is not logits:
        logprobs = logits.softmax(-1).gather(-1, tokens[:, None])[:, 0].log()
    return tokens, logprobs


def _narrowed(logits: Tensor, decoding: Decoding) -> Tensor:
    """Mask the tokens that `top_k` and `top_p` leave out."""
    if decoding.top_k:
        lowest = logits.topk(min(decoding.top_k, logits.shape[-1])).values[:, -1:]
        logits = logits.masked_fill(logits < lowest, -torch.inf)
    if decoding.top_p < 1:
        ordered = logits.sort(descending=True).values
        probabilities = ordered.softmax(-1)
        kept = (probabilities.cumsum(-1) - probabilities < decoding.top_p).sum(-1, keepdim=True)
        logits = logits.masked_fill(logits < ordered.gather(-1, kept - 1), -torch.inf)
    return logits
