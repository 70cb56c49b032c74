"""Calling a user's function on one microbatch: its arguments, its randomness, and the checks on what it returns."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fstep.core import rng
from fstep.core.state import Params
from fstep.core.sums import Context, Loss, Sum
from fstep.errors import SplitWarning

_RESERVED = ("loss", "step", "lr", "grad_norm", "skipped")


def with_context(function: Callable[..., Any]) -> Callable[[Any, Any, Context], Any]:
    """It is given the context if it has a third positional parameter that is required or is called `context`."""
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if any(p.default is p.empty or p.name == "context" for p in positional[2:3]):
        return function
    return lambda params, batch, context: function(params, batch)


def call(function: Callable[..., Any], params: Params, batch: object, context: Context, index: int) -> Any:
    """Run `function` on microbatch `index`. Whatever it draws from torch's global generators is repeatable."""
    with rng.seeded((context.key or rng.Key(0)).fold("microbatch", index)):
        before = [generator.get_state() for generator in rng.global_generators()]
        with watching_modules(True):
            result = with_context(function)(dict(params), batch, context)
        after = [generator.get_state() for generator in rng.global_generators()]
    if index and not all(map(torch.equal, before, after)):
        warnings.warn(
            "The loss function draws from torch's global generator. The run still resumes exactly, but the draws "
            "depend on the split into microbatches. Use context.key, with fstep.dropout or fstep.functional.",
            SplitWarning,
            stacklevel=2,
        )
    return result


@contextmanager
def watching_modules(on: bool) -> Iterator[None]:
    """Registering the hook would give it a new id each time, and `torch.compile` would compile again for each."""
    hooks, hook = nn.modules.module._global_forward_pre_hooks, {-1: _warn_of_batch_statistics}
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
    """What a loss function returned, checked, with a lone `Sum` as the term "loss"."""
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
    return loss


def as_stats(result: object) -> dict[str, Sum]:
    """What `measure` returned, with a bare count as a `Sum` of nothing."""
    if not isinstance(result, Mapping):
        raise TypeError(f"measure returned a {type(result).__name__}. Return a dict of counts and Sums, by name.")
    return {name: value if isinstance(value, Sum) else Sum(0.0, value) for name, value in result.items()}
