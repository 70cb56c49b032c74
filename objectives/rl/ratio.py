"""GRPO's denominator of the ratio: the log-probabilities under the weights that sampled.

A rollout may have computed them, as "old". If not, the weights that sampled are usually those that train, and the
update's own forward pass gives them, so the ratio is exactly 1. But a loop of the user's may sample with older ones, or
train on a rollout twice. So each example keeps a checksum of the weights that sampled it, and the sampler's
log-probabilities serve where the checksum is another. They also serve where there is none, as with a lag.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fstep.core.autograd import copies, transformed
from fstep.core.ranks import Ranks, to_device
from fstep.core.state import Params
from fstep.data.batch import Forest
from fstep.data.example import Example
from fstep.objectives.interface import with_fields
from fstep.objectives.rl import targets

_CHECKSUMS = "fstep/sampled_by"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_LATEST = torch.empty(0)
"""Under this key, `copies` has the checksum that an update's microbatches share."""


def marked(examples: Sequence[Example], params: Params, ranks: Ranks) -> list[Example]:
    """Note in each example that `params` sampled it. Every rank must call it."""
    checksums = ranks.all_gather_json(int(_checksum(params, ranks)))
    return [with_fields(example, {_CHECKSUMS: checksums}) for example in examples]


def old_logprobs(batch: Forest, new: Tensor, params: Params, ranks: Ranks) -> Tensor:
    """Each target's log-probability when it was sampled. `new` has those under `params`. It never reads the device."""
    if all("old" in example.fields for example in batch.examples):
        return targets.per_target(batch, "old")
    if not all(_CHECKSUMS in example.fields for example in batch.examples):
        return targets.per_target(batch, "sampled")
    by_example = torch.tensor([example.fields[_CHECKSUMS][ranks.rank] for example in batch.examples], dtype=torch.long)
    by_target = by_example.repeat_interleave(torch.tensor(targets.target_counts(batch), dtype=torch.long))
    is_current = to_device(by_target, new.device) == _checksum(params, ranks)
    return torch.where(is_current, new.detach(), targets.per_target(batch, "sampled"))


def _checksum(params: Params, ranks: Ranks) -> Tensor:
    """Add up the bits of this rank's pieces. Integers wrap around, so the order of the additions does not matter."""
    pieces = [ranks.split(param.detach())[0] for param in params.values()]
    addresses = None if transformed() else [piece.data_ptr() for piece in pieces]
    checksum: Tensor
    known_addresses, checksum, _ = copies().get(_LATEST, (None, None, None))
    if addresses is None or addresses != known_addresses:
        bits = [piece.view(_INTEGERS[piece.element_size()]) for piece in pieces]
        checksum = torch.stack([part.sum(dtype=part.dtype) for part in bits]).sum()
        copies()[_LATEST] = addresses, checksum, pieces  # while the pieces are held, no others get their addresses
    return checksum
