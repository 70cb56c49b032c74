"""PPO (Schulman et al., 2017) with a value head, and the KL penalty in the rewards (Ziegler et al., 2019).

    reward_t = -beta log(policy / reference), and each turn's reward at its last token
    loss = max(-A ratio, -A clip(ratio)) + value_weight max((V - R)^2, (clip(V) - R)^2) / 2,   for each token

A is the GAE, whitened over the whole rollout, and R is the GAE plus the value that the rollout saw.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.step import Stats
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.data.config import DataConfig
from fstep.data.example import Example
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.models.sampler import Sampler, sample
from fstep.objectives.config import PpoConfig, PpoOptions
from fstep.objectives.interface import Objective, Resources, Updates, objective, with_fields
from fstep.objectives.rl import needs, policy, targets
from fstep.objectives.rl.losses import TokenLoss
from fstep.objectives.rl.options import PolicyKeywords, configure
from fstep.objectives.rl.rewards import Reward

Floats = NDArray[np.float64]


class PpoKeywords(PolicyKeywords, total=False):
    beta: float
    gamma: float
    gae_lambda: float
    value_weight: float
    value_clip: float


def ppo(
    model: Model,
    rewards: Iterable[Reward | Callable[..., Any] | str],
    reference: Params | None = None,
    *,
    sampler: Sampler = sample,
    data: DataConfig | None = None,
    **options: Unpack[PpoKeywords],
) -> Objective:
    """PPO. The objective's `prepare` samples and scores a window of prompts.

    Args:
        model: From `fstep.models.load`, with `head="value"`.
        rewards: Functions with TRL's signature, the names of built-in ones, or `Reward`s.
        reference: The starting policy's params; it is needed exactly where `beta` is above 0.
        sampler: What draws the completions.
        data: The settings that the prompts were loaded with, if they have `template_options`.
        **options: The other keys of `[objective]` for ppo. Those that name a function or a class also take it itself.

    Example:
        >>> def length(completions):
        ...     return [len(text) for text in completions]
        >>> model, params = fstep.testing.tiny_model(head="value")
        >>> objective = fstep.objectives.ppo(model, [length], params, max_new_tokens=4, epochs=2)
        >>> state = fstep.init(params, fstep.optim.AdamW(lr=1e-4))
        >>> updates = objective.prepare(state.params, fstep.testing.ragged_examples("prompt", 2), state.key)
        >>> state, metrics = fstep.accumulate(objective).several(state, map(model.microbatches, updates))
        >>> state.step, state.updates
        (1, 2)
    """
    config, functions = configure(options, PpoOptions, reference)
    actor = policy.Policy(model, config, functions, rewards, sampler, data)
    token_loss = TokenLoss(config, functions)

    def trace(params: Params, batch: Forest) -> Sequence[Tensor]:
        """For each episode, [targets, 3]: the log-probability, the value, and the log-ratio to the reference."""
        prediction = model(params, batch, replay=True)
        old = prediction.with_entropy(config.temperature)[0]
        anchor = old if reference is None else model(reference, batch).with_entropy(config.temperature)[0]
        return targets.split(batch, torch.stack([old, prediction.values(), old - anchor], dim=-1))

    def prepare(params: Params, window: Sequence[Example], key: Key | None) -> Updates:
        played = actor.roll_out(params, window, 1, key)
        if key:
            actor.stop_if_unscored(played)
        # An episode whose prompt fills the context has no token to carry its reward.
        examples = [episode.example(index) for index, episode in enumerate(played.episodes) if episode.tokens]
        if key is None or not examples:
            return actor.report(played)
        traces = targets.per_example(model, examples, lambda batch: trace(params, batch))
        olds, values, log_ratios = zip(*(np.array(rows).T for rows in traces), strict=True)
        metrics = {} if reference is None else {"kl": float(np.concatenate(log_ratios).mean())}

        gaes = []
        for example, value, log_ratio in zip(examples, values, log_ratios, strict=True):
            token_rewards = -config.beta * log_ratio
            episode = played.episodes[example.id]
            token_rewards[np.cumsum([len(turn.tokens) for turn in episode.turns]) - 1] += episode.turn_rewards
            gaes.append(_gae(token_rewards, value, config.gamma, config.gae_lambda))
        all_gaes = np.concatenate(gaes)
        mean, std = all_gaes.mean(), np.sqrt(all_gaes.var() + 1e-8)
        examples = [
            with_fields(example, {"old": old, "value": value, "return": gae + value, "advantage": (gae - mean) / std})
            for example, old, value, gae in zip(examples, olds, values, gaes, strict=True)
        ]
        return actor.updates(actor.report(played, **metrics), examples, key)

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        return dict.fromkeys(("policy", "value"), len(batch.targets))

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        new, entropy = prediction.with_entropy(config.temperature)
        values = prediction.values()
        old, old_values, returns = (targets.per_target(batch, field) for field in ("old", "value", "return"))
        losses, metrics = token_loss(batch, new, old, torch.exp(new - old), entropy)
        metrics |= policy.routing_metrics(prediction)
        clipped = old_values + (values - old_values).clamp(-config.value_clip, config.value_clip)
        errors = torch.maximum((values - returns).square(), (clipped - returns).square()) / 2
        terms = {"policy": Sum(losses.sum(), len(new)), "value": config.value_weight * Sum(errors.sum(), len(new))}
        return Loss(terms, metrics)

    made = objective(model, loss, measure=measure, prepare=prepare)
    return attrs.evolve(made, detached=token_loss.detached, lag=config.lag)


def _gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Generalized advantage estimation (Schulman et al., 2016). The value after the last token is 0."""
    advantages: Floats = rewards + gamma * np.append(values[1:], 0.0) - values
    for index in reversed(range(len(advantages) - 1)):
        advantages[index] += gamma * lam * advantages[index + 1]
    return advantages


check = needs.check


def build(config: PpoConfig, resources: Resources) -> Objective:
    return policy.build(ppo, config, resources)
