"""What GRPO and PPO share: playing and scoring a window, reporting it, and dealing it into updates."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
from msgspec.structs import asdict

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.sums import Sum
from fstep.core.tasks import Tasks
from fstep.data.config import DataConfig
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models import routing
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.models.sampler import Sampler
from fstep.objectives.config import PolicyOptions
from fstep.objectives.interface import Objective, PrepareContext, Prepared, Resources, Updates, with_fields
from fstep.objectives.rl import needs, rewards, rollout
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.options import Functions

_SAMPLES_SHOWN = 4


@attrs.frozen(eq=False)
class Rollout:
    episodes: list[Episode]
    """Scored, group after group."""
    seconds: float
    """What it took to play them."""

    def __add__(self, later: "Rollout") -> "Rollout":
        first = 1 + max((episode.group for episode in self.episodes), default=-1)
        added = [attrs.evolve(episode, group=first + episode.group) for episode in later.episodes]
        return Rollout(self.episodes + added, self.seconds + later.seconds)


@attrs.define
class Drought:
    """Counts the steps in a row that have had nothing to learn from. A run that has had something is given longer."""

    steps: int = 0
    _limit: int = 3

    def is_too_long(self, has_something: bool) -> bool:
        self.steps = 0 if has_something else self.steps + 1
        self._limit = 20 if has_something else self._limit
        return self.steps >= self._limit


class Policy:
    """An actor with its scorer."""

    def __init__(
        self,
        model: Model,
        config: PolicyOptions,
        functions: Functions,
        sources: Iterable[rewards.Reward | Callable[..., Any] | str],
        sampler: Sampler,
        data: DataConfig | None,
    ) -> None:
        self._model = model
        self._config = config
        listed = [source if isinstance(source, rewards.Reward) else rewards.Reward(source) for source in sources]
        spreads = not any(map(rewards.reads_all_environments, listed)) or not config.environment
        self._actor = rollout.Actor(model, config, functions, sampler, data, spreads)
        self._names = [reward.label for reward in listed] + list(filter(None, [self._actor.reward_name]))
        needs.check_reward_names(self._names)
        self._scorer = rewards.Scorer(model, listed, timeout=config.reward_timeout)
        self._needs_agents_reward = bool(config.agent and not listed)
        self._drought = Drought()

    def roll_out(self, params: Params, window: Sequence[Example], samples: int, key: Key | None) -> Rollout:
        """Play and score `samples` episodes of each prompt. Evaluation has no `key`."""

        def play_and_score() -> Rollout:
            with self._actor.playing(params, window, samples, key) as played:
                self._refuse_unrewarded(played.episodes)
                return Rollout(self._scorer.score(played.episodes, key, played.environments), played.seconds)

        if key or not self._config.lag:
            return play_and_score()
        # As in training, so that an async reward keeps its event loop, to which its client may be bound.
        with Tasks(self._model.ranks.group) as tasks:
            return tasks.result(tasks.start(play_and_score))

    def _refuse_unrewarded(self, episodes: Sequence[Episode]) -> None:
        """An agent that returns a reward only on success would otherwise seem never to miss."""
        for episode in episodes if self._needs_agents_reward else ():
            if episode.reward is None and episode.finished and not episode.failed:
                raise InputError(
                    f"The agent returned None on {episode.row.origin}, and there is no objective.rewards to score that "
                    "episode. Return a number for every outcome, and run the same command to go on."
                )

    def stop_if_unscored(self, played: Rollout) -> None:
        def check() -> None:
            if self._drought.is_too_long(any(episode.reward is not None for episode in played.episodes)):
                if self._actor.toolbox and not any(episode.finished for episode in played.episodes):
                    raise InputError(
                        f"For {self._drought.steps} steps, no episode has got a reward, and the last were all cut off. "
                        "Begin a run with a higher objective.max_new_tokens or max_turns, or add a reward for those."
                    )
                raise InputError(
                    f"For {self._drought.steps} steps, every reward ({', '.join(self._names)}) has returned None for "
                    "every completion, so there is nothing to learn from. Mend it, and run the same command to go on."
                )

        self._model.ranks.group.on_first_rank(check)

    def updates(self, report: Updates, examples: list[Example], key: Key, group_size: int = 1) -> Updates:
        """Deal the groups of examples, by their ids, into minibatches, in another order for each epoch."""
        minibatches = self._config.minibatches
        groups = [list(group) for _, group in itertools.groupby(examples, lambda example: example.id // group_size)]
        updates = []
        for epoch in range(self._config.epochs):
            order = sorted(range(len(groups)), key=lambda index: key.fold("minibatch", epoch, index).seed)
            parts = (sorted(order[part::minibatches]) for part in range(minibatches))
            updates += [[example for index in part for example in groups[index]] for part in parts if part]
        return attrs.evolve(report, updates=updates)

    def report(self, played: Rollout, **more: float) -> Updates:
        """The rollout's episodes and metrics, and `more` metrics, with no update."""
        episodes = played.episodes
        scores = [{"reward": e.reward} | {f"reward/{n}": e.rewards[n] for n in self._names} for e in episodes]
        known = [episode.reward for episode in episodes if episode.reward is not None]
        metrics = {name: rollout.mean([row[name] for row in scores]) for name in next(iter(scores), ())}
        metrics["reward_std"] = statistics.pstdev(known) if known else None
        metrics |= rollout.metrics(episodes, played.seconds)
        metrics |= routing.loads([each for e in episodes for each in e.passages])
        if self._config.has_turns:
            metrics["turns"] = rollout.mean([len(episode.turns) for episode in episodes if not episode.failed])
            metrics["tool_calls"] = rollout.mean([episode.calls for episode in episodes if not episode.failed])
        if self._config.agent:
            metrics["failed_episodes"] = rollout.mean([episode.failed for episode in episodes])
        elif self._config.has_turns:
            metrics["failed_tool_calls"] = rollout.mean([episode.failed_calls for episode in episodes])
        stride = max(1, len(episodes) // _SAMPLES_SHOWN)
        samples = []
        for episode, row in list(zip(episodes, scores, strict=True))[::stride][:_SAMPLES_SHOWN]:
            completion = episode.completion if self._config.has_turns else self._model.tokenizer.decode(episode.tokens)
            samples.append({"prompt": episode.prompt, "completion": completion, **row})
        return Updates([], metrics | more, samples, episodes=episodes)


def routing_metrics(prediction: Prediction) -> dict[str, Sum]:
    """For a mixture of experts, how often a layer would have routed a target otherwise than when it was sampled."""
    rerouted = prediction.rerouted
    return {} if rerouted is None else {"routing_changed": Sum(rerouted.sum(), len(rerouted))}


def build(method: Callable[..., Objective], config: PolicyOptions, resources: Resources) -> Objective:
    """Call `grpo` or `ppo` with a run's config."""
    functions = resources.functions
    keywords: dict[str, Any] = asdict(config) | {
        "reference": resources.reference if config.keeps_reference else None,
        "rewards": rewards.configured(config, resources),
        "data": resources.data_config,
        "tools": [functions[name] for name in config.tools],
    }
    for key in ("environment", "agent", "loss", "advantage"):
        if keywords.get(key) in functions:
            keywords[key] = functions[keywords[key]]
    objective = method(resources.model, **keywords)
    columns = needs.reward_columns(config, functions)

    def with_columns(rows: Sequence[Example]) -> Sequence[Example]:
        """A reward gets None for a row that lacks its field. So too where it is given only such rows."""
        absent = dict.fromkeys(sorted(columns.difference(*(row.fields for row in rows))))
        return [with_fields(row, absent) for row in rows] if absent else rows

    def prepare(params: Params, window: Sequence[Example], key: Key | None, context: PrepareContext) -> Prepared:
        drawing = attrs.evolve(context, draw=lambda count: with_columns(context.draw(count)))
        prepared: Prepared = objective.prepare(params, with_columns(window), key, drawing)
        return prepared

    return attrs.evolve(objective, prepare=prepare)
