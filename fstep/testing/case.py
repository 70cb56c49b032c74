"""A loss function under test, with a window to try it on."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fstep import optim
from fstep.core import checks, reducer
from fstep.core.checks import named
from fstep.core.module import BufferLedger
from fstep.core.ranks import ALONE, Microbatch, Share
from fstep.core.rng import Key
from fstep.core.state import Params, TrainState, init
from fstep.core.step import Step, accumulate
from fstep.core.sums import Context, Loss, Sum
from fstep.data.example import Example

Collate = Callable[[list[Any]], Any]


@attrs.frozen(eq=False)
class Case:
    loss_fn: Callable[..., Any]
    measure: Callable[..., Any] | None
    state: TrainState
    window: list[Any]
    collate: Collate
    detached: tuple[str, ...] = ()
    """The terms that stop a gradient on purpose."""

    @property
    def step(self) -> Step[Any]:
        return accumulate(self.loss_fn, measure=self.measure)

    def batches(self, sizes: Sequence[int]) -> list[Any]:
        rest = iter(self.window)
        return [self.collate([next(rest) for _ in range(size)]) for size in sizes]

    def context(self) -> Context:
        context = Context(self.state.key, extra=self.state.extra)
        with BufferLedger(self.state.extra).opened():
            window = [self.collate(self.window)]
            measure = checks.Checked(self.loss_fn, self.measure, window, ALONE).measure
            return reducer.first_pass(measure, self.state.params, Share.of(window, ALONE), context)

    @torch.no_grad()
    def call(self, params: Params, batch: Any, context: Context) -> Loss:
        """The function itself, without the reducer's care for the global generators."""
        with BufferLedger(self.state.extra).opened():
            return checks.as_loss(checks.with_context(self.loss_fn)(dict(params), batch, context))

    def only(self, name: str) -> "Case":
        """This case, with the gradient of one term alone."""

        def loss_fn(params: Params, batch: Any, context: Context) -> Sum:
            return checks.as_loss(checks.with_context(self.loss_fn)(params, batch, context)).terms[name]

        return attrs.evolve(self, loss_fn=loss_fn)


def make_case(
    loss_fn: Callable[..., Any],
    params: Params,
    examples: Sequence[Any],
    collate: Collate,
    *,
    measure: Callable[..., Any] | None = None,
    extra: Any = None,
    detached: Sequence[str] = (),
) -> Case:
    """The params are moved a little: zero adapters, or a policy that equals its reference, would hide faults."""
    if len(examples) < 3:
        raise ValueError("Give at least 3 examples, of different sizes, so that there are uneven splits to try.")
    state = init(noisy({**own_params(loss_fn), **params}, 0.02), optim.AdamW(1e-3), extra=extra)
    prepare = getattr(loss_fn, "prepare", None)
    window = next(iter(prepare(state.params, examples, state.key))) if prepare else examples
    return Case(loss_fn, measure or getattr(loss_fn, "measure", None), state, list(window), collate, tuple(detached))


def noisy(params: Params, scale: float, seed: int = 0, relative: bool = False) -> Params:
    """With `relative`, `scale` is a share of each tensor's own size."""

    def moved(name: str, param: Tensor) -> Tensor:
        noise = torch.randn(param.shape, generator=Key(seed).fold(name).generator()).to(param)
        return param.detach() + scale * noise * (param.square().mean().sqrt() if relative else 1)

    return {name: moved(name, param) for name, param in params.items()}


def own_params(loss_fn: object) -> Params:
    """Those of an `Objective`. It is not imported, since the kit also serves models that need no transformers."""
    own = getattr(loss_fn, "params", None)
    return own if isinstance(own, dict) else {}


# Whether a term's count follows its total, found by taking targets away and by changing their weights.


Terms = dict[str, tuple[float, float]]
_SEQUENCES, _TARGETS = 3, 12  # that are taken apart, and in each


def mismatch(case: Case) -> str | None:
    """The first term whose count does not cover what its total does, with the evidence."""
    context, params = case.context(), case.state.params

    def terms(window: list[Any], params: Params = params) -> Terms:
        return named(attrs.evolve(case.call(params, case.collate(window), context), metrics={}))

    def altered(window: list[Any], params: Params = params) -> Terms:
        try:
            return terms(window, params)
        except Exception:  # it keeps something for each target where the kit cannot find it
            return {}

    alone, whole = [terms([example]) for example in case.window], terms(case.window)
    # A count that is equal for all examples is one of examples.
    names = [name for name in whole if len({sums[name][1] for sums in alone} - {0}) > 1]
    wrong_mask = "The {} takes its count from the wrong mask: {}. Count exactly the things that are added up."
    if not names or not all(isinstance(example, Example) for example in case.window):
        empty = (name for name in names if any(sums[name][1] and not sums[name][0] for sums in alone))
        return next((wrong_mask.format(name, "an example counts and adds nothing") for name in empty), None)

    halved = [altered(window) for window in _halved(case.window)]
    reweighted = altered([_reweighted(example) for example in case.window])
    for name in names:
        if any(name in sums and _one_moves(sums[name], whole[name]) for sums in halved):
            return wrong_mask.format(name, "the count does not follow what is in the total")
        if name in reweighted and whole[name][0] and _one_moves(reweighted[name], whole[name]):
            return (
                f"The {name} has the targets' weights in only one of its total and its count. Use them in both: "
                "Sum((losses * weights).sum(), weights.sum())."
            )
    for chain in _chains(case.window):
        found = _odd_steps(chain, names, altered, params)
        # Which targets a hinge or a clip leaves out depends on the params. A mask's do not.
        for seed in (1, 2, 3):
            others = _odd_steps(chain, list(found), altered, noisy(params, 1.0, seed, relative=True)) if found else {}
            found = {name: steps for name, steps in found.items() if others.get(name) == steps}
        for name in found:
            return wrong_mask.format(name, "some targets are in only one of the total and the count")
    return None


def _moves(after: tuple[float, float], before: tuple[float, float]) -> tuple[bool, bool]:
    """Whether the total does, and whether the count does."""
    total, count = (abs(a - b) > 1e-5 * max(abs(a), abs(b)) for a, b in zip(after, before, strict=True))
    return total, count


def _one_moves(after: tuple[float, float], before: tuple[float, float]) -> bool:
    return len(set(_moves(after, before))) == 2


def _odd_steps(
    chain: list[Example], names: list[str], terms: Callable[[list[Any], Params], Terms], params: Params
) -> dict[str, list[int]]:
    """For each term, where along the chain only one of its total and its count moves.

    A sequence whose total never moves proves nothing: its advantage, say, may be 0.
    """
    sums, found = [terms([example], params) for example in chain], {}
    for name in names:
        moves = [_moves(b[name], a[name]) for a, b in itertools.pairwise(sums) if name in a and name in b]
        odd = [at for at, (total, count) in enumerate(moves) if total != count]
        if odd and all(map(any, zip(*moves, strict=True))):
            found[name] = odd
    return found


def _chains(window: list[Example]) -> Iterator[list[Example]]:
    """The longest sequences, losing their targets one after another: from the end, and from the start."""
    places = [(example, branch) for example in window for branch in range(len(example.sequences))]
    for example, branch in sorted(places, key=lambda p: -len(p[0].sequences[p[1]].targets))[:_SEQUENCES]:
        order = np.arange(count := len(example.sequences[branch].targets))
        lost = range(max(0, count - _TARGETS), count + 1)
        yield [_keeping(example, branch, order < count - n) for n in lost]
        yield [_keeping(example, branch, order >= n) for n in lost]


def _halved(window: list[Example]) -> Iterator[list[Example]]:
    """For each branch, the window without the second half of that branch's targets."""
    for branch in range(min(len(example.sequences) for example in window)):
        counts = [len(example.sequences[branch].targets) for example in window]
        yield [_keeping(e, branch, np.arange(n) < (n + 1) // 2) for e, n in zip(window, counts, strict=True)]


def _reweighted(example: Example) -> Example:
    sequences = (attrs.evolve(s, weights=s.weights * (1.5 + np.arange(len(s)) % 3)) for s in example.sequences)
    return attrs.evolve(example, sequences=tuple(sequences))


def _keeping(example: Example, branch: int, kept: NDArray[np.bool_]) -> Example:
    """With only these of one sequence's targets. Fields that hold a value for each target lose the same ones."""
    sequences = list(example.sequences)
    weights = sequences[branch].weights.copy()
    weights[sequences[branch].targets[~kept]] = 0
    masks = [kept if at == branch else np.ones(len(s.targets), bool) for at, s in enumerate(sequences)]
    sequences[branch] = attrs.evolve(sequences[branch], weights=weights)
    return attrs.evolve(example, sequences=tuple(sequences), fields=_thinned(example.fields, masks))


def _thinned(value: Any, masks: list[NDArray[np.bool_]]) -> Any:
    """`value` may run over all the example's targets, or hold a part for each sequence."""
    if isinstance(value, Mapping):
        return {key: _thinned(part, masks) for key, part in value.items()}
    listed, kept = isinstance(value, list | tuple), np.concatenate(masks)
    if not (listed or (isinstance(value, Tensor | np.ndarray) and value.ndim)):
        return value
    if len(value) == len(kept):
        return list(itertools.compress(value, kept)) if listed else value[kept]
    if listed and len(value) == len(masks):
        return [_thinned(part, [mask]) for part, mask in zip(value, masks, strict=True)]
    return value


# A term's gradient against finite differences of its value.


_STEPS = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4)
_TOLERANCE = 0.02


def differences_mismatch(case: Case) -> str | None:
    """The first term whose value moves otherwise than its gradient says. The first pass's statistics are held fixed."""
    params, context, batch = case.state.params, case.context(), case.collate(case.window)
    # DoRA takes the norms of its factors' product as constants, so the gradient of those factors is not the value's.
    dora = any("lora_magnitude_vector" in name for name in params)
    zeros = {name: torch.zeros_like(p) for name, p in params.items() if not (dora and re.search(r"lora_[AB]\.", name))}

    def value(name: str, direction: Params, step: float) -> float:
        moved = {**params, **{key: params[key] + step * direction[key] for key in direction}}
        return float(case.call(moved, batch, context).terms[name].total)

    for name in [name for name in case.call(params, batch, context).terms if name not in case.detached]:
        grads = zeros | {key: grad for key, grad in _gradient(case, name).items() if key in zeros}
        if found := _disagreement(functools.partial(value, name), grads):
            return (
                f"The gradient of the term {name!r} is not that of its value: along one direction it is "
                f"{found[0]:.4g}, and finite differences give {found[1]:.4g}. Look for .detach(), .item(), no_grad or "
                f"an entropy from with_entropy. If you stop a gradient on purpose, pass detached=[{name!r}]."
            )
    return None


def _disagreement(value: Callable[[Params, float], float], grads: Params) -> tuple[float, float] | None:
    """A slope by the gradient and by finite differences, where they differ.

    Along the gradient a wrong size shows. A random direction shows a part that is missing altogether.
    """
    norm, zeros = _dot(grads, grads) ** 0.5, {key: torch.zeros_like(grad) for key, grad in grads.items()}
    drawn = [noisy(zeros, 1.0, seed) for seed in (1, 2)]
    centre = value(zeros, 0)
    # Over so short a step the value is a line, but for its rounding.
    rounding = 2e-6 * abs(centre) + 2 * max(abs(value(d, 2e-5) + value(d, -2e-5) - 2 * centre) for d in drawn)
    along = [{key: grad / norm for key, grad in grads.items()}] if norm else []
    for direction in (*along, *drawn):
        slope = _dot(grads, direction)
        slopes = ((h, (value(direction, h) - value(direction, -h)) / (2 * h)) for h in _STEPS)
        if (found := _contradiction(slopes, slope, norm, rounding)) is not None:
            # A policy's ratio to itself, exp(logprobs - logprobs.detach()), is a gradient with a constant value.
            is_surrogate = bool(along) and direction is along[0] and abs(found) < 0.1 * slope
            return None if is_surrogate else (slope, found)
    return None


def _gradient(case: Case, name: str) -> Params:
    leaves = {key: param.detach().requires_grad_() for key, param in case.state.params.items()}
    with BufferLedger(case.state.extra).opened():
        loss = checks.call(case.loss_fn, leaves, Microbatch(0, case.collate(case.window), True), case.context())
    total = checks.as_loss(loss).terms[name].total
    if isinstance(total, torch.Tensor) and total.requires_grad:
        total.backward()
    return {key: leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}


def _contradiction(slopes: Iterable[tuple[float, float]], slope: float, norm: float, rounding: float) -> float | None:
    """A long step meets curvature and kinks, and a short one rounding. So it takes two that agree with each other."""
    verdict = None
    for (_, longer), (step, found) in itertools.pairwise(slopes):
        error, allowed = abs(found - slope), _TOLERANCE * max(norm, abs(slope), abs(found))
        if error <= allowed:
            return None
        if error > allowed + rounding / step and abs(found - longer) < 0.1 * error:
            verdict = found
    return verdict


def _dot(first: Params, second: Params) -> float:
    return sum(float((first[name].double() * second[name].double()).sum()) for name in first)
