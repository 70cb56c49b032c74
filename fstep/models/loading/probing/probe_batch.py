"""The short input on which a model is probed, and what counts as the same result."""

import torch
from torch import Tensor

from fstep.core.rng import Key, seeded
from fstep.data.batch.forest import Forest, forest
from fstep.data.example import Example, Tokens
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.forward.runner import Runner

_TOLERANCE = 2e-4  # of the largest value; rounding in real models stays ten times below


def probe_batch(vocabulary: int, device: torch.device) -> Forest:
    """Three sequences: two with one prefix, and a stranger between them."""
    a, b, c, d = torch.randint(vocabulary, (4, 5), generator=Key(0).generator()).tolist()
    sequences = [a + b, d, a + c[:3]]
    return forest([Example(tuple(Tokens(ids, [0] * len(ids)) for ids in sequences))]).to(device)


def alone(runner: Runner, call: ForwardPass, batch: Forest, to_head: bool) -> Tensor:
    with seeded(Key(0)):
        return each(runner, call, batch, to_head)


def each(runner: Runner, call: ForwardPass, batch: Forest, to_head: bool) -> Tensor:
    """A sequence at a time. The result has a row for each token of each."""
    paths = batch.paths.split([span.length for span in batch.spans])
    return torch.cat([runner.run(call, batch.tokens[path], batch.ids[path], None, to_head)[0] for path in paths])


def close(found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return found.shape == expected.shape and bool((found - expected).abs().max() <= tolerance * expected.abs().max())
