"""The one reducer: adds sums and gradients over microbatches and ranks, and divides once."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import attrs
import torch
from torch import Tensor

from fstep.core import checks as same_window
from fstep.core import checks as untrained
from fstep.core import loss_call
from fstep.core import sums as totals
from fstep.core.autograd import params_held_constant
from fstep.core.loss_scale import Attempt, LossScale, overflow_error
from fstep.core.module import BufferLedger
from fstep.core.ranks import ALONE, Ranks
from fstep.core.state import LocalState, Params, TrainState, TreePath, working_dtype
from fstep.core.sums import Context, Loss, Sum

Function = Callable[..., Any]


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

    grads: Params
    norm: float
    sums: Loss = attrs.field(repr=False)
    divisor: float = attrs.field(default=1.0, repr=False)
    """What `grads` have yet to be divided by. It is 1 in every gradient that a user sees."""
    buffers: Mapping[TreePath, Tensor] = attrs.field(factory=dict, repr=False)
    """The new values of the modules' buffers, by their place in the state's `extra`."""
    measured: Mapping[str, tuple[Tensor, object]] = attrs.field(factory=dict, repr=False)
    """The `grads` that `norm` is of, each with its version then."""
    loss_scale: LossScale | None = attrs.field(default=None, repr=False)
    """The scale at which it did not overflow."""

    @property
    def skipped(self) -> str | None:
        """Why this gradient makes no update, if it makes none."""
        if not any(term.count for term in self.sums.terms.values()):
            return "no targets"
        if not math.isfinite(self.norm):
            return "non-finite gradient"
        return None if totals.means(self.sums)["loss"] is not None else "non-finite loss"

    @property
    def metrics(self) -> dict[str, Any]:
        skipped = self.skipped
        norm = self.norm if math.isfinite(self.norm) and skipped != "no targets" else None
        return {**totals.means(self.sums), "grad_norm": norm, **({"skipped": skipped} if skipped else {})}


@runtime_checkable
class Balanced(Protocol):
    """Microbatches of which a rank need build only its own."""

    def seen_from(self, ranks: Ranks) -> Sequence[object]:
        """The whole window, in which this rank's turns are real. Every rank asks, to agree on its length."""


@attrs.frozen(eq=False)
class Turns:
    """One update's microbatches, of which this rank runs its turns."""

    batches: Sequence[object]
    ranks: Ranks

    @classmethod
    def of(cls, batches: Sequence[object], ranks: Ranks) -> "Turns":
        return cls(batches.seen_from(ranks) if isinstance(batches, Balanced) else batches, ranks)

    def turns(self, start: int = 0) -> Iterator[tuple[int, object, bool]]:
        """Each microbatch's index, itself, and whether it counts on this rank."""
        for index, own in self.ranks.turns(len(self.batches))[start:]:
            batch = self.batches[index]
            yield index, batch, own and getattr(batch, "filler", False) is not True

    def across_ranks(self, sums: Loss) -> Loss:
        return totals.unflatten(sums, iter(self.ranks.all_reduce_sum(totals.flatten(sums))))

    @torch.no_grad()
    def measured(self, measure: Function | None, params: Params, context: Context) -> Context:
        """The first pass: `context` with the statistics of the whole window."""
        if measure is None:
            return context
        found = ((loss_call.call(measure, params, batch, context, i), own) for i, batch, own in self.turns())
        stats = totals.add_named(totals.detached(loss_call.as_stats(result), own) for result, own in found)
        return attrs.evolve(context, stats=self.across_ranks(Loss(stats)).terms)

    @torch.no_grad()
    def forward(self, loss_fn: Function, params: Params, context: Context, done: Sequence[Loss] = ()) -> Loss:
        """The window's sums, without gradients. `done` holds those of the turns that were already run."""
        results = ((loss_call.call(loss_fn, params, batch, context, i), own) for i, batch, own in self.turns(len(done)))
        rest = [_detached(loss_call.as_loss(result), own) for result, own in results]
        return self.across_ranks(totals.add([*done, *rest]))


@params_held_constant()
def gradient(
    loss_fn: Function, measure: Function | None, state: TrainState, batches: Sequence[object], context: Context
) -> Gradient:
    """Add up the gradients of all microbatches and ranks. The caller divides them by `divisor`.

    In fp16, a gradient that overflows is computed again at a lower loss scale. All ranks see the same norm and loss,
    so they all take the same turns here.
    """
    attempt = Attempt(state.loss_scale)
    while True:
        with attempt.running():
            found = _summed(loss_fn, measure, state, batches, context, attempt)
        if attempt.needs_scale and not attempt.scale:
            attempt = Attempt(LossScale())
        elif not attempt.scale or found.skipped in (None, "no targets"):
            return found
        elif totals.means(found.sums)["loss"] is not None and (lower := attempt.scale.lowered()):
            attempt = Attempt(lower)
        elif attempt.overflows is None:  # no scale helps, so look for the cause
            attempt = Attempt(attempt.scale, overflows=[])
        elif layers := [name for names in state.local().ranks.all_gather_json(attempt.overflows) for name in names]:
            raise overflow_error(layers[0])
        else:
            return found  # fp16 is not the cause, and the update is skipped as in any precision
        del found


def _summed(
    loss_fn: Function,
    measure: Function | None,
    state: TrainState,
    batches: Sequence[object],
    context: Context,
    attempt: Attempt,
) -> Gradient:
    held, params = state.local(), state.params
    window = Turns.of(batches, held.ranks)
    leaves = {name: held.params[name].detach().requires_grad_() for name in held.slots}
    for leaf in leaves.values():
        leaf.grad_dtype = working_dtype(leaf)
    ledger, strays = BufferLedger(state.extra), untrained.Strays(leaves.values(), state.step)
    counts: dict[str, Tensor | float] = {}
    parts, finish, trained = [], None, set[str]()
    with ledger.opened(), torch.enable_grad():
        # Every pass gets the leaves, so that all share one bf16 copy of each.
        context = window.measured(measure, params := {**params, **held.joined(leaves)}, context)
        last = len(held.ranks.turns(len(window.batches)))
        for index, batch, own in window.turns():
            with ledger.opened(index if own else None):
                result = loss_call.call(loss_fn, {**params, **held.joined(leaves)}, batch, context, index)
            parts.append(_detached(loss := loss_call.as_loss(result), own))
            # With one term the division can come last. With several, each needs its count before backward.
            if len(loss.terms) > 1 and not counts:
                measured = loss.terms.keys() <= context.stats.keys()
                known = context.stats if measured else window.forward(loss_fn, params, context, done=parts).terms
                counts = {name: known[name].count for name in loss.terms}
            if len(parts) == last:
                finish = held.ranks.reduce_as_ready(leaves, held.shardings)
            strays.look(loss, batch)
            trained.update(name for name, term in loss.terms.items() if untrained.has_gradient(term.total))
            result = loss = Loss(loss.terms)  # a metric's graph may hold much that backward would otherwise free
            share = own / held.ranks.context_size  # each rank of a context group has the whole loss
            _backward(loss, counts, share * _scale(attempt, counts))
            _separate(leaves.values())
            del result, loss
    strays.warn()

    if finish:
        finish()
    grads = {n: torch.zeros_like(p, dtype=working_dtype(p)) if p.grad is None else p.grad for n, p in leaves.items()}
    if not finish:
        held.ranks.all_reduce_gradients(grads, held.shardings)
    sums, mark = totals.add(parts), same_window.fingerprint(batches, held.ranks)
    flags = [ledger.used, attempt.needs_scale, *(name in trained for name in sorted(sums.terms))]
    each: list[Tensor | float] = [_squares(grads, held, held.ranks), mark, *flags]
    host = totals.to_host([mark, *counts.values(), *held.ranks.all_reduce_sum(totals.flatten(sums), each)])
    own_mark, expected = next(host), {name: next(host) for name in counts}
    sums, (squares, marks, buffered, in_fp16, *ranks_trained) = totals.unflatten(sums, host), host
    attempt.needs_scale = bool(in_fp16)
    same_window.check(own_mark, marks, held.ranks)
    _check_counts(sums, expected)
    untrained.warn_of_constant_terms(sums, dict(zip(sorted(sums.terms), ranks_trained, strict=True)))
    divisor = float(next(iter(sums.terms.values())).count or 1) if len(sums.terms) == 1 else 1.0
    divisor *= float(_scale(attempt, expected))
    buffers = ledger.results(held.ranks) if buffered else {}
    norm = math.sqrt(squares) / abs(divisor)
    return Gradient(held.joined(grads), norm, sums, divisor, buffers, loss_scale=attempt.scale)


def _scale(attempt: Attempt, counts: Mapping[str, Tensor | float]) -> Tensor | float:
    """What multiplies the loss. Several terms are each divided before backward, so their counts are put back."""
    if not attempt.scale:
        return 1.0
    total: Any = 1.0
    for name in sorted(counts):
        total = total + abs(counts[name])
    scale: Tensor | float = attempt.factor * total
    return scale


@torch.no_grad()
def remeasured(gradient: Gradient, held: LocalState) -> Gradient:
    """With the norm of its `grads` as they are now, since a user may have edited them.

    On a GPU that makes the host wait, so there it is done only after an edit that autograd's version counter saw.
    """
    now = {name: (id(grad), _version(grad, held.ranks)) for name, grad in gradient.grads.items()}
    untouched = now == {name: (id(grad), version) for name, (grad, version) in gradient.measured.items()}
    if untouched and not any(grad.is_cpu for grad in gradient.grads.values()):
        return gradient
    ranks = held.ranks if any(sharding.is_split for sharding in held.shardings.values()) else ALONE
    pieces = {name: held.ranks.split(gradient.grads[name])[0] for name in held.slots}
    norm = math.sqrt(next(totals.to_host(ranks.all_reduce_sum([], [_squares(pieces, held, ranks)]))))
    # Untouched, it keeps the very norm that a whole step would clip by.
    return gradient if math.isclose(norm, gradient.norm, rel_tol=1e-6) else attrs.evolve(gradient, norm=norm)


@torch.no_grad()
def divided(gradient: Gradient, ranks: Ranks) -> Gradient:
    """In place."""
    if gradient.divisor != 1:
        torch._foreach_div_([ranks.split(grad)[0] for grad in gradient.grads.values()], gradient.divisor)
    measured = {name: (grad, _version(grad, ranks)) for name, grad in gradient.grads.items()}
    return attrs.evolve(gradient, divisor=1.0, measured=measured)


@params_held_constant()
def evaluate(
    loss_fn: Function, measure: Function | None, state: TrainState, batches: Sequence[object], context: Context
) -> Loss:
    """The reduced sums, with no gradient."""
    window, params = Turns.of(batches, state.local().ranks), state.params
    with BufferLedger(state.extra, evaluating=True).opened():
        sums = window.forward(loss_fn, params, window.measured(measure, params, context))
    mark = same_window.fingerprint(batches, window.ranks)
    host = totals.to_host([mark, *window.ranks.all_reduce_sum([], [mark]), *totals.flatten(sums)])
    same_window.check(next(host), next(host), window.ranks)
    return totals.unflatten(sums, host)


def _backward(loss: Loss, counts: Mapping[str, Tensor | float], share: Tensor | float) -> None:
    roots = [
        Sum(term.total * share, counts.get(name, 1)).mean
        for name, term in loss.terms.items()
        if untrained.has_gradient(term.total)
    ]
    if roots:
        torch.autograd.backward(roots)  # type: ignore[arg-type]
    elif any(term.count and term.total for term in loss.terms.values()):
        raise ValueError(
            "The loss does not depend on params. Compute it from the params argument, not from a module's own "
            "weights (see fstep.functional), and do not detach it or call .item() on it."
        )


def _separate(leaves: Iterable[Tensor]) -> None:
    """Autograd may give two leaves views of one gradient, which adding and dividing in place would then hit twice."""
    end = 0
    for leaf, grad in sorted(((p, p.grad) for p in leaves if p.grad is not None), key=lambda pair: pair[1].data_ptr()):
        if grad.data_ptr() < end:
            leaf.grad = grad.clone()
        end = max(end, grad.data_ptr() + grad.nbytes)


def _detached(loss: Loss, own: bool) -> Loss:
    return Loss(totals.detached(loss.terms, own), totals.detached(loss.metrics, own))


def _check_counts(sums: Loss, expected: Mapping[str, float]) -> None:
    for name, count in expected.items():
        if not math.isclose(count, sums.terms[name].count, rel_tol=1e-6):
            raise ValueError(
                f"The term {name!r} counted {sums.terms[name].count:g}, but the first pass over the window counted "
                f"{count:g}. measure and the loss function must take their counts from the same mask."
            )


def _version(grad: Tensor, ranks: Ranks) -> tuple[int, int]:
    return grad._version, ranks.split(grad)[0]._version


def _squares(grads: Params, held: LocalState, ranks: Ranks) -> Tensor:
    """This rank's part of the squared norm. Each element counts once, however many ranks hold it."""
    own = [g for turn, (n, g) in enumerate(grads.items()) if ranks.rank in ranks.owners(held.shardings[n], turn)]
    # Row by row, then in float64: one fp32 pass over millions of elements loses digits on CPU.
    rows = [torch.linalg.vector_norm(grad, dim=-1).flatten() if grad.ndim > 1 else grad.flatten() for grad in own]
    return torch.cat(rows or [torch.zeros(0)]).double().square().sum()
