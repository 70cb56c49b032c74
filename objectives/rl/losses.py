"""The policy losses of GRPO and PPO. Each is given for each sampled token, and leaves the count to its method.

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
from fstep.objectives.rl import targets
from fstep.objectives.rl.calling import accepted
from fstep.objectives.rl.options import Functions

_ARGUMENTS = ("logprobs", "old_logprobs", "advantages", "entropy")


class TokenLoss:
    """The loss that a config chooses, with the correction for an engine and the entropy bonus."""

    def __init__(self, config: PolicyOptions, functions: Functions) -> None:
        self._config = config
        self._custom = functions.get(config.loss)
        self.detached = ("policy",) if config.loss == "cispo" else ()
        if self._custom:
            try:
                inspect.signature(self._custom).bind(**accepted(self._custom, dict.fromkeys(_ARGUMENTS)))
            except TypeError as error:
                raise InputError(
                    f"objective.loss cannot be called ({error}). It is given {', '.join(_ARGUMENTS)}."
                ) from None

    def __call__(
        self, batch: Forest, new: Tensor, old: Tensor, ratio: Tensor, entropy: Tensor
    ) -> tuple[Tensor, dict[str, Sum]]:
        """Each target's loss, and the metrics. The examples hold the advantages."""
        config = self._config
        advantage = targets.per_target(batch, "advantage")
        metrics = {"entropy": Sum(entropy.sum(), len(new))}
        if self._custom:
            losses = custom_loss(self._custom, batch, new, old, advantage, entropy)
        else:
            losses, metrics["clip_fraction"] = built_in_loss(config, batch, new, old, ratio, advantage)
        if config.engine:
            losses, gaps = corrected_loss(losses, old, targets.per_target(batch, "sampled"), config.engine_ratio_cap)
            metrics |= gaps
        if config.entropy_weight:
            losses = losses - config.entropy_weight * entropy
        return losses, metrics


def built_in_loss(
    config: PolicyOptions, batch: Forest, new: Tensor, old: Tensor, ratio: Tensor, advantage: Tensor
) -> tuple[Tensor, Sum]:
    """Each target's loss, and the share of targets that were clipped."""
    assert config.clip_high is not None
    high = 1 + config.clip_high
    if config.loss == "cispo":
        return -advantage * ratio.detach().clamp(max=high) * new, Sum((ratio > high).sum(), len(new))
    if config.loss == "gspo":
        # The episode's value with the token's own gradient, which also serves advantages that differ by token.
        means = [part.mean().expand(len(part)) for part in targets.split(batch, new.detach() - old)]
        ratio = torch.exp(torch.cat([old[:0], *means]) + (new - new.detach()))
    unclipped = -advantage * ratio
    clipped = -advantage * ratio.clamp(1 - config.clip_low, high)
    return torch.maximum(unclipped, clipped), Sum((clipped > unclipped).sum(), len(new))


def custom_loss(function: Callable[..., Any], batch: Forest, new: Tensor, *others: Tensor) -> Tensor:
    """Call a user's loss on one episode at a time, so that nothing which it does can depend on the split."""
    losses = [new[:0]]
    for tensors in zip(*(targets.split(batch, values) for values in (new, *others)), strict=True):
        if count := len(tensors[0]):
            loss = function(**accepted(function, dict(zip(_ARGUMENTS, tensors, strict=True))))
            if not isinstance(loss, Tensor) or loss.shape != (count,):
                got = f"the shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
                raise InputError(f"objective.loss returned {got} for {count} tokens. Return a loss for each token.")
            if new.requires_grad and not loss.requires_grad:
                raise InputError("objective.loss returned a loss with no gradient. Compute it from logprobs.")
            losses.append(loss)
    return torch.cat(losses)


def corrected_loss(losses: Tensor, old: Tensor, sampled: Tensor, cap: float) -> tuple[Tensor, dict[str, Sum]]:
    """Weight the losses by min(old policy / engine, cap): the engine drew the tokens, and it rounds differently."""
    gap = old - sampled
    ratio = gap.exp()
    metrics = {"engine_gap": Sum(gap.abs().sum(), len(gap)), "engine_capped": Sum((ratio > cap).sum(), len(gap))}
    return losses * ratio.clamp(max=cap), metrics
