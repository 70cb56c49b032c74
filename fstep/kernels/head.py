"""A linear head fused with its log-softmax, so that the logits of only one chunk of targets exist at a time.

The loop over the chunks and the gradients are here. `cpu/head.py` and `cuda/head.py` give the `Arithmetic` of a chunk.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fstep.core import loss_scale
from fstep.core.autograd import transformed
from fstep.kernels.choice import HALF, Candidate, Op, Shapes
from fstep.kernels.forest import Targets
from fstep.kernels.gradient_sums import handed_over
from fstep.kernels.linear import Matrix, example_matrix

LOGPROB, LOG_NORMALIZER, ENTROPY, HIT = range(4)
"""The columns of `scores`, which has a row for each target. A hit is a target that is the likeliest token."""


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


class Upstream(NamedTuple):
    """The gradients of the outputs, for all targets. The entropy H passes -p (log p + H) of its own to each logit."""

    logprobs: Tensor
    entropy: Tensor | None = None
    """None where the loss does not use the entropy, which then costs backward nothing."""


class Arithmetic(Protocol):
    """What one device does with a chunk, in one call. `buffer` has the chunk's x weight' + bias, and then padding."""

    chunks: list[slice]
    """The rows of the features in each chunk."""
    targets: int
    buffer_width: int
    keeps_buffer: bool
    """Whether forward saves the buffer, so that backward need not compute the last chunk again, or else the scores."""

    def matmul(self, left: Tensor, right: Tensor, out: Tensor, add: bool = False) -> None:
        """Write left @ right to `out`, or add it."""

    def sum_rows(self, x: Tensor, out: Tensor, add: bool) -> None:
        """Write the sum of the rows of `x` to `out`, or add it."""

    def score(self, chunk: slice, buffer: Tensor, scores: Tensor) -> None:
        """Fill in the `scores` of the chunk's targets. It may overwrite the buffer."""

    def to_gradient(self, chunk: slice, buffer: Tensor, scores: Tensor, upstream: Upstream, scored: bool) -> None:
        """Turn the buffer into its gradient. With `scored`, `score` has had it."""


def chunks(rows: int, vocabulary: int, most_logits: int) -> list[slice]:
    """Cut `rows` into the fewest chunks of about `most_logits`, all but the last of one size."""
    count = -(-rows * vocabulary // most_logits)
    size = -(-rows // count)
    return [slice(start, start + size) for start in range(0, rows, size)]


def fused_policy(arithmetic: Arithmetic, features: Tensor, head: Head) -> tuple[Tensor, Tensor]:
    """Each target's log-probability, and the entropy there."""
    inputs = features, head.weight.param, head.bias, head.weight.cast
    outputs: tuple[Tensor, Tensor] = _Policy.apply(*inputs, arithmetic)  # type: ignore[no-untyped-call]
    return outputs


def fused_cross_entropy(arithmetic: Arithmetic, features: Tensor, head: Head, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The totals of -log p and of the hits, by the targets' `weights`."""
    inputs = features, head.weight.param, head.bias, head.weight.cast, weights, torch.is_grad_enabled()
    totals: tuple[Tensor, Tensor] = _CrossEntropy.apply(*inputs, arithmetic)  # type: ignore[no-untyped-call]
    return totals


class _Pass:
    """One pass over the chunks. They share one buffer, and add up the gradients of the features, weight and bias."""

    def __init__(
        self, arithmetic: Arithmetic, features: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor | None
    ) -> None:
        self._arithmetic = arithmetic
        self._features = features
        self._weight = weight
        self._bias = bias
        rows = arithmetic.chunks[0].stop
        self.buffer = features.new_empty(rows, arithmetic.buffer_width) if buffer is None else buffer
        self.grads: list[Tensor | None] = []

    def logits(self, chunk: slice) -> Tensor:
        """Compute the chunk's logits, and return the rows of the buffer that hold them."""
        features = self._features[chunk]
        logits = self.buffer[: len(features), : len(self._weight)]
        self._arithmetic.matmul(features, self._weight.T, logits)
        if self._bias is not None:
            logits += self._bias
        return self.buffer[: len(features)]

    def backward(
        self, chunk: slice, scores: Tensor, upstream: Upstream, needed: tuple[bool, ...], scored: bool
    ) -> None:
        """Add the chunk to `grads`. With `scored` it is still in the buffer, and otherwise it is computed again."""
        features = self._features[chunk]
        buffer = self.buffer[: len(features)] if scored else self.logits(chunk)
        self._arithmetic.to_gradient(chunk, buffer, scores, upstream, scored)
        grad_logits = buffer[:, : len(self._weight)]
        add = bool(self.grads)
        grad_features, grad_weight, grad_bias = self.grads = self.grads or self._empty_grads(needed)
        if grad_features is not None:
            self._arithmetic.matmul(grad_logits, self._weight, grad_features[chunk])
        if grad_weight is not None:
            self._arithmetic.matmul(grad_logits.T, features, grad_weight, add)
        if grad_bias is not None:
            self._arithmetic.sum_rows(grad_logits, grad_bias, add)

    def _empty_grads(self, needed: tuple[bool, ...]) -> list[Tensor | None]:
        return [
            self._features.new_empty(self._features.shape) if needed[0] else None,
            self._weight.new_empty(self._weight.shape, dtype=torch.float32) if needed[1] else None,
            self._weight.new_empty(len(self._weight), dtype=torch.float32) if needed[2] else None,
        ]


class _Policy(torch.autograd.Function):
    """The targets' log-probabilities and entropies.

    `param` gets the gradient of `weight`, its copy for the matmuls. Backward computes the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, param: Tensor, bias: Tensor | None, weight: Tensor, arithmetic: Arithmetic
    ) -> tuple[Tensor, Tensor]:
        work = _Pass(arithmetic, features, weight, bias, None)
        scores = features.new_empty(arithmetic.targets, 4, dtype=torch.float32)
        for chunk in arithmetic.chunks:
            arithmetic.score(chunk, work.logits(chunk), scores)
        kept = (work.buffer, None) if arithmetic.keeps_buffer else (None, scores)
        ctx.save_for_backward(features, weight, bias, *kept)
        ctx.arithmetic = arithmetic
        ctx.set_materialize_grads(False)
        return scores[:, LOGPROB].clone(), scores[:, ENTROPY].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        features, weight, bias, buffer, scores = ctx.saved_tensors
        work = _Pass(ctx.arithmetic, features, weight, bias, buffer)
        if of_logprobs is None:
            of_logprobs = features.new_zeros(ctx.arithmetic.targets, dtype=torch.float32)
        upstream = Upstream(of_logprobs.contiguous(), None if of_entropy is None else of_entropy.contiguous())
        remaining = ctx.arithmetic.chunks
        if buffer is not None:
            last, *remaining = reversed(remaining)
            work.backward(last, scores, upstream, ctx.needs_input_grad, scored=True)
        for chunk in remaining:
            work.backward(chunk, scores, upstream, ctx.needs_input_grad, scored=False)
        return *_with_weights_handed_over(ctx, work.grads), None, None


class _CrossEntropy(torch.autograd.Function):
    """The fused cross-entropy. The gradient is taken in forward, so no chunk is computed twice."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, param: Tensor, bias: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
        weight, target_weights, grad_enabled, arithmetic = others
        work = _Pass(arithmetic, features, weight, bias, None)
        scores = features.new_empty(arithmetic.targets, 4, dtype=torch.float32)
        ctx.loss_scale = loss_scale.factor() if features.dtype in HALF else 1  # backward would bring it too late
        upstream = Upstream(target_weights * -ctx.loss_scale)
        for chunk in arithmetic.chunks:
            arithmetic.score(chunk, work.logits(chunk), scores)
            if grad_enabled and any(ctx.needs_input_grad):
                work.backward(chunk, scores, upstream, ctx.needs_input_grad, scored=True)
        ctx.save_for_backward(*work.grads)
        hits = (scores[:, HIT] * target_weights).sum()
        ctx.mark_non_differentiable(hits)
        return -(scores[:, LOGPROB] * target_weights).sum(), hits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.saved_tensors
        if ctx.loss_scale != 1:
            upstream = upstream / ctx.loss_scale
        if not (upstream.is_cpu and upstream == 1):  # on a GPU, to look would make the host wait
            grads = [None if grad is None else grad * upstream for grad in grads]
        return *_with_weights_handed_over(ctx, grads), None, None, None, None


def _with_weights_handed_over(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    of_features, of_weight, of_bias = grads
    return of_features, handed_over(ctx.next_functions[1][0], of_weight), of_bias


def _distribution(features: Tensor, head: Head) -> Tensor:
    logits = head.scale * functional.linear(features, head.weight.param, head.bias)
    return (logits if head.cap is None else head.cap * torch.tanh(logits / head.cap)).log_softmax(-1)


def _logprobs(features: Tensor, head: Head, targets: Targets, most_logits: int) -> Tensor:
    return _distribution(features, head).gather(-1, targets.token[:, None])[:, 0]


def _policy(features: Tensor, head: Head, targets: Targets, most_logits: int) -> tuple[Tensor, Tensor]:
    logprobs = _distribution(features, head)
    return _logprobs(features, head, targets, most_logits), -(logprobs.exp() * logprobs).sum(-1)


def _cross_entropy(features: Tensor, head: Head, targets: Targets, most_logits: int) -> tuple[Tensor, Tensor]:
    hits = _distribution(features, head).argmax(-1) == targets.token
    return -(_logprobs(features, head, targets, most_logits) * targets.weight).sum(), (hits * targets.weight).sum()


def _example(shapes: Shapes) -> tuple[Any, ...]:
    """Three chunks. Every third target is far likelier than any other token, so that rounding changes no hit."""
    count = 20
    vocabulary = 304
    weight = example_matrix(shapes, vocabulary, 64)
    node = torch.arange(count, device=shapes.device)
    token = node * 15 + 2
    likeliest = weight.param.detach()[torch.where(node % 3 == 0, token, token + 1)]
    features = (0.2 * shapes.random(count, 64).detach() + 4 * likeliest).to(shapes.dtype).requires_grad_()
    bias = shapes.random(vocabulary, dtype=torch.float32, scale=0.1) if shapes.sizes.biased else None
    head = Head(weight, bias, 0.7 if shapes.sizes.scaled else 1.0, 5.0 if shapes.sizes.capped else None)
    return features, head, SimpleNamespace(node=node, token=token, weight=1 + node / count), 8 * vocabulary


def _candidates(name: str) -> tuple[Candidate, Candidate]:
    return (
        Candidate("triton", f"fstep.kernels.cuda.head:{name}", "cuda", HALF),
        Candidate(
            "fstep", f"fstep.kernels.cpu.head:{name}", "cpu", (torch.float32, *HALF), lambda sizes: not sizes.capped
        ),
    )


# Each takes a row of features for each target, the head, the targets, and the most logits in a chunk.
LOGPROBS = Op("head", _logprobs, _example, _candidates("logprobs"))
CROSS_ENTROPY = Op("head", _cross_entropy, _example, _candidates("cross_entropy"))
"""The weighted totals of -log p and of the hits."""
POLICY = Op("head", _policy, _example, _candidates("policy"))
"""Each target's log-probability, and the entropy there."""


def picked(logits: Tensor, tokens: Tensor) -> Tensor:
    """Each row's log-probability of its token, for any head. It takes one buffer, where torch's passes take three."""
    if transformed():
        return logits.log_softmax(-1).gather(-1, tokens[:, None]).squeeze(-1)
    logprobs: Tensor = _Picked.apply(logits, tokens[:, None], False)[0]  # type: ignore[no-untyped-call]
    return logprobs


def picked_with_entropy(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """As `picked`, and each row's entropy. Backward keeps nothing more for it."""
    if transformed():
        return picked(logits, tokens), -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    logprobs, entropy, _ = _Picked.apply(logits, tokens[:, None], True)  # type: ignore[no-untyped-call]
    return logprobs, entropy


class _Picked(torch.autograd.Function):
    """Each row's log-probability of its token, and its entropy.

    All the log-probabilities are the last output, so that a second derivative can pass through them.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor | None, Tensor]:
        logprobs = logits.log_softmax(-1)
        ctx.out_of_place = False
        ctx.save_for_backward(logprobs, tokens)
        ctx.set_materialize_grads(False)
        return logprobs.gather(-1, tokens).squeeze(-1), _entropy(logprobs) if with_entropy else None, logprobs

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor | None, of_entropy: Tensor | None, of_all: Tensor | None
    ) -> tuple[Tensor, None, None]:
        logprobs, tokens = ctx.saved_tensors
        ctx.out_of_place |= torch.is_grad_enabled() or of_entropy is not None
        if upstream is not None and not ctx.out_of_place:
            return logprobs.exp_().mul_(-upstream[:, None]).scatter_add_(-1, tokens, upstream[:, None]), None, None
        grad = torch.zeros_like(logprobs) if of_all is None else of_all
        if upstream is not None:
            grad = grad.scatter_add(-1, tokens, upstream[:, None])
        if of_entropy is not None:
            grad = grad - of_entropy[:, None] * logprobs.exp() * logprobs
        return grad - logprobs.exp() * grad.sum(-1, keepdim=True), None, None


def _entropy(logprobs: Tensor) -> Tensor:
    """Each row's entropy. A CPU takes a few rows at a time, which stay in its cache."""
    parts = logprobs.split(16 if logprobs.is_cpu else max(1, len(logprobs)))
    return -torch.cat([rows.exp().mul_(rows).sum(-1) for rows in parts])
