"""The checks that catch a loss function, or a program on several ranks, that would train wrongly in silence.

They stand beside the reducer: `Checked` wraps the user's functions before the reducer gets them, and judges its result.
"""

import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fstep import waiting
from fstep.core import rng
from fstep.core.autograd import leaves_under
from fstep.core.fingerprint import fingerprint
from fstep.core.module_dropout import MaskLog
from fstep.core.ordered import whole_leaf
from fstep.core.ranks import Microbatch, Ranks
from fstep.core.reducer import MeasureCall, Tally
from fstep.core.state import Params, tensors_in
from fstep.core.sums import SEVERAL_TERMS, Context, Loss, Pooled, Sum, Value, has_gradient
from fstep.errors import InputError, SplitWarning

Function = Callable[..., Any]
_RESERVED = ("loss", "step", "lr", "grad_norm", "skipped")


class StrayWarning(UserWarning):
    """A tensor outside params gets a gradient. It has a class of its own so that the test kit can make it an error."""


class Checked:
    """A user's loss function and `measure` on one window, in the form that the reducer calls."""

    def __init__(
        self, loss_fn: Function, measure: Function | None, window: Sequence[object], ranks: Ranks, step: int = 0
    ) -> None:
        self._loss_fn = loss_fn
        self._window = window
        self._ranks = ranks
        self._is_thorough = step < 8 or step % 32 == 0  # walking a large graph takes milliseconds
        self._strays = _Strays()
        self._masks = MaskLog()
        self._has_gradient: dict[str, bool] = {}
        self.measure: MeasureCall | None = measure and (lambda *arguments: as_stats(call(measure, *arguments)))

    def loss(self, params: Params, microbatch: Microbatch, context: Context) -> Loss:
        """Call the loss function, and check what it returns."""
        logs_masks = self._is_thorough and microbatch.is_counted and torch.is_grad_enabled()
        with self._masks.opened(microbatch.index) if logs_masks else nullcontext():
            loss = as_loss(call(self._loss_fn, params, microbatch, context))
        if torch.is_grad_enabled():
            _check_depends_on_params(loss)
            if self._is_thorough:
                self._strays.look(loss, params, microbatch.batch)
            for name, term in loss.terms.items():
                self._has_gradient[name] = self._has_gradient.get(name, False) or has_gradient(term)
        return loss

    def tallies(self) -> dict[str, Value]:
        """The numbers that `judge` needs to have added over the ranks."""
        trained = {f"has_gradient/{name}": float(seen) for name, seen in self._has_gradient.items()}
        return {"window": _fingerprint(self._window, self._ranks), **trained}

    def judge(self, total: Loss, tallies: Mapping[str, Tally]) -> None:
        """Raise or warn, given the sums of the whole window."""
        self._strays.warn()
        self._masks.warn()
        _check_same_window(tallies["window"], self._ranks)
        for name, term in total.terms.items():
            if count := tallies.get(f"count/{name}"):
                _check_count(name, float(term.count), count.local)
        for name in self._has_gradient:
            term = total.terms[name]
            if term.total and term.count and not tallies[f"has_gradient/{name}"].total:
                warnings.warn(
                    f"The term {name!r} has no gradient, so it is logged and trains nothing. Compute it from params "
                    "without detaching it, or move it to the metrics.",
                    stacklevel=2,
                )


def with_context(function: Function, position: int = 2) -> Function:
    """Give `function` a last argument, the context, if it has none at this `position`.

    It has one if the positional parameter there is required or is called `context`.
    """
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if any(p.default is p.empty or p.name == "context" for p in positional[position : position + 1]):
        return function
    return lambda *arguments: function(*arguments[:position])


def call(function: Function, params: Params, microbatch: Microbatch, context: Context) -> Any:
    """Run a user's function on one microbatch. Whatever it draws from the global generators is repeatable."""
    key = (context.key or rng.Key(0)).fold("microbatch", microbatch.index)
    is_alone = not waiting.is_aside()  # or a draw may be that of a reward, in a rollout that runs ahead
    with rng.seeded(key):
        with watching_modules(True):
            result = with_context(function)(dict(params), microbatch.batch, context)
        libraries = rng.drawn_from(key) if microbatch.index and is_alone else []
    if libraries:
        warnings.warn(
            f"The loss function draws from {libraries[0]}'s global generator. The run still resumes exactly, but the "
            "draws depend on the split into microbatches. Use context.key, with fstep.dropout or fstep.functional.",
            SplitWarning,
            stacklevel=2,
        )
    return result


@contextmanager
def watching_modules(on: bool) -> Iterator[None]:
    """Within this block, turn the warning about BatchNorm on or off."""
    # Registering the hook would give it a new id each time, and `torch.compile` would compile again for each.
    hooks = nn.modules.module._global_forward_pre_hooks
    hook = {-1: _warn_of_batch_statistics}
    before = hooks.pop(-1, None)
    hooks.update(hook if on else {})
    try:
        yield
    finally:
        hooks.pop(-1, None)
        hooks.update(hook if before else {})


def _warn_of_batch_statistics(module: nn.Module, _: object) -> None:
    if isinstance(module, nn.modules.batchnorm._BatchNorm) and (module.training or module.running_mean is None):
        warnings.warn(
            f"{type(module).__name__} takes its statistics from each microbatch, so the result depends on the split. "
            "Put it in eval mode with running statistics, or use GroupNorm or LayerNorm.",
            SplitWarning,
            stacklevel=2,
        )


def as_loss(result: object) -> Loss:
    """Check what a loss function returned. A lone `Sum` becomes the term "loss"."""
    loss = Loss({"loss": result}) if isinstance(result, Sum) else result
    if not isinstance(loss, Loss):
        raise TypeError(
            f"The loss function returned a {type(result).__name__}. Return Sum(total, count), without dividing, "
            "or a Loss of several."
        )
    if not loss.terms:
        raise ValueError("The loss function returned a Loss with no terms.")
    if taken := [name for name in loss.metrics if name in _RESERVED or name.startswith("loss/")]:
        raise ValueError(f"The step itself reports {taken[0]!r}. Give your metric another name.")
    for name, part in (*loss.terms.items(), *loss.metrics.items()):
        if not isinstance(part, Sum):
            raise TypeError(f"{name!r} is a {type(part).__name__}. Terms and metrics are each a Sum(total, count).")
        if any(isinstance(value, Tensor) and value.ndim for value in (part.total, part.count)):
            raise ValueError(f"The total and the count of {name!r} must be scalars. Add them up with .sum().")
    if pooled := [name for name, term in loss.terms.items() if isinstance(term, Pooled)]:
        raise InputError(
            f"{pooled[0]!r} is made by adding Sums. That adds their counts too, and so shrinks each one's share. "
            f"{SEVERAL_TERMS} To pool them into one mean on purpose, return "
            "Sum(a.total + b.total, a.count + b.count)."
        )
    return loss


def as_stats(result: object) -> dict[str, Sum]:
    """Check what `measure` returned. A bare count becomes a `Sum` of nothing."""
    if not isinstance(result, Mapping):
        raise TypeError(f"measure returned a {type(result).__name__}. Return a dict of counts and Sums, by name.")
    return {name: value if isinstance(value, Sum) else Sum(0.0, value) for name, value in result.items()}


def _check_depends_on_params(loss: Loss) -> None:
    terms = loss.terms.values()
    if not any(map(has_gradient, terms)) and any(term.count and term.total for term in terms):
        raise ValueError(
            "The loss does not depend on params. Compute it from the params argument, not from a module's own "
            "weights (see fstep.functional), and do not detach it or call .item() on it."
        )


def _check_count(name: str, counted: float, expected: float) -> None:
    if not math.isclose(expected, counted, rel_tol=1e-6):
        raise ValueError(
            f"The term {name!r} counted {counted:g}, but the first pass over the window counted "
            f"{expected:g}. measure and the loss function must take their counts from the same mask."
        )


class _Strays:
    """The tensors outside params that get a gradient.

    One that the loss function made itself, such as the input of a gradient penalty, dies with its graph and is no
    mistake. So they are only watched, and judged when the graphs are gone.
    """

    def __init__(self) -> None:
        self._watched: list[weakref.ref[Tensor]] = []
        self._parameters: list[Tensor] = []  # these are meant to train wherever they were made, so they are kept alive

    def look(self, loss: Loss, params: Params, batch: object) -> None:
        known = {id(leaf) for leaf in leaves_under(params.values())}
        known |= {id(whole_leaf(param)) for param in params.values()}
        totals = (term.total for term in loss.terms.values() if isinstance(term.total, Tensor))
        if strays := [leaf for leaf in leaves_under(totals) if id(leaf) not in known]:
            inputs = {id(tensor) for _, tensor in tensors_in(batch)}
            self._watched += [weakref.ref(leaf) for leaf in strays if id(leaf) not in inputs]
            self._parameters += [leaf for leaf in strays if isinstance(leaf, nn.Parameter)]

    def warn(self) -> None:
        alive = {id(leaf): list(leaf.shape) for watched in self._watched if (leaf := watched()) is not None}
        if shapes := list(alive.values()):
            more = f" (and {len(shapes) - 1} more)" if len(shapes) > 1 else ""
            warnings.warn(
                f"A tensor of shape {shapes[0]}{more} gets a gradient but is not in params, so it does not train and "
                "is not saved. Add it to the params of fstep.init, or of fstep.objectives.objective(..., params=), "
                "and read it from there. If it is meant to stay fixed, detach it.",
                StrayWarning,
                stacklevel=2,
            )


def _fingerprint(batches: Sequence[object], ranks: Ranks) -> Tensor:
    listed = isinstance(batches, list | tuple)
    if ranks.size == 1 or (listed and any(batch is None for batch in batches)):
        return torch.zeros((), dtype=torch.float64)
    # A sequence of another kind may read each microbatch only when it is asked for.
    return fingerprint(batches if listed or hasattr(batches, "to_fingerprint") else len(batches))


def _check_same_window(fingerprints: Tally, ranks: Ranks) -> None:
    if fingerprints.total != fingerprints.local * ranks.size:
        raise InputError(
            "The ranks passed different microbatches to one step. Each rank runs only its share of the list, so the "
            "others' rows would never be seen. Pass the same whole window on every rank, with no DistributedSampler, "
            "the same seed, and the same weights and fields in each example. To load only a rank's own, put rank r's "
            "at r, r + size, ... and None between."
        )


def named(loss: Loss) -> dict[str, tuple[float, float]]:
    """Each total and count, under the words that a message uses for it."""
    groups = (("term", loss.terms), ("metric", loss.metrics))
    return {f"{role} {n!r}": (float(s.total), float(s.count)) for role, group in groups for n, s in group.items()}


def dependence(whole: Loss, parts: Loss, sizes: Sequence[int], tolerance: float) -> str | None:
    """What differs between one microbatch and several of these `sizes`, with the likely cause."""
    for name, (total, count) in named(parts).items():
        wanted_total, wanted_count = named(whole)[name]
        if not math.isclose(count, wanted_count, rel_tol=tolerance):
            cause = "Its count is not a sum over examples: is this a mean of means, with a count of 1?"
        elif _differ(total, wanted_total, tolerance * max(abs(wanted_total), 0.1 * count)):
            cause = (
                "Its total is no sum over examples. Either it is divided already (a mean of means), or it uses other "
                "examples or a statistic of the microbatch, which belong in measure, or unkeyed randomness."
            )
        else:
            continue
        return (
            f"The {name} depends on the split: {wanted_total:.6g} / {wanted_count:.6g} whole, "
            f"{total:.6g} / {count:.6g} as {list(sizes)}. {cause}"
        )
    return None


def _differ(actual: float, expected: float, tolerance: float) -> bool:
    return math.isfinite(actual) != math.isfinite(expected) or abs(actual - expected) > tolerance
