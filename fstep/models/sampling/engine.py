"""What a rollout needs of whatever draws its tokens: fstep's own sampler, a user's, or an inference server."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from fstep.core.ranks import Ranks
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.pictures.picture import Media
from fstep.models.sampling.decoding import Decoding
from fstep.validation.errors import InputError
from fstep.validation.waiting import StoppedError

T = TypeVar("T")


class Request(NamedTuple):
    """One turn of one episode. Its draws are keyed by `prompt` and `sample`, which name the episode."""

    prompt: int
    sample: int
    ids: Sequence[int]
    limit: int
    """The most tokens to draw."""
    media: tuple[Media, ...] = ()
    """The pictures among `ids`."""


class Reply(NamedTuple):
    ids: list[int]
    finished: bool
    """Whether it ends in a stop token, and not at the limit."""
    logprobs: list[float] | None = None
    """The engine's own for these ids, where they may differ from the model's."""


Generate = Callable[[Sequence[Request], Key], list[Reply]]
"""A reply to each request. On a mesh, every rank makes the call and gets every reply."""

Engine = Callable[[Params, Decoding, bool], Generate]
"""It takes a rollout's weights, and whether its episodes may have more than one turn."""


def refuse_pictures(requests: Sequence[Request]) -> None:
    """For an engine that is given ids alone."""
    if any(request.media for request in requests):
        raise InputError("A prompt has a picture, which only fstep's own sampler is given. Use that one.")


def grouped(requests: Sequence[Request]) -> list[list[Request]]:
    """Each prompt's requests together, if all prompts have equally many that are alike; otherwise each alone."""
    groups = [list(group) for _, group in itertools.groupby(requests, lambda r: (r.prompt, r.ids, r.limit))]
    return groups if len(set(map(len, groups))) == 1 else [[request] for request in requests]


def from_first_rank(ranks: Ranks, work: Callable[[], T]) -> T:
    """Work that reaches outside the run is done once. Every rank gets its result, by way of JSON, or its error."""
    found = error = None
    try:
        found = work() if ranks.rank == 0 else None
    except InputError as raised:
        error = raised
    shared: T
    shared, problem, stopped = ranks.all_gather_json((found, error and str(error), isinstance(error, StoppedError)))[0]
    if problem:
        raise error or (StoppedError if stopped else InputError)(problem)
    return shared
