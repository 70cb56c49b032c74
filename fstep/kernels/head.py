"""A linear head together with its log-softmax, so that the logits of only one chunk of targets exist at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fstep.core.autograd import transformed
from fstep.data.batch import Targets
from fstep.kernels.choice import HALF, Candidate, Op, Shapes
from fstep.kernels.linear import Matrix, example_matrix


class Sizes(NamedTuple):
    biased: bool
    scaled: bool
    capped: bool


class Head(NamedTuple):
    """logits = cap tanh(scale (x weight' + bias) / cap)"""

    weight: Matrix
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.bias is not None, self.scale != 1, self.cap is not None)

    def at(self, temperature: float) -> "Head":
        return self._replace(scale=self.scale / temperature, cap=self.cap and self.cap / temperature)


def _distribution(features: Tensor, head: Head) -> Tensor:
    logits = head.scale * functional.linear(features, head.weight.held, head.bias)
    return (logits if head.cap is None else head.cap * torch.tanh(logits / head.cap)).log_softmax(-1)


def _logprobs(features: Tensor, head: Head, targets: Targets, most: int) -> Tensor:
    return _distribution(features, head).gather(-1, targets.token[:, None])[:, 0]


def _policy(features: Tensor, head: Head, targets: Targets, most: int) -> tuple[Tensor, Tensor]:
    every = _distribution(features, head).detach()
    return _logprobs(features, head, targets, most), -(every.exp() * every).sum(-1)


def _cross_entropy(features: Tensor, head: Head, targets: Targets, most: int) -> tuple[Tensor, Tensor]:
    hits = _distribution(features, head).argmax(-1) == targets.token
    return -(_logprobs(features, head, targets, most) * targets.weight).sum(), (hits * targets.weight).sum()


def _example(shapes: Shapes) -> tuple[Any, ...]:
    """Three chunks. Every third target is far likelier than any other token, so that rounding changes no hit."""
    sizes, count, vocabulary = shapes.sizes, 20, 304
    weight, node = example_matrix(shapes, vocabulary, 64), torch.arange(count, device=shapes.device)
    token = node * 15 + 2
    likeliest = weight.held.detach()[torch.where(node % 3 == 0, token, token + 1)]
    features = (0.2 * shapes.random(count, 64).detach() + 4 * likeliest).to(shapes.dtype).requires_grad_()
    bias = shapes.random(vocabulary, dtype=torch.float32, scale=0.1) if sizes.biased else None
    head = Head(weight, bias, 0.7 if sizes.scaled else 1.0, 5.0 if sizes.capped else None)
    return features, head, Targets(node, token, node, 1 + node / count), 8 * vocabulary


def _candidates(name: str) -> tuple[Candidate, Candidate]:
    return (
        Candidate("triton", f"fstep.kernels.cuda.head:{name}", "cuda", HALF),
        Candidate("fstep", f"fstep.kernels.cpu.head:{name}", "cpu", (torch.float32,), lambda s: not s.capped),
    )


# Each takes a row of features for each target, the head, the targets, and the most logits in a chunk.
LOGPROBS = Op("head", _logprobs, _example, _candidates("logprobs"))
CROSS_ENTROPY = Op("head", _cross_entropy, _example, _candidates("cross_entropy"))
"""The weighted totals of -log p and of the hits."""
POLICY = Op("head", _policy, _example, _candidates("policy"))
"""Each target's log-probability, and the entropy there, which carries no gradient."""


# The log-probabilities of given tokens, on any device.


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
