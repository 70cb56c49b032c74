"""Supervised fine-tuning: the weighted mean of -log p(target) over the window's targets."""

from fstep.data.forest import Forest
from fstep.models.model import Model
from fstep.models.prediction import Prediction
from fstep.objectives.interface import Objective, objective
from fstep.sums import Context, Loss, Sum


def sft(model: Model) -> Objective:
    """Cross-entropy on the targets."""

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        count = batch.targets.weight.sum()
        sums = {name: Sum(total, count) for name, total in prediction._token_totals().items()}
        return Loss({"loss": sums.pop("loss")}, sums)

    return objective(model, loss, measure=lambda params, batch, context: {"loss": batch.targets.weight.sum()})
