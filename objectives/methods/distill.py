"""Distillation (Hinton et al., 2015; Agarwal et al., 2024): a divergence from a teacher at each target position."""

import math
import time
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack

import torch
from msgspec.structs import asdict
from torch import Tensor

from fstep import settings
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.step import Stats
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.data.config import DataConfig
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.heads import Prediction, totals_of_logits
from fstep.models.model import Model
from fstep.models.sampler import Sampler, engine_of, sample
from fstep.objectives.config import DistillConfig, DistillOptions
from fstep.objectives.interface import Objective, Preview, Resources, Updates, objective, one_update
from fstep.objectives.rl import rollout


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
    share = config.jsd_weight
    assert share is not None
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


class DistillKeywords(TypedDict, total=False):
    divergence: Literal["forward_kl", "reverse_kl", "jsd"]
    jsd_weight: float | None
    temperature: float
    sft_weight: float
    max_new_tokens: int | None


def distill(
    model: Model,
    teacher: Model,
    teacher_params: Params,
    *,
    sampler: Sampler = sample,
    data: DataConfig | None = None,
    **options: Unpack[DistillKeywords],
) -> Objective:
    """Distillation: a divergence from a teacher's distribution, at each target.

    Args:
        model: The student, from `fstep.models.load`.
        teacher: Another such model, with the same token map.
        teacher_params: Its params.
        sampler: What draws the student's completions, if `max_new_tokens` is given.
        data: The settings that the prompts were loaded with, if they have `template_options`.
        **options: The other keys of `[objective]` for distill.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> objective = fstep.objectives.distill(model, *fstep.testing.tiny_model(seed=1), divergence="jsd")
        >>> loss = objective(params, model.batch(fstep.testing.ragged_examples()))
        >>> 0 < float(loss.metrics["divergence"].mean) < math.log(2)
        True
    """
    config = settings.convert(options, DistillOptions, "objective.").with_defaults()
    check_token_maps(model.tokenizer, teacher.tokenizer)
    # Heads are padded to different sizes, and the padding is no token.
    real = min(model.info.vocab_size, teacher.info.vocab_size)
    sampling = {"max_new_tokens": config.max_new_tokens, "temperature": config.temperature}
    prompter = rollout.Prompter(model, data or rollout.NO_DATA, **sampling) if config.max_new_tokens else None

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        tokens, weights = batch.targets.token, batch.targets.weight
        with torch.no_grad():
            taught = teacher(teacher_params, batch)

        def chunk(logits: Tensor, at: slice) -> dict[str, Tensor]:
            with torch.no_grad():
                wanted = taught.logits(at)
            apart = (divergence(logits[:, :real], wanted[:, :real], config) * weights[at]).sum()
            totals = totals_of_logits(logits[:, :real], tokens[at], weights[at])
            total = apart + config.sft_weight * totals["cross_entropy"] if config.sft_weight else apart
            return {"loss": total, "divergence": apart, **totals}

        sums = {name: Sum(total, weights.sum()) for name, total in prediction.total(chunk).items()}
        return Loss({"distill": sums.pop("loss")}, sums)

    def prepare(params: Params, window: Sequence[Example], key: Key | None) -> Updates:
        assert prompter is not None
        started, generate = time.perf_counter(), engine_of(model, sampler)(params, prompter.decoding(window), False)
        episodes = prompter.episodes(generate, window, 1, rollout.sampling_key(key))
        examples = [episode.example(number) for number, episode in enumerate(episodes)]
        return Updates([examples], rollout.measured(episodes, time.perf_counter() - started))

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        return {"distill": batch.targets.weight.sum()}

    return objective(model, loss, measure=measure, prepare=prepare if prompter else one_update)


def check(config: DistillConfig, preview: Preview) -> None:
    check_token_maps(preview.tokenizer, preview.other_tokenizers["teacher"])


def build(config: DistillConfig, resources: Resources) -> Objective:
    options = {key: value for key, value in asdict(config).items() if key != "teacher"}
    return distill(resources.model, *resources.others["teacher"], data=resources.data_config, **options)
