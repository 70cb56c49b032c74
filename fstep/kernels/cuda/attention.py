"""Attention in Triton, for training and for decoding, by the method of FlashAttention (Dao et al., 2022).

Shared keys are read where they lie. A block of keys' gradient is added up in fp32 by one program, or by a fixed few. So
there are no atomic additions, and the same input always gives the same bits. Logs are base 2.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.kernels import chunk_attention, decoding
from fstep.kernels.attention import Kernel, Planned, Sizes
from fstep.kernels.choice import Shapes, Work, cast
from fstep.kernels.cuda import launch, padded, tiles
from fstep.kernels.forest import Chunk, Forest

_LOG2E = tl.constexpr(1.4426950408889634)


def attend(
    forest: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, planned: Planned
) -> Tensor:
    q, k, v = (cast(x).contiguous() for x in (q, k, v))
    output: Tensor = _Attention.apply(q, k, v, _in_fp32(sinks), _Passes(kernel, planned))  # type: ignore[no-untyped-call]
    return output


def attend_chunk(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, sinks: Any, past: chunk_attention.Past, chunk: Chunk, planned: Any
) -> Tensor:
    return chunk_attention.attend_by(_Passes(kernel, planned, chunk), q, k, v, sinks, past, chunk)


def resume(forest: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    return _Passes(kernel, planned, tiles.LATER_TURN).forward(cast(q).contiguous(), k, v, _in_fp32(kernel.sinks))[0]


def decode(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: decoding.Past, place: decoding.Place) -> Tensor:
    """Attend from one new token of each sample.

    A program has one sample and one key head, with that head's group of queries.
    """
    q, k, v = (x.to(past.own_k.dtype).contiguous() for x in (q, k, v))
    rows, heads, width = q.shape
    _, key_heads, samples, steps, value_width = past.own_v.shape
    output = q.new_empty(rows, heads, value_width)
    tensors = q, k, v, _in_fp32(kernel.sinks), output, *past[:4], *place[:3]
    sizes = [size for side in (heads // key_heads, width, value_width) for size in (side, padded(side))]
    keys = 64 if max(width, value_width) <= 128 else 32
    lengths = past.prompt_k.shape[2], samples, steps
    launch(_decode, (rows, key_heads), *tensors, *lengths, *_settings(kernel), *sizes, keys, num_warps=4, num_stages=2)
    return output


class _Passes(NamedTuple):
    """Launches the kernels. With a chunk as its `part`, it is a `chunk_attention.Passes`."""

    kernel: Kernel
    planned: Planned
    part: tiles.Part = None
    tile: tiles.Tile | None = None
    """For all three kernels, while they are timed. Otherwise each takes the tile that was its fastest."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        output = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(q.shape[1], _rounded(len(q)), dtype=torch.float32)
        self._for_queries(_output, "output", q, k, v, sinks, output, lse)
        return output, lse

    def backward(self, saved: Any, grad: Tensor, grad_k: Tensor, grad_v: Tensor) -> tuple[Tensor, Tensor | None]:
        grad_q, *parts, grad_sinks = self.gradients(saved, grad)
        grad_k.add_(parts[0])  # adding to the sums inside the kernel would spill its registers
        grad_v.add_(parts[1])
        return grad_q, grad_sinks

    def gradients(self, saved: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of the queries, the keys, the values and the sinks."""
        q, k, v, sinks, output, lse = saved
        grad_q, delta = self.query_gradient(q, k, v, output, grad, lse)
        grad_sinks = None if sinks is None else -((sinks[:, None] * _LOG2E.value - lse).exp2() * delta).sum(1)
        grad_k, grad_v = self.key_gradients(q, k, v, grad, lse, delta)
        return grad_q, grad_k, grad_v, grad_sinks

    def query_gradient(self, q: Tensor, k: Tensor, v: Tensor, output: Tensor, grad: Tensor, lse: Tensor) -> Any:
        grad_q = torch.empty_like(q)
        delta = torch.empty_like(lse)
        self._for_queries(_by_queries, "queries' gradient", q, k, v, output, grad, lse, delta, grad_q)
        return grad_q, delta

    def key_gradients(self, q: Tensor, k: Tensor, v: Tensor, *given: Tensor) -> list[Tensor]:
        tile = self._tile("keys' gradient", q, v)
        key_heads = k.shape[1]
        plan, pieces = self.planned(tiles.for_keys, self.kernel.window, *tile[:2], key_heads, self.part)
        blocks = [x.new_empty(pieces.blocks, tile.keys, *x.shape[1:]) for x in (k, v)]
        self._launch(_by_keys, tile, plan, key_heads, q, k, v, *given, *blocks, pieces.owners, pieces.targets)
        return [pieces.added(x).flatten(0, 1)[: len(k)] for x in blocks]

    def _for_queries(self, function: Any, stage: str, q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> None:
        tile = self._tile(stage, q, v)
        plan = self.planned(tiles.for_queries, self.kernel.window, *tile[:2], self.part)
        self._launch(function, tile, plan, q.shape[1], q, k, v, *others)

    def _tile(self, stage: str, q: Tensor, v: Tensor) -> tiles.Tile:
        return self.tile or tiles.fastest_tile(stage, Shapes(q.device, q.dtype, Sizes.of(self.kernel, q, v)), _trial)

    def _launch(self, function: Any, tile: tiles.Tile, plan: tiles.Visits, copies: int, *tensors: Any) -> None:
        """Launch `copies` programs for every one of the plan. The first three `tensors` are q, k and v."""
        rows, heads, width = tensors[0].shape
        nodes, key_heads, value_width = tensors[2].shape
        indices = self.part and self.planned(tiles.query_nodes, self.part)
        counts = indices, rows, _rounded(rows), nodes
        settings = plan.tree.shape[1], *_settings(self.kernel)
        sizes = heads, key_heads, width, padded(width), value_width, padded(value_width), tile.queries, tile.keys
        arguments = *tensors, *plan, *counts, *settings, *sizes
        launch(function, (len(plan.bounds) // 2 * copies,), *arguments, num_warps=tile.warps, num_stages=tile.stages)


def _settings(kernel: Kernel) -> tuple[float, float | None, int | None]:
    return kernel.scale, float(kernel.softcap or 0) or None, kernel.window or None


def _in_fp32(sinks: Tensor | None) -> Tensor | None:
    return None if sinks is None else sinks.float()


def _rounded(rows: int) -> int:
    return rows + -rows % tiles.ROUND


def _trial(stage: str, tile: tiles.Tile, call: tuple[Any, ...]) -> Work:
    """One of the three kernels on the arguments of a call. Its time does not depend on the values."""
    _, kernel, q, k, v, sinks, planned = call
    passes = _Passes(kernel, planned, tile=tile)
    output = q.new_ones(*q.shape[:2], v.shape[2])
    lse = q.new_full((q.shape[1], _rounded(len(q))), 10, dtype=torch.float32)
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
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def scored(products, scale, cap):
    """The scores, and their slope in `scale * products`."""
    if cap is None:
        scores, slope = products * (scale * _LOG2E), 1.0
    else:
        squashed = tanh(products * (scale / cap))
        scores, slope = squashed * (cap * _LOG2E), 1 - squashed * squashed
    return scores, slope


@triton.jit
def begin(sinks, heads, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Each row's top score, total weight and weighted values, before any key. A sink is a key without a value."""
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        top, total = total + tl.load(sinks + heads) * _LOG2E, total + 1
    return top, total, tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def absorb(top, total, mixed, scores, values):
    higher = tl.maximum(top, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None])
    return higher, total * fading + tl.sum(weights, 1), mixed


@triton.jit
def offsets_of(start, end, STRIDE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """The offsets of a tile of rows from its first, and which of them exist."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    real = start + rows < end
    if WIDTH < PADDED:
        real = real & (columns < WIDTH)
    return rows * STRIDE + columns, real


@triton.jit
def read(x, start, end, STRIDE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    offsets, real = offsets_of(start, end, STRIDE, ROWS, WIDTH, PADDED)
    return tl.load(x + tl.cast(start, tl.int64) * STRIDE + offsets, real, 0.0)


@triton.jit
def write(x, tile, start, end, STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    offsets, real = offsets_of(start, end, STRIDE, tile.shape[0], WIDTH, tile.shape[1])
    tl.store(x + tl.cast(start, tl.int64) * STRIDE + offsets, tile.to(x.dtype.element_ty), real)


@triton.jit
def _masked(scores, tree, length, indices, i, j, window):
    """Hide the keys that a query does not see.

    `i` are the queries' rows and `j` the keys' nodes, along different axes. `indices` may hold each row's node.
    """
    if indices is not None:
        i = tl.load(indices + i)
    first = tl.load(tree + i)
    seen = (j <= i) & (tl.load(tree + j) <= first) & (first <= tl.load(tree + length + j))
    if window is not None:
        seen = seen & (tl.load(tree + 2 * length + i) - tl.load(tree + 2 * length + j) < window)
    return tl.where(seen, scores, -float("inf"))


# fmt: off
@triton.jit(do_not_specialize=["rows", "nodes"])
def _output(
    q, k, v, sinks, output, lse, tree, bounds, blocks,
    indices, rows, stride, nodes, length, scale, cap, window,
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
                scores = _masked(scores, tree, length, indices, i[:, None], start + tl.arange(0, KEYS)[None, :], window)
            top, total, mixed = absorb(top, total, mixed, scores, read(v, start, nodes, KEY_HEADS * E, KEYS, E, PAD_E))
    write(output + head * E, mixed / total[:, None], block * QUERIES, rows, HEADS * E, E)
    tl.store(lse + head * stride + i, top + tl.log2(total))


@triton.jit(do_not_specialize=["rows", "nodes"])
def _by_queries(
    q, k, v, output, grad, lse, delta, grad_q, tree, bounds, blocks,
    indices, rows, stride, nodes, length, scale, cap, window,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr,
    PAD_E: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    """The queries' gradient. It also leaves `delta`, each output's dot product with its gradient, for `_by_keys`."""
    block, head = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS, tl.program_id(0) % HEADS
    k, v = k + head // (HEADS // KEY_HEADS) * D, v + head // (HEADS // KEY_HEADS) * E
    i = block * QUERIES + tl.arange(0, QUERIES)
    queries = read(q + head * D, block * QUERIES, rows, HEADS * D, QUERIES, D, PAD_D)
    upstream = read(grad + head * E, block * QUERIES, rows, HEADS * E, QUERIES, E, PAD_E)
    outputs = read(output + head * E, block * QUERIES, rows, HEADS * E, QUERIES, E, PAD_E)
    dots, logs = tl.sum(outputs.to(tl.float32) * upstream.to(tl.float32), 1), tl.load(lse + head * stride + i)
    tl.store(delta + head * stride + i, dots)
    dq = tl.zeros([QUERIES, PAD_D], tl.float32)
    for masked in tl.static_range(2):
        for visit in range(tl.load(bounds + 2 * block + masked), tl.load(bounds + 2 * block + masked + 1)):
            start = tl.load(blocks + visit) * KEYS
            keys = read(k, start, nodes, KEY_HEADS * D, KEYS, D, PAD_D)
            values = read(v, start, nodes, KEY_HEADS * E, KEYS, E, PAD_E)
            scores, slope = scored(tl.dot(queries, tl.trans(keys)), scale, cap)
            if masked:
                scores = _masked(scores, tree, length, indices, i[:, None], start + tl.arange(0, KEYS)[None, :], window)
            ds = tl.exp2(scores - logs[:, None]) * (tl.dot(upstream, tl.trans(values)) - dots[:, None]) * slope
            dq = tl.dot(ds.to(keys.dtype), keys, dq)
    write(grad_q + head * D, dq * scale, block * QUERIES, rows, HEADS * D, D)


@triton.jit(do_not_specialize=["rows", "nodes"])
def _by_keys(
    q, k, v, grad, lse, delta, grad_k, grad_v, owners, targets, tree, bounds, blocks,
    indices, rows, stride, nodes, length, scale, cap, window,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr,
    PAD_E: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):
    """The keys' and the values' gradients. Its tiles are [keys, queries]."""
    program, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    block = tl.load(owners + program)
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    j = block * KEYS + tl.arange(0, KEYS)
    keys = read(k + key_head * D, block * KEYS, nodes, KEY_HEADS * D, KEYS, D, PAD_D)
    values = read(v + key_head * E, block * KEYS, nodes, KEY_HEADS * E, KEYS, E, PAD_E)
    dk, dv = tl.zeros([KEYS, PAD_D], tl.float32), tl.zeros([KEYS, PAD_E], tl.float32)
    for masked in tl.static_range(2):
        first, last = tl.load(bounds + 2 * program + masked), tl.load(bounds + 2 * program + masked + 1)
        for index in range(first * GROUP, last * GROUP):
            start, head = tl.load(blocks + index // GROUP) * QUERIES, key_head * GROUP + index % GROUP
            i = start + tl.arange(0, QUERIES)
            queries = read(q + head * D, start, rows, HEADS * D, QUERIES, D, PAD_D)
            upstream = read(grad + head * E, start, rows, HEADS * E, QUERIES, E, PAD_E)
            scores, slope = scored(tl.dot(keys, tl.trans(queries)), scale, cap)
            if masked:
                scores = _masked(scores, tree, length, indices, i[None, :], j[:, None], window)
            weights = tl.exp2(scores - tl.load(lse + head * stride + i)[None, :])
            dv = tl.dot(weights.to(upstream.dtype), upstream, dv)
            dp = tl.dot(values, tl.trans(upstream)) - tl.load(delta + head * stride + i)[None, :]
            dk = tl.dot((weights * dp * slope).to(queries.dtype), queries, dk)
    target = tl.load(targets + program) * KEYS
    write(grad_k + key_head * D, dk * scale, target, target + KEYS, KEY_HEADS * D, D)
    write(grad_v + key_head * E, dv, target, target + KEYS, KEY_HEADS * E, E)


@triton.jit(do_not_specialize=["longest", "samples", "steps"])
def _decode(
    q, k, v, sinks, output, prompt_k, prompt_v, own_k, own_v, live, lengths, at, longest, samples, steps, scale, cap,
    window, GROUP: tl.constexpr, ROWS: tl.constexpr, D: tl.constexpr, PAD_D: tl.constexpr, E: tl.constexpr,
    PAD_E: tl.constexpr, KEYS: tl.constexpr,
):
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    slot, step, newest = tl.load(live + row), tl.load(at).to(tl.int32), row * heads + head
    prompt, length = slot // samples * heads + head, tl.load(lengths + slot // samples).to(tl.int32)
    own = (prompt * samples + slot % samples) * steps
    write(own_k + own * D, read(k, newest, newest + 1, D, 1, D, PAD_D), step, step + 1, D, D)
    write(own_v + own * E, read(v, newest, newest + 1, E, 1, E, PAD_E), step, step + 1, E, E)
    tl.debug_barrier()  # other threads read what these have written

    queries = read(q + newest * GROUP * D, 0, GROUP, D, ROWS, D, PAD_D)
    top, total, mixed = begin(sinks, head * GROUP + tl.arange(0, ROWS) % GROUP, ROWS, PAD_E)
    oldest = 0 if window is None else length + step + 1 - window
    for in_own in tl.static_range(2):
        if in_own:
            keys, values, first, end = own_k + own * D, own_v + own * E, oldest - length, step + 1
        else:
            keys, values, first, end = prompt_k + prompt * longest * D, prompt_v + prompt * longest * E, oldest, length
        for start in range(tl.maximum(first, 0), end, KEYS):
            scores, _ = scored(tl.dot(queries, tl.trans(read(keys, start, end, D, KEYS, D, PAD_D))), scale, cap)
            scores = tl.where(start + tl.arange(0, KEYS)[None, :] < end, scores, -float("inf"))
            top, total, mixed = absorb(top, total, mixed, scores, read(values, start, end, E, KEYS, E, PAD_E))
    write(output + newest * GROUP * E, mixed / total[:, None], 0, GROUP, E, E)
# fmt: on
