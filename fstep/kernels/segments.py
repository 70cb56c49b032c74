"""A recurrence on a forest. The forest is cut where it branches, and each segment starts from its parent's state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fstep.data.batch.forest import Forest, to_device

Stepped = tuple[Tensor, Tensor | None]
Recurrence = Callable[[Sequence[Tensor], Tensor | None, bool], Stepped]
"""From inputs of [rows, steps, ...] and each row's state (None at the start) to the outputs and the final states.

It may leave the final states out where its last argument is False.
"""

_SLACK = 8  # the steps of padding that cost less than another call does


class Batch(NamedTuple):
    """Segments of like length with equally many ancestors, which run side by side."""

    segments: list[int]
    parents: list[int]
    """Empty for roots."""
    steps: int


class Segments(NamedTuple):
    batches: list[Batch]
    """Parents come before their children."""
    nodes: Tensor
    """The [rows, steps] of every batch, flat. A short row repeats its last node."""
    padding: Tensor
    """Where `nodes` only fills a row."""
    places: Tensor
    """Where each node lies in `nodes`."""
    ends: list[int]
    """The segment that each sequence ends with."""


def plan(forest: Forest) -> Segments:
    return _plan(forest.parents(), forest.on_host.lasts().numpy(), forest.tokens.device)


def within(forest: Forest, start: int, stop: int) -> tuple[Segments, list[int], list[int]]:
    """For the nodes from `start` to `stop`: the plan, the earlier nodes whose states it is given, and its own nodes
    whose states later ones need, which are its `ends`."""
    own, later = np.split(forest.parents()[start:], [stop - start])
    taken, handed = np.unique(own[(own >= 0) & (own < start)]), np.unique(later[(later >= start) & (later < stop)])
    parents = np.where(own >= start, own - start, np.where(own < 0, -1, -2 - np.searchsorted(taken, own)))
    return _plan(parents, handed - start, forest.tokens.device), taken.tolist(), handed.tolist()


def _plan(parents: NDArray[np.int64], lasts: NDArray[np.int64], device: torch.device) -> Segments:
    """A parent of -1 is none. One of -2 is the first given state, and so on down, as a node and as a segment."""
    jumps = (parents != np.arange(len(parents)) - 1) | (parents < 0)
    cuts = np.unique(np.concatenate([np.flatnonzero(jumps), parents[jumps].clip(-1) + 1, lasts + 1, [len(parents)]]))
    starts, lengths = cuts[:-1], np.diff(cuts).tolist()
    above, ends = (
        np.where(nodes < 0, nodes, np.searchsorted(starts, nodes, "right") - 1).tolist()
        for nodes in (parents[starts], lasts)
    )
    levels: list[int] = []
    for parent in above:
        levels.append(int(parent < -1) if parent < 0 else levels[parent] + 1)

    batches: list[Batch] = []
    for segment in sorted(range(len(starts)), key=lambda segment: (levels[segment], -lengths[segment])):
        last = batches[-1] if batches else None
        if not last or levels[last.segments[0]] != levels[segment] or lengths[segment] < 0.8 * last.steps - _SLACK:
            batches.append(Batch([], [], lengths[segment]))
        batches[-1].segments.append(segment)
        batches[-1].parents.extend([above[segment]] * (levels[segment] > 0))

    rows = [(segment, np.arange(batch.steps)) for batch in batches for segment in batch.segments]
    nodes = np.concatenate([starts[segment] + steps.clip(max=lengths[segment] - 1) for segment, steps in rows])
    padding = np.concatenate([steps >= lengths[segment] for segment, steps in rows])
    indices = nodes, np.flatnonzero(padding), np.unique(nodes, return_index=True)[1]
    on_device = [to_device(torch.from_numpy(index), device) for index in indices]
    return Segments(batches, on_device[0], on_device[1], on_device[2], ends)


def scan(
    segments: Segments,
    recurrence: Recurrence,
    inputs: Sequence[Tensor],
    gates: Sequence[Tensor],
    ends: bool,
    given: Sequence[Tensor] = (),
) -> tuple[Tensor, list[Tensor]]:
    """The output at each node, and with `ends` the state at the end of each sequence.

    `inputs` and `gates` have a row for each node, and reach `recurrence` in that order. A step whose gates are all 0
    must leave the state as it is.
    """
    columns = [x.index_select(0, segments.nodes) for x in inputs]
    columns += [x.index_select(0, segments.nodes).index_fill(0, segments.padding, 0) for x in gates]
    sizes = [len(batch.segments) * batch.steps for batch in segments.batches]
    outputs, states = [], {-2 - number: state for number, state in enumerate(given)}
    needed = {*(parent for batch in segments.batches for parent in batch.parents), *(segments.ends if ends else ())}
    for batch, *parts in zip(segments.batches, *(x.split(sizes) for x in columns), strict=True):
        before = torch.stack([states[parent] for parent in batch.parents]) if batch.parents else None
        final = not needed.isdisjoint(batch.segments)
        output, after = recurrence([x.unflatten(0, (-1, batch.steps)) for x in parts], before, final)
        outputs.append(output.flatten(0, 1))
        if final and after is not None:
            states |= zip(batch.segments, after.unbind(), strict=True)
    return torch.cat(outputs).index_select(0, segments.places), [states[end] for end in segments.ends if ends]
