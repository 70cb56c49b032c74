"""Supervised fine-tuning: the weighted mean of -log p(target) over the window's targets."""

from torch import Tensor
from torch.nn import functional

from fstep.data.forest import Forest
from fstep.models.model import Model
from fstep.models.prediction import Prediction
from fstep.objectives.interface import Objective, objective
from fstep.sums import Context, Sum


def cross_entropy(logits: Tensor, tokens: Tensor, weights: Tensor) -> Tensor:
    return (functional.cross_entropy(logits, tokens, reduction="none") * weights).sum()


def sft(model: Model) -> Objective:
    """Cross-entropy on the targets."""

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Sum:
        tokens, weights = batch.targets.token, batch.targets.weight
        totals = prediction.total(lambda logits, at: {"loss": cross_entropy(logits, tokens[at], weights[at])})
        return Sum(totals["loss"], weights.sum())

    return objective(model, loss, measure=lambda params, batch, context: {"loss": batch.targets.weight.sum()})
