"""Distillation (Hinton et al., 2015; Agarwal et al., 2024): a divergence from a teacher at each target position."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.step import Stats
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch.forest import Forest
from fstep.data.example import Example
from fstep.models.forward.prediction import Prediction, token_totals
from fstep.models.model import Model
from fstep.models.sampling.sampler import Sampler, sample
from fstep.objectives.config import DistillOptions
from fstep.objectives.interface import Objective, Updates, objective
from fstep.objectives.rl import rollout
from fstep.validation import settings
from fstep.validation.errors import InputError


def kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second) for each row of log-probabilities."""
    return (first.exp() * (first - second)).sum(-1)


def divergence(student: Tensor, teacher: Tensor, config: DistillOptions) -> Tensor:
    """For each row of logits."""
    student, teacher = ((logits / config.temperature).log_softmax(-1) for logits in (student, teacher))
    if config.divergence == "forward_kl":
        return kl(teacher, student)
    if config.divergence == "reverse_kl":
        return kl(student, teacher)
    share = config.jsd_weight or 0.5
    mixture = torch.logaddexp(teacher + math.log(share), student + math.log(1 - share))
    return share * kl(teacher, mixture) + (1 - share) * kl(student, mixture)


def check_token_maps(student: Any, teacher: Any) -> None:
    """Refuse two tokenizers that do not give every token the same id."""
    ours, theirs = student.get_vocab(), teacher.get_vocab()
    if differing := ours.items() ^ theirs.items():
        token, _ = min(differing, key=lambda entry: entry[::-1])
        raise InputError(
            f"objective.teacher has another token map: {token!r} is {ours.get(token, 'missing')} in the student and "
            f"{theirs.get(token, 'missing')} in the teacher. Choose a teacher with the student's tokenizer."
        )


def distill(
    model: Model, teacher: Model, teacher_params: Params, *, sampler: Sampler = sample, **options: Any
) -> Objective:
    """The teacher is as `load` returned it. `options` are the other keys of `[objective]` for distill."""
    config = settings.convert(options, DistillOptions, "objective.")
    check_token_maps(model.tokenizer, teacher.tokenizer)
    # Heads are padded to different sizes, and the padding is no token.
    real = min(max(model.tokenizer.get_vocab().values()) + 1, model._route.width, teacher._route.width)

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        tokens, weights = batch.targets.token, batch.targets.weight
        with torch.no_grad():
            taught = teacher(teacher_params, batch)

        def chunk(logits: Tensor, at: slice) -> dict[str, Tensor]:
            with torch.no_grad():
                wanted = taught.logits(at)
            apart = (divergence(logits[:, :real], wanted[:, :real], config) * weights[at]).sum()
            totals = token_totals(logits[:, :real], tokens[at], weights[at])
            total = apart + config.sft_weight * totals["cross_entropy"] if config.sft_weight else apart
            return {"loss": total, "divergence": apart, **totals}

        sums = {name: Sum(total, weights.sum()) for name, total in prediction.total(chunk).items()}
        return Loss({"distill": sums.pop("loss")}, sums)

    def prepare(params: Params, window: Sequence[Example], key: Key | None) -> Updates:
        if config.max_new_tokens is None:
            return Updates([window])
        how = rollout.decoding(model, config.max_new_tokens, temperature=config.temperature)
        played = rollout.roll_out(model, params, window, 1, how, key, sampler)
        return Updates([played.examples], played.metrics)

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        return {"distill": batch.targets.weight.sum()}

    return objective(model, loss, measure=measure, prepare=prepare)
