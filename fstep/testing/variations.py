"""Varying a window's targets or the params a little, to see whether a term's count and gradient follow."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fstep.core import rng
from fstep.core.state import Params
from fstep.data.example import Example

Terms = dict[str, tuple[float, float]]
"""The total and the count of each term."""
_CHAIN_SEQUENCES = 3  # how many lose their targets one by one
_CHAIN_TARGETS = 12  # how many each of them loses
_SLOPE_TOLERANCE = 0.02
_STEP_SIZES = (3e-2, 1e-2, 3e-3, 1e-3, 3e-4)  # of finite differences


def _moves(after: tuple[float, float], before: tuple[float, float]) -> tuple[bool, bool]:
    """Whether the total moves, and whether the count does."""
    total, count = (abs(a - b) > 1e-5 * max(abs(a), abs(b)) for a, b in zip(after, before, strict=True))
    return total, count


def one_moves(after: tuple[float, float], before: tuple[float, float]) -> bool:
    return sum(_moves(after, before)) == 1


def odd_steps(chain: list[Terms], names: Iterable[str]) -> dict[str, list[int]]:
    """For each term, where along the chain only one of its total and its count moves.

    A sequence whose total never moves proves nothing: its advantage, say, may be 0.
    """
    steps = {}
    for name in names:
        moves = [_moves(b[name], a[name]) for a, b in itertools.pairwise(chain) if name in a and name in b]
        odd = [index for index, (total, count) in enumerate(moves) if total != count]
        if odd and all(map(any, zip(*moves, strict=True))):
            steps[name] = odd
    return steps


def target_chains(window: list[Example]) -> Iterator[list[Example]]:
    """The longest sequences, losing their targets one after another: from the end, and from the start."""
    branches = [(e, branch, len(sequence.targets)) for e in window for branch, sequence in enumerate(e.sequences)]
    for example, branch, count in sorted(branches, key=lambda entry: -entry[2])[:_CHAIN_SEQUENCES]:
        order = np.arange(count)
        lost = range(max(0, count - _CHAIN_TARGETS), count + 1)
        yield [_keeping(example, branch, order < count - n) for n in lost]
        yield [_keeping(example, branch, order >= n) for n in lost]


def halved_windows(window: list[Example]) -> Iterator[list[Example]]:
    """For each branch, the window without the second half of that branch's targets."""
    for branch in range(min(len(example.sequences) for example in window)):
        counts = [len(example.sequences[branch].targets) for example in window]
        yield [_keeping(e, branch, np.arange(n) < (n + 1) // 2) for e, n in zip(window, counts, strict=True)]


def reweighted(example: Example) -> Example:
    sequences = (attrs.evolve(s, weights=s.weights * (1.5 + np.arange(len(s)) % 3)) for s in example.sequences)
    return attrs.evolve(example, sequences=tuple(sequences))


def _keeping(example: Example, branch: int, kept: NDArray[np.bool_]) -> Example:
    """The example with only the `kept` targets of one sequence. Fields with a value for each target follow."""
    sequences = list(example.sequences)
    weights = sequences[branch].weights.copy()
    weights[sequences[branch].targets[~kept]] = 0
    masks = [kept if index == branch else np.ones(len(s.targets), bool) for index, s in enumerate(sequences)]
    sequences[branch] = attrs.evolve(sequences[branch], weights=weights)
    return attrs.evolve(example, sequences=tuple(sequences), fields=_thinned(example.fields, masks))


def _thinned(value: Any, masks: list[NDArray[np.bool_]]) -> Any:
    """Drop the lost targets' entries from a field, which runs over all targets or has a part for each sequence."""
    if isinstance(value, Mapping):
        return {key: _thinned(part, masks) for key, part in value.items()}
    listed = isinstance(value, list | tuple)
    kept = np.concatenate(masks)
    if not (listed or (isinstance(value, Tensor | np.ndarray) and value.ndim)):
        return value
    if len(value) == len(kept):
        return list(itertools.compress(value, kept)) if listed else value[kept]
    if listed and len(value) == len(masks):
        return [_thinned(part, [mask]) for part, mask in zip(value, masks, strict=True)]
    return value


def noisy(params: Params, scale: float, seed: int = 0, relative: bool = False) -> Params:
    """Add Gaussian noise to the params. With `relative`, `scale` is a share of each tensor's own size."""

    def moved(name: str, param: Tensor) -> Tensor:
        noise = torch.randn(param.shape, generator=rng.Key(seed).fold(name).generator()).to(param)
        return param.detach() + scale * noise * (param.square().mean().sqrt() if relative else 1)

    return {name: moved(name, param) for name, param in params.items()}


class PaddingRows(TorchFunctionMode):
    """Notes the embeddings that have a `padding_idx`. torch gives that row no gradient, though the value may use it."""

    def __init__(self) -> None:
        super().__init__()
        self._rows: set[tuple[tuple[int, ...], int]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding and kwargs["padding_idx"] is not None:
            self._rows.add((tuple(args[1].shape), kwargs["padding_idx"]))
        return func(*args, **kwargs or {})

    def zeroed(self, direction: Params) -> Params:
        """The direction with zeros in those rows. Tables are known by their shape, since the model may use a copy."""
        result = {name: tensor.clone() for name, tensor in direction.items()}
        for tensor, (shape, row) in itertools.product(result.values(), self._rows):
            if tensor.shape == shape:
                tensor[row] = 0
            if tensor.shape == shape[::-1]:  # LoRA stores an embedding's factor transposed
                tensor[:, row] = 0
        return result


def differing_slopes(
    value: Callable[[Params, float], float], grads: Params, restricted: Callable[[Params], Params]
) -> tuple[float, float] | None:
    """A slope by the gradient and by finite differences, along a direction in which they differ.

    Along the gradient a wrong size shows. A random direction shows a part that is missing altogether. Each
    direction is first `restricted` to the elements that should have a gradient.
    """
    grads = restricted(grads)
    norm = _dot(grads, grads) ** 0.5
    zeros = {name: torch.zeros_like(grad) for name, grad in grads.items()}
    drawn = [restricted(noisy(zeros, 1.0, seed)) for seed in (1, 2)]
    centre = value(zeros, 0)
    # Over so short a step the value is a line, but for its rounding.
    rounding = 2e-6 * abs(centre) + 2 * max(abs(value(d, 2e-5) + value(d, -2e-5) - 2 * centre) for d in drawn)
    along = [{name: grad / norm for name, grad in grads.items()}] if norm else []
    for direction in (*along, *drawn):
        slope = _dot(grads, direction)
        estimates = ((step, (value(direction, step) - value(direction, -step)) / (2 * step)) for step in _STEP_SIZES)
        if (estimate := _contradiction(estimates, slope, norm, rounding)) is not None:
            # A policy's ratio to itself, exp(logprobs - logprobs.detach()), is a gradient with a constant value.
            is_surrogate = bool(along) and direction is along[0] and abs(estimate) < 0.1 * slope
            return None if is_surrogate else (slope, estimate)
    return None


def _contradiction(estimates: Iterable[tuple[float, ...]], slope: float, norm: float, rounding: float) -> float | None:
    """The estimate that contradicts `slope`, if none confirms it.

    A long step meets curvature and kinks, and a short one rounding. So it takes two that agree with each other.
    """
    verdict = None
    for (_, longer), (step, estimate) in itertools.pairwise(estimates):
        error = abs(estimate - slope)
        allowed = _SLOPE_TOLERANCE * max(norm, abs(slope), abs(estimate))
        if error <= allowed:
            return None
        if error > allowed + rounding / step and abs(estimate - longer) < 0.1 * error:
            verdict = estimate
    return verdict


def _dot(first: Params, second: Params) -> float:
    return sum(float((first[name].double() * second[name].double()).sum()) for name in first)
