"""The log-probabilities of given tokens, on any device."""

from typing import Any

import torch
from torch import Tensor

from fstep.core.derivatives import transformed


def picked(logits: Tensor, tokens: Tensor) -> Tensor:
    """Each row's log-probability of its token. Forward and backward share one buffer, where torch's take three."""
    if transformed():
        return logits.log_softmax(-1).gather(-1, tokens[:, None]).squeeze(-1)
    found: Tensor = _Picked.apply(logits, tokens[:, None])[0]  # type: ignore[no-untyped-call]
    return found


class _Picked(torch.autograd.Function):
    """All the log-probabilities are a second output, so that a second derivative can pass through them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, ctx.twice = logits.log_softmax(-1), False
        ctx.save_for_backward(logprobs, tokens)
        ctx.set_materialize_grads(False)
        return logprobs.gather(-1, tokens).squeeze(-1), logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, of_all: Tensor | None) -> tuple[Tensor, None]:
        logprobs, tokens = ctx.saved_tensors
        ctx.twice |= torch.is_grad_enabled()
        if upstream is not None and not ctx.twice:
            return logprobs.exp_().mul_(-upstream[:, None]).scatter_add_(-1, tokens, upstream[:, None]), None
        grad = torch.zeros_like(logprobs) if of_all is None else of_all
        grad = grad if upstream is None else grad.scatter_add(-1, tokens, upstream[:, None])
        return grad - logprobs.exp() * grad.sum(-1, keepdim=True), None
