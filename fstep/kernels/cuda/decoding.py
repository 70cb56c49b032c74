"""Attention while sampling, in Triton. A program has one sample and one key head, with that head's group of queries."""

import triton
import triton.language as tl
from torch import Tensor

from fstep.kernels.cuda.attention import absorb, begin, read, scored, write
from fstep.kernels.cuda.launching import launch, padded
from fstep.kernels.decoding import Past, Place
from fstep.kernels.reference import Kernel


def attend(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, place: Place) -> Tensor:
    q, k, v = (x.to(past.own_k.dtype).contiguous() for x in (q, k, v))
    (rows, heads, width), (_, key_heads, samples, steps, value_width) = q.shape, past.own_v.shape
    output, group = q.new_empty(rows, heads, value_width), heads // key_heads
    tensors = q, k, v, None if kernel.sinks is None else kernel.sinks.float(), output, *past, *place[:3]
    settings = kernel.scale, float(kernel.softcap or 0) or None, kernel.window or None
    sizes = [size for side in (group, width, value_width) for size in (side, padded(side))]
    keys = 64 if max(width, value_width) <= 128 else 32
    lengths = past.prompt_k.shape[2], samples, steps
    launch(_decode, (rows, key_heads), *tensors, *lengths, *settings, *sizes, keys, num_warps=4, num_stages=2)
    return output


# fmt: off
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
