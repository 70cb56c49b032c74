"""KTO (Ethayarajh et al., 2024), on completions that are each labelled desirable or not.

    loss = weight sigmoid(-sign beta (log(policy / reference) - baseline)),   sign = 1 if desirable, else -1

The baseline estimates KL(policy || reference): the mean log-ratio of mismatched prompts and completions, at least 0.
It is taken over the whole step and carries no gradient.
"""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np
import torch
from msgspec.structs import asdict
from torch import Tensor

from fstep import settings
from fstep.core.ranks import to_device
from fstep.core.state import Params
from fstep.core.step import Stats
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.data.example import Example, Tokens
from fstep.errors import InputError
from fstep.models.heads import Prediction
from fstep.models.model import Model
from fstep.objectives.config import KtoConfig
from fstep.objectives.interface import Annotating, Objective, Resources, objective, with_fields

_MISMATCHED = "fstep/mismatched"


class KtoKeywords(TypedDict, total=False):
    beta: float
    desirable_weight: float
    undesirable_weight: float


def kto(model: Model, reference: Params, **options: Unpack[KtoKeywords]) -> Objective:
    """KTO, on labelled completions. Pass each window through the objective's `prepare` before you cut it.

    Args:
        model: From `fstep.models.load`.
        reference: The starting policy's params, as `load` returned them.
        **options: The keys of `[objective]` for kto.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> objective, state = fstep.objectives.kto(model, params), fstep.init(params, fstep.optim.SGD(lr=0.1))
        >>> (window,) = objective.prepare(params, fstep.testing.ragged_examples("labelled"), None)
        >>> round(fstep.accumulate(objective).evaluate(state, model.microbatches(window))["loss"], 3)
        0.5
    """
    config = settings.convert(options, KtoConfig, "objective.")

    def with_mismatch(window: Sequence[Example], index: int) -> Example:
        """Add to an example its own prompt with the completion of the example before it."""
        example, previous = window[index], window[index - 1]
        if any(len(row.sequences) != 1 or "label" not in row.fields for row in (example, previous)):
            raise InputError('KTO takes examples of one sequence, with a bool in fields["label"].')
        mismatched = _mismatch(example.sequences[0], previous.sequences[0], model.info.context_length)
        return with_fields(example, {_MISMATCHED: mismatched})

    def log_ratios(prediction: Prediction, batch: Forest) -> Tensor:
        with torch.no_grad():
            reference_logprobs = model(reference, batch).logprobs()
        return batch.per_sequence(prediction.logprobs() - reference_logprobs)

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        if any(_MISMATCHED not in example.fields for example in batch.examples):
            raise ValueError(
                "KTO's baseline needs the whole window: (window,) = objective.prepare(params, window, None)"
            )
        mismatched = model.batch(Example((example.fields[_MISMATCHED],), example.id) for example in batch.examples)
        ratios = log_ratios(model(params, mismatched), mismatched)
        return {"kl": Sum(ratios.sum(), len(ratios)), "kto": len(ratios)}

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        ratios = log_ratios(prediction, batch)
        labels = [example.fields["label"] for example in batch.examples]
        good = to_device(torch.tensor(labels, dtype=torch.bool), ratios.device)
        baseline = torch.as_tensor(context.stats["kl"].mean).float().clamp(min=0)
        gain = config.beta * (ratios - baseline)
        losses = torch.where(
            good, config.desirable_weight * torch.sigmoid(-gain), config.undesirable_weight * torch.sigmoid(gain)
        )
        metrics = {
            "reward/chosen": Sum((config.beta * ratios * good).sum(), good.sum()),
            "reward/rejected": Sum((config.beta * ratios * ~good).sum(), (~good).sum()),
            "kl": Sum(baseline * len(good), len(good)),
        }
        return Loss({"kto": Sum(losses.sum(), len(losses))}, metrics)

    return objective(model, loss, measure=measure, prepare=Annotating(with_mismatch))


def _mismatch(prompt_of: Tokens, completion_of: Tokens, limit: int | None) -> Tokens:
    """Join one sequence's prompt to another's completion, and cut it to `limit` tokens, but never inside a picture."""
    end, start = (int(tokens.targets.min(initial=len(tokens))) for tokens in (prompt_of, completion_of))
    ids = np.concatenate([prompt_of.ids[:end], completion_of.ids[start:]])
    weights = np.concatenate([np.zeros(end), completion_of.weights[start:]])
    media = [picture for picture in prompt_of.media if picture.end <= end]
    for picture in completion_of.media:
        if picture.start >= start:
            media.append(picture._replace(start=picture.start + end - start, end=picture.end + end - start))
    limit = next((min(picture.start, limit) for picture in media if limit and picture.end > limit), limit)
    kept = tuple(picture for picture in media if picture.end <= (limit or len(ids)))
    return Tokens(ids[:limit], weights[:limit], kept)


def build(config: KtoConfig, resources: Resources) -> Objective:
    return kto(resources.model, resources.reference, **asdict(config))
