"""A reward model (Bradley and Terry): loss = -log sigmoid(chosen score - rejected score), for each pair."""

from typing import TypedDict, Unpack

from msgspec.structs import asdict
from torch import Tensor
from torch.nn.functional import logsigmoid

from fstep import settings
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.errors import InputError
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.objectives.config import RewardConfig
from fstep.objectives.interface import Objective, Resources, objective


class RewardKeywords(TypedDict, total=False):
    center_weight: float


def reward(model: Model, **options: Unpack[RewardKeywords]) -> Objective:
    """A reward model's loss, on pairs.

    Args:
        model: From `fstep.models.load`, with `head="reward"`.
        **options: The keys of `[objective]` for reward.

    Example:
        >>> model, params = fstep.testing.tiny_model(head="reward")
        >>> objective, state = fstep.objectives.reward(model), fstep.init(params, fstep.optim.SGD(lr=0.1))
        >>> batches = model.microbatches(fstep.testing.ragged_examples("pair"))
        >>> "reward/accuracy" in fstep.accumulate(objective).evaluate(state, batches)
        True
    """
    config = settings.convert(options, RewardConfig, "objective.")

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        chosen, rejected = pairs(batch, prediction.scores())
        losses = -logsigmoid(chosen - rejected) + config.center_weight * (chosen + rejected).square()
        return Loss({"preference": Sum(losses.sum(), len(losses))}, pair_metrics(chosen, rejected))

    return objective(model, loss, measure=lambda params, batch, context: {"preference": len(batch.examples)})


def pairs(batch: Forest, values: Tensor) -> tuple[Tensor, Tensor]:
    """Split the sequences' values into those of the chosen and those of the rejected."""
    if any(len(example.sequences) != 2 for example in batch.examples):
        raise InputError("This objective takes pairs: examples of a chosen and a rejected sequence.")
    return values[::2], values[1::2]


def pair_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Sum]:
    """The metrics of every objective that ranks pairs."""
    values = {
        "reward/chosen": chosen,
        "reward/rejected": rejected,
        "reward/margin": chosen - rejected,
        "reward/accuracy": chosen > rejected,
    }
    return {name: Sum(value.sum(), len(value)) for name, value in values.items()}


def build(config: RewardConfig, resources: Resources) -> Objective:
    return reward(resources.model, **asdict(config))
