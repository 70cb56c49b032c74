"""GRPO (Shao et al., 2024): a clipped policy gradient whose baseline is the reward of a prompt's other completions.

loss = max(-A ratio, -A clip(ratio)) + beta ratio (q - log q - 1),   q = reference / policy,   for each token
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Unpack

import attrs
import torch

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.step import Stats
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.data.config import DataConfig
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.models.sampler import Sampler, sample
from fstep.objectives.config import GrpoConfig, GrpoOptions
from fstep.objectives.interface import Objective, PrepareContext, Resources, Updates, objective, with_fields
from fstep.objectives.rl import advantages, needs, policy, ratio, targets
from fstep.objectives.rl.advantages import Advantage
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.losses import TokenLoss
from fstep.objectives.rl.options import Functions, LossKeywords, PolicyKeywords, configure, refuse_others
from fstep.objectives.rl.rewards import Reward

Group = list[Episode]
Normalization = Literal["token", "sequence", "constant"]


class PolicyLossKeywords(LossKeywords, total=False):
    beta: float
    normalization: Normalization
    temperature: float
    max_new_tokens: int


class GrpoKeywords(PolicyKeywords, total=False):
    group_size: int
    beta: float
    normalization: Normalization
    baseline: Literal["mean", "leave_one_out"]
    scale_rewards: bool
    advantage: str | Callable[..., Any] | None
    mask_cut_off: bool
    drop_equal_groups: bool
    refill: bool
    max_refills: int


def grpo(
    model: Model,
    rewards: Iterable[Reward | Callable[..., Any] | str],
    reference: Params | None = None,
    *,
    sampler: Sampler = sample,
    data: DataConfig | None = None,
    **options: Unpack[GrpoKeywords],
) -> Objective:
    """GRPO. The objective's `prepare` samples and scores a window of prompts.

    Args:
        model: From `fstep.models.load`.
        rewards: Functions with TRL's signature, the names of built-in ones, or `Reward`s.
        reference: The starting policy's params; it is needed exactly where `beta` is above 0.
        sampler: What draws the completions.
        data: The settings that the prompts were loaded with, if they have `template_options`.
        **options: The other keys of `[objective]` for grpo. Those that name a function or a class also take it itself.

    Example:
        >>> def length(completions):
        ...     return [len(text) for text in completions]
        >>> model, params = fstep.testing.tiny_model()
        >>> objective = fstep.objectives.grpo(model, [length], group_size=3, max_new_tokens=4, epochs=2)
        >>> state = fstep.init(params, fstep.optim.AdamW(lr=1e-4))
        >>> updates = objective.prepare(state.params, fstep.testing.ragged_examples("prompt", 2), state.key)
        >>> state, metrics = fstep.accumulate(objective).several(state, map(model.microbatches, updates))
        >>> state.step, state.updates
        (1, 2)
    """
    config, functions = configure(options, GrpoOptions, reference)
    actor = policy.Policy(model, config, functions, rewards, sampler, data)
    drought = policy.Drought()

    def prepare(params: Params, window: Sequence[Example], key: Key | None, context: PrepareContext) -> Updates:
        played = actor.roll_out(params, window, config.group_size if key else 1, key)
        if key is None:
            return actor.report(played)

        metrics = {}
        if config.refill:
            played = refilled(played, params, key, context)
            metrics["refilled_prompts"] = float(len(played.episodes) // config.group_size - len(window))
        actor.stop_if_unscored(played)
        groups = _groups(played, config)
        if config.drop_equal_groups or config.refill:
            metrics["dropped_groups"] = 1 - len(groups) * config.group_size / len(played.episodes)

        examples = [
            _example(episode, episode.group * config.group_size + number, advantage, config)
            for group, of_group in zip(groups, advantages_of(groups, key, context.step), strict=True)
            for number, (episode, advantage) in enumerate(zip(group, of_group, strict=True))
        ]
        examples = with_old_policy(params, examples, context.lag)
        return actor.updates(actor.report(played, **metrics), examples, key, config.group_size)

    def refilled(played: policy.Rollout, params: Params, key: Key, context: PrepareContext) -> policy.Rollout:
        """Play further prompts, until as many groups have unequal rewards as the window had prompts."""
        wanted = len(played.episodes) // config.group_size
        for number in range(config.max_refills):
            if not (missing := wanted - len(_groups(played, config))):
                break
            played += actor.roll_out(params, context.draw(missing), config.group_size, key.fold("refill", number))
        model.ranks.group.on_first_rank(lambda: _explain_refill(played, config, drought))
        return played

    def advantages_of(groups: list[Group], key: Key, step: int) -> Sequence[Sequence[Advantage]]:
        if config.advantage:
            function = functions[config.advantage]
            return advantages.of_function(function, groups, step, key, config.reward_timeout, model.ranks.group)
        return [advantages.group_advantages(_rewards(group), config.baseline, config.scale_rewards) for group in groups]

    def with_old_policy(params: Params, examples: list[Example], lag: int) -> list[Example]:
        """Give the examples what the ratio's denominator needs. `params` sampled them."""
        is_computed = bool(config.engine) if lag else config.epochs * config.minibatches > 1
        if is_computed:
            return with_logprobs(params, examples, "old")
        if sampler is not sample:  # a user's gives no log-probabilities
            examples = with_logprobs(params, examples, "sampled")
        return examples if lag else ratio.marked(examples, params, model.ranks)

    def with_logprobs(params: Params, examples: list[Example], field: str) -> list[Example]:
        def logprobs(batch: Forest) -> Sequence[torch.Tensor]:
            return targets.split(batch, model(params, batch, replay=True).with_entropy(config.temperature)[0])

        values = targets.per_example(model, examples, logprobs) if examples else []
        return [with_fields(example, {field: value}) for example, value in zip(examples, values, strict=True)]

    return attrs.evolve(_policy_loss(model, reference, config, functions), prepare=prepare, lag=config.lag)


def _rewards(group: Group) -> list[float | None]:
    return [episode.reward for episode in group]


def _groups(played: policy.Rollout, config: GrpoOptions) -> list[Group]:
    """The groups to train on, without the episodes whose agent has failed."""
    size = config.group_size
    whole = (played.episodes[start : start + size] for start in range(0, len(played.episodes), size))
    groups: Iterable[Group] = filter(None, ([episode for episode in group if not episode.failed] for group in whole))
    drops = config.drop_equal_groups or config.refill
    groups = (group for group in groups if not (drops and advantages.are_equal(_rewards(group))))
    replaces_masked = config.refill and config.mask_cut_off
    return [group for group in groups if not replaces_masked or any(episode.finished for episode in group)]


def _example(episode: Episode, index: int, advantage: Advantage, config: GrpoOptions) -> Example:
    example = episode.example(index, advantage=advantage)
    if episode.finished or not config.mask_cut_off:
        return example
    masked = tuple(attrs.evolve(tokens, weights=0 * tokens.weights) for tokens in example.sequences)
    return attrs.evolve(example, sequences=masked, fields={"sampled": [], "advantage": 0.0})


def _explain_refill(played: policy.Rollout, config: GrpoOptions, drought: policy.Drought) -> None:
    """Say why a step has found no group to train on, and stop a run that keeps finding none."""
    has_groups = bool(_groups(played, config))
    seen = sorted({episode.reward for episode in played.episodes if episode.reward is not None})
    rewards = f"from {seen[0]:g} to {seen[-1]:g}" if len(seen) > 1 else f"all {next(iter(seen), None)}"
    why = (
        f"Refilling stopped at objective.max_refills, {config.max_refills}: each of "
        f"{len(played.episodes) // config.group_size} prompts got one reward for its whole group ({rewards}). The "
        "prompts are too hard or too easy, or the rewards do not tell the completions apart. See samples.jsonl."
    )
    if config.mask_cut_off:
        why += " With mask_cut_off, a group that is all cut off at max_new_tokens is replaced too."
    if drought.is_too_long(has_groups):
        raise InputError(f"{why} That has been so for {drought.steps} steps, so the run stops.")
    if not has_groups:
        warnings.warn(f"{why} The step makes no update.", stacklevel=1)


def policy_loss(model: Model, reference: Params | None = None, **options: Unpack[PolicyLossKeywords]) -> Objective:
    """GRPO's loss alone, for examples that `Episode.example` has made with an `advantage`.

    The advantage is a number, or one for each token. The ratio is against the log-probabilities that were sampled.

    Args:
        model: From `fstep.models.load`.
        reference: The starting policy's params; it is needed exactly where `beta` is above 0.
        **options: The keys of `[objective]` for the loss. Give the `temperature` that the episodes were sampled at.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> actor = fstep.objectives.actor(model, max_new_tokens=3)
        >>> episodes = actor.play(params, fstep.testing.ragged_examples("prompt", 1), 2, fstep.Key(0))
        >>> examples = [episode.example(index, advantage=0.5) for index, episode in enumerate(episodes)]
        >>> loss = fstep.objectives.policy_loss(model)(params, model.batch(examples))
        >>> round(float(loss.terms["policy"].mean), 3)
        -0.5
    """
    refuse_others(options, PolicyLossKeywords, "policy_loss")
    return _policy_loss(model, reference, *configure(options, GrpoOptions, reference))


def _policy_loss(model: Model, reference: Params | None, config: GrpoOptions, functions: Functions) -> Objective:
    token_loss = TokenLoss(config, functions)

    def count(batch: Forest) -> int:
        if config.normalization == "token":
            return len(batch.targets)
        return len(batch.examples) * (config.max_new_tokens if config.normalization == "constant" else 1)

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        return {"policy": count(batch)}

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        new, entropy = prediction.with_entropy(config.temperature)
        old = ratio.old_logprobs(batch, new, prediction.params, model.ranks)
        ratios = torch.exp(new - old)
        losses, metrics = token_loss(batch, new, old, ratios, entropy)
        metrics |= policy.routing_metrics(prediction)
        if reference is not None:
            with torch.no_grad():
                anchor = model(reference, batch).with_entropy(config.temperature)[0]
            log_q = anchor - new
            kl = ratios * (log_q.expm1() - log_q)
            losses = losses + config.beta * kl
            metrics["kl"] = Sum(kl.sum(), len(new))
        if config.normalization == "sequence":
            losses = losses / targets.spread(batch, targets.target_counts(batch))
        return Loss({"policy": Sum(losses.sum(), count(batch))}, metrics)

    return attrs.evolve(objective(model, loss, measure=measure), detached=token_loss.detached)


check = needs.check


def build(config: GrpoConfig, resources: Resources) -> Objective:
    return policy.build(grpo, config, resources)
