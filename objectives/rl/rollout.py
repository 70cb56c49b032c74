"""The actor, which plays a window's episodes. Those of several turns are left to a player."""

import functools
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Unpack

import attrs

from fstep.chat.answers import Answers
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.config import DataConfig
from fstep.data.encode.content import Chat
from fstep.data.encode.encoder import Encoder
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.models.routing import Passage
from fstep.models.sampler import Decoding, Generate, Reply, Request, Sampler, engine_of, sample
from fstep.models.vllm import Vllm
from fstep.models.vllm_server import Server
from fstep.objectives.config import PolicyOptions
from fstep.objectives.interface import context_in_force
from fstep.objectives.rl.agent_player import AgentPlayer
from fstep.objectives.rl.episode import Episode, Turn
from fstep.objectives.rl.options import ActorKeywords, Functions, configure, refuse_others
from fstep.objectives.rl.player import Player
from fstep.objectives.rl.tools import toolbox

NO_DATA = DataConfig(path="-")


class Played(NamedTuple):
    episodes: list[Episode]
    """Group after group."""
    seconds: float
    environments: Sequence[Any] = ()
    """Each episode's, still open, if it has one. It is None where another rank has it."""


class Actor:
    """The model as it acts: it plays episodes, with its tools and its environment, or an agent. `actor` makes it.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> prompts = fstep.testing.ragged_examples("prompt", 2)
        >>> episodes = fstep.objectives.actor(model, max_new_tokens=3).play(params, prompts, 2, fstep.Key(0))
        >>> [episode.group for episode in episodes]
        [0, 0, 1, 1]
    """

    def __init__(
        self,
        model: Model,
        config: PolicyOptions,
        functions: Functions,
        sampler: Sampler,
        data: DataConfig | None,
        spreads: bool = True,
    ) -> None:
        """Unless it `spreads` them over the ranks, the first rank has all the environments."""
        self._model = model
        self._config = config
        self._data = data or NO_DATA
        self._answers = Answers(model.tokenizer)
        self.toolbox = toolbox(config, functions)
        self.reward_name = self.toolbox.reward_name if self.toolbox else None
        """That of the environment's or the agent's own reward."""
        self._player: Player | AgentPlayer | None = None
        if self.toolbox:
            self._player = Player(model, config, self.toolbox, self._data, spreads)
        elif config.agent:
            stop_tokens = stop_ids(model.tokenizer, config.stop)
            self._player = AgentPlayer(model, config, functions[config.agent], self._data, stop_tokens)
            self.reward_name = self._player.agent.name
        stop = (*config.stop, *self._player.stops) if self._player else config.stop
        options = {"temperature": config.temperature, "top_k": config.top_k, "top_p": config.top_p}
        self._decoding = decoding(model, config.max_new_tokens, stop, **options)
        self._engine = engine_of(model, sampler)
        if config.engine:
            if sampler is not sample:
                raise InputError("Give either a sampler or an engine.")
            self._engine = Vllm(model, Server(config.engine, config.engine_timeout), config.engine_folder)
            if model.ranks.rank == 0:
                warnings.warn(
                    "objective.engine draws the tokens, so this run resumes only in distribution: a resume or "
                    "another layout gives other samples of the same policy.",
                    stacklevel=4,
                )

    def play(self, params: Params, window: Sequence[Example], samples: int, key: Key | None) -> list[Episode]:
        """Play `samples` episodes of each prompt in `window` with `params`. They come group after group.

        The draws follow `key`. With None, as in evaluation, they are the same every time. Every rank makes the call,
        and gets every episode. An environment's own reward is already in them.
        """
        with self.playing(params, window, samples, key) as played:
            return played.episodes

    @contextmanager
    def playing(self, params: Params, window: Sequence[Example], samples: int, key: Key | None) -> Iterator[Played]:
        """As `play`, for a block after which the environments are closed."""
        if samples < 1:
            raise InputError(f"An actor plays at least one episode of each prompt, and not {samples}.")
        started = time.perf_counter()
        context = context_in_force(None)
        key = (key or Key(0)).fold("sample")
        rows = [row for row in window for _ in range(samples)]
        has_chats = any(isinstance(row.fields.get("prompt"), list) for row in window)
        # The rollouts that are under way share the memory in which caches are kept between turns.
        share = 1 / (self._config.lag + 1) if self._player else 0
        engine = self._engine(params, self._chat_decoding if has_chats else self._decoding, share)
        passages: list[list[Passage]] = [[] for _ in rows]

        def generate(requests: Sequence[Request], key: Key) -> list[Reply]:
            replies = engine(requests, key)
            for request, reply in zip(requests, replies, strict=True):
                passages[request.prompt * samples + request.sample] += [reply.passage] if reply.passage else []
            return replies

        def played(episodes: list[Episode], environments: Sequence[Any] = ()) -> Played:
            step = context.step - context.lag
            dated = [attrs.evolve(e, step=step, passages=routed) for e, routed in zip(episodes, passages, strict=True)]
            return Played(dated, time.perf_counter() - started, environments)

        if self._player:
            with self._player.playing(generate, rows, samples, key) as (episodes, environments):
                yield played(episodes, environments)
        else:
            yield played(self._of_one_turn(generate, rows, samples, key))

    @functools.cached_property
    def _chat_decoding(self) -> Decoding:
        """A conversation also stops where its template ends a turn."""
        data = DataConfig(path="-", template_options=self._data.template_options)
        encoder = Encoder(Tokenizer(self._model.tokenizer), data, "prompt")
        encoder.encode([Chat([{"role": "user", "content": "?"}], ())])
        return attrs.evolve(self._decoding, stop=self._decoding.stop | encoder.terminators)

    def _of_one_turn(self, generate: Generate, rows: Sequence[Example], samples: int, key: Key) -> list[Episode]:
        contexts = [row.sequences[0].ids.tolist() for row in rows]
        requests = [
            Request(*divmod(index, samples), contexts[index], self._decoding.max_new_tokens, row.sequences[0].media)
            for index, row in enumerate(rows)
        ]
        replies = generate(requests, key) if requests else []
        episodes = []
        for row, context, request, reply in zip(rows, contexts, requests, replies, strict=True):
            prompt = row.fields.get("prompt")
            completion = self._answers.completion(prompt, context, reply)
            written = self._answers.written(prompt, context, reply)
            turns = [Turn(context, reply.ids, reply.logprobs)]
            episodes.append(Episode(row, request.prompt, prompt, completion, turns, reply.finished, written))
        return episodes


def actor(
    model: Model, *, sampler: Sampler = sample, data: DataConfig | None = None, **options: Unpack[ActorKeywords]
) -> Actor:
    """The part of GRPO, PPO and on-policy distillation that plays episodes.

    Args:
        model: From `fstep.models.load`.
        sampler: What draws the completions.
        data: The settings that the prompts were loaded with, if they have `template_options`.
        **options: The keys of `[objective]` for sampling, tools, an environment, an agent and an engine.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> actor = fstep.objectives.actor(model, max_new_tokens=3, temperature=0.7)
        >>> len(actor.play(params, fstep.testing.ragged_examples("prompt", 2), 4, fstep.Key(0)))
        8
    """
    refuse_others(options, ActorKeywords, "actor")
    return Actor(model, *configure({"kind": "actor", **options}, PolicyOptions, None), sampler, data)


def decoding(model: Model, max_new_tokens: int, stop: Sequence[str] = (), **options: Any) -> Decoding:
    """How to sample until the tokenizer's EOS, one of the model's generation config, or one of `stop`."""
    return Decoding(max_new_tokens, stop=model.info.stop_ids | stop_ids(model.tokenizer, stop), **options)


def stop_ids(tokenizer: Any, stop: Sequence[str]) -> set[int]:
    vocabulary = tokenizer.get_vocab()
    if unknown := [token for token in stop if token not in vocabulary]:
        raise InputError(
            f"objective.stop: {unknown[0]!r} is not a token of this model. Give tokens as its vocabulary does."
        )
    return {vocabulary[token] for token in stop}


def metrics(episodes: Sequence[Episode], seconds: float) -> dict[str, float | None]:
    episodes = [episode for episode in episodes if not episode.failed]
    return {
        "completion_length": mean([len(episode.tokens) for episode in episodes]),
        "cut_off": mean([not episode.finished for episode in episodes]),
        "sampling_seconds": seconds,
    }


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
