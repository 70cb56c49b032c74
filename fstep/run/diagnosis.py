"""Running examples one at a time: to see what each adds to an update, and whether a loss depends on the split.

On a mesh, every rank makes the same calls.
"""

import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch

from fstep.core import reducer
from fstep.core.checks import Checked, as_loss, dependence
from fstep.core.ranks import ALONE, Share
from fstep.core.reducer import Gradient
from fstep.core.rng import Key
from fstep.core.state import Params, TrainState
from fstep.core.step import Step, accumulate
from fstep.core.sums import Context, Loss, Sum
from fstep.data.batch import Forest
from fstep.data.example import Example
from fstep.errors import SplitWarning
from fstep.models.model import Model
from fstep.objectives.config import CustomConfig
from fstep.objectives.interface import Objective, PrepareContext, updates_of, with_extra_of
from fstep.run.config.sections import SPLIT_TOLERANCES, RunConfig
from fstep.run.console import note

_TRIAL_EXAMPLES = 4


class Contribution(NamedTuple):
    """One example's part of an update."""

    terms: dict[str, Sum]
    """Its own totals and counts."""
    gradient: float
    """Its gradient's projection on the update's, as a share of that. It is NaN unless both are finite."""


@attrs.frozen(eq=False)
class PendingUpdate:
    """An update whose gradient has been computed, and is yet to be applied to `state`."""

    model: Model
    objective: Objective
    state: TrainState
    index: int
    examples: Sequence[Example]
    gradient: Gradient

    def at_fault(self) -> Iterator[int]:
        """Yield the index of each example whose own loss or gradient is not finite. Halving takes a few passes."""
        if not _is_non_finite(self.gradient):
            return
        step = accumulate(self.objective)
        pending = [range(len(self.examples))]
        while pending:
            span = pending.pop()
            if len(span) == len(self.examples) or _is_non_finite(self._gradient(step, span)):
                if len(span) == 1:
                    yield span[0]
                else:
                    pending += [span[len(span) // 2 :], span[: len(span) // 2]]

    def parts(self) -> Iterator[Contribution]:
        """Run each example alone, with the statistics and the counts of the whole update, so that the parts add up."""
        stats = self._context().stats
        counts = {name: float(term.count) for name, term in self.gradient.sums.terms.items()}

        def part_of_loss(params: Params, batch: Forest, context: Context) -> Loss:
            terms = as_loss(self.objective(params, batch, attrs.evolve(context, stats=stats))).terms
            total = sum(Sum(term.total, counts[name]).mean for name, term in terms.items())
            return Loss({"loss": Sum(total, 1)}, {f"term/{name}": term for name, term in terms.items()})

        step = accumulate(part_of_loss)
        norm = self.gradient.norm
        for index in range(len(self.examples)):
            part = self._gradient(step, [index])
            terms = {name: part.sums.metrics[f"term/{name}"] for name in counts}
            yield Contribution(terms, self._dot(part) / norm**2 if 0 < norm < math.inf else math.nan)
            del part  # before the next is computed

    def _gradient(self, step: Step[Forest], indices: Iterable[int]) -> Gradient:
        microbatches = self.model.microbatches(self.examples[index] for index in indices)
        return step.gradient_of_update(self.state, microbatches, self.index)

    def _context(self) -> Context:
        """Make the update's first pass again, for the context that the loss function was given."""
        seen: list[Context] = []

        def look(params: Params, batch: Forest, context: Context) -> Sum:
            seen.append(context)
            return Sum(0.0, 0.0)

        step = accumulate(look, measure=self.objective.measure)
        step.gradient_of_update(self.state, self.model.microbatches(self.examples), self.index)
        return seen[0]

    def _dot(self, part: Gradient) -> float:
        whole = self.gradient
        products = [self.model.ranks.whole((grad * part.grads[name]).sum()) for name, grad in whole.grads.items()]
        return float(torch.stack(products).double().sum()) / whole.divisor / part.divisor


def _is_non_finite(gradient: Gradient) -> bool:
    return (gradient.skipped or "").startswith("non-finite")


def warn_of_split_dependence(
    config: RunConfig, model: Model, objective: Objective, state: TrainState, examples: Iterable[Example]
) -> None:
    """Before the first step, warn if the user's own objective depends on the split. It changes nothing."""
    if state.step or not isinstance(config.objective, CustomConfig):
        return
    window = list(itertools.islice(examples, min(_TRIAL_EXAMPLES, config.train.batch_size)))
    try:
        difference = _compare_splits(model, objective, state, window)
    except Exception as error:  # a real fault shows in the first step, and a lack of memory here is none
        note("note", f"the objective could not be checked for a dependence on the split: {error!r:.200}")
        return
    if difference:
        warnings.warn(
            f"{config.objective.kind}: {difference} The result will change with execution.microbatch_tokens and with "
            "the number of ranks. docs/own-objective.md shows how to write a loss that compares examples.",
            SplitWarning,
            stacklevel=1,
        )


def _compare_splits(model: Model, objective: Objective, state: TrainState, window: list[Example]) -> str | None:
    """Compute the loss of a few examples together and one at a time, with no gradient, and say how they differ."""
    params = _with_noisy_heads(model, state.params)
    again = PrepareContext(draw=lambda count: list(itertools.islice(itertools.cycle(window), count)))
    updates = updates_of(objective, params, window, state.key, again)
    context = Context(state.key, extra=with_extra_of(updates, state).extra)
    update = list(next(iter(updates), ()))[:_TRIAL_EXAMPLES]
    if len(update) < 2:
        return None

    def sums(groups: list[list[Example]]) -> Loss:
        batches = [model.batch(group) for group in groups]
        checked = Checked(objective, objective.measure, batches, ALONE)
        share = Share.of(batches, ALONE)
        measured = reducer.first_pass(checked.measure, params, share, context)
        loss = reducer.reduce(reducer.forward(checked.loss, params, share, measured), {}, ALONE)[0]
        return attrs.evolve(loss, metrics={})  # rounding alone can flip a metric such as an accuracy

    together = sums([update])
    apart = sums([[example] for example in update])
    return dependence(together, apart, [1] * len(update), SPLIT_TOLERANCES[model.execution.precision])


def _with_noisy_heads(model: Model, params: Params) -> Params:
    """Add noise to the objective's heads. One of zeros gives every example the same output, which hides the fault."""
    noisy = dict(params)
    for name, param in model.own_params(params).items():
        noise = torch.randn(param.shape, generator=Key(0).fold(name).generator()).to(param)
        noisy[name] = params[name] + 0.02 * noise
    return noisy
