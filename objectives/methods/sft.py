"""Supervised fine-tuning: the weighted mean of -log p(target) over the window's targets."""

from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.objectives.config import SftConfig
from fstep.objectives.interface import Objective, Resources, objective


def sft(model: Model) -> Objective:
    """Supervised fine-tuning: cross-entropy on the targets.

    Args:
        model: From `fstep.models.load`.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> objective, state = fstep.objectives.sft(model), fstep.init(params, fstep.optim.SGD(lr=0.1))
        >>> batches = model.microbatches(fstep.testing.ragged_examples())
        >>> sorted(fstep.accumulate(objective).evaluate(state, batches))
        ['accuracy', 'cross_entropy', 'loss']
    """

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        count = batch.targets.weight.sum()
        sums = {name: Sum(total, count) for name, total in prediction.token_totals().items()}
        return Loss({"loss": sums.pop("loss")}, sums)

    return objective(model, loss, measure=lambda params, batch, context: {"loss": batch.targets.weight.sum()})


def build(config: SftConfig, resources: Resources) -> Objective:
    return sft(resources.model)
