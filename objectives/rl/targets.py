"""Values for each of a microbatch's targets, and for each example of a rollout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fstep.core.ranks import to_device
from fstep.data.batch import Forest
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.objectives.rl.results import is_list


@torch.no_grad()
def per_example(model: Model, examples: Sequence[Example], function: Callable[[Forest], Sequence[Tensor]]) -> list[Any]:
    """`function`'s tensor for each example, as lists. The ranks share the work, and all get every result."""
    local = []
    for batch in model.local_microbatches(examples):
        results = zip(batch.examples, function(batch), strict=True)
        if not batch.filler:  # its example rounds otherwise than among the others
            local += [(example.id, tensor.tolist()) for example, tensor in results]
    by_id = dict(pair for of_rank in model.ranks.all_gather_json(local) for pair in of_rank)
    return [by_id[example.id] for example in examples]


def target_counts(batch: Forest) -> list[int]:
    """How many targets each example has, over all its sequences."""
    spans = iter(batch.spans)
    return [sum(next(spans).targets for _ in example.sequences) for example in batch.examples]


def split(batch: Forest, values: Tensor) -> Sequence[Tensor]:
    """Cut the targets' values into a tensor for each example."""
    return values.split(target_counts(batch)) if batch.spans else ()


def spread(batch: Forest, values: Sequence[Any]) -> Tensor:
    """A number for each example, or for each of its targets, as one value a target."""
    parts = [
        torch.as_tensor(value, device="cpu").expand(count)
        for value, count in zip(values, target_counts(batch), strict=True)
    ]
    return to_device(torch.cat([torch.zeros(0), *parts]).float(), batch.tokens.device)


def per_target(batch: Forest, field: str) -> Tensor:
    values = [example.fields.get(field) for example in batch.examples]
    for example, value, count in zip(batch.examples, values, target_counts(batch), strict=True):
        if value is None or (is_list(value) and len(value) != count):
            which = f"of {example.origin}" if example.origin else example.id
            raise InputError(
                f"The example {which} needs the field {field!r}, with one number or one for each of its "
                f"{count} targets, and has {'none' if value is None else len(value)}."
            )
    return spread(batch, values)
