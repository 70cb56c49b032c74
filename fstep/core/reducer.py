"""The reducer, which turns the sums of many microbatches into one gradient.

A loss function returns a total and a count, and never divides. For each microbatch the reducer gets those sums and runs
backward on the total. It then adds the sums and the gradients over the ranks, and the gradient is divided once, by the
count of the whole window. So the result does not depend on how the window was cut.

The checks on the user's code are in `checks.py`, and fp16's retries in `loss_scale.py`. `Step` puts them together.
In an exact run, `ordered.py` makes the sums.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core import ordered, sums
from fstep.core.loss_scale import LossScale
from fstep.core.ranks import ALONE, Microbatch, Ranks, Share
from fstep.core.state import LocalState, Params, TrainState, TreePath, working_dtype
from fstep.core.sums import Context, Loss, Sum, Value

LossCall = Callable[[Params, Microbatch, Context], Loss]
MeasureCall = Callable[[Params, Microbatch, Context], Mapping[str, Sum]]


@attrs.frozen(eq=False)
class Gradient:
    """One update's gradient, before clipping. `Step.gradient` makes it, and `fstep.apply` uses it.

    Attributes:
        grads: The gradient of each parameter that trains. You may edit them before `fstep.apply`.
        norm: Their global norm, before any such edit.
        metrics: The loss, the metrics and `grad_norm`.
        skipped: Why this gradient makes no update, or None.

    Example:
        >>> step = fstep.accumulate(lambda params, x: fstep.Sum((params["w"] * x).sum(), len(x)))
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.SGD(lr=0.5))
        >>> gradient = step.gradient(state, [torch.tensor([2.0, 4.0])])
        >>> gradient.grads, gradient.skipped
        ({'w': tensor(3.)}, None)
    """

    grads: dict[str, Tensor]
    norm: float
    sums: Loss = attrs.field(repr=False)
    """The totals and counts of the whole window."""
    divisor: float = attrs.field(default=1.0, repr=False)
    """What `grads` have yet to be divided by. It is 1 in every gradient that a user sees."""
    loss_scale: LossScale | None = attrs.field(default=None, repr=False)
    """In fp16, the scale at which it was computed."""
    buffers: Mapping[TreePath, Tensor] = attrs.field(factory=dict, repr=False)
    """The new values of the modules' buffers, by their path in the state's `extra`."""
    versions: Mapping[str, tuple[Tensor, object]] = attrs.field(factory=dict, repr=False)
    """The tensors and their versions when `norm` was computed, to detect later edits."""

    @property
    def skipped(self) -> str | None:
        """Why this gradient makes no update, if it makes none."""
        if not any(term.count for term in self.sums.terms.values()):
            return "no targets"
        if not math.isfinite(self.norm):
            return "non-finite gradient"
        if sums.means(self.sums)["loss"] is None:
            return "non-finite loss"
        return None

    @property
    def metrics(self) -> dict[str, Any]:
        skipped = self.skipped
        has_norm = math.isfinite(self.norm) and skipped != "no targets"
        metrics = {**sums.means(self.sums), "grad_norm": self.norm if has_norm else None}
        if skipped:
            metrics["skipped"] = skipped
        return metrics


class Tally(NamedTuple):
    """A number that each rank gave: this rank's, and the sum of them all."""

    local: float
    total: float


def gradient(
    loss_fn: LossCall,
    measure: MeasureCall | None,
    state: TrainState,
    share: Share,
    context: Context,
    loss_scale: LossScale | None = None,
    tallies: Callable[[], Mapping[str, Value]] = dict,
) -> tuple[Gradient, dict[str, Tally]]:
    """Add up the gradients of all microbatches and ranks. The caller divides them by `divisor`.

    Args:
        loss_fn: Gives the sums of one microbatch.
        measure: Gives a microbatch's part of `context.stats`, in a first pass.
        state: It is only read.
        share: The microbatches that this rank runs.
        context: What both functions are given.
        loss_scale: In fp16, what the loss is multiplied by before backward.
        tallies: Gives the checks' numbers after the last microbatch. They are added over the ranks in the same
            collective as the sums, and are the second result. A tally "count/TERM" has the count that divided TERM.
    """
    leaves = Leaves(state)
    context = first_pass(measure, leaves.params(), share, context)

    # For each microbatch, the sums and the backward pass.
    parts: list[Loss] = []
    counts: dict[str, Value] = {}
    for microbatch in share:
        loss = loss_fn(leaves.params(), microbatch, context)
        parts.append(sums.detached_loss(loss, microbatch.is_counted))
        loss = Loss(loss.terms)  # a metric's graph may hold much that backward would otherwise free
        if len(loss.terms) > 1 and not counts:
            counts = _window_counts(loss_fn, leaves, share, context, done=parts)
        if len(parts) == len(share):
            leaves.reduce_during_backward()
        weight = microbatch.is_counted / share.ranks.context_size  # each rank of a context group has the whole loss
        leaves.backward(loss, counts, weight * _loss_factor(loss_scale, counts))
        del loss

    # One reduction.
    grads = leaves.reduced_gradients()
    numbers = {"squares": _squared_norm(grads, state.local(), share.ranks), **tallies()}
    numbers |= {f"count/{name}": count for name, count in counts.items()}
    total, tallied = reduce(_local_sum(parts, share.ranks), numbers, share.ranks)

    # One division, by the count of the whole window. Several terms were each divided by their own before backward.
    divisor = float(_loss_factor(loss_scale, {name: tallied[f"count/{name}"].local for name in counts}))
    if len(total.terms) == 1:
        (term,) = total.terms.values()
        divisor *= float(term.count or 1)
    norm = math.sqrt(tallied["squares"].total) / abs(divisor)
    return Gradient(state.local().joined(grads), norm, total, divisor, loss_scale), tallied


@torch.no_grad()
def first_pass(measure: MeasureCall | None, params: Params, share: Share, context: Context) -> Context:
    """Run `measure` on every microbatch, and return `context` with the statistics of the whole window."""
    if measure is None:
        return context
    parts = (sums.detached(measure(params, microbatch, context), microbatch.is_counted) for microbatch in share)
    stats = _over_ranks(_local_sum(map(Loss, parts), share.ranks), share.ranks)
    return attrs.evolve(context, stats=stats.terms)


@torch.no_grad()
def forward(loss_fn: LossCall, params: Params, share: Share, context: Context, done: Sequence[Loss] = ()) -> Loss:
    """Add up this rank's sums, without gradients. `done` has those of the microbatches that have already run."""
    parts = list(done)
    for microbatch in share[len(done) :]:
        parts.append(sums.detached_loss(loss_fn(params, microbatch, context), microbatch.is_counted))
    return _local_sum(parts, share.ranks)


def _local_sum(parts: Iterable[Loss], ranks: Ranks) -> Loss:
    """What this rank gives to the sum over the ranks, from the sums of its microbatches."""
    return ordered.total(parts, ranks) if ranks.exact else sums.add(parts)


def reduce(local: Loss, numbers: Mapping[str, Value], ranks: Ranks) -> tuple[Loss, dict[str, Tally]]:
    """Add this rank's sums and `numbers` to the other ranks', in one collective and one read of the device."""
    names = sorted(numbers)
    values = [numbers[name] for name in names]
    on_host = sums.to_host([*values, *ranks.all_reduce_sum(sums.flatten(local), values)])
    local_values = [next(on_host) for _ in names]
    total = sums.unflatten(local, on_host)
    return total, {name: Tally(value, next(on_host)) for name, value in zip(names, local_values, strict=True)}


def _over_ranks(local: Loss, ranks: Ranks) -> Loss:
    """The sums of all ranks, which stay on the device."""
    return sums.unflatten(local, iter(ranks.all_reduce_sum(sums.flatten(local))))


def _window_counts(
    loss_fn: LossCall, leaves: "Leaves", share: Share, context: Context, done: Sequence[Loss]
) -> dict[str, Value]:
    """Each term's count over the whole window: from `measure` if it gave them, and else by a forward pass."""
    names = done[0].terms.keys()
    known = context.stats
    if not names <= known.keys():
        known = _over_ranks(forward(loss_fn, leaves.params(), share, context, done), share.ranks).terms
    return {name: known[name].count for name in names}


def _loss_factor(loss_scale: LossScale | None, counts: Mapping[str, Value]) -> Value:
    """What multiplies the loss in fp16, and is divided out again at the end.

    Several terms are each divided before backward, which would make their gradients underflow. So their counts go back
    in: added to 1, so that the factor is never 0.
    """
    if loss_scale is None:
        return 1.0
    total: Any = 1.0
    for name in sorted(counts):
        total = total + abs(counts[name])
    factor: Value = loss_scale.value * total
    return factor


class Leaves:
    """Autograd's leaves for the params that train, on which the gradients of all microbatches add up."""

    def __init__(self, state: TrainState) -> None:
        self._local = state.local()  # this rank's pieces of the params. Those that train have optimizer `slots`.
        self._all_params = state.params
        self._leaves = {name: self._local.params[name].detach().requires_grad_() for name in self._local.slots}
        for leaf in self._leaves.values():
            leaf.grad_dtype = working_dtype(leaf)
        self._finish_reduction: Callable[[], None] | None = None
        self._in_order = ordered.GradientSum(self._leaves, self._local) if self._local.ranks.exact else None

    def params(self) -> Params:
        """The params as a loss function gets them. Every pass gets the same leaves, so all share one bf16 copy."""
        params = {**self._all_params, **self._local.joined(self._leaves)}
        if self._in_order:
            self._in_order.mark(params)
        return params

    def backward(self, loss: Loss, counts: Mapping[str, Value], factor: Value) -> None:
        """Add the gradient of `factor` times each term's total, over its entry in `counts` if it has one."""
        totals = {name: torch.as_tensor(term.total) for name, term in loss.terms.items() if sums.has_gradient(term)}
        if self._in_order and counts:
            # Counts that were added over ranks are in float64, so one process must round `factor / count` in it too.
            totals = {name: total.double() for name, total in totals.items()}
        roots = [Sum(total * factor, counts.get(name, 1)).mean for name, total in totals.items()]
        if roots:
            torch.autograd.backward(roots)
        _unalias(self._leaves.values())
        if self._in_order:
            self._in_order.end_microbatch()

    def reduce_during_backward(self) -> None:
        """Where the ranks can, send each gradient as soon as the next backward pass has completed it."""
        self._finish_reduction = self._local.ranks.reduce_as_ready(self._leaves, self._local.shardings)

    def reduced_gradients(self) -> dict[str, Tensor]:
        """This rank's pieces of the gradients, added over the ranks. A param that was not used gets zeros."""
        if self._in_order:
            return self._in_order.result()
        if self._finish_reduction:
            self._finish_reduction()
        grads = {
            name: torch.zeros_like(leaf, dtype=working_dtype(leaf)) if leaf.grad is None else leaf.grad
            for name, leaf in self._leaves.items()
        }
        if not self._finish_reduction:
            self._local.ranks.all_reduce_gradients(grads, self._local.shardings)
        return grads


def _unalias(leaves: Iterable[Tensor]) -> None:
    """Copy gradients that share memory. Adding and dividing in place would otherwise hit those elements twice."""
    with_grads = [(leaf, leaf.grad) for leaf in leaves if leaf.grad is not None]
    end = 0
    for leaf, grad in sorted(with_grads, key=lambda pair: pair[1].data_ptr()):
        if grad.data_ptr() < end:
            leaf.grad = grad.clone()
        end = max(end, grad.data_ptr() + grad.nbytes)


def _squared_norm(grads: Params, local: LocalState, ranks: Ranks) -> Tensor:
    """This rank's part of the squared norm. Each element counts once, however many ranks hold it."""
    owners = (ranks.owners(local.shardings[name], index) for index, name in enumerate(grads))
    owned = [grad for grad, holders in zip(grads.values(), owners, strict=True) if ranks.rank in holders]
    if local.ranks.exact:
        return ordered.squared_norm(owned, ranks, next(iter(grads.values())).device)
    if owned and owned[0].is_cuda:
        return torch.stack(torch._foreach_norm(owned)).double().square().sum()
    # Row by row, then in float64: one fp32 pass over millions of elements loses digits on CPU.
    rows = [(torch.linalg.vector_norm(grad, dim=-1) if grad.ndim > 1 else grad).flatten() for grad in owned]
    return torch.cat(rows or [torch.zeros(0)]).double().square().sum()


@torch.no_grad()
def divided(gradient: Gradient, ranks: Ranks) -> Gradient:
    """Divide the gradient in place, for a user to see. A whole step leaves this to the update, which can fuse it."""
    if gradient.divisor != 1:
        torch._foreach_div_([ranks.split(grad)[0] for grad in gradient.grads.values()], gradient.divisor)
    versions = {name: (grad, _version(grad, ranks)) for name, grad in gradient.grads.items()}
    return attrs.evolve(gradient, divisor=1.0, versions=versions)


@torch.no_grad()
def with_current_norm(gradient: Gradient, local: LocalState) -> Gradient:
    """Compute the norm again, since a user may have edited the `grads`.

    On a GPU that makes the host wait, so there it is done only after an edit that autograd's version counter saw.
    """
    now = {name: (id(grad), _version(grad, local.ranks)) for name, grad in gradient.grads.items()}
    before = {name: (id(grad), version) for name, (grad, version) in gradient.versions.items()}
    if now == before and not any(grad.is_cpu for grad in gradient.grads.values()):
        return gradient
    ranks = local.ranks if any(sharding.is_split for sharding in local.shardings.values()) else ALONE
    pieces = {name: local.ranks.split(gradient.grads[name])[0] for name in local.slots}
    (squares,) = sums.to_host(ranks.all_reduce_sum([], [_squared_norm(pieces, local, ranks)]))
    if math.isclose(math.sqrt(squares), gradient.norm, rel_tol=1e-6):
        return gradient  # it keeps the very norm that a whole step would clip by
    return attrs.evolve(gradient, norm=math.sqrt(squares))


def _version(grad: Tensor, ranks: Ranks) -> tuple[int, int]:
    return grad._version, ranks.split(grad)[0]._version
