"""Attention on a CPU, as batched matmuls on tiles of the forest.

torch's fused kernel computes the whole square of a short sequence, at half the speed of a matmul. Here the forest is
cut into lanes: runs of nodes, each with the keys that it sees. Lanes with prefixes of like length lie side by side in a
bundle, and a tile is the same few rows of each of them, so that threads get equal work and few pairs are wasted.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.core import threads
from fstep.kernels.choice import cast
from fstep.kernels.forest import Forest, Ints, paths_of

if TYPE_CHECKING:
    from fstep.kernels.attention import Kernel

LONGEST = {torch.float32: 1024, torch.bfloat16: 8192}
"""Beyond these the fused kernel is as fast, or the masks take too long to make."""
_LONGEST_KEPT = 1024  # for a longer sequence backward computes the weights again, since they would fill the memory
_QUERIES = 128  # of one key head, in one lane of a tile
_KEYS = 2048  # in a bundle, so that its tiles stay in the cache
_SLACK = 48  # by which the prefixes in a bundle may differ
_STRANDS = 4  # into which an exact run cuts a bundle's tiles, for its threads
_COPY = 16  # the pairs that take as long as copying a key does


class Tile(NamedTuple):
    queries: Tensor
    """[lanes, key heads, rows], flat: each an index into [nodes x key heads]."""
    padding: Tensor
    """The positions in `queries` that only fill the tile."""
    keys: slice
    bias: Tensor
    """[lanes, 1, rows, 1, the last keys]: 0 where the node sees the key, else -inf. All see the earlier keys."""


class Bundle(NamedTuple):
    keys: Tensor
    """[lanes x key heads, keys], longest lane first: each an index into [nodes x key heads]."""
    tiles: list[Tile]


class Tiling(NamedTuple):
    bundles: list[Bundle]
    positions: Tensor
    """Where each of [nodes x key heads] lies among the queries of all the tiles."""
    keeps_weights: bool


class _Lane(NamedTuple):
    """A run of nodes with the keys that it sees.

    The last `rows` of the keys are its own nodes. `runs` holds each sequence's path and its number of new nodes.
    """

    keys: Ints
    rows: int
    runs: tuple[tuple[Ints, int], ...]

    @property
    def prefix(self) -> int:
        return len(self.keys) - self.rows

    @property
    def cost(self) -> float:
        return self.rows * (self.prefix + self.rows / 2) + _COPY * len(self.keys)


def attention(forest: Forest, kernel: "Kernel", q: Tensor, k: Tensor, v: Tensor, sinks: None, planned: Any) -> Tensor:
    q, k, v = cast(q), cast(k), cast(v)
    return attend(q, k, v, kernel.scale, planned(plan, kernel.window, k.shape[1], q.shape[1] // k.shape[1], q.dtype))


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, plan: Tiling) -> Tensor:
    """Attend by `plan`, with [nodes, heads, width] in and out."""
    heads = k.shape[1]
    q = rearrange(q, "node (head query) width -> (node head) query width", head=heads)
    k, v = (rearrange(x, "node head width -> (node head) width") for x in (k, v))
    output: Tensor = _Tiled.apply(q, k, v, scale, heads, plan)  # type: ignore[no-untyped-call]
    return rearrange(output, "(node head) query width -> node (head query) width", head=heads)


def plan(forest: Forest, window: int | None, heads: int, group: int, dtype: torch.dtype = torch.float32) -> Tiling:
    """Cut the forest into tiles, for `heads` key heads with `group` query heads each.

    In bf16 their sizes are rounded to a few, since oneDNN takes as long to build a kernel as to run several tiles.
    """
    is_short = max(span.length for span in forest.spans) <= _LONGEST_KEPT
    height = max(_QUERIES // group, _QUERIES // 4, 1) * (1 if is_short else 2)
    multiple = 1 if dtype == torch.float32 else 32 if is_short else 256
    side_by_side: list[list[_Lane]] = []
    for lane in sorted(_lanes(forest, window), key=lambda lane: lane.prefix):
        last = side_by_side[-1] if side_by_side else []
        width = max(len(member.keys) for member in (*last, lane))
        if last and lane.prefix - last[0].prefix <= _SLACK and (len(last) + 1) * width <= _KEYS:
            last.append(lane)
        else:
            side_by_side.append([lane])
    bundles = [_bundle(lanes, window, heads, height, multiple, dtype) for lanes in side_by_side]
    if threads.are_fixed():
        bundles = [Bundle(keys, tiles[::-1][n::_STRANDS]) for keys, tiles in bundles for n in range(_STRANDS)]
        bundles = [bundle for bundle in bundles if bundle.tiles]
    queries = torch.cat([tile.queries.index_fill(0, tile.padding, -1) for b in bundles for tile in b.tiles])
    return Tiling(bundles, queries.argsort()[-len(forest.depth) * heads :], is_short)


def _lanes(forest: Forest, window: int | None) -> list[_Lane]:
    """A lane for each sequence, but short branches of one long prefix go together."""
    lanes: list[_Lane] = []
    for span, path in zip(forest.spans, paths_of(forest), strict=True):
        rows = span.length - span.shared
        if not rows:
            continue
        if window:
            path = path[max(0, span.shared - window + 1) :]
        lanes.append(_Lane(path, rows, ((path, rows),)))
        if len(lanes) > 1:
            a, b = lanes[-2:]
            joined = _Lane(np.union1d(a.keys, b.keys), a.rows + b.rows, a.runs + b.runs)
            if joined.cost <= a.cost + b.cost:
                lanes[-2:] = [joined]
    return lanes


def _seen(lane: _Lane, window: int | None) -> NDArray[np.bool_]:
    """[rows, keys]: whether each of the lane's nodes sees each key."""
    blocks = []
    for path, rows in lane.runs:
        distance = np.arange(len(path) - rows, len(path))[:, None] - np.arange(len(path))
        blocks.append(np.zeros((rows, len(lane.keys)), bool))
        blocks[-1][:, np.searchsorted(lane.keys, path)] = (distance >= 0) & (distance < (window or len(path)))
    return np.concatenate(blocks)


def _bundle(
    lanes: list[_Lane], window: int | None, heads: int, height: int, multiple: int, dtype: torch.dtype
) -> Bundle:
    """Cut lanes into tiles of at most `height` rows, each with a `multiple` of keys.

    A short lane is filled by repeating its last node.
    """

    def by_head(nodes: Ints) -> Tensor:
        return torch.from_numpy(nodes[:, None] * heads + np.arange(heads)[:, None])

    lanes = sorted(lanes, key=lambda lane: -lane.rows)
    width = _rounded_up(max(len(lane.keys) for lane in lanes), multiple)
    count = -(-lanes[0].rows // height)
    all_rows = lanes[0].rows if multiple == 1 else count * _rounded_up(-(-lanes[0].rows // count), 8)
    seen = [np.pad(_seen(lane, window), ((0, 0), (0, width - len(lane.keys)))) for lane in lanes]
    tiles = []
    for rows in (rows for rows in np.array_split(np.arange(all_rows), count) if rows[0] < lanes[0].rows):
        lasts = np.array([[lane.rows - 1] for lane in lanes if lane.rows > rows[0]])
        clipped = np.minimum(rows, lasts)
        nodes = np.stack([lane.keys[lane.prefix + at] for lane, at in zip(lanes, clipped, strict=False)])
        mask = np.stack([sees[at] for sees, at in zip(seen, clipped, strict=False)])
        used = np.flatnonzero(mask.any((0, 1)))
        keys = slice(int(used[0]) // multiple * multiple, _rounded_up(int(used[-1]) + 1, multiple))
        masked = slice(keys.start + int(mask[..., keys].all((0, 1)).argmin()), keys.stop)
        bias = torch.from_numpy(np.where(mask[:, None, :, None, masked], np.float32(0), np.float32(-np.inf))).to(dtype)
        padding = torch.from_numpy(np.flatnonzero((rows > lasts).repeat(heads, 0)))
        tiles.append(Tile(by_head(nodes).flatten(), padding, keys, bias))
    padded = np.stack([np.pad(lane.keys, (0, width - len(lane.keys)), "edge") for lane in lanes])
    return Bundle(by_head(padded).flatten(0, 1), tiles)


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _weights(queries: Tensor, keys: Tensor, scale: float, tile: Tile, group: int) -> Tensor:
    """A tile's attention weights. In bf16 too, the scale and the softmax are computed in fp32 and rounded once."""
    scores = queries.new_empty(*queries.shape[:2], keys.shape[1]).baddbmm_(queries, keys.mT, beta=0, alpha=scale)
    lanes, _, rows, _, masked = tile.bias.shape
    scores.view(lanes, -1, rows, group, keys.shape[1])[..., -masked:] += tile.bias
    return torch.softmax(scores, -1, out=scores)


def _gathered(x: Tensor, bundle: Bundle) -> Tensor:
    return x.index_select(0, bundle.keys.flatten()).view(*bundle.keys.shape, x.shape[-1])


def _by_tile(like: Tensor, width: int, plan: Tiling) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
    """A buffer with a result for each query of each tile, and for each bundle its tiles' parts of it."""
    sizes = [[len(tile.queries) for tile in bundle.tiles] for bundle in plan.bundles]
    buffer = like.new_empty(sum(map(sum, sizes)), like.shape[1], width)
    return buffer, list(map(Tensor.split, buffer.split(list(map(sum, sizes))), sizes))


class _Tiled(torch.autograd.Function):
    """Attention, a tile at a time.

    `q` is [nodes x key heads, group, width], so that a key meets its whole group in one matmul.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, heads: int, plan: Tiling) -> Tensor:
        output, parts = _by_tile(q, v.shape[-1], plan)

        def attend(bundle: Bundle, outputs: Sequence[Tensor]) -> list[Tensor | None]:
            keys, values = _gathered(k, bundle), _gathered(v, bundle)
            kept: list[Tensor | None] = []
            for tile, part in zip(bundle.tiles, outputs, strict=True):
                count = len(tile.bias) * heads
                queries = q.index_select(0, tile.queries).view(count, -1, q.shape[-1])
                weights = _weights(queries, keys[:count, tile.keys], scale, tile, q.shape[1])
                torch.bmm(weights, values[:count, tile.keys], out=part.view(count, -1, v.shape[-1]))
                if any(ctx.needs_input_grad):
                    kept += [queries, weights if plan.keeps_weights else None]
            return kept

        ctx.save_for_backward(k, v, *itertools.chain(*threads.each(attend, plan.bundles, parts)))
        ctx.scale = scale
        ctx.plan = plan
        return output.index_select(0, plan.positions)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        k, v, *kept = ctx.saved_tensors
        bundles = ctx.plan.bundles
        in_turn = iter(kept)
        saved = [[(next(in_turn), next(in_turn)) for _ in bundle.tiles] for bundle in bundles]
        grad_q, parts = _by_tile(grad, k.shape[-1], ctx.plan)
        grad = grad.contiguous()

        def differentiate(bundle: Bundle, outputs: Sequence[Tensor], kept: Sequence[Any]) -> tuple[Tensor, Tensor]:
            keys, values = _gathered(k, bundle), _gathered(v, bundle)
            grad_keys, grad_values = torch.zeros(keys.shape), torch.zeros(values.shape)  # sums stay in fp32
            for tile, part, (queries, weights) in zip(bundle.tiles, outputs, kept, strict=True):
                seen = slice(len(queries)), tile.keys
                if weights is None:
                    weights = _weights(queries, keys[seen], ctx.scale, tile, grad.shape[1])
                upstream = grad.index_select(0, tile.queries).index_fill_(0, tile.padding, 0)
                upstream = upstream.view(len(queries), -1, v.shape[-1])
                grad_values[seen].add_(torch.bmm(weights.mT, upstream))
                grad_scores = torch.bmm(upstream, values[seen].mT)
                torch._softmax_backward_data(grad_scores, weights, -1, weights.dtype, grad_input=grad_scores)
                part.view(queries.shape).baddbmm_(grad_scores, keys[seen], beta=0, alpha=ctx.scale)
                grad_keys[seen].add_(torch.bmm(grad_scores.mT, queries), alpha=ctx.scale)
            return grad_keys, grad_values

        def added(x: Tensor, terms: Sequence[Tensor]) -> Tensor:
            total = torch.zeros(x.shape)
            for bundle, term in zip(bundles, terms, strict=True):
                total.index_add_(0, bundle.keys.flatten(), term.flatten(0, 1))
            return total

        terms = threads.each(differentiate, bundles, parts, saved)
        grad_k, grad_v = threads.each(added, (k, v), zip(*terms, strict=True))
        return grad_q.index_select(0, ctx.plan.positions), grad_k, grad_v, None, None, None
