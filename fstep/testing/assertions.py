"""Assertions on a loss function. A failure names the term and the likely cause."""

import functools
import itertools
import math
import re
import tempfile
import traceback
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypedDict, Unpack

import attrs
import torch
from torch import Tensor, nn

from fstep.core import checks, rng
from fstep.core.fingerprint import fingerprint
from fstep.core.precision import in_fp32
from fstep.core.state import Params, copy_tree, tensors_in
from fstep.core.step import accumulate
from fstep.core.sums import Loss
from fstep.data.example import Example
from fstep.errors import InputError
from fstep.storage import checkpoint
from fstep.testing import variations
from fstep.testing.case import SPLIT_TOLERANCE, AnyLossFn, Case, Collate, close

_LATER = 3  # steps
_OTHER_PARAMS = 12  # how many are tried before a mask is blamed
_WRONG_MASK = "The {} takes its count from the wrong mask: {}. Count exactly the things that are added up."


class CheckKeywords(TypedDict, total=False):
    measure: AnyLossFn | None
    extra: Any
    detached: Sequence[str]
    step: int


def check(
    loss_fn: AnyLossFn,
    params: Params,
    examples: Sequence[Any],
    collate: Collate,
    *,
    skip: Collection[str] = (),
    **options: Unpack[CheckKeywords],
) -> None:
    """Every assertion of the kit, the most basic first. A failure names the term and the likely cause.

    Args:
        loss_fn: The loss function, as for `accumulate`.
        params: Its params. They are moved a little first, since zero adapters, for one, would hide faults. An
            objective's own params are added.
        examples: Three or more, of different sizes.
        collate: It makes a microbatch of a list of examples. For a language model: `model.batch`.
        skip: The names of the assertions to leave out, such as "assert_empty_safe".
        **options: `measure`, and the state's `extra`, if the function needs them. `detached` names the terms that
            stop a gradient on purpose. `step` is the step to check at, which is 0 by default.

    Example:
        >>> def loss_fn(params, x):
        ...     return fstep.Sum((params["w"] * x).square().sum(), len(x))
        >>> fstep.testing.check(loss_fn, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
    """
    assertions = (
        assert_prepares,
        *_OF_ONE_STEP,
        assert_empty_safe,
        assert_evaluates,
        assert_later_step,
        assert_resumes,
    )
    names = [assertion.__name__ for assertion in assertions]
    skipped = {"assert_" + name.removeprefix("assert_") for name in ([skip] if isinstance(skip, str) else skip)}
    if unknown := skipped - set(names):
        raise InputError(f"skip: there is no check {min(unknown)!r}. Choose from {', '.join(names)}.")
    for name, assertion in zip(names, assertions, strict=True):
        if name in skipped:
            continue
        try:
            if assertion is assert_later_step:  # what is skipped at one step is skipped at the other
                repeated = [each for each in _OF_ONE_STEP if each.__name__ not in skipped]
                _at_later_step(repeated, loss_fn, params, examples, collate, options)
            else:
                assertion(loss_fn, params, examples, collate, **options)
        except AssertionError as error:
            error.add_note(f"If that is intended, pass skip=[{name!r}].")
            raise


@in_fp32()
def assert_prepares(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """An objective's `prepare` leaves the params alone, and gives the same updates for the same arguments.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum((params["w"] * x).sum(), len(x))
        >>> calls = itertools.count()
        >>> faulty.prepare = lambda params, window, key: [[x + next(calls) for x in window]]
        >>> fstep.testing.assert_prepares(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: prepare gives other updates...
    """
    case = Case(loss_fn, params, examples, collate, **options)
    before = copy_tree(_tensors(case.params))
    first = fingerprint(case.updates(case.state.key))
    if not _same(_tensors(case.params), before):
        raise AssertionError("prepare changed the params. Look for an in-place operation, such as += or mul_.")
    if fingerprint(case.updates(case.state.key)) != first:
        raise AssertionError(
            "prepare gives other updates when it is called again with the same arguments, so a resume would differ. "
            "It keeps state between calls, edits its examples, or has a generator of its own. Derive all from its key."
        )


@in_fp32()
def assert_pure(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """The loss function changes neither its arguments nor a global random generator.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum((params["w"] * x.mul_(2)).sum(), len(x))
        >>> fstep.testing.assert_pure(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: The loss function changed its batch...
    """
    case = Case(loss_fn, params, examples, collate, **options)
    batch = collate(case.window)
    arguments: dict[str, Any] = {f"params[{name!r}]": param for name, param in case.params.items()}
    arguments |= {"its batch": batch, "extra": case.state.extra}
    before = {name: copy_tree(_tensors(tree)) for name, tree in arguments.items()}
    with rng.seeded(case.state.key):
        case.call(case.params, batch, case.context())
        libraries = rng.drawn_from(case.state.key)
    for name, tree in arguments.items():
        if not _same(_tensors(tree), before[name]):
            raise AssertionError(
                f"The loss function changed {name}. Look for an in-place operation, such as += or mul_."
            )
    if libraries:
        terms = ", ".join(case.unrepeatable()) or "The loss function"
        raise AssertionError(f"{terms} draws from {libraries[0]}'s global RNG. Derive randomness from context.key.")


@in_fp32()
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
    if names := Case(loss_fn, params, examples, collate, **options).unrepeatable():
        raise AssertionError(
            f"The {names[0]} differs between two calls with the same arguments. It uses a global RNG, or keeps "
            "state between calls. Use context.key and the state's extra."
        )


@in_fp32()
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
    case = Case(loss_fn, params, examples, collate, **options)
    try:
        with warnings.catch_warnings(action="error", category=checks.StrayWarning):
            grads = case.gradient([len(case.window)]).grads
    except checks.StrayWarning as warning:
        raise AssertionError(str(warning)) from None
    for name in case.objective_params:
        if not grads[name].any():
            raise AssertionError(
                f"params[{name!r}] gets no gradient. Read it from prediction.params. If you do, give "
                "the examples the fields that its term needs."
            )


@in_fp32()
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
    case = Case(loss_fn, params, examples, collate, **options)
    size = len(case.window)
    whole = case.gradient([size])
    if not whole.norm or not math.isfinite(whole.norm):
        raise AssertionError(f"The gradient's norm on these examples is {whole.norm}, so they show nothing.")
    for sizes in case.splits():
        parts = case.gradient(sizes)
        if problem := checks.dependence(whole.sums, parts.sums, sizes, SPLIT_TOLERANCE):
            raise AssertionError(problem)
        if not close(parts.grads, whole.grads):
            terms = [term for term in whole.sums.terms if not case.split_agrees(term, sizes)]
            raise AssertionError(
                f"The gradient of the term {', '.join(map(repr, terms or whole.sums.terms))} depends on the split "
                f"{sizes}, though its value does not. A statistic of the microbatch belongs in measure. "
                "If your own module computes in 16 bits, this may be rounding: check it in fp32."
            )


@in_fp32()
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
    case = Case(loss_fn, params, examples, collate, **options)
    context = case.context()

    def terms(window: list[Any], params: Params = case.params) -> variations.Terms:
        return checks.named(Loss(case.call(params, collate(window), context).terms))

    def try_terms(window: list[Any], params: Params = case.params) -> variations.Terms:
        try:
            return terms(window, params)
        except Exception:  # it keeps something for each target where the kit cannot find it
            return {}

    alone = [terms([example]) for example in case.window]
    whole = terms(case.window)
    names = [name for name in whole if len({sums[name][1] for sums in alone} - {0}) > 1]
    names = [name for name in names if whole[name][0]]  # a total of 0, as under a warm-up's weight, shows no mask

    def always(is_odd: Callable[..., bool], name: str, part: list[Any]) -> bool:
        """Whether it is odd at any params. What a hinge or a clip leaves out depends on them, and a mask does not."""
        moved = (variations.noisy(case.params, 3.0, seed, relative=True) for seed in range(_OTHER_PARAMS))
        return all(is_odd(name, part, each) for each in itertools.chain([case.params], moved))

    def adds_nothing(name: str, part: list[Any], params: Params) -> bool:
        total, count = try_terms(part, params).get(name, (0, 0))
        return bool(count and not total)

    def one_moves(name: str, part: list[Any], params: Params) -> bool:
        after, before = (try_terms(window, params).get(name) for window in (part, case.window))
        return bool(after and before and before[0] and variations.one_moves(after, before))

    if not names or not all(isinstance(example, Example) for example in case.window):
        for name in names:
            if any(always(adds_nothing, name, [example]) for example in case.window):
                raise AssertionError(_WRONG_MASK.format(name, "an example counts and adds nothing"))
        return

    halved = list(variations.halved_windows(case.window))
    reweighted = try_terms([variations.reweighted(example) for example in case.window])
    for name in names:
        if any(always(one_moves, name, window) for window in halved):
            raise AssertionError(_WRONG_MASK.format(name, "the count does not follow what is in the total"))
        if name in reweighted and variations.one_moves(reweighted[name], whole[name]):
            raise AssertionError(
                f"The {name} has the targets' weights in only one of its total and its count. Use them in both: "
                "Sum((losses * weights).sum(), weights.sum())."
            )
    for chain in variations.target_chains(case.window):
        suspects = variations.odd_steps([try_terms([example]) for example in chain], names)
        # As above, only what is odd at any params counts.
        for seed in (1, 2, 3):
            if suspects:
                moved = variations.noisy(case.params, 1.0, seed, relative=True)
                again = variations.odd_steps([try_terms([example], moved) for example in chain], suspects)
                suspects = {name: steps for name, steps in suspects.items() if again.get(name) == steps}
        for name in suspects:
            raise AssertionError(_WRONG_MASK.format(name, "some targets are in only one of the total and the count"))


@in_fp32()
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
    case = Case(loss_fn, params, examples, collate, **options)
    params = case.params
    context = case.context()  # the first pass's statistics are held fixed
    batch = collate(case.window)
    # DoRA takes the norms of its factors' product as constants, so the gradient of those factors is not the value's.
    dora = any("lora_magnitude_vector" in name for name in params)
    zeros = {name: torch.zeros_like(p) for name, p in params.items() if not (dora and re.search(r"lora_[AB]\.", name))}

    with variations.PaddingRows() as padding:
        terms = case.call(params, batch, context).terms

    def value(term: str, direction: Params, step: float) -> float:
        moved = {**params, **{name: params[name] + step * direction[name] for name in direction}}
        return float(case.call(moved, batch, context).terms[term].total)

    for term in [term for term in terms if term not in case.detached]:
        grads = zeros | {name: grad for name, grad in case.gradient_of_total(term).items() if name in zeros}
        if slopes := variations.differing_slopes(functools.partial(value, term), grads, padding.zeroed):
            raise AssertionError(
                f"The gradient of the term {term!r} is not that of its value: along one direction it is "
                f"{slopes[0]:.4g}, and finite differences give {slopes[1]:.4g}. Look for .detach(), .item() or "
                f"no_grad. If you stop a gradient on purpose, pass detached=[{term!r}]."
            )


@in_fp32()
def assert_empty_safe(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """An empty microbatch adds nothing: 0 to each total, each count and the gradient.

    It passes if `collate` or a module, such as BERT, refuses an empty batch. fstep never makes one itself.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x):
        ...     return fstep.Sum(params["w"] * x.max(), len(x))
        >>> fstep.testing.assert_empty_safe(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: An empty microbatch raises...
    """
    case = Case(loss_fn, params, examples, collate, **options)
    context = case.context()
    try:
        empty = collate([])
    except Exception:
        return
    try:
        loss = case.call(case.params, empty, context)
        sums = checks.named(loss)
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in frames):
            return
        raise AssertionError(f"An empty microbatch raises {error!r}. Look for max, stack or [0] on no rows.") from error
    for name, (total, count) in sums.items():
        if total or count:
            raise AssertionError(
                f"The {name} is {total} / {count} on an empty microbatch, not 0 / 0. Does it take a mean?"
            )
    for term in loss.terms:
        if not case.split_agrees(term, [0, len(case.window), 0]):
            raise AssertionError(f"An empty microbatch changes the gradient of the term {term!r}. Does it divide by 0?")


@in_fp32()
def assert_evaluates(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """Evaluation, which has no key and no gradient, runs and gives the same loss in any split.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x, context):
        ...     noise = torch.rand((), generator=context.key.generator())
        ...     return fstep.Sum((params["w"] * x + noise).sum(), len(x))
        >>> fstep.testing.assert_evaluates(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: Evaluation raises...
    """
    case = Case(loss_fn, params, examples, collate, **options)
    step = accumulate(loss_fn, measure=case.measure)
    try:
        window = [example for update in case.updates(None) for example in update]
        if not window:  # as for GRPO, whose evaluation only reports the rewards
            return
        whole = step.evaluate(case.state, [collate(window)])
        parts = step.evaluate(case.state, [collate([example]) for example in window])
    except Exception as error:
        raise AssertionError(
            f"Evaluation raises {error!r}. There context.key and prepare's key are None, and nothing has a gradient. "
            "To fold a key that may be None, write context.key and context.key.fold(name)."
        ) from error
    for name, value in whole.items():
        if name.partition("/")[0] == "loss" and _differ(value, parts[name]):
            raise AssertionError(
                f"In evaluation, {name!r} depends on the split: {value} whole, and {parts[name]} one example at a "
                "time. Where context.key is None, draw nothing at random, and still return totals and counts."
            )


@in_fp32()
def assert_later_step(
    loss_fn: AnyLossFn, params: Params, examples: Sequence[Any], collate: Collate, **options: Unpack[CheckKeywords]
) -> None:
    """A function that depends on `context.step`, as a term with a warm-up does, also passes three steps later.

    `loss_fn`, `params`, `examples`, `collate` and `options` are as for `check`.

    Example:
        >>> def faulty(params, x, context):
        ...     return fstep.Sum((params["w"] * x).sum() + context.step * x.mean(), len(x))
        >>> fstep.testing.assert_later_step(faulty, {"w": torch.ones(())}, [1.0, 2.0, 4.0], torch.tensor)
        Traceback (most recent call last):
        AssertionError: At step 3: The term 'loss' depends on the split...
    """
    _at_later_step(_OF_ONE_STEP, loss_fn, params, examples, collate, options)


def _at_later_step(
    assertions: Sequence[Callable[..., None]],
    loss_fn: AnyLossFn,
    params: Params,
    examples: Sequence[Any],
    collate: Collate,
    options: CheckKeywords,
) -> None:
    case = Case(loss_fn, params, examples, collate, **options)
    step = case.state.step + _LATER
    if not case.differs_at(step):
        return
    try:
        for assertion in assertions:
            assertion(loss_fn, params, examples, collate, **{**options, "step": step})
    except AssertionError as error:
        raise AssertionError(f"At step {step}: {error}") from error


@in_fp32()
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
    case = Case(loss_fn, params, examples, collate, **options)
    batches = case.batches(case.splits()[1])

    def train(folder: str | None) -> tuple[list[dict[str, Any]], list[Tensor]]:
        state = case.state
        history = []
        for _ in range(3):
            state, metrics = accumulate(loss_fn, measure=case.measure)(state, batches)
            history.append(metrics)
            if folder:
                checkpoint.save(state, folder)
                state = checkpoint.load(folder, extra_type=type(state.extra) if attrs.has(type(state.extra)) else None)
        return history, list(state.params.values())

    unbroken, unbroken_params = train(None)
    with tempfile.TemporaryDirectory() as folder:
        resumed, resumed_params = train(folder)
    differing = [key for a, b in zip(unbroken, resumed, strict=True) for key in a if a[key] != b.get(key)]
    if differing or not _same(unbroken_params, resumed_params):
        raise AssertionError(
            f"After a resume, these differ: {', '.join(dict.fromkeys(differing)) or 'the params'}. The loss function "
            "keeps state that is not in the TrainState. Keep it in extra."
        )


_OF_ONE_STEP = (
    assert_pure,
    assert_deterministic,
    assert_in_params,
    assert_split_invariant,
    assert_counts_match,
    assert_gradients_match,
)


def _differ(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first is not second
    return not math.isclose(first, second, rel_tol=SPLIT_TOLERANCE, abs_tol=0.1 * SPLIT_TOLERANCE)


def _tensors(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors_in(tree)]


def _same(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(
        a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
        for a, b in zip(first, second, strict=True)
    )
