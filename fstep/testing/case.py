"""A loss function under test, with a window to try it on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep import optim
from fstep.core import loss_call, reducer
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

    @property
    def step(self) -> Step[Any]:
        return accumulate(self.loss_fn, measure=self.measure)

    def batches(self, sizes: Sequence[int]) -> list[Any]:
        rest = iter(self.window)
        return [self.collate([next(rest) for _ in range(size)]) for size in sizes]

    def context(self) -> Context:
        context = Context(self.state.key, extra=self.state.extra)
        return reducer.Turns([self.collate(self.window)], ALONE).measured(self.measure, self.state.params, context)

    @torch.no_grad()
    def call(self, params: Params, batch: Any, context: Context) -> Loss:
        """The function itself, without the reducer's care for the global generators."""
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
) -> Case:
    """The params are moved a little: zero adapters, or a policy that equals its reference, would hide faults."""
    if len(examples) < 3:
        raise ValueError("Give at least 3 examples, of different sizes, so that there are uneven splits to try.")
    noise = {n: torch.randn(p.shape, generator=Key(0).fold(n).generator()).to(p) for n, p in params.items()}
    state = init({name: p.detach() + 0.02 * noise[name] for name, p in params.items()}, optim.AdamW(1e-3), extra=extra)
    prepare = getattr(loss_fn, "prepare", None)
    window = next(iter(prepare(state.params, examples, state.key))) if prepare else examples
    return Case(loss_fn, measure or getattr(loss_fn, "measure", None), state, list(window), collate)


def named(loss: Loss) -> dict[str, tuple[float, float]]:
    """Each total and count, under the words that a failure uses for it."""
    groups = (("term", loss.terms), ("metric", loss.metrics))
    return {f"{role} {n!r}": (float(s.total), float(s.count)) for role, group in groups for n, s in group.items()}


def tensors(tree: Any) -> Iterator[Tensor]:
    """Every tensor in a batch."""
    if isinstance(tree, Tensor):
        yield tree
    elif attrs.has(type(tree)):
        yield from tensors(attrs.astuple(tree, recurse=False))
    elif isinstance(tree, Mapping | list | tuple):
        for value in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tensors(value)
