"""A model's output on a microbatch. The head runs on demand, on target positions only, a chunk at a time."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fstep.core import loss_scale
from fstep.core.autograd import leaves_under, recomputed, transformed
from fstep.core.state import Params
from fstep.data.batch import Forest, Targets
from fstep.data.split import Dealt
from fstep.errors import InputError
from fstep.kernels import head
from fstep.kernels.choice import Op, Shapes, fast
from fstep.models.guards import OverflowWatch

CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**27}
"""The most logits in a chunk: 128 MB in fp32 on CPU. Smaller chunks make slower matmuls."""

_NO_HIDDEN = "This model's head cannot be run apart from it, so fstep cannot give its hidden states. Use another model."

T = TypeVar("T")


@attrs.frozen(eq=False)
class Prediction:
    """What `model(params, batch)` returns. Values come in the order of `batch.targets`.

    Attributes:
        params: Those that the model was called with. Take your own head's weights from here, so that they train.
        router_logits: For each layer of a mixture of experts that is being balanced, a row for each node.
        rerouted: In a mixture's replay: for each target, the share of layers that would have routed it otherwise. It is
            empty if the sampler recorded no routing.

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
    _head: Callable[[dict[str, Tensor], Tensor], Tensor]
    _weights: dict[str, Tensor]
    _width: int
    params: Params = attrs.field(repr=False)
    _last_features: Callable[[], Tensor] | None
    """None where the model's head cannot be run apart from it, and the features are its logits."""
    _first_order_only: Callable[[Iterable[Tensor]], None]
    router_logits: tuple[Tensor, ...] = ()
    _value_head: tuple[Tensor, ...] = ()
    _linear: Callable[[], head.Head] | None = None
    """The head's parts, where a fused kernel can stand for it."""
    _budget: int | None = None
    """The most targets that the head may take at once."""
    _watch: OverflowWatch | None = None
    rerouted: Tensor | None = None

    def hidden(self) -> Tensor:
        """The head's input in fp32, [targets, width]: the state that predicts each target.

        A reward model has a row for each sequence instead.
        """
        if self._last_features is None:
            raise InputError(_NO_HIDDEN)
        return self._features.float()

    def last_hidden(self) -> Tensor:
        """The head's input in fp32 at the last token of each sequence, [sequences, width].

        It runs the model a second time, unless that was called with `last_hidden=True`.
        """
        if self._last_features is None:
            raise InputError(_NO_HIDDEN)
        return self._last_features().float()

    def logprobs(self) -> Tensor:
        """The log-probability of each target."""
        fused: Tensor | None = self._fused(head.LOGPROBS)
        tokens = self._batch.targets.token
        return self.map(lambda logits, at: head.picked(logits, tokens[at])) if fused is None else fused

    def with_entropy(self, temperature: float) -> tuple[Tensor, Tensor]:
        """Each target's log-probability at this `temperature`, and the entropy there. Both have their gradients."""
        fused: tuple[Tensor, Tensor] | None = self._fused(head.POLICY, temperature)
        if fused:
            return fused

        def chunk(logits: Tensor, at: slice) -> tuple[Tensor, Tensor]:
            logits = logits if temperature == 1 else logits / temperature
            return head.picked_with_entropy(logits, self._batch.targets.token[at])

        # They are joined apart: through one tensor, an unused entropy would get a gradient of zeros to work on.
        logprobs, entropy = zip(*self._each_chunk(chunk), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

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
        return self._logits(self._weights, self._features[at])

    def map(self, function: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """`function(logits, at)` for each chunk `at` of the targets, joined. Backward computes the logits again."""
        return torch.cat(self._each_chunk(function))

    def total(self, function: Callable[[Tensor, slice], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """The scalars that `function(logits, at)` returns by name, each added over the chunks of the targets.

        All have their gradients. That of "loss" is taken at once, so unlike `map` it does not compute the logits
        twice. Backward does compute them again for any other that is used as a term, and for all of them if
        `function` itself reads a tensor that trains.
        """
        inputs = [self._features, *self._weights.values()]
        at_once = self._totals_at_once(function, inputs) if torch.is_grad_enabled() and not transformed() else None
        if at_once is None:
            return self._totals(function)

        def again(name: str, features: Tensor, *weights: Tensor) -> Tensor:
            at_inputs = attrs.evolve(self, features=features, weights=dict(zip(self._weights, weights, strict=True)))
            return at_inputs._totals(function)[name]  # noqa: SLF001

        totals, trained = at_once
        return totals | {name: recomputed(totals[name], functools.partial(again, name), *inputs) for name in trained}

    def token_totals(self) -> dict[str, Tensor]:
        """The weighted totals of "cross_entropy" and "accuracy", and the first again as "loss"."""
        targets = self._batch.targets
        if fused := self._fused(head.CROSS_ENTROPY):
            return _token_totals(*fused)

        def chunk(logits: Tensor, at: slice) -> dict[str, Tensor]:
            totals = totals_of_logits(logits, targets.token[at], targets.weight[at])
            return {"loss": totals["cross_entropy"], "accuracy": totals["accuracy"]}

        totals = self.total(chunk)
        return _token_totals(totals["loss"], totals["accuracy"])

    def _logits(self, weights: dict[str, Tensor], features: Tensor) -> Tensor:
        logits = self._head(weights, features)
        if self._watch:
            self._watch.head(features, logits)
        return logits

    def _each_chunk(self, function: Callable[[Tensor, slice], T]) -> list[T]:
        def run(features: Tensor, at: slice) -> T:
            return function(self._logits(self._weights, features), at)

        *earlier, last = self._chunks(self._features)
        recompute = torch.is_grad_enabled() and not transformed()
        parts = [checkpoint(run, *chunk, use_reentrant=False) if recompute else run(*chunk) for chunk in earlier]
        return [*parts, run(*last)]

    def _totals(self, function: Callable[[Tensor, slice], Mapping[str, Tensor]]) -> dict[str, Tensor]:
        parts = self._each_chunk(function)
        return {name: functools.reduce(torch.add, (part[name] for part in parts)) for name in parts[0]}

    def _totals_at_once(
        self, function: Callable[[Tensor, slice], Mapping[str, Tensor]], inputs: list[Tensor]
    ) -> tuple[dict[str, Tensor], set[str]] | None:
        """The totals, of which only "loss" has a graph, and the names of all that should have one.

        It is None if a gradient has anywhere to go but the logits.
        """
        weights = {name: w.detach().requires_grad_(w.requires_grad) for name, w in self._weights.items()}
        totals: dict[str, Tensor] = {}
        trained: set[str] = set()
        rows = []
        scale = loss_scale.factor()  # backward would bring it too late
        for features, at in self._chunks(self._features.detach()):
            rows.append(features.detach().requires_grad_(self._features.requires_grad))
            part = function(self._logits(weights, rows[-1]), at)
            known = {id(leaf) for leaf in (rows[-1], *weights.values())}
            if any(id(leaf) not in known for leaf in leaves_under(part.values())):
                return None
            trained.update(name for name, value in part.items() if value.requires_grad)
            if "loss" in part and part["loss"].requires_grad:
                (part["loss"] if scale == 1 else scale * part["loss"]).backward()
            totals = {name: totals.get(name, 0) + value.detach() for name, value in part.items()}
            del part  # the other totals' graphs hold this chunk's logits
        if "loss" in trained:
            of_rows = [torch.zeros_like(row) if row.grad is None else row.grad for row in rows if row.requires_grad]
            grads = [torch.cat(of_rows) if of_rows else None, *(weight.grad for weight in weights.values())]
            totals["loss"] = _KnownGradient.apply(totals["loss"], grads, scale, *inputs)  # type: ignore[no-untyped-call]
        return totals, trained

    def _fused(self, op: Op, temperature: float = 1.0) -> Any:
        """The operation's result, or None where it has no kernel."""
        if self._linear is None:
            return None
        parts = self._linear().at(temperature)
        device, dtype = self._features.device, parts.weight.cast.dtype
        # One choice of kernel serves every temperature.
        sizes = parts.sizes._replace(scaled=True) if op is head.POLICY else parts.sizes
        kernel = fast(op, Shapes(device, dtype, sizes))
        if kernel is None:
            return None
        # The general way holds a chunk several times over in fp32, so a GPU's kernel can take a larger one.
        most = CHUNK_LOGITS[device.type] * (4 if device.type == "cuda" else 1)
        outputs = kernel(self._features, parts, self._batch.targets, self._within_budget(most))
        results = [outputs] if isinstance(outputs, Tensor) else outputs
        self._first_order_only(results)
        if self._watch:
            self._watch.head(self._features, results[0])
        return outputs

    def _within_budget(self, logits: int) -> int:
        return min(logits, self._budget * self._width) if self._budget else logits

    def _chunks(self, features: Tensor) -> list[tuple[Tensor, slice]]:
        most = self._within_budget(CHUNK_LOGITS[features.device.type])
        count = max(1, math.ceil(len(features) * self._width / most))
        size = max(1, math.ceil(len(features) / count))
        return [(rows, slice(i * size, i * size + len(rows))) for i, rows in enumerate(features.split(size))]


def totals_of_logits(logits: Tensor, tokens: Tensor, weights: Tensor) -> dict[str, Tensor]:
    """What every objective on tokens reports, each to be divided by the sum of the weights."""
    return {
        "cross_entropy": -(head.picked(logits, tokens) * weights).sum(),
        "accuracy": ((logits.argmax(-1) == tokens) * weights).sum(),
    }


def _token_totals(cross_entropy: Tensor, accuracy: Tensor) -> dict[str, Tensor]:
    return {"loss": cross_entropy, "cross_entropy": cross_entropy, "accuracy": accuracy}


class _KnownGradient(torch.autograd.Function):
    """Joins a value to the inputs whose gradients were already taken, at the loss scale `scale`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor | None], scale: float, *inputs: Tensor) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(*grads)
        ctx.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = ctx.saved_tensors  # `recomputed` takes a second derivative another way, and passes no upstream
        if upstream is not None and ctx.scale != 1:
            upstream = upstream / ctx.scale
        return None, None, None, *(None if grad is None or upstream is None else grad.mul_(upstream) for grad in grads)


class SplitPrediction:
    """A `Prediction` whose targets lie on the several ranks that split a microbatch. Each rank gets the whole result.

    The usual results are computed where their targets lie, and gathered. For any other, the features are gathered.
    `features` has a row for each of this rank's targets, and `predict` makes a prediction of such rows.
    """

    def __init__(
        self, predict: Callable[[Forest, Tensor], Prediction], batch: Forest, features: Tensor, dealt: Dealt
    ) -> None:
        targets = Targets(*map(dealt.keep, attrs.astuple(batch.targets, recurse=False)))
        self._local = predict(attrs.evolve(batch, targets=targets), features)
        self._dealt = dealt
        self.params = self._local.params
        self.router_logits = self._local.router_logits
        self.rerouted = self._local.rerouted
        self.last_hidden = self._local.last_hidden
        gathered = torch.set_grad_enabled(torch.is_grad_enabled())(lambda: predict(batch, dealt.gather(features)))
        self._whole = functools.cache(gathered)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole(), name)

    def logprobs(self) -> Tensor:
        return self._dealt.gather(self._local.logprobs())

    def values(self) -> Tensor:
        return self._dealt.gather(self._local.values())

    def with_entropy(self, temperature: float) -> tuple[Tensor, Tensor]:
        logprobs, entropy = self._local.with_entropy(temperature)
        return self._dealt.gather(logprobs), self._dealt.gather(entropy)

    def token_totals(self) -> dict[str, Tensor]:
        local = self._local.token_totals()
        totals = torch.stack([local["loss"], local["accuracy"]])
        group = self._dealt.group
        loss, accuracy = group.all_gather(totals[None]).sum(0) if group.size > 1 else totals
        return _token_totals(loss, accuracy.detach())
