"""PPO (Schulman et al., 2017) with a value head, and the KL penalty in the rewards (Ziegler et al., 2019).

    reward_t = -beta log(policy / reference), and the completion's score at its last token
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
from fstep.errors import InputError
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.models.sampler import Sampler, sample
from fstep.objectives.config import PpoConfig, PpoOptions
from fstep.objectives.interface import Objective, Resources, Updates, objective
from fstep.objectives.rl import policy, rollout
from fstep.objectives.rl.options import PolicyKeywords, check_options, configure, keywords
from fstep.objectives.rl.rewards import Reward

Floats = NDArray[np.float64]


def gae(rewards: Floats, values: Floats, gamma: float, lam: float) -> Floats:
    """Generalized advantage estimation (Schulman et al., 2016). Nothing is worth anything after the last token."""
    found: Floats = rewards + gamma * np.append(values[1:], 0.0) - values
    for at in reversed(range(len(found) - 1)):
        found[at] += gamma * lam * found[at + 1]
    return found


class PpoKeywords(PolicyKeywords, total=False):
    beta: float
    gamma: float
    gae_lambda: float
    value_weight: float
    value_clip: float


def ppo(
    model: Model,
    rewards: Iterable[Reward | Callable[..., Any]],
    reference: Params | None = None,
    *,
    sampler: Sampler = sample,
    data: DataConfig | None = None,
    **options: Unpack[PpoKeywords],
) -> Objective:
    """PPO. The objective's `prepare` samples and scores a window of prompts.

    Args:
        model: From `fstep.models.load`, with `head="value"`.
        rewards: Functions with TRL's signature, or `Reward`s.
        reference: The starting policy's params; it is needed exactly where `beta` is above 0.
        sampler: What draws the completions.
        data: The settings that the prompts were loaded with, if they have `template_options`.
        **options: The other keys of `[objective]` for ppo. `tools`, `environment` and `loss` also take the objects.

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
    config, functions = configure(options, PpoOptions)
    if bool(config.beta) != (reference is not None):
        raise InputError("ppo takes a reference exactly where beta is above 0.")
    actor = policy.Policy(model, config, functions, rewards, sampler, data)

    def seen(params: Params, batch: Forest) -> Sequence[Tensor]:
        """For each episode, [targets, 3]: the log-probability, the value, and the log-ratio to the reference."""
        prediction = model(params, batch)
        old = prediction.with_entropy(config.temperature)[0]
        anchor = old if reference is None else model(reference, batch).with_entropy(config.temperature)[0]
        return rollout.by_example(batch, torch.stack([old, prediction.values(), old - anchor], dim=-1))

    def prepare(params: Params, window: Sequence[Example], key: Key | None) -> Updates:
        played = actor.roll_out(params, window, 1, key)
        # An episode whose prompt fills the context has no token to carry its reward.
        scored = [
            pair
            for pair in zip(played.examples(), played.scores["reward"], strict=True)
            if len(pair[0].sequences[0].targets)
        ]
        if key is None or not scored:
            return actor.report(played)
        examples = [example for example, _ in scored]
        traces = [np.array(t).T for t in rollout.for_each_example(model, examples, lambda b: seen(params, b))]
        gains = []
        for (_, values, log_ratios), (_, reward) in zip(traces, scored, strict=True):
            per_token = -config.beta * log_ratios
            per_token[-1] += reward or 0.0
            gains.append(gae(per_token, values, config.gamma, config.gae_lambda))
        every = np.concatenate(gains)
        centre, spread = every.mean(), np.sqrt(every.var() + 1e-8)
        examples = [
            attrs.evolve(
                e,
                fields={
                    **e.fields,
                    "old": old,
                    "value": value,
                    "return": gain + value,
                    "advantage": (gain - centre) / spread,
                },
            )
            for e, (old, value, _), gain in zip(examples, traces, gains, strict=True)
        ]
        if reference is not None:
            played.metrics["kl"] = float(np.concatenate([log_ratios for *_, log_ratios in traces]).mean())
        return actor.updates(played, examples, key)

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        return dict.fromkeys(("policy", "value"), len(batch.targets))

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        (new, entropy), values = prediction.with_entropy(config.temperature), prediction.values()
        old, before, returns = (rollout.per_target(batch, field) for field in ("old", "value", "return"))
        losses, metrics = actor.losses(batch, new, old, torch.exp(new - old), entropy)
        near = before + (values - before).clamp(-config.value_clip, config.value_clip)
        errors = torch.maximum((values - returns).square(), (near - returns).square()) / 2
        return Loss(
            {"policy": Sum(losses.sum(), len(new)), "value": config.value_weight * Sum(errors.sum(), len(new))},
            metrics,
        )

    return objective(model, loss, measure=measure, prepare=prepare)


check = check_options


def build(config: PpoConfig, resources: Resources) -> Objective:
    reference = resources.reference if config.beta else None
    return ppo(resources.model, reference=reference, **keywords(config, resources))
