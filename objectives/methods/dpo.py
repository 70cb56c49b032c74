"""DPO (Rafailov et al., 2023) and its variants, on pairs of a chosen and a rejected completion.

loss = -log sigmoid(chosen reward - rejected reward),   reward = beta log(policy / reference)
"""

import math
from typing import TypedDict, Unpack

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
from fstep.objectives.methods.reward import pair_metrics, pairs

_PER_TOKEN = ("ipo", "sigmoid_norm", "simpo", "orpo")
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
    if (reference is not None) != config.keeps_reference:
        advice = "takes no reference" if reference else "needs a reference: pass the params that load returned"
        raise InputError(f"The {config.loss} loss {advice}.")

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        is_chosen = batch.targets.sequence % 2 == 0
        return {"preference": len(batch.examples), "sft": (batch.targets.weight * is_chosen).sum()}

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        log_ratios = logprobs = prediction.logprobs()
        if reference is not None:
            with torch.no_grad():
                reference_logprobs = model(reference, batch).logprobs()
            log_ratios = logprobs - reference_logprobs
        rewards = config.beta * batch.per_sequence(log_ratios)
        lengths = batch.per_sequence(torch.ones_like(log_ratios))
        if config.loss in _PER_TOKEN:
            rewards = rewards / (lengths + (lengths == 0))
        chosen, rejected = pairs(batch, rewards)
        terms = {"preference": Sum(_pair_losses(chosen, rejected, config).sum(), len(batch.examples))}
        if config.sft_weight:
            terms["sft"] = config.sft_weight * Sum(-batch.per_sequence(logprobs)[::2].sum(), lengths[::2].sum())
        return Loss(terms, pair_metrics(chosen, rejected))

    return objective(model, loss, measure=measure)


def _pair_losses(chosen: Tensor, rejected: Tensor, config: DpoConfig) -> Tensor:
    """Each pair's loss, from its two rewards."""
    margin = chosen - rejected
    flipped = config.label_smoothing
    match config.loss:
        case "sigmoid":
            return _logistic(margin, flipped)
        case "simpo":
            assert config.gamma is not None
            return _logistic(margin - config.gamma, flipped)
        case "sigmoid_norm":
            return -logsigmoid(margin)
        case "hinge":
            return torch.relu(1 - margin)
        case "ipo":
            return ((margin - 0.5) / config.beta).square()
        case "robust":  # Chowdhury et al., 2024: unbiased when a share of the labels is flipped
            return (flipped * logsigmoid(-margin) - (1 - flipped) * logsigmoid(margin)) / (1 - 2 * flipped)
        case "exo_pair":  # Ji et al., 2024: the KL from the policy's preference to the smoothed label
            sides = (margin, 1 - flipped), (-margin, flipped)
            return torch.stack([sigmoid(lead) * (logsigmoid(lead) - math.log(label)) for lead, label in sides]).sum(0)
        case "nca_pair":
            return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "bco_pair":
            return -logsigmoid(chosen) - logsigmoid(-rejected)
        case "sppo_hard":
            return ((chosen - 0.5).square() + (rejected + 0.5).square()) / config.beta**2
        case "apo_zero":
            return sigmoid(-chosen) + sigmoid(rejected)
        case "apo_down":
            return sigmoid(chosen) + sigmoid(-margin)
        case "discopop":  # Lu et al., 2024: the logistic loss for wrong pairs, and the exponential one for right ones
            assert config.tau is not None
            return torch.lerp(-logsigmoid(margin), torch.exp(-margin), sigmoid(margin / config.tau))
        case "orpo":  # Hong et al., 2024: the odds of the mean token probability. Clamped: a certain one has no odds.
            chosen, rejected = ((reward / config.beta).clamp(max=-1e-7) for reward in (chosen, rejected))
            log_odds = chosen - torch.log(-torch.expm1(chosen)) - rejected + torch.log(-torch.expm1(rejected))
            return -config.beta * logsigmoid(log_odds)


def _logistic(margin: Tensor, flipped: float) -> Tensor:
    return -(1 - flipped) * logsigmoid(margin) - flipped * logsigmoid(-margin)


def build(config: DpoConfig, resources: Resources) -> Objective:
    return dpo(resources.model, resources.reference if config.keeps_reference else None, **asdict(config))
