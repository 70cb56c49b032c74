"""A model's output on a microbatch. The head runs on demand, on target positions only, a chunk at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fstep.data.batch.forest import Forest
from fstep.kernels import head
from fstep.kernels.choice import Op, Shapes, fast
from fstep.kernels.logprobs import picked

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}
"""The most logits in a chunk: 128 MB in fp32 on CPU. Smaller chunks make slower matmuls."""

HeadFunction = Callable[[dict[str, Tensor], Tensor], Tensor]


@attrs.frozen(eq=False)
class Prediction:
    """What `model(params, batch)` returns. Values come in the order of `batch.targets`.

    Attributes:
        router_logits: For each layer of a mixture of experts that is being balanced, a row for each node.

    Example:
        >>> model, params = fstep.testing.tiny_model()
        >>> batch = model.batch(fstep.testing.ragged_examples())
        >>> likeliest = model(params, batch).map(lambda logits, at: logits.argmax(-1))
        >>> len(likeliest) == len(batch.targets)
        True
    """

    _batch: Forest
    _features: Tensor
    """The head's input, a row for each target; in a reward model, for each sequence."""
    _head: HeadFunction
    _weights: dict[str, Tensor]
    _width: int
    router_logits: tuple[Tensor, ...] = ()
    _value_head: tuple[Tensor, ...] = ()
    _linear: Callable[[], head.Head] | None = None
    """The head's parts, where a fused kernel can stand for it."""

    def logprobs(self) -> Tensor:
        """The log-probability of each target."""
        fused: Tensor | None = self._fused(head.LOGPROBS)
        tokens = self._batch.targets.token
        return self.map(lambda logits, at: picked(logits, tokens[at])) if fused is None else fused

    def with_entropy(self, temperature: float) -> tuple[Tensor, Tensor]:
        """Each target's log-probability at this `temperature`, and the entropy there, which carries no gradient."""

        def chunk(logits: Tensor, at: slice) -> Tensor:
            logits = logits if temperature == 1 else logits / temperature
            with torch.no_grad():  # a few rows at a time, which stay in a CPU's cache
                parts = (rows.log_softmax(-1) for rows in logits.split(16 if logits.is_cpu else max(1, len(logits))))
                entropy = -torch.cat([logprobs.exp().mul_(logprobs).sum(-1) for logprobs in parts])
            return torch.stack([picked(logits, self._batch.targets.token[at]), entropy], dim=-1)

        logprobs, entropy = self._fused(head.POLICY, temperature) or self.map(chunk).unbind(-1)
        return logprobs, entropy

    def scores(self) -> Tensor:
        """A reward model's score for each sequence."""
        if self._width != 1:
            raise ValueError('This is a language model, which gives no scores. Load it with head="reward".')
        return self.logits()[:, 0]

    def values(self) -> Tensor:
        """The value head's estimate before each target."""
        if not self._value_head:
            raise ValueError('This model has no value head. Load it with head="value".')
        return functional.linear(self._features.float(), *self._value_head)[:, 0]

    def logits(self, at: slice = slice(None)) -> Tensor:
        """The fp32 logits for `batch.targets[at]`. For all targets that is a large tensor: prefer `map` or `total`."""
        return self._head(self._weights, self._features[at])

    def map(self, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """`function(logits, at)` for each chunk `at` of the targets, joined. Backward computes the logits again."""

        def run(features: Tensor, at: slice) -> Tensor:
            return function(self._head(self._weights, features), at)

        *earlier, last = self._chunks(self._features)
        again = torch.is_grad_enabled()
        parts = [checkpoint(run, *chunk, use_reentrant=False) if again else run(*chunk) for chunk in earlier]
        return torch.cat([*parts, run(*last)])

    def total(self, function: Callable[[Tensor, slice], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The scalars that `function(logits, at)` returns by name, each added over the chunks of the targets.

        Only "loss" carries a gradient, and only through the logits. It is taken at once, so unlike `map` this never
        computes the logits twice.
        """
        inputs = [self._features, *self._weights.values()]
        wanted = [torch.is_grad_enabled() and x.requires_grad for x in inputs]
        weights = {
            n: w.detach().requires_grad_(on) for (n, w), on in zip(self._weights.items(), wanted[1:], strict=True)
        }
        totals: dict[str, Tensor] = {}
        rows = []
        for features, at in self._chunks(self._features.detach()):
            rows.append(features.detach().requires_grad_(wanted[0]))
            found = function(self._head(weights, rows[-1]), at)
            if any(wanted):
                found["loss"].backward()
            totals = {name: totals.get(name, 0) + value.detach() for name, value in found.items()}
        if any(wanted):
            through_rows = torch.cat([row.grad for row in rows if row.grad is not None]) if wanted[0] else None
            grads = [through_rows, *(weight.grad for weight in weights.values())]
            totals["loss"] = _KnownGradient.apply(totals["loss"], grads, *inputs)  # type: ignore[no-untyped-call]
        return totals

    def token_totals(self) -> dict[str, Tensor]:
        """The weighted totals of "cross_entropy" and "accuracy", and the first again as "loss", with its gradient."""
        targets = self._batch.targets
        if fused := self._fused(head.CROSS_ENTROPY):
            loss, accuracy = fused
            return {"loss": loss, "cross_entropy": loss.detach(), "accuracy": accuracy}

        def chunk(logits: Tensor, at: slice) -> dict[str, Tensor]:
            totals = totals_of_logits(logits, targets.token[at], targets.weight[at])
            return {"loss": totals["cross_entropy"], **totals}

        return self.total(chunk)

    def _fused(self, op: Op, temperature: float = 1.0) -> Any:
        """The operation's result, or None where it has no kernel."""
        if self._linear is None:
            return None
        parts, device = self._linear().at(temperature), self._features.device
        dtype = parts.weight.narrow.dtype
        sizes = (
            parts.sizes._replace(scaled=True) if op is head.POLICY else parts.sizes
        )  # one choice for any temperature
        kernel = fast(op, Shapes(device, dtype, sizes))
        # The general way holds a chunk several times over in fp32, so a kernel in bf16 can take a larger one.
        most = CHUNK_LOGITS[device.type] * (4 if dtype == torch.bfloat16 else 1)
        return kernel and kernel(self._features, parts, self._batch.targets, most)

    def _chunks(self, features: Tensor) -> list[tuple[Tensor, slice]]:
        count = max(1, -(-len(features) * self._width // CHUNK_LOGITS[features.device.type]))
        size = max(1, -(-len(features) // count))
        return [(rows, slice(i * size, i * size + len(rows))) for i, rows in enumerate(features.split(size))]


def totals_of_logits(logits: Tensor, tokens: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """What every objective on tokens reports, each to be divided by the sum of the weights."""
    return {
        "cross_entropy": -(picked(logits, tokens) * weights).sum(),
        "accuracy": ((logits.argmax(-1) == tokens) * weights).sum(),
    }


class _KnownGradient(torch.autograd.Function):
    """Joins a value to the inputs whose gradients were already taken."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if grad is None else grad.mul_(upstream) for grad in ctx.saved_tensors)
