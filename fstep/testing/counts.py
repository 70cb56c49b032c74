"""Whether a term's count follows its total, found by taking targets away and by changing their weights."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fstep.core.checks.splits import named
from fstep.core.state import Params
from fstep.data.example import Example
from fstep.testing.case import Case, noisy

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
