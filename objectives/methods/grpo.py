"""GRPO (Shao et al., 2024): a clipped policy gradient whose baseline is the reward of a prompt's other completions.

loss = max(-A ratio, -A clip(ratio)) + beta ratio (q - log q - 1),   q = reference / policy,   for each token
"""

import statistics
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
from fstep.objectives.interface import Objective, Resources, Updates, objective
from fstep.objectives.rl import policy, rollout
from fstep.objectives.rl.options import PolicyKeywords, check_options, configure, keywords
from fstep.objectives.rl.rewards import Reward, Scores


def advantages(rewards: Scores, config: GrpoOptions) -> list[float]:
    """For one group. A completion with no reward has no advantage, and equal rewards give exactly 0."""
    known = [reward for reward in rewards if reward is not None]
    if len(set(known)) < 2:
        return [0.0] * len(rewards)
    # Against the mean of the others, a reward stands out by n / (n - 1) more than against the mean of all.
    scale = len(known) / (len(known) - 1) if config.baseline == "leave_one_out" else 1.0
    scale /= statistics.stdev(known) + 1e-4 if config.scale_rewards else 1.0
    return [0.0 if reward is None else scale * (reward - statistics.fmean(known)) for reward in rewards]


class GrpoKeywords(PolicyKeywords, total=False):
    group_size: int
    beta: float
    normalization: Literal["token", "sequence", "constant"]
    baseline: Literal["mean", "leave_one_out"]
    scale_rewards: bool
    mask_cut_off: bool
    drop_equal_groups: bool


def grpo(
    model: Model,
    rewards: Iterable[Reward | Callable[..., Any]],
    reference: Params | None = None,
    *,
    sampler: Sampler = sample,
    data: DataConfig | None = None,
    **options: Unpack[GrpoKeywords],
) -> Objective:
    """GRPO. The objective's `prepare` samples and scores a window of prompts.

    Args:
        model: From `fstep.models.load`.
        rewards: Functions with TRL's signature, or `Reward`s.
        reference: The starting policy's params; it is needed exactly where `beta` is above 0.
        sampler: What draws the completions.
        data: The settings that the prompts were loaded with, if they have `template_options`.
        **options: The other keys of `[objective]` for grpo. `tools`, `environment` and `loss` also take the objects.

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
    config, functions = configure(options, GrpoOptions)
    if bool(config.beta) != (reference is not None):
        raise InputError("grpo takes a reference exactly where beta is above 0.")
    actor, size = policy.Policy(model, config, functions, rewards, sampler, data), config.group_size

    def logprobs(params: Params, batch: Forest) -> torch.Tensor:
        with torch.no_grad():
            return model(params, batch).with_entropy(config.temperature)[0]

    def prepare(params: Params, window: Sequence[Example], key: Key | None) -> Updates:
        played = actor.roll_out(params, window, size if key else 1, key)
        if key is None:
            return actor.report(played)
        examples, every = [], played.examples()
        for start in range(0, len(every), size):
            group = slice(start, start + size)
            gains = advantages(played.scores["reward"][group], config)
            if any(gains) or not config.drop_equal_groups:
                for example, gain, episode in zip(every[group], gains, played.episodes[group], strict=True):
                    example = example if episode.finished or not config.mask_cut_off else _masked(example)
                    examples.append(attrs.evolve(example, fields={**example.fields, "advantage": gain}))
        if config.drop_equal_groups:
            played.metrics["dropped_groups"] = 1 - len(examples) / len(every)
        if examples and config.epochs * config.minibatches > 1:  # with one update, the policy is the one that sampled
            old = rollout.for_each_example(model, examples, lambda b: rollout.by_example(b, logprobs(params, b)))
            examples = [attrs.evolve(e, fields={**e.fields, "old": o}) for e, o in zip(examples, old, strict=True)]
        return actor.updates(played, examples, key, size)

    def count(batch: Forest) -> int:
        each = {"sequence": 1, "constant": config.max_new_tokens}.get(config.normalization)
        return each * len(batch.examples) if each else len(batch.targets)

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        return {"policy": count(batch)}

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        new, entropy = prediction.with_entropy(config.temperature)
        scored = all("old" in example.fields for example in batch.examples)
        old = rollout.per_target(batch, "old") if scored else new.detach()
        ratio = torch.exp(new - old)
        losses, metrics = actor.losses(batch, new, old, ratio, entropy)
        if reference is not None:
            log_q = logprobs(reference, batch) - new
            kl = ratio * (log_q.expm1() - log_q)
            losses, metrics["kl"] = losses + config.beta * kl, Sum(kl.sum(), len(new))
        if config.normalization == "sequence":
            losses = losses / rollout.spread(batch, rollout.target_counts(batch))
        return Loss({"policy": Sum(losses.sum(), count(batch))}, metrics)

    return objective(model, loss, measure=measure, prepare=prepare)


def _masked(example: Example) -> Example:
    sequences = tuple(attrs.evolve(tokens, weights=0 * tokens.weights) for tokens in example.sequences)
    return attrs.evolve(example, sequences=sequences, fields={"sampled": []})


check = check_options


def build(config: GrpoConfig, resources: Resources) -> Objective:
    reference = resources.reference if config.beta else None
    return grpo(resources.model, reference=reference, **keywords(config, resources))
