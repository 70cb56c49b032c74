"""The steps of attention's running softmax, which the kernels for training and for decoding share. Logs are base 2."""

import triton
import triton.language as tl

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
