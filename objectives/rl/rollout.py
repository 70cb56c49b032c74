"""What on-policy objectives share: where sampling stops, and passes over a rollout's examples."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.core.rng import Key
from fstep.data.batch import Forest, to_device
from fstep.data.config import DataConfig
from fstep.data.encode.encoder import Encoder
from fstep.data.encode.messages import Chat
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.models.sampler import Decoding, Generate, Request
from fstep.objectives.rl.answers import Answers
from fstep.objectives.rl.episodes import Episode, Turn

NO_DATA = DataConfig(path="-")


def decoding(model: Model, max_new_tokens: int, stop: Sequence[str] = (), **options: Any) -> Decoding:
    """It stops at the tokenizer's EOS, at those of the model's generation config, and at `stop`."""
    vocabulary = model.tokenizer.get_vocab()
    if unknown := [token for token in stop if token not in vocabulary]:
        raise InputError(
            f"objective.stop: {unknown[0]!r} is not a token of this model. Give tokens as its vocabulary does."
        )
    return Decoding(max_new_tokens, stop=model.info.stop_ids | {vocabulary[token] for token in stop}, **options)


class Prompter:
    """Sampling from a window's prompts."""

    def __init__(self, model: Model, data: DataConfig, **sampling: Any) -> None:
        self._model, self._data, self._plain = model, data, decoding(model, **sampling)
        self.answers = Answers(model.tokenizer)

    def decoding(self, window: Sequence[Example]) -> Decoding:
        """A conversation also stops where its template ends a turn, as it does in `fstep generate`."""
        chats = any(isinstance(example.fields.get("prompt"), list) for example in window)
        return self._chat if chats else self._plain

    @functools.cached_property
    def _chat(self) -> Decoding:
        settings = DataConfig(path="-", template_options=self._data.template_options)
        encoder = Encoder(Tokenizer(self._model.tokenizer), settings, "prompt")
        encoder.encode([Chat([{"role": "user", "content": "?"}], ())])
        return attrs.evolve(self._plain, stop=self._plain.stop | encoder.terminators)

    def episodes(self, generate: Generate, rows: Sequence[Example], samples: int, key: Key) -> list[Episode]:
        """Of one turn each. `rows` has each prompt `samples` times."""
        contexts, limit = [row.sequences[0].ids.tolist() for row in rows], self._plain.max_new_tokens
        media = [row.sequences[0].media for row in rows]
        replies = generate([Request(*divmod(n, samples), ids, limit, media[n]) for n, ids in enumerate(contexts)], key)
        found = []
        for row, context, reply in zip(rows, contexts, replies, strict=True):
            completion = self.answers.completion(prompt := row.fields.get("prompt"), context, reply)
            found.append(Episode(row, prompt, completion, [Turn(context, reply)], reply.finished))
        return found


def sampling_key(key: Key | None) -> Key:
    """Evaluation has no key, and draws the same numbers every time."""
    return (key or Key(0)).fold("sample")


def measured(episodes: Sequence[Episode], seconds: float) -> dict[str, float | None]:
    return {
        "completion_length": mean([len(episode.sampled) for episode in episodes]),
        "cut_off": mean([not episode.finished for episode in episodes]),
        "sampling_seconds": seconds,
    }


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


@torch.no_grad()
def for_each_example(
    model: Model, examples: Sequence[Example], function: Callable[[Forest], Sequence[Tensor]]
) -> list[Any]:
    """`function`'s tensor for each example, as lists. The ranks share the work, and all get every result."""
    own = []
    for batch in model.local_microbatches(examples):
        own += [(example.id, found.tolist()) for example, found in zip(batch.examples, function(batch), strict=True)]
    results = {index: found for part in model.ranks.all_gather_json(own) for index, found in part}
    return [results[example.id] for example in examples]


def target_counts(batch: Forest) -> list[int]:
    """For each example, over all its sequences."""
    spans = iter(batch.spans)
    return [sum(next(spans).targets for _ in example.sequences) for example in batch.examples]


def by_example(batch: Forest, values: Tensor) -> Sequence[Tensor]:
    return values.split(target_counts(batch)) if batch.spans else ()


def spread(batch: Forest, values: Sequence[Any]) -> Tensor:
    """A number for each example, or for each of its targets, as one value a target."""
    parts = [torch.tensor(value).expand(count) for value, count in zip(values, target_counts(batch), strict=True)]
    return to_device(torch.cat([torch.zeros(0), *parts]).float(), batch.tokens.device)


def per_target(batch: Forest, field: str) -> Tensor:
    return spread(batch, [example.fields[field] for example in batch.examples])
