"""What GRPO and PPO share: playing and scoring a window's episodes, cutting them into updates, and the policy loss."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import attrs
from torch import Tensor

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.sums import Sum
from fstep.data.batch import Forest
from fstep.data.config import DataConfig
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models import vllm
from fstep.models.model import Model
from fstep.models.sampler import Sampler, engine_of, sample
from fstep.models.vllm import Server
from fstep.objectives.config import PolicyOptions
from fstep.objectives.interface import Updates
from fstep.objectives.rl import losses, rollout
from fstep.objectives.rl.episodes import Episode, Player, ToolTemplate
from fstep.objectives.rl.options import Functions, check_chats, toolbox_of
from fstep.objectives.rl.rewards import Reward, Scorer, Scores
from fstep.objectives.rl.tools import Toolbox, Workspace

_SHOWN = 4
_UNSCORED_STEPS = {False: 3, True: 20}  # before any completion has had a reward, and after


@attrs.frozen(eq=False)
class Rollout:
    episodes: list[Episode]
    """Group after group."""
    scores: dict[str, Scores]
    """Their "reward", and its parts."""
    metrics: dict[str, float | None]

    def examples(self) -> list[Example]:
        """One for each episode. Its only field is "sampled", the engine's log-probabilities, if it gave any."""
        return [
            attrs.evolve(e.example(n), fields={"sampled": [x for turn in e.turns for x in turn.reply.logprobs or ()]})
            for n, e in enumerate(self.episodes)
        ]


class Policy:
    def __init__(
        self,
        model: Model,
        config: PolicyOptions,
        functions: Functions,
        given: Iterable[Reward | Callable[..., Any]],
        sampler: Sampler,
        data: DataConfig | None,
    ) -> None:
        self._model, self._config, self._toolbox = model, config, toolbox_of(config, functions)
        self._scorer = Scorer(model, given, self._toolbox.reward_name if self._toolbox else None, config.reward_timeout)
        self._own_loss, self._unscored, self._scored = functions.get(config.loss), 0, False
        if self._own_loss:
            losses.check_own(self._own_loss)
        data, sampling = data or rollout.NO_DATA, config.sampling
        self._player = self._toolbox and _player(model, config, self._toolbox, data)
        if self._player:
            sampling["stop"] = *config.stop, self._player.template.closing
        self._prompter = rollout.Prompter(model, data, **sampling)
        self._engine = engine_of(model, sampler)
        if config.engine:
            if sampler is not sample:
                raise InputError("Give either a sampler or an engine.")
            self._engine = vllm.Vllm(model, Server(config.engine, config.engine_timeout), config.engine_folder)
            if model.ranks.rank == 0:
                warnings.warn(
                    "objective.engine draws the tokens, so this run resumes only in distribution: a resume or "
                    "another layout gives other samples of the same policy.",
                    stacklevel=3,
                )

    def roll_out(self, params: Params, window: Sequence[Example], samples: int, key: Key | None) -> Rollout:
        config, started, rows = self._config, time.perf_counter(), [row for row in window for _ in range(samples)]
        toolbox, player = self._toolbox, self._player
        if player:
            check_chats(window)
        generate = self._engine(params, self._prompter.decoding(window), bool(player))
        with (
            Workspace(toolbox, rows, config.tool_timeout, config.tool_concurrency)
            if toolbox
            else nullcontext() as tools
        ):
            if player and tools:
                episodes = player(generate, tools, rows, samples, rollout.sampling_key(key))
            else:
                episodes = self._prompter.episodes(generate, rows, samples, rollout.sampling_key(key))
            metrics = rollout.measured(episodes, time.perf_counter() - started)
            scores = self._scorer(episodes, tools)
        if player:
            metrics |= {
                "turns": rollout.mean([len(episode.turns) for episode in episodes]),
                "tool_calls": rollout.mean([episode.calls for episode in episodes]),
                "failed_tool_calls": rollout.mean([episode.failed_calls for episode in episodes]),
            }
        if key is not None:
            self._watch(any(score is not None for score in scores["reward"]))
        return Rollout(episodes, scores, metrics)

    def _watch(self, scored: bool) -> None:
        self._scored, self._unscored = self._scored or scored, 0 if scored else self._unscored + 1
        if self._unscored >= _UNSCORED_STEPS[self._scored]:
            raise InputError(
                f"For {self._unscored} steps, every reward ({', '.join(self._scorer.labels)}) has returned None for "
                "every completion, so there is nothing to learn from. Mend it, and run the same command to go on."
            )

    def updates(self, played: Rollout, examples: list[Example], key: Key, group: int = 1) -> Updates:
        """Each epoch deals the groups into minibatches, in its own order."""
        config, found = self._config, list[list[Example]]()
        groups = [examples[start : start + group] for start in range(0, len(examples), group)]
        for epoch in range(config.epochs):
            order = sorted(range(len(groups)), key=lambda index: key.fold("minibatch", epoch, index).seed)
            parts = (sorted(order[part :: config.minibatches]) for part in range(config.minibatches))
            found += [[example for index in part for example in groups[index]] for part in parts if part]
        return attrs.evolve(self.report(played), updates=found)

    def report(self, played: Rollout) -> Updates:
        """No update, but the rollout's metrics and a few of its episodes."""
        known = [value for value in played.scores["reward"] if value is not None]
        metrics = {name: rollout.mean(values) for name, values in played.scores.items()}
        metrics |= {"reward_std": statistics.pstdev(known) if known else None, **played.metrics}
        shown = [
            {
                "prompt": episode.prompt,
                "completion": episode.completion if self._player else self._model.tokenizer.decode(episode.sampled),
                **{name: values[index] for name, values in played.scores.items()},
            }
            for index, episode in list(enumerate(played.episodes))[:: max(1, len(played.episodes) // _SHOWN)][:_SHOWN]
        ]
        return Updates([], metrics, shown)

    def losses(
        self, batch: Forest, new: Tensor, old: Tensor, ratio: Tensor, entropy: Tensor
    ) -> tuple[Tensor, dict[str, Sum]]:
        """Each target's loss, and the metrics. The examples hold the advantages."""
        advantage, metrics = rollout.per_target(batch, "advantage"), {"entropy": Sum(entropy.sum(), len(new))}
        if self._own_loss:
            found = losses.own(self._own_loss, batch, new, old, advantage, entropy)
        else:
            found, metrics["clip_fraction"] = losses.built_in(self._config, batch, new, old, ratio, advantage)
        if self._config.engine:
            found, gaps = losses.corrected(
                found, old, rollout.per_target(batch, "sampled"), self._config.engine_ratio_cap
            )
            metrics |= gaps
        return found, metrics


def _player(model: Model, config: PolicyOptions, toolbox: Toolbox, data: DataConfig) -> Player:
    template = ToolTemplate(model.tokenizer, toolbox.definitions, data)
    context = model.info.context_length or math.inf
    if template.shortest >= context:
        raise InputError(
            f"objective.tools: their definitions alone fill the context of {context:,} tokens. Shorten them."
        )
    if (dialect := template.template.for_tools).as_text:
        model.tokenizer.chat_template = dialect.text  # the export must write tools as training did
    return Player(template, config, model.ranks, context, data.max_length or context - config.max_new_tokens)
