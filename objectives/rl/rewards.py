"""Scoring episodes, with functions of TRL's signature and with reward models."""

import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import attrs

from fstep import waiting
from fstep.chat.answers import Answers
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.tasks import aside
from fstep.errors import InputError, suggest
from fstep.models.model import Model
from fstep.objectives.config import PolicyOptions, RewardEntry
from fstep.objectives.interface import Resources, context_in_force
from fstep.objectives.rl import calling
from fstep.objectives.rl.calling import Caller, Request, accepted
from fstep.objectives.rl.checks import CHECKS, regex
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.results import as_number
from fstep.objectives.rl.reward_model import RewardModel

Scores = list[float | None]
_CONSTANT_ROLLOUTS = 3  # after these, a reward that has never varied is a warning


Source = Callable[..., Any] | tuple[Model, Params]


def _source(source: Source | str) -> Source:
    if isinstance(source, str) and source not in CHECKS:
        raise InputError(f"{source!r} is no built-in reward. Give your function itself. {suggest(source, CHECKS)}")
    return CHECKS[source] if isinstance(source, str) else source


@attrs.frozen(eq=False)
class Reward:
    """One of a policy's rewards, with its weight.

    Args:
        source: A `function(prompts, completions, **columns)`, which returns a number for each completion, or None
            where it does not apply; a built-in one's name; or a reward model with its params.
        weight: Its weight in the sum.
        name: What metrics call it. Default: the function's name.
        options: Further keyword arguments for a function.
        split: Each rank calls the function on its own prompts' groups. Default: one calls it on the whole rollout.

    Example:
        >>> def says(completions, word):
        ...     return [float(word in text) for text in completions]
        >>> fstep.objectives.Reward(says, weight=0.5, options={"word": "please"}).weight
        0.5
    """

    source: Source = attrs.field(converter=_source)
    weight: float = 1.0
    name: str | None = None
    options: Mapping[str, Any] = attrs.field(factory=dict)
    split: bool = False

    @property
    def label(self) -> str:
        return self.name or str(getattr(self.source, "__name__", "model"))


def configured(config: PolicyOptions, resources: Resources) -> list[Reward]:
    """The rewards that a config names."""
    return [
        Reward(resources.others[entry.label], entry.weight, entry.metric_name)
        if entry.is_model
        else Reward(
            function_of(entry, resources.functions), entry.weight, entry.metric_name, entry.options, entry.split
        )
        for entry in config.entries
    ]


def function_of(entry: RewardEntry, functions: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """The built-in, or else the user's function, that an entry names."""
    return CHECKS.get(entry.source) or functions[entry.source]


def _is_built_in(reward: Reward) -> bool:
    return reward.source in CHECKS.values()


def _reads_environments(reward: Reward) -> bool:
    return callable(reward.source) and bool(accepted(reward.source, {"environments": None}))


def reads_all_environments(reward: Reward) -> bool:
    """Whether it needs every episode's environment on one rank."""
    return _reads_environments(reward) and not reward.split


class Scorer:
    """Gives episodes their rewards.

    One rank calls a function on all the episodes, so that one which compares them does not see the layout. The
    functions are dealt to the ranks in turn, and those that are `async` run together.

    Args:
        model: The one that plays the episodes.
        rewards: Functions with TRL's signature, the names of built-in ones, or `Reward`s.
        timeout: The seconds that a function may take.

    Example:
        >>> def length(completion_ids):
        ...     return [len(ids) for ids in completion_ids]
        >>> model, params = fstep.testing.tiny_model()
        >>> actor = fstep.objectives.actor(model, max_new_tokens=3)
        >>> episodes = actor.play(params, fstep.testing.ragged_examples("prompt", 1), 2, fstep.Key(0))
        >>> [episode.rewards for episode in fstep.objectives.Scorer(model, [length])(episodes)]
        [{'length': 3.0}, {'length': 3.0}]
    """

    def __init__(
        self, model: Model, rewards: Iterable[Reward | Callable[..., Any] | str], timeout: float = 1200.0
    ) -> None:
        rewards = [rewards] if isinstance(rewards, str) else rewards
        self._rewards = [reward if isinstance(reward, Reward) else Reward(reward) for reward in rewards]
        self._models = {r.label: RewardModel(*r.source) for r in self._rewards if isinstance(r.source, tuple)}
        self._group = model.ranks.group
        self._seconds = timeout
        self._tags = Answers(model.tokenizer).marks
        self._rollouts = 0
        self._rollouts_with_reasoning = 0
        self._seen: dict[str, set[float]] = {}
        """Each reward's scores, up to the first that differs."""

    def __call__(self, episodes: Sequence[Episode], key: Key | None = None) -> list[Episode]:
        """These `episodes` with their rewards added. `key` seeds the global generators. Every rank makes the call."""
        return self.score(episodes, key, ())

    def score(self, episodes: Sequence[Episode], key: Key | None, environments: Sequence[Any]) -> list[Episode]:
        """Add the episodes' rewards, with functions that may also read each one's environment."""
        earlier = dict.fromkeys(name for episode in episodes for name in episode.rewards)
        names = [*(reward.label for reward in self._rewards), *earlier]
        check_names(names)
        if any(episode.failed for episode in episodes):
            others = iter(self.score([episode for episode in episodes if not episode.failed], key, environments))
            return [attrs.evolve(e, rewards=dict.fromkeys(names)) if e.failed else next(others) for e in episodes]
        if not episodes:
            return []
        parts = self._of_functions(episodes, key or Key(0), environments)
        parts |= {label: model(episodes) for label, model in self._models.items()}
        scored = []
        for index, episode in enumerate(episodes):
            scores = {reward.label: parts[reward.label][index] for reward in self._rewards}
            pairs = [*((reward.weight, scores[reward.label]) for reward in self._rewards), (1.0, episode.reward)]
            weighted = [weight * score for weight, score in pairs if score is not None]
            total = sum(weighted) if weighted else None
            scored.append(attrs.evolve(episode, rewards={**scores, **episode.rewards}, reward=total))
        self._note_constants(scored)
        return scored

    def _of_functions(self, episodes: Sequence[Episode], key: Key, environments: Sequence[Any]) -> dict[str, Scores]:
        columns = calling.columns_of(episodes) | ({"environments": list(environments)} if environments else {})
        step = context_in_force(None).step
        shares = {r: indices for r, indices in self._shares(episodes, environments).items() if indices}
        requests = {}
        for reward, indices in shares.items():
            assert callable(reward.source)
            given = {"completions": [episode.written for episode in episodes]} if reward.source is regex else columns
            requests[reward] = Request(
                f"The reward {reward.label}",
                Caller(reward.source, reward.options),
                [episodes[index].row for index in indices],
                calling.picked(given, indices),
                step,
                key.fold("reward", reward.label),
                self._seconds,
            )
        tries_tags = self._is_time_to_try_tags(episodes)

        def call_all() -> list[tuple[str, list[int], Scores]]:
            # A signal cannot have spoilt a built-in's score.
            with nullcontext() if all(map(_is_built_in, requests)) else waiting.void_after_signal():
                scores = _scores_of(requests)
                for reward, request in requests.items() if tries_tags else ():
                    self._refuse_reader_of_tags(reward, request, [episodes[i] for i in shares[reward]], scores[reward])
            return [(reward.label, shares[reward], scores[reward]) for reward in requests]

        parts: dict[str, Scores] = {}
        for label, indices, scores in itertools.chain(*self._group.from_each_rank(lambda: aside(call_all))):
            part = parts.setdefault(label, [None] * len(episodes))
            for index, score in zip(indices, scores, strict=True):
                part[index] = score
        return parts

    def _shares(self, episodes: Sequence[Episode], environments: Sequence[Any]) -> dict[Reward, list[int]]:
        """The episodes on which this rank calls each function."""
        rank, size = self._group.rank, self._group.size
        everything = list(range(len(episodes)))
        callers = itertools.cycle(range(size))
        shares = {}
        for reward in self._rewards:
            if not callable(reward.source):
                continue
            if environments and _reads_environments(reward):
                shares[reward] = [index for index in everything if environments[index] is not None]
            elif reward.split or _is_built_in(reward):
                shares[reward] = [index for index in everything if episodes[index].group % size == rank]
            else:
                shares[reward] = everything if next(callers) == rank else []
        return shares

    def _note_constants(self, episodes: Sequence[Episode]) -> None:
        self._rollouts += 1
        unweighted = {reward.label for reward in self._rewards if not reward.weight}
        for label in episodes[0].rewards:
            seen = self._seen.setdefault(label, set())
            if len(seen) < 2:
                seen.update(score for episode in episodes if (score := episode.rewards.get(label)) is not None)
            is_due = self._rollouts == _CONSTANT_ROLLOUTS and self._group.rank == 0
            if is_due and len(seen) < 2 and label not in unweighted:
                warnings.warn(
                    f"The reward {label} has given {next(iter(seen), None)} and nothing else in {self._rollouts} "
                    "rollouts, so it teaches nothing yet. Compare it with the completions in samples.jsonl.",
                    stacklevel=1,
                )

    def _is_time_to_try_tags(self, episodes: Sequence[Episode]) -> bool:
        """Whether to look for a function that reads the tags. That calls it again, so it is done ever more rarely."""
        if not self._tags or not any(isinstance(e.prompt, list) and self._tags[1] in e.written for e in episodes):
            return False
        self._rollouts_with_reasoning += 1
        return self._rollouts_with_reasoning.bit_count() == 1

    def _refuse_reader_of_tags(
        self, reward: Reward, request: Request, episodes: Sequence[Episode], paid: Scores
    ) -> None:
        """Stop for a function that looks for the reasoning's tags in a message's content, where they never are."""
        assert self._tags
        closing = self._tags[1]
        has_varied = len({*self._seen.get(reward.label, ()), *paid} - {None}) > 1
        is_suspect = not _is_built_in(reward) and (not has_varied or _mentions(reward, closing))
        if is_suspect and _would_pay_for(self._tags, request, episodes, paid):
            raise InputError(
                f"The reward {reward.label} pays for {closing} in a message's content, where it never is: the "
                'reasoning is in the message\'s "reasoning_content", without its tags. Read it there, or use the '
                "built-in regex, which sees the whole text. Then run the same command to go on."
            )


def check_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise InputError(
            f"objective.rewards: two are called {max(names, key=names.count)}. Give each its own name, as in "
            '{ source = "regex", name = "format" }.'
        )


def _scores_of(requests: Mapping[Reward, Request]) -> dict[Reward, Scores]:
    """Call the plain functions in turn, and then the asynchronous ones together."""
    awaited = {reward: request for reward, request in requests.items() if request.caller.is_async}
    scores = {r: _checked(request, request.values()) for r, request in requests.items() if r not in awaited}
    for (reward, request), outcome in zip(awaited.items(), calling.first_tries([*awaited.values()]), strict=True):
        scores[reward] = _checked(request, request.values(outcome))
    return scores


def _checked(request: Request, values: Iterable[Any]) -> Scores:
    scores: Scores = []
    for index, value in enumerate(values):
        try:
            scores.append(None if value is None else as_number(value))
        except ValueError as error:
            raise request.fault(f"{error} or None", index) from None
    return scores


def _mentions(reward: Reward, tag: str) -> bool:
    """Whether a function's source or its options hold `tag`."""
    source = ""
    with suppress(OSError, TypeError):
        source = inspect.getsource(reward.source)  # type: ignore[arg-type]
    return tag in source + repr(reward.options)


def _would_pay_for(tags: tuple[str, str], request: Request, episodes: Sequence[Episode], paid: Scores) -> bool:
    """Whether it gives some completion more than it was `paid` once the tags are back, and because of the tags."""

    def with_tags(rewrite: Callable[[str], str]) -> Scores:
        pattern = "|".join(map(re.escape, tags))
        completions = [
            _with_last_answer(episode.completion, re.sub(pattern, lambda tag: rewrite(tag[0]), episode.written))
            for episode in episodes
        ]
        return _checked(request, request.call(request.columns | {"completions": completions}))

    def gains(more: Scores, less: Scores) -> set[int]:
        pairs = enumerate(zip(more, less, strict=True))
        return {index for index, (high, low) in pairs if high is not None and high > (low or 0)}

    with suppress(Exception, SystemExit):
        tagged = with_tags(str)
        if gained := gains(tagged, paid):
            # Misspelt tags rule out a gain from the reasoning's words, and a repeat rules out a judge's noise.
            misspelt = with_tags(lambda tag: re.sub(r"\w", "x", tag))
            return bool(gained & gains(tagged, misspelt)) and with_tags(str) == tagged
    return False


def _with_last_answer(completion: Any, text: str) -> Any:
    """A completion that ends in an answer, with `text` as that answer's content."""
    if isinstance(completion, str) or completion[-1]["role"] != "assistant":
        return completion
    return [*completion[:-1], completion[-1] | {"content": text}]
