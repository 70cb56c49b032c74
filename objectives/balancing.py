"""Load balancing for a mixture of E experts (Fedus et al., 2022), over all layers together as in transformers.

    loss = E sum_e f_e P_e

f_e is the share of tokens routed to expert e, and P_e is its mean router probability. f is taken over the whole step,
in the first pass, so the loss is a plain sum over tokens. A shared node counts once for each of its sequences.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fstep.core.sums import Sum
from fstep.data.batch.forest import Forest


def counted(batch: Forest) -> Tensor:
    """How often each node counts. Sequences with no target do not, so a window of them still makes no update."""
    paths = batch.paths.split([span.length for span in batch.spans]) if batch.spans else ()
    idle = torch.cat(
        [batch.paths[:0], *(path for path, span in zip(paths, batch.spans, strict=True) if not span.targets)]
    )
    return batch.multiplicity.index_add(0, idle, torch.ones_like(idle), alpha=-1)


def load(router_logits: Sequence[Tensor], multiplicity: Tensor, top_k: int) -> Sum:
    """How many tokens chose each expert."""
    logits = torch.stack(list(router_logits)).float()  # [layers, nodes, experts]
    chosen = torch.zeros_like(logits).scatter_(-1, logits.topk(top_k).indices, 1.0)
    return Sum((chosen * multiplicity[:, None]).sum((0, 1)), len(logits) * multiplicity.sum())


def term(router_logits: Sequence[Tensor], multiplicity: Tensor, shares: Tensor | float) -> Sum:
    probabilities = torch.stack(list(router_logits)).float().softmax(-1)
    per_token = probabilities.shape[-1] * (probabilities * torch.as_tensor(shares).float()).sum(-1)
    return Sum((per_token * multiplicity).sum(), len(probabilities) * multiplicity.sum())
