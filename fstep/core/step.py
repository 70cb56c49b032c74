"""`accumulate`: from a loss function to a training step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs
from torch import Tensor

from fstep.core import reducer, totals
from fstep.core.cursor import Cursor
from fstep.core.reducer import Gradient
from fstep.core.state import TrainState
from fstep.core.sums import Context, Loss, Sum
from fstep.core.update import advance, update

Batch = TypeVar("Batch")
T = TypeVar("T")
Stats = Mapping[str, Sum | Tensor | float]
LossFn = Callable[[dict[str, Tensor], Batch], Sum | Loss] | Callable[[dict[str, Tensor], Batch, Context], Sum | Loss]
Measure = Callable[[dict[str, Tensor], Batch], Stats] | Callable[[dict[str, Tensor], Batch, Context], Stats]


@attrs.frozen
class Step(Generic[Batch]):
    """A training step: `state, metrics = step(state, microbatches)`. `accumulate` makes it.

    Example:
        >>> step = fstep.accumulate(lambda params, x: fstep.Sum((params["w"] * x).sum(), len(x)))
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.SGD(lr=0.5))
        >>> state, metrics = step(state, [torch.tensor([2.0]), torch.tensor([4.0])])
        >>> state.params, metrics["loss"]
        ({'w': tensor(-0.5000)}, 3.0)
    """

    _loss_fn: LossFn[Batch]
    _measure: Measure[Batch] | None
    _donate: bool

    def __call__(
        self, state: TrainState, microbatches: Iterable[Batch], *, cursor: Cursor | None = None
    ) -> tuple[TrainState, dict[str, Any]]:
        """Train `state` on one window of `microbatches`. The new cursor is `cursor`, or the epoch's next window.

        On a mesh, every rank passes the whole window, and each runs its share of the microbatches.
        """
        return self.several(state, [_listed(microbatches)], cursor=cursor)

    def several(
        self, state: TrainState, updates: Iterable[Iterable[Batch]], *, cursor: Cursor | None = None
    ) -> tuple[TrainState, dict[str, Any]]:
        """One step from `state` to `cursor`, with an update for each list of microbatches in `updates`.

        Each update is normalized by its own counts. The metrics cover them all, and `grad_norm` is the largest.
        """
        return self.with_sums(state, updates, cursor, self.gradient_of_update)[:2]

    def with_sums(
        self,
        state: TrainState,
        updates: Iterable[Iterable[T]],
        cursor: Cursor | None,
        find: Callable[[TrainState, Iterable[T], int], Gradient],
    ) -> tuple[TrainState, dict[str, Any], Loss]:
        """`several`, and the totals and counts behind its metrics. `find` gives the gradient of each update."""
        start, done = state, []
        for index, microbatches in enumerate(list(updates) or [[]]):
            gradient = find(state, microbatches, index)
            state = update(state, gradient, donate=self._donate or index > 0, spend=True)
            done.append(gradient := attrs.evolve(gradient, grads={}))
        applied = [gradient for gradient in done if not gradient.skipped] or done[-1:]
        whole = Gradient({}, max(g.norm for g in applied), totals.add([g.sums for g in applied]))
        metrics = {"step": start.step + 1, **whole.metrics, "lr": start.rule.lr(start.step)}
        if applied[-1].loss_scale:
            metrics["loss_scale"] = applied[-1].loss_scale.value
        return advance(state, cursor), metrics, whole.sums

    def gradient(self, state: TrainState, microbatches: Iterable[Batch]) -> Gradient:
        """The gradient of these `microbatches` at `state`. It changes nothing; `fstep.apply` makes the update."""
        return reducer.divided(self.gradient_of_update(state, microbatches, 0), state.local().ranks)

    def evaluate(self, state: TrainState, microbatches: Iterable[Batch]) -> dict[str, Any]:
        """The loss and metrics of `state` over these `microbatches`, with no gradient and no key."""
        context = Context(None, extra=state.extra, step=state.step)
        sums = reducer.evaluate(self._loss_fn, self._measure, state, _listed(microbatches), context)
        return totals.means(sums)

    def gradient_of_update(self, state: TrainState, microbatches: Iterable[Batch], index: int) -> Gradient:
        context = Context(state.key.fold("update", index), extra=state.extra, step=state.step)
        return reducer.gradient(self._loss_fn, self._measure, state, _listed(microbatches), context)


def _listed(microbatches: Iterable[Batch]) -> Sequence[Batch]:
    if isinstance(microbatches, Mapping | Tensor):
        raise TypeError("A step takes a list of microbatches. For a single batch, pass [batch].")
    return microbatches if isinstance(microbatches, Sequence) else list(microbatches)


def accumulate(loss_fn: LossFn[Batch], *, measure: Measure[Batch] | None = None, donate: bool = False) -> Step[Batch]:
    """A training step whose result does not depend on how its window is cut into microbatches.

    The step's loss is the sum over terms of (all totals) / (all counts).

    Args:
        loss_fn: `loss_fn(params, batch)` or `loss_fn(params, batch, context)`, which returns a `Sum` or a `Loss`.
        measure: It takes the same arguments and runs first, on every microbatch, without gradients. What it returns is
            added up and reaches `loss_fn` as `context.stats`. If it gives a count under each term's name, a loss of
            several terms needs no extra forward pass. Default: `loss_fn.measure`, which the built-in objectives have.
        donate: Reuse the tensors of the state that a step is given. Any later use of that state raises.

    Example:
        >>> step = fstep.accumulate(lambda params, x: fstep.Sum((params["w"] * x).sum(), len(x)))
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.SGD(lr=0.5))
        >>> x = torch.tensor([1.0, 2.0, 6.0])
        >>> step(state, [x])[1]["loss"], step(state, x.split(2))[1]["loss"]
        (3.0, 3.0)
    """
    return Step(loss_fn, measure or getattr(loss_fn, "measure", None), donate)
