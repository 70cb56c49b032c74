"""A loss function under test, with a window to try it on."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep import optim
from fstep.core import loss_call, reducer
from fstep.core.buffers import BufferLedger
from fstep.core.ranks import ALONE
from fstep.core.rng import Key
from fstep.core.state import Params, TrainState, init
from fstep.core.step import Step, accumulate
from fstep.core.sums import Context, Loss, Sum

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
            return reducer.Turns([self.collate(self.window)], ALONE).measured(self.measure, self.state.params, context)

    @torch.no_grad()
    def call(self, params: Params, batch: Any, context: Context) -> Loss:
        """The function itself, without the reducer's care for the global generators."""
        with BufferLedger(self.state.extra).opened():
            return loss_call.as_loss(loss_call.with_context(self.loss_fn)(dict(params), batch, context))

    def only(self, name: str) -> "Case":
        """This case, with the gradient of one term alone."""

        def loss_fn(params: Params, batch: Any, context: Context) -> Sum:
            return loss_call.as_loss(loss_call.with_context(self.loss_fn)(params, batch, context)).terms[name]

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
