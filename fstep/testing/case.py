"""A loss function under test, and the ways in which the assertions run it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep import optim
from fstep.core import checks, reducer, rng
from fstep.core.module import BufferLedger
from fstep.core.ranks import ALONE, Microbatch, Share
from fstep.core.state import Params, copy_tree, init
from fstep.core.step import accumulate
from fstep.core.sums import Context, Loss, Sum
from fstep.errors import InputError
from fstep.objectives.interface import PrepareContext
from fstep.testing import variations

AnyLossFn = Callable[..., Any]
Collate = Callable[[list[Any]], Any]
SPLIT_TOLERANCE = 1e-4


class Case:
    """A loss function, with a state and a window to try it on."""

    def __init__(
        self,
        loss_fn: AnyLossFn,
        params: Params,
        examples: Sequence[Any],
        collate: Collate,
        measure: AnyLossFn | None = None,
        extra: Any = None,
        detached: Sequence[str] = (),
        step: int = 0,
    ) -> None:
        if len(examples) < 3:
            raise InputError("Give at least 3 examples, of different sizes, so that there are uneven splits to try.")
        self.loss_fn = loss_fn
        self.measure = measure or getattr(loss_fn, "measure", None)
        self.collate = collate
        self.detached = (*detached, *getattr(loss_fn, "detached", ()))
        self._examples = examples
        objective_params = getattr(loss_fn, "params", None)
        self.objective_params = objective_params if isinstance(objective_params, dict) else {}
        # The params are moved a little: zero adapters, or a policy that equals its reference, would hide faults.
        moved = variations.noisy({**self.objective_params, **params}, 0.02)
        self.state = attrs.evolve(init(moved, optim.AdamW(1e-3), extra=extra), step=step)
        self.params = self.state.params
        self._before = {"extra": self.state.extra, "step": step}

    def updates(self, key: rng.Key | None) -> list[list[Any]]:
        """What `prepare` makes of the examples. It is seeded, as in a run."""
        return self._prepared(key)[0]

    def _prepared(self, key: rng.Key | None) -> tuple[list[list[Any]], Any]:
        """The updates, and the `extra` that comes with them."""
        further = itertools.cycle(self._examples)
        context = PrepareContext(**self._before, draw=lambda count: list(itertools.islice(further, count)))
        prepare = checks.with_context(getattr(self.loss_fn, "prepare", lambda params, window, key: [window]), 3)
        with rng.seeded(key or rng.Key(0), exclusive=False):
            prepared = prepare(self.params, list(self._examples), key, context)
            return [list(update) for update in prepared], getattr(prepared, "extra", None)

    @functools.cached_property
    def window(self) -> list[Any]:
        """The examples of the largest update. From then on, the state has any `extra` that `prepare` returned."""
        updates, extra = self._prepared(self.state.key)
        if not (window := max(updates, key=len, default=[])):
            raise InputError("prepare makes no update of these examples, so they show nothing. Give other ones.")
        if extra is not None:
            self.state = self.state.with_extra(extra(self.state.extra) if callable(extra) else extra)
        return window

    def splits(self) -> list[list[int]]:
        """The sizes of the microbatches in three uneven splits of the window."""
        size = len(self.window)
        splits = [1] * size, [1, size - 1], [size // 2, size - size // 2 - 1, 1]
        return [[part for part in sizes if part] for sizes in splits]

    def batches(self, sizes: Sequence[int]) -> list[Any]:
        rest = iter(self.window)
        return [self.collate([next(rest) for _ in range(size)]) for size in sizes]

    def context(self) -> Context:
        window = [self.collate(self.window)]
        context = Context(self.state.key, extra=self.state.extra, step=self.state.step)
        with BufferLedger(self.state.extra).opened():
            measure = checks.Checked(self.loss_fn, self.measure, window, ALONE).measure
            return reducer.first_pass(measure, self.params, Share.of(window, ALONE), context)

    @torch.no_grad()
    def call(self, params: Params, batch: Any, context: Context) -> Loss:
        """Call the function itself, without the reducer's care for the global generators."""
        with BufferLedger(self.state.extra).opened():
            return checks.as_loss(checks.with_context(self.loss_fn)(dict(params), batch, context))

    def unrepeatable(self) -> list[str]:
        """The terms and metrics that differ between two calls under different global seeds."""
        context = self.context()
        results = []
        for seed in range(2):
            with rng.seeded(rng.Key(seed)):
                results.append(checks.named(self.call(copy_tree(self.params), self.collate(self.window), context)))
        return [name for name in results[0] if repr(results[0][name]) != repr(results[1].get(name))]

    def gradient(self, sizes: Sequence[int], loss_fn: AnyLossFn | None = None) -> reducer.Gradient:
        batches = self.batches(sizes)
        return accumulate(loss_fn or self.loss_fn, measure=self.measure).gradient(self.state, batches)

    def differs_at(self, step: int) -> bool:
        """Whether the sums or the gradient change when `context.step` alone does."""

        def at_step(function: AnyLossFn) -> AnyLossFn:
            call = checks.with_context(function)
            return lambda params, batch, context: call(params, batch, attrs.evolve(context, step=step))

        sizes = self.splits()[1]
        now = self.gradient(sizes)
        later_step = accumulate(at_step(self.loss_fn), measure=self.measure and at_step(self.measure))
        later = later_step.gradient(self.state, self.batches(sizes))
        return checks.named(now.sums) != checks.named(later.sums) or now.norm != later.norm

    def split_agrees(self, term: str, sizes: Sequence[int]) -> bool:
        """Whether one term has the same gradient in microbatches of these `sizes` as in one."""

        def loss_fn(params: Params, batch: Any, context: Context) -> Sum:
            return checks.as_loss(checks.with_context(self.loss_fn)(params, batch, context)).terms[term]

        return close(self.gradient(sizes, loss_fn).grads, self.gradient([len(self.window)], loss_fn).grads)

    def gradient_of_total(self, term: str) -> Params:
        leaves = {name: param.detach().requires_grad_() for name, param in self.params.items()}
        with BufferLedger(self.state.extra).opened():
            loss = checks.call(self.loss_fn, leaves, Microbatch(0, self.collate(self.window), True), self.context())
        total = checks.as_loss(loss).terms[term].total
        if isinstance(total, Tensor) and total.requires_grad:
            total.backward()
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


def close(grads: Params, wanted: Params) -> bool:
    flat, target = (torch.cat([grad.flatten() for grad in side.values()]) for side in (grads, wanted))
    return bool((flat - target).norm() <= SPLIT_TOLERANCE * target.norm())
