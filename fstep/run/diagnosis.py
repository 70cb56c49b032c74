"""What each example of an update adds to its loss and to its gradient. On a mesh, every rank makes the same calls."""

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
from fstep.objectives.interface import Objective, updates_of
from fstep.run.config.sections import RunConfig
from fstep.run.console import note


class Contribution(NamedTuple):
    """One example's part of an update."""

    terms: dict[str, Sum]
    """Its own totals and counts."""
    gradient: float
    """Its gradient's projection on the update's, as a share of that. It is NaN unless both are finite."""


@attrs.frozen(eq=False)
class PendingUpdate:
    """An update whose gradient has been found, and is yet to be applied to `state`."""

    model: Model
    objective: Objective
    state: TrainState
    index: int
    examples: Sequence[Example]
    gradient: Gradient

    def at_fault(self) -> Iterator[int]:
        """The index of each example whose own loss or gradient is not finite. Halving finds it in a few passes."""
        step, pending = accumulate(self.objective), [range(len(self.examples))] * _is_non_finite(self.gradient)
        while pending:
            span = pending.pop()
            if len(span) == len(self.examples) or _is_non_finite(self._gradient(step, span)):
                if len(span) == 1:
                    yield span[0]
                else:
                    pending += [span[len(span) // 2 :], span[: len(span) // 2]]

    def parts(self) -> Iterator[Contribution]:
        """Each example is run alone, with the statistics and the counts of the whole update, so the parts add up."""
        whole, counts = self._context(), {name: float(term.count) for name, term in self.gradient.sums.terms.items()}

        def own_part(params: Params, batch: Forest, context: Context) -> Loss:
            terms = as_loss(self.objective(params, batch, attrs.evolve(context, stats=whole.stats))).terms
            total = sum(Sum(term.total, counts[name]).mean for name, term in terms.items())
            return Loss({"loss": Sum(total, 1)}, {f"term/{name}": term for name, term in terms.items()})

        step, norm = accumulate(own_part), self.gradient.norm
        for at in range(len(self.examples)):
            own = self._gradient(step, range(at, at + 1))
            terms = {name: own.sums.metrics[f"term/{name}"] for name in counts}
            yield Contribution(terms, self._dot(own) / norm**2 if 0 < norm < math.inf else math.nan)
            del own

    def _gradient(self, step: Step[Forest], span: range) -> Gradient:
        return step.gradient_of_update(
            self.state, self.model.microbatches(self.examples[at] for at in span), self.index
        )

    def _context(self) -> Context:
        """What the loss function was given."""
        seen: list[Context] = []

        def look(params: Params, batch: Forest, context: Context) -> Sum:
            seen.append(context)
            return Sum(0.0, 0.0)

        step = accumulate(look, measure=self.objective.measure)
        step.gradient_of_update(self.state, self.model.microbatches(self.examples), self.index)
        return seen[0]

    def _dot(self, other: Gradient) -> float:
        ours = self.gradient
        products = [self.model.ranks.whole((grad * other.grads[name]).sum()) for name, grad in ours.grads.items()]
        return float(torch.stack(products).double().sum()) / ours.divisor / other.divisor


def _is_non_finite(gradient: Gradient) -> bool:
    return (gradient.skipped or "").startswith("non-finite")


# Before the first step, a user's own objective is tried on a few examples, together and one at a time.


_EXAMPLES = 4
_TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 1e-2, "fp8": 0.2}


def warn(config: RunConfig, model: Model, objective: Objective, state: TrainState, examples: Iterable[Example]) -> None:
    """It takes no gradient and changes nothing. Every rank must call it, and all run the same microbatches."""
    if state.step or not isinstance(config.objective, CustomConfig):
        return
    window = list(itertools.islice(examples, min(_EXAMPLES, config.train.batch_size)))
    try:
        found = _compare(model, objective, state, window)
    except Exception as error:  # a real fault shows in the first step, and a lack of memory here is none
        note("note", f"the objective could not be checked for a dependence on the split: {error!r:.200}")
        return
    if found:
        warnings.warn(
            f"{config.objective.kind}: {found} The result will change with execution.microbatch_tokens and with the "
            "number of ranks. docs/own-objective.md shows how to write a loss that compares examples.",
            SplitWarning,
            stacklevel=1,
        )


def _compare(model: Model, objective: Objective, state: TrainState, window: list[Example]) -> str | None:
    params, context = _with_noisy_heads(model, state.params), Context(state.key, extra=state.extra)
    update = list(next(iter(updates_of(objective, params, window, state.key)), ()))[:_EXAMPLES]
    if len(update) < 2:
        return None

    def sums(groups: list[list[Example]]) -> Loss:
        batches = [model.batch(group) for group in groups]
        checked = Checked(objective, objective.measure, batches, ALONE)
        share = Share.of(batches, ALONE)
        measured = reducer.first_pass(checked.measure, params, share, context)
        return reducer.reduce(reducer.forward(checked.loss, params, share, measured), {}, ALONE)[0]

    # Rounding alone can flip a metric such as an accuracy.
    whole, parts = (attrs.evolve(sums(groups), metrics={}) for groups in ([update], [[e] for e in update]))
    return dependence(whole, parts, [1] * len(update), _TOLERANCES[model.execution.precision])


def _with_noisy_heads(model: Model, params: Params) -> Params:
    """A head of zeros gives every example the same output, which would hide the fault."""
    own = model.own_params(params).items()
    noise = {name: torch.randn(p.shape, generator=Key(0).fold(name).generator()).to(p) for name, p in own}
    return {**params, **{name: params[name] + 0.02 * noise[name] for name in noise}}
