"""The log-probabilities of given tokens, on any device."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def picked(logits: Tensor, tokens: Tensor) -> Tensor:
    """Each row's log-probability of its token. Forward and backward share one buffer, where torch's take three."""
    found: Tensor = _Picked.apply(logits, tokens[:, None])  # type: ignore[no-untyped-call]
    return found


class _Picked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        ctx.save_for_backward(logprobs, tokens)
        return logprobs.gather(-1, tokens).squeeze(-1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (logprobs, tokens), upstream = ctx.saved_tensors, upstream[:, None]
        return logprobs.exp_().mul_(-upstream).scatter_add_(-1, tokens, upstream), None
