"""Supervised fine-tuning: the weighted mean of -log p(target) over the window's targets."""

from torch import Tensor

from fstep.data.forest import Forest
from fstep.models.model import Model
from fstep.models.prediction import Prediction, picked
from fstep.objectives.interface import Objective, objective
from fstep.sums import Context, Loss, Sum


def token_totals(logits: Tensor, tokens: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """What every objective on tokens reports, each to be divided by the sum of the weights."""
    return {
        "cross_entropy": -(picked(logits, tokens) * weights).sum(),
        "accuracy": ((logits.argmax(-1) == tokens) * weights).sum(),
    }


def sft(model: Model) -> Objective:
    """Cross-entropy on the targets."""

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        tokens, weights = batch.targets.token, batch.targets.weight

        def chunk(logits: Tensor, at: slice) -> dict[str, Tensor]:
            totals = token_totals(logits, tokens[at], weights[at])
            return {"loss": totals["cross_entropy"], **totals}

        sums = {name: Sum(total, weights.sum()) for name, total in prediction.total(chunk).items()}
        return Loss({"loss": sums.pop("loss")}, sums)

    return objective(model, loss, measure=lambda params, batch, context: {"loss": batch.targets.weight.sum()})
