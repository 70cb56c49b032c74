"""The policy losses. Each gives a loss for each sampled token, and leaves the count to its method.

clipped   max(-A r, -A clip(r)),  r = policy / old policy            (Schulman et al., 2017)
gspo      the same, where r is the geometric mean of its episode's   (Zheng et al., 2025)
cispo     -A min(r, 1 + clip_high) log policy, with no gradient in r (MiniMax, 2025)
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fstep.core.sums import Sum
from fstep.data.batch import Forest
from fstep.errors import InputError
from fstep.objectives.config import PolicyOptions
from fstep.objectives.rl import rollout
from fstep.objectives.rl.tools import accepted

GIVEN = ("logprobs", "old_logprobs", "advantages", "entropy")


def built_in(
    config: PolicyOptions, batch: Forest, new: Tensor, old: Tensor, ratio: Tensor, advantage: Tensor
) -> tuple[Tensor, Sum]:
    """The losses, and the share of targets where a bound holds."""
    high = 1 + (config.clip_high or config.clip_low)
    if config.loss == "cispo":
        return -advantage * ratio.detach().clamp(max=high) * new, Sum((ratio > high).sum(), len(new))
    if config.loss == "gspo":
        # The episode's value with the token's own gradient, which also serves advantages that differ by token.
        means = [part.mean().expand(len(part)) for part in rollout.by_example(batch, new.detach() - old)]
        ratio = torch.exp(torch.cat([old[:0], *means]) + (new - new.detach()))
    plain, held = -advantage * ratio, -advantage * ratio.clamp(1 - config.clip_low, high)
    return torch.maximum(plain, held), Sum((held > plain).sum(), len(new))


def check_own(function: Callable[..., Any]) -> None:
    try:
        inspect.signature(function).bind(**accepted(function, dict.fromkeys(GIVEN)))
    except TypeError as error:
        raise InputError(f"objective.loss cannot be called ({error}). It is given {', '.join(GIVEN)}.") from None


def own(function: Callable[..., Any], batch: Forest, new: Tensor, *others: Tensor) -> Tensor:
    """A user's loss sees one episode at a time, so nothing that it does can depend on the split."""
    losses = [new[:0]]
    for tensors in zip(*(rollout.by_example(batch, x) for x in (new, *others)), strict=True):
        if count := len(tensors[0]):
            found = function(**accepted(function, dict(zip(GIVEN, tensors, strict=True))))
            if not isinstance(found, Tensor) or found.shape != (count,):
                got = f"the shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
                raise InputError(f"objective.loss returned {got} for {count} tokens. Return a loss for each token.")
            if new.requires_grad and not found.requires_grad:
                raise InputError("objective.loss returned a loss with no gradient. Compute it from logprobs.")
            losses.append(found)
    return torch.cat(losses)


def corrected(losses: Tensor, old: Tensor, sampled: Tensor, cap: float) -> tuple[Tensor, dict[str, Sum]]:
    """Weighted by min(old policy / engine, cap): the tokens were drawn from the engine, which rounds differently."""
    gap = old - sampled
    ratio = gap.exp()
    metrics = {"engine_gap": Sum(gap.abs().sum(), len(gap)), "engine_capped": Sum((ratio > cap).sum(), len(gap))}
    return losses * ratio.clamp(max=cap), metrics
