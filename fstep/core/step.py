"""`accumulate`: from a loss function to a training step, which is the reducer and then the update."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs
import torch
from torch import Tensor

from fstep.core import reducer, sums
from fstep.core.autograd import params_held_constant
from fstep.core.checks import Checked
from fstep.core.loss_scale import Attempt, without_overflow
from fstep.core.module import BufferLedger
from fstep.core.ranks import Microbatch, Share
from fstep.core.reducer import Gradient
from fstep.core.state import Cursor, Params, TrainState
from fstep.core.sums import Context, Loss, Sum, Value
from fstep.core.update import advance, update

Batch = TypeVar("Batch")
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
        start = state
        gradients = []
        for index, microbatches in enumerate(list(updates) or [[]]):
            gradient = self.gradient_of_update(state, microbatches, index)
            state = update(state, gradient, donate=self._donate or index > 0, overwrite_grads=True)
            gradient = attrs.evolve(gradient, grads={})  # frees them before the next update's are computed
            gradients.append(gradient)
        return advance(state, cursor), summary(start, gradients)[0]

    def gradient(self, state: TrainState, microbatches: Iterable[Batch]) -> Gradient:
        """The gradient of these `microbatches` at `state`. It changes nothing; `fstep.apply` makes the update."""
        return reducer.divided(self.gradient_of_update(state, microbatches, 0), state.local().ranks)

    def evaluate(self, state: TrainState, microbatches: Iterable[Batch]) -> dict[str, Any]:
        """The loss and metrics of `state` over these `microbatches`, with no gradient and no key."""
        window = _listed(microbatches)
        ranks = state.local().ranks
        checked = Checked(self._loss_fn, self._measure, window, ranks)
        share = Share.of(window, ranks)
        context = Context(None, extra=state.extra, step=state.step)
        params = state.params
        with torch.no_grad(), params_held_constant(), BufferLedger(state.extra, evaluating=True).opened():
            context = reducer.first_pass(checked.measure, params, share, context)
            local_sums = reducer.forward(checked.loss, params, share, context)
        total, tallies = reducer.reduce(local_sums, checked.tallies(), ranks)
        checked.judge(total, tallies)
        return sums.means(total)

    def gradient_of_update(self, state: TrainState, microbatches: Iterable[Batch], index: int) -> Gradient:
        """The gradient of the step's update number `index`. It has yet to be divided by its `divisor`."""
        window = _listed(microbatches)
        context = Context(state.key.fold("update", index), extra=state.extra, step=state.step)
        with params_held_constant():
            return without_overflow(
                lambda attempt: self._gradient(state, window, context, attempt), state.loss_scale, state.local().ranks
            )

    def _gradient(self, state: TrainState, window: Sequence[Batch], context: Context, attempt: Attempt) -> Gradient:
        """Run the reducer once, with the checks around the user's functions and a record of the modules' buffers."""
        ranks = state.local().ranks
        checked = Checked(self._loss_fn, self._measure, window, ranks, state.step)
        buffers = BufferLedger(state.extra)

        def loss_fn(params: Params, microbatch: Microbatch, context: Context) -> Loss:
            trains = microbatch.is_counted and torch.is_grad_enabled()
            with buffers.opened(microbatch.index if trains else None):
                return checked.loss(params, microbatch, context)

        def tallies() -> dict[str, Value]:
            return {**checked.tallies(), "buffers": buffers.used, "fp16": attempt.needs_scale}

        share = Share.of(window, ranks)
        with buffers.opened(), torch.enable_grad():
            gradient, tallied = reducer.gradient(
                loss_fn, checked.measure, state, share, context, attempt.scale, tallies
            )
        checked.judge(gradient.sums, tallied)
        attempt.needs_scale = bool(tallied["fp16"].total)
        return attrs.evolve(gradient, buffers=buffers.results(ranks)) if tallied["buffers"].total else gradient


def summary(start: TrainState, gradients: Sequence[Gradient]) -> tuple[dict[str, Any], Loss]:
    """The metrics of the step from `start` that had these gradients, and the totals and counts behind them.

    A skipped update is left out, unless all were skipped.
    """
    applied = [gradient for gradient in gradients if not gradient.skipped] or gradients[-1:]
    total = sums.add([gradient.sums for gradient in applied])
    combined = Gradient({}, max(gradient.norm for gradient in applied), total)
    metrics = {"step": start.step + 1, **combined.metrics, "lr": start.rule.lr(start.step)}
    if applied[-1].loss_scale:
        metrics["loss_scale"] = applied[-1].loss_scale.value
    return metrics, total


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
