"""What on-policy objectives share: sampling a window's completions, scoring them, and cutting them into updates."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import attrs
import torch
from torch import Tensor

from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.core.sums import Sum
from fstep.data.batch.forest import Forest, to_device
from fstep.data.example import Example, Tokens
from fstep.models.model import Model
from fstep.models.sampling.decoding import Decoding
from fstep.models.sampling.sampler import Sampler
from fstep.objectives.config import PolicyOptions
from fstep.objectives.interface import Updates
from fstep.validation.errors import InputError

_SHOWN = 4


class PolicyKeywords(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    stop: Sequence[str]
    clip_low: float
    clip_high: float | None
    epochs: int
    minibatches: int


@attrs.frozen(eq=False)
class Rollout:
    """One example for each completion, group after group. Its targets are the sampled tokens."""

    examples: list[Example]
    finished: list[bool]
    """Whether each reached a stop token."""
    metrics: dict[str, float | None]

    def completion(self, index: int) -> list[int]:
        (tokens,) = self.examples[index].sequences
        return [int(token) for token in tokens.ids[tokens.targets]]


def decoding(model: Model, max_new_tokens: int, stop: Sequence[str] = (), **options: Any) -> Decoding:
    """It stops at the tokenizer's EOS, at those of the model's generation config, and at `stop`."""
    vocabulary = model.tokenizer.get_vocab()
    if unknown := [token for token in stop if token not in vocabulary]:
        raise InputError(
            f"objective.stop: {unknown[0]!r} is not a token of this model. Give tokens as its vocabulary does."
        )
    return Decoding(max_new_tokens, stop=model.info.stop_ids | {vocabulary[token] for token in stop}, **options)


def roll_out(
    model: Model,
    params: Params,
    window: Sequence[Example],
    samples: int,
    how: Decoding,
    key: Key | None,
    sampler: Sampler,
) -> Rollout:
    """Evaluation has no key, and draws the same numbers every time."""
    started, prompts = time.perf_counter(), [example.sequences[0].ids.tolist() for example in window]
    groups = sampler(model, params, prompts, samples, how, (key or Key(0)).fold("sample"))
    examples: list[Example] = []
    lengths = []
    for example, prompt, group in zip(window, prompts, groups, strict=True):
        for completion in group:
            tokens = Tokens(prompt + completion, [0] * len(prompt) + [1] * len(completion))
            examples.append(attrs.evolve(example, sequences=(tokens,), id=len(examples)))
            lengths.append(len(completion))
    finished = [int(example.sequences[0].ids[-1]) in how.stop for example in examples]
    metrics = {
        "completion_length": mean(lengths),
        "cut_off": mean([not done for done in finished]),
        "sampling_seconds": time.perf_counter() - started,
    }
    return Rollout(examples, finished, metrics)


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


@torch.no_grad()
def for_each_sequence(
    model: Model, examples: Sequence[Example], function: Callable[[Forest], Sequence[Tensor]]
) -> list[Any]:
    """`function`'s tensor for each example, as lists. The ranks share the work, and all get every result."""
    own = []
    for batch in model.local_microbatches(examples):
        own += [(example.id, found.tolist()) for example, found in zip(batch.examples, function(batch), strict=True)]
    results = {index: found for part in model.ranks.all_gather_json(own) for index, found in part}
    return [results[example.id] for example in examples]


def by_sequence(batch: Forest, values: Tensor) -> Sequence[Tensor]:
    return values.split([span.targets for span in batch.spans]) if batch.spans else ()


def per_target(batch: Forest, field: str) -> Tensor:
    """A field that holds a number for each example, or for each of its targets, as one value a target."""
    parts = [torch.tensor(e.fields[field]).expand(s.targets) for e, s in zip(batch.examples, batch.spans, strict=True)]
    return to_device(torch.cat([torch.zeros(0), *parts]).float(), batch.tokens.device)


def clipped(ratio: Tensor, advantage: Tensor, config: PolicyOptions) -> tuple[Tensor, Sum]:
    """PPO's pessimistic surrogate for each target, as a loss, and the share of targets where the bound holds it."""
    bounded = ratio.clamp(1 - config.clip_low, 1 + (config.clip_high or config.clip_low))
    plain, held = -advantage * ratio, -advantage * bounded
    return torch.maximum(plain, held), Sum((held > plain).sum(), len(ratio))


def updates(examples: list[Example], config: PolicyOptions, key: Key, group: int = 1) -> list[list[Example]]:
    """Each epoch deals the groups into minibatches, in its own order."""
    groups, found = [examples[start : start + group] for start in range(0, len(examples), group)], []
    for epoch in range(config.epochs):
        order = sorted(range(len(groups)), key=lambda index: key.fold("minibatch", epoch, index).seed)
        parts = (sorted(order[part :: config.minibatches]) for part in range(config.minibatches))
        found += [[example for index in part for example in groups[index]] for part in parts if part]
    return found


def reported(
    model: Model, rollout: Rollout, scores: dict[str, list[float | None]], found: list[list[Example]]
) -> Updates:
    """The updates, with the rollout's metrics and a few of its completions. `scores` holds "reward" and its parts."""
    known = [value for value in scores["reward"] if value is not None]
    metrics = {name: mean(values) for name, values in scores.items()}
    metrics |= {"reward_std": statistics.pstdev(known) if known else None, **rollout.metrics}
    shown = [
        {
            "prompt": example.fields.get("prompt"),
            "completion": model.tokenizer.decode(rollout.completion(index)),
            **{name: values[index] for name, values in scores.items()},
        }
        for index, example in list(enumerate(rollout.examples))[:: max(1, len(rollout.examples) // _SHOWN)][:_SHOWN]
    ]
    return Updates(found, metrics, shown)
