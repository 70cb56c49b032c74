"""DPO (Rafailov et al., 2023) and its variants, on pairs of a chosen and a rejected completion."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypedDict, Unpack

import torch
from msgspec.structs import asdict
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from fstep import settings
from fstep.core.state import Params
from fstep.core.step import Stats
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.errors import InputError
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.objectives.config import DpoConfig, DpoLoss
from fstep.objectives.interface import Objective, Resources, objective
from fstep.objectives.methods.reward import pairs, standings


class ImplicitRewards(NamedTuple):
    """beta log(policy / reference) of each pair's chosen and rejected completion."""

    chosen: Tensor
    rejected: Tensor

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected


def _logistic(margin: Tensor, flipped: float) -> Tensor:
    return -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)


def _robust(r: ImplicitRewards, c: DpoConfig) -> Tensor:
    """Chowdhury et al., 2024: unbiased when a share of the labels is flipped."""
    flipped = c.label_smoothing
    return (flipped * logsigmoid(-r.margin) - (1 - flipped) * logsigmoid(r.margin)) / (1 - 2 * flipped)


def _exo(r: ImplicitRewards, c: DpoConfig) -> Tensor:
    """Ji et al., 2024: the KL from the policy's preference to the smoothed label."""
    sides = ((r.margin, 1 - c.label_smoothing), (-r.margin, c.label_smoothing))
    return torch.stack([sigmoid(margin) * (logsigmoid(margin) - math.log(label)) for margin, label in sides]).sum(0)


def _discopop(r: ImplicitRewards, c: DpoConfig) -> Tensor:
    """Lu et al., 2024: the logistic loss for pairs that are wrong, the exponential one for those that are right."""
    assert c.tau is not None
    return torch.lerp(-logsigmoid(r.margin), torch.exp(-r.margin), sigmoid(r.margin / c.tau))


def _orpo(r: ImplicitRewards, c: DpoConfig) -> Tensor:
    """Hong et al., 2024: the odds of the mean token probability. Clamped, since a certain completion has no odds."""
    chosen, rejected = ((side / c.beta).clamp(max=-1e-7) for side in r)
    log_odds = chosen - torch.log(-torch.expm1(chosen)) - rejected + torch.log(-torch.expm1(rejected))
    return -c.beta * logsigmoid(log_odds)


LOSSES: dict[str, Callable[[ImplicitRewards, DpoConfig], Tensor]] = {
    "sigmoid": lambda r, c: _logistic(r.margin, c.label_smoothing),
    "hinge": lambda r, c: torch.relu(1 - r.margin),
    "ipo": lambda r, c: ((r.margin - 0.5) / c.beta).square(),
    "robust": _robust,
    "sigmoid_norm": lambda r, c: -logsigmoid(r.margin),
    "exo_pair": _exo,
    "nca_pair": lambda r, c: -logsigmoid(r.chosen) - (logsigmoid(-r.chosen) + logsigmoid(-r.rejected)) / 2,
    "bco_pair": lambda r, c: -logsigmoid(r.chosen) - logsigmoid(-r.rejected),
    "sppo_hard": lambda r, c: ((r.chosen - 0.5).square() + (r.rejected + 0.5).square()) / c.beta**2,
    "apo_zero": lambda r, c: sigmoid(-r.chosen) + sigmoid(r.rejected),
    "apo_down": lambda r, c: sigmoid(r.chosen) + sigmoid(-r.margin),
    "discopop": _discopop,
    "simpo": lambda r, c: _logistic(r.margin - (c.gamma or 0.0), c.label_smoothing),
    "orpo": _orpo,
}
PER_TOKEN = ("ipo", "sigmoid_norm", "simpo", "orpo")
"""The variants whose rewards are divided by their completion's length."""


class DpoKeywords(TypedDict, total=False):
    loss: DpoLoss
    beta: float
    label_smoothing: float
    sft_weight: float | None
    gamma: float | None
    tau: float | None


def dpo(model: Model, reference: Params | None = None, **options: Unpack[DpoKeywords]) -> Objective:
    """Direct preference optimization, on pairs. While the policy is its reference, the loss is ln 2.

    Args:
        model: From `fstep.models.load`.
        reference: The starting policy's params, as `load` returned them. simpo and orpo take none.
        **options: The keys of `[objective]` for dpo, such as `beta`, `loss` and `sft_weight`.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> objective, state = fstep.objectives.dpo(model, params), fstep.init(params, fstep.optim.SGD(lr=0.1))
        >>> batches = model.microbatches(fstep.testing.ragged_examples("pair"))
        >>> round(fstep.accumulate(objective).evaluate(state, batches)["loss"], 3)
        0.693
    """
    config = settings.convert(options, DpoConfig, "objective.").with_defaults()
    if (reference is None) != config.reference_free:
        advice = "takes no reference" if reference else "needs a reference: pass the params that load returned"
        raise InputError(f"The {config.loss} loss {advice}.")
    sft_weight = config.sft_weight

    def counts(params: Params, batch: Forest, context: Context) -> Stats:
        return {
            "preference": len(batch.examples),
            "sft": (batch.targets.weight * (batch.targets.sequence % 2 == 0)).sum(),
        }

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        logprobs = prediction.logprobs()
        ratios = logprobs
        if reference is not None:
            with torch.no_grad():
                anchor = model(reference, batch).logprobs()
            ratios = logprobs - anchor
        rewards, lengths = config.beta * batch.per_sequence(ratios), batch.per_sequence(torch.ones_like(ratios))
        if config.loss in PER_TOKEN:
            rewards = rewards / (lengths + (lengths == 0))
        pair = ImplicitRewards(*pairs(batch, rewards))
        terms = {"preference": Sum(LOSSES[config.loss](pair, config).sum(), len(batch.examples))}
        if sft_weight:
            terms["sft"] = sft_weight * Sum(-batch.per_sequence(logprobs)[::2].sum(), lengths[::2].sum())
        return Loss(terms, standings(*pair))

    return objective(model, loss, measure=counts)


def build(config: DpoConfig, resources: Resources) -> Objective:
    return dpo(resources.model, None if config.reference_free else resources.reference, **asdict(config))
