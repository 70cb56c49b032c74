"""What a loss function is given and what it returns, and how its sums add up over microbatches and ranks.

A loss function never divides: the reducer does, once.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from attrs import field, frozen
from torch import Tensor
from torch.utils import _pytree as pytree

from fstep.core.autograd import transformed
from fstep.core.read_only import ReadOnlyDict
from fstep.core.rng import Key
from fstep.errors import InputError

Value = Tensor | float
SEVERAL_TERMS = 'To add terms, each over its own count, return fstep.Loss({"first": a, "second": 0.1 * b}).'


@frozen(eq=False)
class Sum:
    """A total, and the count of the things in it. Take both from the same mask.

    `weight * Sum(total, count)` weighs the total. `+` pools the sums of two microbatches, counts and all, so a loss
    function may return its result only as a metric: for two terms, give a `Loss` of both. `Sum` and `Loss` are pytrees,
    so a function that returns one can go through `torch.func.vmap`.

    Args:
        total: A scalar tensor or a number. It is never divided.
        count: How many things the total adds up, or the sum of their weights.

    Example:
        >>> (fstep.Sum(6.0, 2) + fstep.Sum(2.0, 2)).mean
        2.0
    """

    # Each is a tensor or a number. With `Any` for the number, a type checker allows a tensor's methods.
    total: Tensor | Any
    count: Tensor | Any

    def __add__(self, other: "Sum") -> "Sum":
        if not isinstance(other, Sum):
            raise InputError(f"A {type(other).__name__} has no count, so it cannot be added to a Sum. {SEVERAL_TERMS}")
        return Pooled(self.total + other.total, self.count + other.count)

    def __radd__(self, other: Any) -> "Sum":
        return self if isinstance(other, int | float) and other == 0 else self + other  # `sum` starts from 0

    def __sub__(self, other: object) -> NoReturn:
        raise InputError(f"Sums cannot be subtracted. Give the term a negative weight. {SEVERAL_TERMS}")

    __rsub__ = __sub__

    def __mul__(self, weight: Tensor | float) -> "Sum":
        return type(self)(self.total * weight, self.count)

    __rmul__ = __mul__

    @property
    def mean(self) -> Tensor | Any:
        """The total over the count, and 0 where nothing was counted. For `context.stats`, which are already reduced."""
        return self.total / (self.count + (self.count == 0))


class Pooled(Sum):
    """What `+` makes of two sums. Its mean is not the sum of their means, so it may not be a term of a loss."""

    __slots__ = ()


@frozen(eq=False)
class Loss:
    """Several terms, each divided by its own count and then added. Every microbatch must return the same names.

    Args:
        terms: The `Sum`s that make up the loss, by name.
        metrics: More `Sum`s, which are reported and carry no gradient.

    Example:
        >>> def loss_fn(params, x):
        ...     fit = fstep.Sum((x - params["w"]).square().sum(), len(x))
        ...     return fstep.Loss({"fit": fit}, metrics={"x": fstep.Sum(x.sum(), len(x))})
        >>> state = fstep.init({"w": torch.tensor(0.0)}, fstep.optim.SGD(lr=0.1))
        >>> fstep.accumulate(loss_fn).evaluate(state, [torch.tensor([1.0, 3.0])])
        {'loss': 5.0, 'x': 2.0}
    """

    terms: Mapping[str, Sum]
    metrics: Mapping[str, Sum] = field(factory=dict)


def _read_only(stats: Mapping[str, Sum]) -> Mapping[str, Sum]:
    return ReadOnlyDict(stats)


@frozen(eq=False)
class Context:
    """The optional third argument of a loss function. It is the same for every microbatch of an update.

    Args:
        key: The update's randomness. It is None in evaluation, which turns dropout off.
        stats: What `measure` returned, added over the whole update.
        extra: The state's `extra`.
        step: The steps already taken.

    Example:
        >>> def loss_fn(params, x, context):
        ...     return fstep.Sum((params["w"] * x).sum() * context.extra["scale"], len(x))
        >>> loss_fn({"w": 1.0}, torch.ones(2), fstep.Context(extra={"scale": 3})).mean
        tensor(3.)
    """

    key: Key | None = None
    stats: Mapping[str, Sum] = field(factory=dict, converter=_read_only)
    extra: Any = None
    step: int = 0


def _pytree_leaves(part: Sum) -> tuple[list[Any], None]:
    leaves = [part.total, part.count]
    if transformed():  # torch.func's transforms return only tensors, and a count is often a plain number
        leaves = [torch.as_tensor(x) if isinstance(x, int | float) else x for x in leaves]
    return leaves, None


pytree.register_pytree_node(Sum, _pytree_leaves, lambda leaves, _: Sum(*leaves))
pytree.register_pytree_node(Pooled, _pytree_leaves, lambda leaves, _: Pooled(*leaves))
pytree.register_pytree_node(Loss, lambda x: ([dict(x.terms), dict(x.metrics)], None), lambda parts, _: Loss(*parts))


def has_gradient(term: Sum) -> bool:
    return isinstance(term.total, Tensor) and term.total.requires_grad


def detached_loss(loss: Loss, is_counted: bool) -> Loss:
    return Loss(detached(loss.terms, is_counted), detached(loss.metrics, is_counted))


def detached(sums: Mapping[str, Sum], is_counted: bool) -> dict[str, Sum]:
    """Detach the sums, in float64, which holds counts exactly. Those of a microbatch that does not count become 0."""

    def in_float64(value: Value) -> Value:
        if isinstance(value, Tensor):
            return value.detach().double() if is_counted else torch.zeros_like(value, dtype=torch.float64)
        return float(value) if is_counted else 0.0

    return {name: Sum(in_float64(part.total), in_float64(part.count)) for name, part in sums.items()}


def add(losses: Iterable[Loss]) -> Loss:
    """Add up the losses, each as it comes."""
    losses = iter(losses)
    total = next(losses, Loss({}))
    for loss in losses:
        total = Loss(add_named([total.terms, loss.terms]), add_named([total.metrics, loss.metrics]))
    return total


def add_named(parts: Iterable[Mapping[str, Sum]]) -> dict[str, Sum]:
    """Add up sums by name. Each part is added as it comes, since a statistic may be a large tensor."""
    parts = iter(parts)
    total = dict(next(parts, {}))
    for part in parts:
        if part.keys() != total.keys():
            raise ValueError(
                f"One microbatch returned {sorted(total)} and another {sorted(part)}. Return the same names every "
                "time, with Sum(0, 0) where there is nothing to count."
            )
        total = {name: total[name] + part[name] for name in total}
    return total


def means(sums: Loss) -> dict[str, Any]:
    """The metrics of reduced sums. What is undefined or not finite is None, never 0."""
    counted = [term.mean for term in sums.terms.values() if term.count]
    named = {"loss": Sum(sum(counted), bool(counted))}
    if len(sums.terms) > 1:
        named |= {f"loss/{name}": term for name, term in sums.terms.items()}
    named |= sums.metrics
    return {name: part.mean if part.count and math.isfinite(part.mean) else None for name, part in named.items()}


def flatten(sums: Loss) -> list[Value]:
    """List the totals and counts in the order of their names, which is the same on every rank."""
    parts = [group[name] for group in (sums.terms, sums.metrics) for name in sorted(group)]
    return [value for part in parts for value in (part.total, part.count)]


def unflatten(like: Loss, values: Iterator[Any]) -> Loss:
    """The inverse of `flatten`. The names keep the order that they have in `like`."""
    groups = []
    for group in (like.terms, like.metrics):
        by_name = {name: Sum(next(values), next(values)) for name in sorted(group)}
        groups.append({name: by_name[name] for name in group})
    return Loss(*groups)


def to_host(values: Sequence[Value]) -> Iterator[float]:
    """Read the values as floats, in one transfer from the device."""
    remote = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    fetched = iter(torch.stack(remote).tolist() if remote else [])
    return (next(fetched) if isinstance(value, Tensor) and not value.is_cpu else float(value) for value in values)
