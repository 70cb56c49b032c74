"""Assertions on a loss function. A failure names the term and the likely cause."""

import math
import random
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import attrs
import numpy as np
import torch

from fstep.core import rng
from fstep.core.checks import StrayWarning, dependence, named
from fstep.core.state import Params, copy_tree, tensors_in
from fstep.storage import checkpoint
from fstep.testing import case as counts
from fstep.testing import case as differences
from fstep.testing.case import Case, Collate, make_case, own_params

AnyLossFn = Callable[..., Any]
_TOLERANCE = 1e-4


class CheckKeywords(TypedDict, total=False):
    measure: AnyLossFn | None
    extra: Any
    detached: Sequence[str]


def check(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """Every assertion of the kit, the most basic first. A failure names the term and the likely cause.

    Args:
        loss_fn: The loss function, as for `accumulate`.
        params: Its params. They are moved a little first, since zero adapters, for one, would hide faults. An
            objective's own params are added.
        examples: Three or more, of different sizes.
        collate: It makes a microbatch of a list of examples, even an empty one. For a language model: `model.batch`.
        **options: `measure`, and the state's `extra`, if the function needs them. `detached` names the terms that
            stop a gradient on purpose.

    Example:
        >>> def loss_fn(params, x):
        ...     return fstep.Sum((params["w"] * x).square().sum(), len(x))
        >>> fstep.testing.check(loss_fn, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
    """
    for assertion in (
        assert_pure,
        assert_deterministic,
        assert_in_params,
        assert_split_invariant,
        assert_counts_match,
        assert_gradients_match,
        assert_empty_safe,
        assert_resumes,
    ):
        assertion(loss_fn, params, examples, collate, **options)


def assert_pure(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """It changes neither its arguments nor a global random generator.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum((params["w"] * x.mul_(2)).sum(), len(x))
        >>> fstep.testing.assert_pure(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: The loss function changed its batch...
    """
    case = make_case(loss_fn, params, examples, collate, **options)
    given, batch = case.state.params, collate(case.window)
    arguments = {f"params[{name!r}]": p for name, p in given.items()} | {"its batch": batch, "extra": case.state.extra}
    before, generators = {name: copy_tree(_tensors(tree)) for name, tree in arguments.items()}, _generators()
    case.call(given, batch, case.context())
    for name, tree in arguments.items():
        if not _same(_tensors(tree), before[name]):
            raise AssertionError(
                f"The loss function changed {name}. Look for an in-place operation, such as += or mul_."
            )
    for library, state in _generators().items():
        if state != generators[library]:
            terms = ", ".join(_unsteady(case)) or "The loss function"
            raise AssertionError(f"{terms} draws from {library}'s global RNG. Derive randomness from context.key.")


def assert_deterministic(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """The same arguments give the same bits.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum((params["w"] * torch.rand(len(x))).sum(), len(x))
        >>> fstep.testing.assert_deterministic(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: The term 'loss' differs between two calls...
    """
    if unsteady := _unsteady(make_case(loss_fn, params, examples, collate, **options)):
        raise AssertionError(
            f"The {unsteady[0]} differs between two calls with the same arguments. It uses a global RNG, or keeps "
            "state between calls. Use context.key and the state's extra."
        )


def assert_in_params(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """Every tensor that gets a gradient is in params, and each of an objective's own params gets one.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x, scale=torch.ones((), requires_grad=True)):
        ...     return fstep.Sum((scale * params["w"] * x).sum(), len(x))
        >>> fstep.testing.assert_in_params(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: A tensor of shape [] gets a gradient but is not in params...
    """
    case = make_case(loss_fn, params, examples, collate, **options)
    try:
        with warnings.catch_warnings(action="error", category=StrayWarning):
            grads = case.step.gradient(case.state, case.batches([len(case.window)])).grads
    except StrayWarning as warning:
        raise AssertionError(str(warning)) from None
    for name in own_params(loss_fn):
        if not grads[name].any():
            raise AssertionError(f"params[{name!r}] gets no gradient. Read it from prediction.params.")


def assert_split_invariant(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """Totals, counts and the raw gradient are the same in any split into microbatches, to 1e-4 relative.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum((params["w"] * x).mean(), 1)
        >>> fstep.testing.assert_split_invariant(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: The term 'loss' depends on the split...
    """
    case = make_case(loss_fn, params, examples, collate, **options)
    size = len(case.window)
    whole = case.step.gradient(case.state, case.batches([size]))
    if not whole.norm or not math.isfinite(whole.norm):
        raise AssertionError(f"The gradient's norm on these examples is {whole.norm}, so they show nothing.")
    for sizes in ([1] * size, [1, size - 1], [size // 2, size - size // 2 - 1, 1]):
        parts = case.step.gradient(case.state, case.batches(sizes))
        if found := dependence(whole.sums, parts.sums, sizes, _TOLERANCE):
            raise AssertionError(found)
        if not _agree(parts.grads, whole.grads):
            terms = [term for term in whole.sums.terms if not _split_agrees(case.only(term), sizes)]
            raise AssertionError(
                f"The gradient of the term {', '.join(map(repr, terms or whole.sums.terms))} depends on the split "
                f"{sizes}, though its value does not. A statistic of the microbatch belongs in measure. "
                "If the model computes in 16 bits or in FP8, this may be rounding: check it in fp32."
            )


def assert_counts_match(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """Each term's count comes from the same mask and the same weights as its total.

    A count that is equal for all examples is taken as one of examples, and passes. For `fstep.data.Example`s, targets
    are removed and reweighted to see what follows them.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum((params["w"] * x[x > 1]).sum(), x.sum())
        >>> fstep.testing.assert_counts_match(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: The term 'loss' takes its count from the wrong mask...
    """
    if found := counts.mismatch(make_case(loss_fn, params, examples, collate, **options)):
        raise AssertionError(found)


def assert_gradients_match(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """Each term's gradient is that of its value, by finite differences, to about 2%.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum((params["w"] * params["w"].detach() * x).sum(), len(x))
        >>> fstep.testing.assert_gradients_match(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: The gradient of the term 'loss' is not that of its value...
    """
    if found := differences.differences_mismatch(make_case(loss_fn, params, examples, collate, **options)):
        raise AssertionError(found)


def assert_empty_safe(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """An empty microbatch adds nothing: 0 to each total, each count and the gradient.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum(params["w"] * x.max(), len(x))
        >>> fstep.testing.assert_empty_safe(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: An empty microbatch raises...
    """
    case = make_case(loss_fn, params, examples, collate, **options)
    try:
        sums = named(case.call(case.state.params, collate([]), case.context()))
    except Exception as error:
        raise AssertionError(f"An empty microbatch raises {error!r}. Look for max, stack or [0] on no rows.") from error
    for name, (total, count) in sums.items():
        if total or count:
            raise AssertionError(
                f"The {name} is {total} / {count} on an empty microbatch, not 0 / 0. Does it take a mean?"
            )
    for name in case.call(case.state.params, collate([]), case.context()).terms:
        if not _split_agrees(case.only(name), [0, len(case.window), 0]):
            raise AssertionError(f"An empty microbatch changes the gradient of the term {name!r}. Does it divide by 0?")


def assert_resumes(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """Steps with a save and a load between them end on the same bits as steps without.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x, calls=itertools.count(1)):
        ...     return fstep.Sum((params["w"] * x).sum() * next(calls), len(x))
        >>> fstep.testing.assert_resumes(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: After a resume, these differ...
    """
    case = make_case(loss_fn, params, examples, collate, **options)
    batches, ends = case.batches([1, len(case.window) - 1]), []
    with tempfile.TemporaryDirectory() as folder:
        for resuming in (False, True):
            state, history = case.state, []
            for _ in range(3):
                state, metrics = case.step(state, batches)
                history.append(metrics)
                if resuming:
                    checkpoint.save(state, folder)
                    state = checkpoint.load(
                        folder, extra_type=type(state.extra) if attrs.has(type(state.extra)) else None
                    )
            ends.append((history, list(state.params.values())))
    differing = [key for a, b in zip(ends[0][0], ends[1][0], strict=True) for key in a if a[key] != b.get(key)]
    if differing or not _same(ends[0][1], ends[1][1]):
        raise AssertionError(
            f"After a resume, these differ: {', '.join(dict.fromkeys(differing)) or 'the params'}. The loss function "
            "keeps state that is not in the TrainState. Keep it in extra."
        )


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in tensors_in(tree)]


def _generators() -> dict[str, object]:
    return {
        "torch": [generator.get_state().tolist() for generator in rng.global_generators()],
        "Python": random.getstate(),
        "numpy": repr([np.asarray(part).tolist() for part in np.random.get_state()]),
    }


def _unsteady(case: Case) -> list[str]:
    context, results = case.context(), []
    for seed in range(2):
        with rng.seeded(rng.Key(seed)):
            results.append(named(case.call(copy_tree(case.state.params), case.collate(case.window), context)))
    return [name for name in results[0] if repr(results[0][name]) != repr(results[1].get(name))]


def _split_agrees(case: Case, sizes: list[int]) -> bool:
    return _agree(*(case.step.gradient(case.state, case.batches(s)).grads for s in (sizes, [len(case.window)])))


def _agree(found: Params, wanted: Params) -> bool:
    flat, target = (torch.cat([grad.flatten() for grad in grads.values()]) for grads in (found, wanted))
    return bool((flat - target).norm() <= _TOLERANCE * target.norm())


def _same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return all(
        a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
        for a, b in zip(first, second, strict=True)
    )
