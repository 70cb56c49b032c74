"""Attention over a forest in Triton, by the method of FlashAttention (Dao et al., 2022).

Shared keys are read where they lie. A block of keys' gradient is added up in fp32 by one program, or by a fixed few. So
there are no atomic additions, and the same input always gives the same bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.data.batch import Forest
from fstep.data.split import Chunk
from fstep.kernels.attention import Planned, Sizes
from fstep.kernels.choice import Shapes, Work, cast
from fstep.kernels.chunk_attention import Past, by
from fstep.kernels.cuda import tiles as visits
from fstep.kernels.cuda.launching import launch, padded
from fstep.kernels.cuda.tiles import Tile, fastest_tile
from fstep.kernels.reference import Kernel

# The steps of attention's running softmax, which the kernels for training and for decoding share. Logs are base 2.


LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def scored(products, scale, cap):
    """The scores, and their slope in `scale * products`."""
    if cap is None:
        scores, slope = products * (scale * LOG2E), 1.0
    else:
        squashed = tanh(products * (scale / cap))
        scores, slope = squashed * (cap * LOG2E), 1 - squashed * squashed
    return scores, slope


@triton.jit
def begin(sinks, heads, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's top score, total weight and weighted values, before any key. A sink is a key without a value."""
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        top, total = total + tl.load(sinks + heads) * LOG2E, total + 1
    return top, total, tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def absorb(top, total, mixed, scores, values):
    higher = tl.maximum(top, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None])
    return higher, total * fading + tl.sum(weights, 1), mixed


@triton.jit
def places(start, end, STRIDE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """The offsets of a tile of rows from its first, and which of them exist."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    real = start + rows < end
    if WIDTH < PADDED:
        real = real & (columns < WIDTH)
    return rows * STRIDE + columns, real


@triton.jit
def read(x, start, end, STRIDE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    offsets, real = places(start, end, STRIDE, ROWS, WIDTH, PADDED)
    return tl.load(x + tl.cast(start, tl.int64) * STRIDE + offsets, real, 0.0)


@triton.jit
def write(x, tile, start, end, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    offsets, real = places(start, end, STRIDE, tile.shape[0], WIDTH, tile.shape[1])
    tl.store(x + tl.cast(start, tl.int64) * STRIDE + offsets, tile.to(x.dtype.element_ty), real)


def attend(
    batch: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, planned: Planned
) -> Tensor:
    q, k, v = (cast(x).contiguous() for x in (q, k, v))
    sinks = None if sinks is None else sinks.float()
    output: Tensor = _Attention.apply(q, k, v, sinks, _Passes(kernel, planned))  # type: ignore[no-untyped-call]
    return output


def attend_chunk(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, past: Past, chunk: Chunk, planned: Planned
) -> Tensor:
    return by(_Passes(kernel, planned, chunk), q, k, v, sinks, past, chunk)


def resume(batch: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    sinks = None if kernel.sinks is None else kernel.sinks.float()
    return _Passes(kernel, planned, visits.LATER_TURN).forward(cast(q).contiguous(), k, v, sinks)[0]


class _Passes(NamedTuple):
    """In a chunk, the queries are this rank's nodes of it, and backward adds to the keys' and values' gradients."""

    kernel: Kernel
    planned: Planned
    part: visits.Part = None
    tile: Tile | None = None
    """For all three kernels, while they are timed. Otherwise each takes the tile that was its fastest."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        output = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[1], len(q) + -len(q) % visits.ROUND, dtype=torch.float32)
        self._for_queries(_output, "output", q, k, v, sinks, output, lse)
        return output, lse

    def backward(self, saved: Any, grad: Tensor, by_k: Tensor, by_v: Tensor) -> tuple[Tensor, Tensor | None]:
        by_q, *parts, by_sinks = self.gradients(saved, grad)
        by_k.add_(parts[0])  # adding to the sums inside the kernel would spill its registers
        by_v.add_(parts[1])
        return by_q, by_sinks

    def gradients(self, saved: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Those of the queries, the keys, the values and the sinks."""
        q, k, v, sinks, output, lse = saved
        by_q, delta = self.query_gradient(q, k, v, output, grad, lse)
        by_sinks = None if sinks is None else -((sinks[:, None] * LOG2E.value - lse).exp2() * delta).sum(1)
        by_k, by_v = self.key_gradients(q, k, v, grad, lse, delta)
        return by_q, by_k, by_v, by_sinks

    def query_gradient(self, q: Tensor, k: Tensor, v: Tensor, output: Tensor, grad: Tensor, lse: Tensor) -> Any:
        by_q = torch.empty_like(q)
        delta = torch.empty_like(lse)
        self._for_queries(_by_queries, "queries' gradient", q, k, v, output, grad, lse, delta, by_q)
        return by_q, delta

    def key_gradients(self, q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> list[Tensor]:
        tile, key_heads = self._tile("keys' gradient", q, v), k.shape[1]
        plan, pieces = self.planned(visits.for_keys, self.kernel.window, *tile[:2], key_heads, self.part)
        blocks = [x.new_empty(pieces.blocks, tile.keys, *x.shape[1:]) for x in (k, v)]
        self._launch(_by_keys, tile, plan, key_heads, q, k, v, *given, *blocks, pieces.owners, pieces.targets)
        return [pieces.added(x).flatten(0, 1)[: len(k)] for x in blocks]

    def _for_queries(self, function: Any, stage: str, q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> None:
        tile = self._tile(stage, q, v)
        plan = self.planned(visits.for_queries, self.kernel.window, *tile[:2], self.part)
        self._launch(function, tile, plan, q.shape[1], q, k, v, *others)

    def _tile(self, stage: str, q: Tensor, v: Tensor) -> Tile:
        return self.tile or fastest_tile(stage, Shapes(q.device, q.dtype, Sizes.of(self.kernel, q, v)), _trial)

    def _launch(self, function: Any, tile: Tile, plan: visits.Visits, each: int, *tensors: Any) -> None:
        """With `each` programs for every one of the plan. The first three `tensors` are q, k and v."""
        rows, heads, width = tensors[0].shape
        nodes, key_heads, value_width = tensors[2].shape
        kernel = self.kernel
        asking = self.part and self.planned(visits.query_nodes, self.part)
        counts = asking, rows, rows + -rows % visits.ROUND, nodes
        settings = plan.tree.shape[1], kernel.scale, float(kernel.softcap or 0) or None, kernel.window or None
        sizes = heads, key_heads, width, padded(width), value_width, padded(value_width), tile.queries, tile.keys
        arguments = *tensors, *plan, *counts, *settings, *sizes
        launch(function, (len(plan.bounds) // 2 * each,), *arguments, num_warps=tile.warps, num_stages=tile.stages)


def _trial(stage: str, tile: Tile, call: tuple[Any, ...]) -> Work:
    """One of the three kernels on the arguments of a call. Its time does not depend on the values."""
    _, kernel, q, k, v, sinks, planned = call
    passes = _Passes(kernel, planned, tile=tile)
    output = q.new_ones(*q.shape[:2], v.shape[2])
    lse = q.new_full((q.shape[1], len(q) + -len(q) % visits.ROUND), 10, dtype=torch.float32)
    if stage == "output":
        return lambda: passes.forward(q, k, v, sinks)
    if stage == "queries' gradient":
        return lambda: passes.query_gradient(q, k, v, output, output, lse)
    return lambda: passes.key_gradients(q, k, v, output, lse, lse)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, passes: _Passes) -> Tensor:
        output, lse = passes.forward(q, k, v, sinks)
        ctx.save_for_backward(q, k, v, sinks, output, lse)
        ctx.passes = passes
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.passes.gradients(ctx.saved_tensors, grad.contiguous()), None


@triton.jit
def _masked(scores, tree, length, asking, i, j, window):
    """`i` are the queries' rows and `j` the keys' nodes, along different axes. `asking` may hold each row's node."""
    if asking is not None:
        i = tl.load(asking + i)
    first = tl.load(tree + i)
    seen = (j <= i) & (tl.load(tree + j) <= first) & (first <= tl.load(tree + length + j))
    if window is not None:
        seen = seen & (tl.load(tree + 2 * length + i) - tl.load(tree + 2 * length + j) < window)
    return tl.where(seen, scores, -float("inf"))


# fmt: off
@triton.jit(do_not_specialize=["rows", "nodes"])
def _output(
    q, k, v, sinks, output, lse, tree, bounds, blocks,
    asking, rows, stride, nodes, length, scale, cap, window,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr,
    PAD_E: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    # The last blocks of a long sequence have the most to do, so they start first.
    block, head = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, tl.program_id(0) % HEADS
    k, v = k + head // (HEADS // KEY_HEADS) * D, v + head // (HEADS // KEY_HEADS) * E
    i = block * QUERIES + tl.arange(0, QUERIES)
    queries = read(q + head * D, block * QUERIES, rows, HEADS * D, QUERIES, D, PAD_D)
    top, total, mixed = begin(sinks, head, QUERIES, PAD_E)
    for masked in tl.static_range(2):
        for visit in range(tl.load(bounds + 2 * block + masked), tl.load(bounds + 2 * block + masked + 1)):
            start = tl.load(blocks + visit) * KEYS
            keys = read(k, start, nodes, KEY_HEADS * D, KEYS, D, PAD_D)
            scores, _ = scored(tl.dot(queries, tl.trans(keys)), scale, cap)
            if masked:
                scores = _masked(scores, tree, length, asking, i[:, None], start + tl.arange(0, KEYS)[None, :], window)
            top, total, mixed = absorb(top, total, mixed, scores, read(v, start, nodes, KEY_HEADS * E, KEYS, E, PAD_E))
    write(output + head * E, mixed / total[:, None], block * QUERIES, rows, HEADS * E, E)
    tl.store(lse + head * stride + i, top + tl.log2(total))


@triton.jit(do_not_specialize=["rows", "nodes"])
def _by_queries(
    q, k, v, output, grad, lse, delta, by_q, tree, bounds, blocks,
    asking, rows, stride, nodes, length, scale, cap, window,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr,
    PAD_E: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    """It also leaves `delta`, each output's dot product with its gradient, for `_by_keys`."""
    block, head = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, tl.program_id(0) % HEADS
    k, v = k + head // (HEADS // KEY_HEADS) * D, v + head // (HEADS // KEY_HEADS) * E
    i = block * QUERIES + tl.arange(0, QUERIES)
    queries = read(q + head * D, block * QUERIES, rows, HEADS * D, QUERIES, D, PAD_D)
    upstream = read(grad + head * E, block * QUERIES, rows, HEADS * E, QUERIES, E, PAD_E)
    outputs = read(output + head * E, block * QUERIES, rows, HEADS * E, QUERIES, E, PAD_E)
    dots, logs = tl.sum(outputs.to(tl.float32) * upstream.to(tl.float32), 1), tl.load(lse + head * stride + i)
    tl.store(delta + head * stride + i, dots)
    found = tl.zeros([QUERIES, PAD_D], tl.float32)
    for masked in tl.static_range(2):
        for visit in range(tl.load(bounds + 2 * block + masked), tl.load(bounds + 2 * block + masked + 1)):
            start = tl.load(blocks + visit) * KEYS
            keys = read(k, start, nodes, KEY_HEADS * D, KEYS, D, PAD_D)
            values = read(v, start, nodes, KEY_HEADS * E, KEYS, E, PAD_E)
            scores, slope = scored(tl.dot(queries, tl.trans(keys)), scale, cap)
            if masked:
                scores = _masked(scores, tree, length, asking, i[:, None], start + tl.arange(0, KEYS)[None, :], window)
            by_scores = tl.exp2(scores - logs[:, None]) * (tl.dot(upstream, tl.trans(values)) - dots[:, None]) * slope
            found = tl.dot(by_scores.to(keys.dtype), keys, found)
    write(by_q + head * D, found * scale, block * QUERIES, rows, HEADS * D, D)


@triton.jit(do_not_specialize=["rows", "nodes"])
def _by_keys(
    q, k, v, grad, lse, delta, by_k, by_v, owners, targets, tree, bounds, blocks,
    asking, rows, stride, nodes, length, scale, cap, window,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr,
    PAD_E: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    """Its tiles are [keys, queries]."""
    program, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    block = tl.load(owners + program)
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    j = block * KEYS + tl.arange(0, KEYS)
    keys = read(k + key_head * D, block * KEYS, nodes, KEY_HEADS * D, KEYS, D, PAD_D)
    values = read(v + key_head * E, block * KEYS, nodes, KEY_HEADS * E, KEYS, E, PAD_E)
    of_keys, of_values = tl.zeros([KEYS, PAD_D], tl.float32), tl.zeros([KEYS, PAD_E], tl.float32)
    for masked in tl.static_range(2):
        first, last = tl.load(bounds + 2 * program + masked), tl.load(bounds + 2 * program + masked + 1)
        for turn in range(first * GROUP, last * GROUP):
            start, head = tl.load(blocks + turn // GROUP) * QUERIES, key_head * GROUP + turn % GROUP
            i = start + tl.arange(0, QUERIES)
            queries = read(q + head * D, start, rows, HEADS * D, QUERIES, D, PAD_D)
            upstream = read(grad + head * E, start, rows, HEADS * E, QUERIES, E, PAD_E)
            scores, slope = scored(tl.dot(keys, tl.trans(queries)), scale, cap)
            if masked:
                scores = _masked(scores, tree, length, asking, i[None, :], j[:, None], window)
            weights = tl.exp2(scores - tl.load(lse + head * stride + i)[None, :])
            of_values = tl.dot(weights.to(upstream.dtype), upstream, of_values)
            by_weights = tl.dot(values, tl.trans(upstream)) - tl.load(delta + head * stride + i)[None, :]
            of_keys = tl.dot((weights * by_weights * slope).to(queries.dtype), queries, of_keys)
    target = tl.load(targets + program) * KEYS
    write(by_k + key_head * D, of_keys * scale, target, target + KEYS, KEY_HEADS * D, D)
    write(by_v + key_head * E, of_values, target, target + KEYS, KEY_HEADS * E, E)
# fmt: on
