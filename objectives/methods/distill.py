"""Distillation (Hinton et al., 2015; Agarwal et al., 2024): a divergence from a teacher at each target position."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack

import attrs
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
from fstep.data.dataset import Dataset, first_beyond
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.heads import Prediction, totals_of_logits
from fstep.models.model import Model
from fstep.models.sampler import Sampler, sample
from fstep.objectives.config import DistillConfig, DistillOptions
from fstep.objectives.interface import Objective, Preview, Resources, Updates, objective
from fstep.objectives.rl import rollout
from fstep.objectives.rl.episode import Episode, Turn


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
    if teacher.info.head == "reward":
        raise InputError("objective.teacher is a reward model, which predicts no tokens. Give a language model.")
    _check_token_maps(model.tokenizer, teacher.tokenizer)
    # Heads are padded to different sizes, and the padding is no token.
    vocab_size = min(model.info.vocab_size, teacher.info.vocab_size)

    def measure(params: Params, batch: Forest, context: Context) -> Stats:
        return {"distill": batch.targets.weight.sum()}

    def loss(prediction: Prediction, batch: Forest, context: Context) -> Loss:
        tokens = batch.targets.token
        weights = batch.targets.weight
        with torch.no_grad():
            teacher_prediction = teacher(teacher_params, batch)

        def totals_of_chunk(logits: Tensor, chunk: slice) -> dict[str, Tensor]:
            with torch.no_grad():
                teacher_logits = teacher_prediction.logits(chunk)[:, :vocab_size]
            divergence = (_divergence(logits[:, :vocab_size], teacher_logits, config) * weights[chunk]).sum()
            totals = totals_of_logits(logits[:, :vocab_size], tokens[chunk], weights[chunk])
            total = divergence + config.sft_weight * totals["cross_entropy"] if config.sft_weight else divergence
            return {"loss": total, "divergence": divergence, **totals}

        sums = {name: Sum(total, weights.sum()) for name, total in prediction.total(totals_of_chunk).items()}
        return Loss({"distill": sums.pop("loss")}, sums)

    if not config.max_new_tokens:
        return objective(model, loss, measure=measure)

    actor = rollout.actor(
        model, sampler=sampler, data=data, max_new_tokens=config.max_new_tokens, temperature=config.temperature
    )

    def prepare(params: Params, window: Sequence[Example], key: Key | None) -> Updates:
        with actor.playing(params, window, 1, key) as (episodes, seconds, _):
            examples = [_example(episode, index, vocab_size) for index, episode in enumerate(episodes)]
        return Updates([examples], rollout.metrics(episodes, seconds), episodes=episodes)

    return objective(model, loss, measure=measure, prepare=prepare)


def _example(episode: Episode, index: int, vocab_size: int) -> Example:
    """End an episode before a token that only the student has, such as a pad token. The teacher could not read it."""
    (turn,) = episode.turns
    tokens = list(itertools.takewhile(lambda token: token < vocab_size, turn.tokens))
    return attrs.evolve(episode, turns=[Turn(turn.context, tokens)]).example(index)


def _divergence(student: Tensor, teacher: Tensor, config: DistillOptions) -> Tensor:
    """The divergence between each row of the student's logits and the teacher's."""
    student, teacher = ((logits / config.temperature).log_softmax(-1) for logits in (student, teacher))
    if config.divergence == "forward_kl":
        return _kl(teacher, student)
    if config.divergence == "reverse_kl":
        return _kl(student, teacher)
    share = config.jsd_weight
    assert share is not None
    mixture = torch.logaddexp(teacher + math.log(share), student + math.log(1 - share))
    return share * _kl(teacher, mixture) + (1 - share) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    """KL(first || second) for each row of log-probabilities."""
    return (first.exp() * (first - second)).sum(-1)


def _check_token_maps(student: Any, teacher: Any) -> None:
    """Refuse two tokenizers that do not give every token the same id, of those that either model may write."""
    ours, theirs = student.get_vocab(), teacher.get_vocab()
    size = _shared_size(student, teacher)
    if differing := (ours.items() - _unwritten(student, size)) ^ (theirs.items() - _unwritten(teacher, size)):
        token, _ = min(differing, key=lambda entry: entry[::-1])
        raise InputError(
            f"objective.teacher has another token map: {token!r} is {ours.get(token, 'missing')} in the student and "
            f"{theirs.get(token, 'missing')} in the teacher. Choose a teacher with the student's tokenizer."
        )


def _shared_size(*tokenizers: Any) -> int:
    return 1 + min(int(max(tokenizer.get_vocab().values())) for tokenizer in tokenizers)


def _unwritten(tokenizer: Any, size: int) -> set[tuple[str, int]]:
    """The special tokens from the id `size` on that are no part of an answer, such as an added pad token."""
    in_answers = f"{tokenizer.eos_token} {tokenizer.chat_template}"
    added = ((token.content, n) for n, token in tokenizer.added_tokens_decoder.items() if token.special and n >= size)
    return {(text, n) for text, n in added if text not in in_answers}


def check(config: DistillConfig, preview: Preview) -> None:
    student, teacher = preview.tokenizer, preview.other_tokenizers["teacher"]
    if not isinstance(preview.examples, Dataset):
        _check_token_maps(student, teacher)
    elif example := first_beyond(preview.examples, _shared_size(student, teacher)):
        token = student.decode([int(example.sequences[0].ids.max())])
        raise InputError(f"{example.origin} has the token {token!r}, which objective.teacher lacks. Take it out.")


def build(config: DistillConfig, resources: Resources) -> Objective:
    options = {key: value for key, value in asdict(config).items() if key != "teacher"}
    return distill(resources.model, *resources.others["teacher"], data=resources.data_config, **options)
