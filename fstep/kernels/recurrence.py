"""The mixers of hybrid models on a forest: recurrences, such as the gated delta rule, and short convolutions.

For a recurrence the forest is cut where it branches, and each segment starts from its parent's state. The delta rule is
that of Yang et al. (2024). A convolution is causal and depthwise, and each node's window is its ancestors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels.choice import HALF, Candidate, Op, Shapes
from fstep.kernels.forest import Forest, Ints, lengths_of, upload

Stepped = tuple[Tensor, Tensor | None]
Recurrence = Callable[[Sequence[Tensor], Tensor | None, bool], Stepped]
"""From inputs of [rows, steps, ...] and each row's state (None at the start) to the outputs and the final states.

It may leave the final states out where its last argument is False.
"""
_SLACK = 8  # the steps of padding that cost less than another call does
_CHUNK = 64  # the most steps that the delta rule takes at once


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
    positions: Tensor
    """Where each node lies in `nodes`."""
    ends: list[int]
    """The segment that each sequence ends with."""


def plan(forest: Forest) -> Segments:
    """Cut a whole forest into segments."""
    lasts = forest.on_host.paths.numpy()[lengths_of(forest).cumsum() - 1]
    return _plan(forest.parents(), lasts, forest.depth.device)


def within(forest: Forest, start: int, stop: int) -> tuple[Segments, list[int], list[int]]:
    """Plan the nodes from `start` to `stop`.

    Returns the plan, the earlier nodes whose states it is given, and its own nodes whose states later ones need, which
    are its `ends`.
    """
    inside, later = np.split(forest.parents()[start:], [stop - start])
    taken = np.unique(inside[(inside >= 0) & (inside < start)])
    handed = np.unique(later[(later >= start) & (later < stop)])
    parents = np.where(inside >= start, inside - start, np.where(inside < 0, -1, -2 - np.searchsorted(taken, inside)))
    return _plan(parents, handed - start, forest.depth.device), taken.tolist(), handed.tolist()


def _plan(parents: Ints, lasts: Ints, device: torch.device) -> Segments:
    """Cut the nodes that have these `parents` into segments, and batch those.

    A parent of -1 is none. One of -2 is the first given state, and so on down, as a node and as a segment.
    """
    jumps = (parents != np.arange(len(parents)) - 1) | (parents < 0)
    cuts = np.unique(np.concatenate([np.flatnonzero(jumps), parents[jumps].clip(-1) + 1, lasts + 1, [len(parents)]]))
    starts = cuts[:-1]
    lengths = np.diff(cuts).tolist()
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
        if levels[segment]:
            batches[-1].parents.append(above[segment])

    rows = [(segment, np.arange(batch.steps)) for batch in batches for segment in batch.segments]
    nodes = np.concatenate([starts[segment] + steps.clip(max=lengths[segment] - 1) for segment, steps in rows])
    padding = np.concatenate([steps >= lengths[segment] for segment, steps in rows])
    positions = np.unique(nodes, return_index=True)[1]
    padding = np.flatnonzero(padding)
    return Segments(batches, upload(nodes, device), upload(padding, device), upload(positions, device), ends)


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
    outputs = []
    states = {-2 - number: state for number, state in enumerate(given)}
    needed = {*(parent for batch in segments.batches for parent in batch.parents), *(segments.ends if ends else ())}
    for batch, *parts in zip(segments.batches, *(x.split(sizes) for x in columns), strict=True):
        before = torch.stack([states[parent] for parent in batch.parents]) if batch.parents else None
        final = not needed.isdisjoint(batch.segments)
        output, after = recurrence([x.unflatten(0, (-1, batch.steps)) for x in parts], before, final)
        outputs.append(output.flatten(0, 1))
        if final and after is not None:
            states |= zip(batch.segments, after.unbind(), strict=True)
    return torch.cat(outputs).index_select(0, segments.positions), [states[end] for end in segments.ends if ends]


class Sizes(NamedTuple):
    """What the choice of a delta rule's kernel depends on."""

    reference: Callable[..., Any]
    """transformers' code for it in plain torch."""
    heads: int
    width: int
    value_width: int
    normalized: bool
    by_channel: bool
    """Whether each channel of a key has a decay of its own, as in Kimi's."""


def chunk_size(steps: int) -> int:
    """The size of the fewest even chunks that hold `steps`. At a fixed size, a short segment would pay for a whole."""
    return -(-steps // -(-steps // _CHUNK))


def _reference(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
    """transformers' delta rule.

    `inputs` are q, k, v, the log of the decay, and beta, each [rows, steps, heads, ...].
    """
    options = {"chunk_size": chunk_size(inputs[0].shape[1]), "use_qk_l2norm_in_kernel": sizes.normalized}
    output, after = sizes.reference(*inputs, initial_state=state, output_final_state=final, **options)
    return output, after


def by_chunks(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
    """The delta rule for short segments, whose cost lies in the state.

    The state meets one matmul a chunk, and is made only if it is needed. With G the decay summed within a chunk,
    the values that the chunk writes are the U of (I + tril(beta K K' exp(G_i - G_j), -1)) U = beta (V - exp(G) K S).
    """
    q, k, v, g, beta = (x.transpose(1, 2).flatten(0, 1).float() for x in inputs)
    if sizes.normalized:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    state = None if state is None else state.flatten(0, 1)
    size = chunk_size(q.shape[1])
    outputs = []
    chunks = list(zip(*(x.split(size, 1) for x in (q, k, v, g, beta[..., None])), strict=True))
    for number, (q, k, v, g, beta) in enumerate(chunks, 1):
        both = torch.cat([k, q], 1)
        total = g.cumsum(1)[..., None]
        decay = (total - total.mT).tril().exp().tril()
        among_keys, weights = (torch.bmm(both, k.mT).unflatten(1, (2, -1)) * decay[:, None]).unbind(1)
        if state is not None:
            known, read = (torch.bmm(both, state).unflatten(1, (2, -1)) * total.exp()[:, None]).unbind(1)
            v = v - known
        written = torch.linalg.solve_triangular(beta * among_keys, beta * v, upper=False, unitriangular=True)
        outputs.append(torch.bmm(weights, written) if state is None else torch.baddbmm(read, weights, written))
        if final or number < len(chunks):
            keys = (k * (total[:, -1:] - total).exp()).mT
            state = keys @ written if state is None else torch.baddbmm(state * total[:, -1:].exp(), keys, written)
    rows = len(inputs[0]), sizes.heads
    output = torch.cat(outputs, 1) * sizes.width**-0.5
    after = state.unflatten(0, rows) if final and state is not None else None
    return output.unflatten(0, rows).transpose(1, 2).to(inputs[0].dtype), after


def _in_fp32(sizes: Sizes, inputs: Sequence[Tensor], state: Tensor | None, final: bool) -> Stepped:
    with torch.autocast(inputs[0].device.type, enabled=False):
        return by_chunks(sizes, inputs, state, final)


def _example(shapes: Shapes) -> tuple[Any, ...]:
    sizes = shapes.sizes
    rows = 2, 100, sizes.heads
    q, k = (shapes.random(*rows, sizes.width, name=name, scale=sizes.width**-0.5) for name in "qk")
    g, beta = (shapes.random(*rows, dtype=torch.float32, name=name).detach() for name in ("g", "beta"))
    gates = (functional.logsigmoid(g + 3).requires_grad_(), beta.sigmoid().to(shapes.dtype).requires_grad_())
    state = shapes.random(2, sizes.heads, sizes.width, sizes.value_width, dtype=torch.float32)
    return sizes, [q, k, shapes.random(*rows, sizes.value_width), *gates], state, True


def _by_head(sizes: Sizes) -> bool:
    return not sizes.by_channel


DELTA_RULE = Op(
    "delta rule",
    _reference,
    _example,
    (
        Candidate("fla", "fstep.kernels.cuda.fla:delta_rule", "cuda", HALF, _by_head),
        Candidate("fstep", f"{__name__}:_in_fp32", "cuda", HALF, _by_head),
        Candidate("fstep", f"{__name__}:by_chunks", "cpu", (torch.float32,), _by_head),
    ),
)


def convolve(x: Tensor, taps: Tensor, sources: Tensor) -> Tensor:
    """Convolve `x`, [nodes, channels], with `taps`, [width, channels]. `sources` has each node's row for each tap."""
    padded = functional.pad(x, (0, 0, 0, 1))
    output = x * taps[-1]
    for tap, rows in zip(taps[:-1], sources.T, strict=False):
        output = torch.addcmul(output, padded.index_select(0, rows), tap)
    return output


def ancestors(forest: Forest, reach: int) -> Tensor:
    """[nodes, reach + 1]: each node's ancestors, the farthest first, and then itself. One past the last is nobody."""
    return upload(_ancestors(forest, reach), forest.depth.device)


def _ancestors(forest: Forest, reach: int) -> Ints:
    nobody = len(forest.depth)
    parents = np.append(forest.parents() % (nobody + 1), nobody)
    columns = [np.arange(nobody)]
    for _ in range(reach):
        columns.append(parents[columns[-1]])
    return np.stack(columns[::-1], 1)


def ancestors_within(forest: Forest, reach: int, start: int, stop: int) -> tuple[Tensor, list[int], list[int]]:
    """As `ancestors`, for the nodes from `start` to `stop`.

    It also returns the earlier nodes that they read, and those of them that later nodes read. The rows are numbered
    from `start`, and those earlier nodes follow them.
    """
    table = _ancestors(forest, reach)
    inside, later = table[start:stop], table[stop:]
    taken = np.unique(inside[inside < start])
    handed = np.unique(later[(later >= start) & (later < stop)])
    rows = np.where(inside < start, len(inside) + np.searchsorted(taken, inside), inside - start)
    rows = np.where(inside == len(table), len(inside) + len(taken), rows)  # nobody
    return upload(np.pad(rows, ((0, len(taken)), (0, 0))), forest.depth.device), taken.tolist(), handed.tolist()


def windows(x: Tensor, rows: Tensor) -> Tensor:
    """The rows of `x`, [nodes, channels], that some rows of `ancestors` name."""
    return x[rows.clamp(max=len(x) - 1)] * (rows < len(x))[..., None]
