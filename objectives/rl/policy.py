"""What GRPO and PPO share: playing and scoring a window's episodes, cutting them into updates, and the policy loss."""

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypedDict, TypeVar

import attrs
from msgspec.structs import asdict
from torch import Tensor

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.sums import Sum
from fstep.data.batch.forest import Forest
from fstep.data.config import DataConfig
from fstep.data.example import Example
from fstep.models.model import Model
from fstep.models.sampling import vllm
from fstep.models.sampling.sampler import Sampler, engine_of, sample
from fstep.models.sampling.vllm_server import Server
from fstep.objectives.config import POLICY_LOSSES, PolicyOptions
from fstep.objectives.interface import Preview, Resources, Updates
from fstep.objectives.rl import losses, rewards, rollout
from fstep.objectives.rl.dialogue import ToolTemplate
from fstep.objectives.rl.episodes import Episode, Player
from fstep.objectives.rl.rewards import Reward, Scorer, Scores
from fstep.objectives.rl.tools import Toolbox, Workspace
from fstep.validation import settings, user_code
from fstep.validation.errors import InputError

Options = TypeVar("Options", bound=PolicyOptions)
Functions = Mapping[str, Callable[..., Any]]
_SHOWN = 4
_UNSCORED_STEPS = {False: 3, True: 20}  # before any completion has had a reward, and after


class PolicyKeywords(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    stop: Sequence[str]
    loss: str | Callable[..., Tensor]
    clip_low: float
    clip_high: float | None
    epochs: int
    minibatches: int
    reward_timeout: float
    tools: Sequence[str | Callable[..., Any]]
    environment: str | Callable[..., Any] | None
    max_turns: int | None
    max_result_tokens: int | None
    tool_timeout: float
    tool_concurrency: int
    engine: str | None
    engine_folder: str | None
    engine_timeout: float
    engine_ratio_cap: float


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


def configure(options: Mapping[str, Any], kind: type[Options]) -> tuple[Options, Functions]:
    """The options with a name in place of each function, as a config has them, and the functions by those names."""
    functions: dict[str, Callable[..., Any]] = {}

    def named(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [named(item) for item in value]
        if not callable(value):
            return value
        functions[name := f"{user_code.name_of(value)} {len(functions)}"] = value
        return name

    config = settings.convert({key: named(value) for key, value in options.items()}, kind, "objective.")
    files = {name: key for name, key in config.functions().items() if name not in functions}
    return config, functions | user_code.load_functions(files)


def keywords(config: PolicyOptions, resources: Resources) -> dict[str, Any]:
    """The inverse: what a run passes to `grpo` or `ppo`."""
    functions, options = resources.functions, asdict(config)
    return options | {
        "rewards": rewards.configured(config, resources),
        "data": resources.data_config,
        "tools": [functions[name] for name in config.tools],
        "environment": config.environment and functions[config.environment],
        "loss": functions.get(config.loss, config.loss),
    }


def check(config: PolicyOptions, preview: Preview) -> None:
    examples, toolbox = preview.examples[:1000], _toolbox(config, preview.functions)
    columns = {name for example in examples for name in example.fields}
    if not config.entries and not (toolbox and toolbox.reward_name):
        raise InputError("objective.rewards is required, unless the environment has a get_reward method. Add it.")
    if config.loss not in POLICY_LOSSES:
        losses.check_own(preview.functions[config.loss])
    if config.engine:
        longest = max((len(example.sequences[0]) for example in examples), default=1)
        Server(config.engine, config.engine_timeout).check(preview.tokenizer, longest + config.max_new_tokens)
    if examples:
        rewards.check_columns(config, preview.functions, columns - {"prompt"})
    if toolbox and examples:
        _check_chats(examples)
        toolbox.check_columns(columns)
    elif toolbox:
        ToolTemplate(preview.tokenizer, toolbox.definitions, rollout.NO_DATA)


def _toolbox(config: PolicyOptions, functions: Functions) -> Toolbox | None:
    environment = functions[config.environment] if config.environment else None
    return Toolbox([functions[name] for name in config.tools], environment) if config.tools or environment else None


def _check_chats(examples: Iterable[Example]) -> None:
    if plain := next((e for e in examples if not isinstance(e.fields.get("prompt"), list)), None):
        raise InputError(
            f"Tools need a conversation, and the prompt of {plain.origin} is plain text. Set data.chat = true."
        )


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
        self._model, self._config, self._toolbox = model, config, _toolbox(config, functions)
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
            _check_chats(window)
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
