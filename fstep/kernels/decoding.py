"""Attention for one new token of each sample, to its prompt's keys and to its own."""

from typing import Any, NamedTuple

import attrs
import torch
from einops import rearrange
from torch import Tensor

from fstep.kernels.attention import Sizes
from fstep.kernels.choice import HALF, Candidate, Op, Shapes, choose
from fstep.kernels.reference import Kernel, softmax


class Past(NamedTuple):
    """One layer's keys and values."""

    prompt_k: Tensor
    """[prompts, heads, longest, width]"""
    prompt_v: Tensor
    own_k: Tensor
    """[prompts, heads, samples, steps, width]"""
    own_v: Tensor


class Place(NamedTuple):
    live: Tensor
    """The slot of each row: sample s of prompt p has p * samples + s."""
    lengths: Tensor
    """Of the prompts."""
    step: Tensor
    """How many tokens each sample has before this one. It lies on the device, so that a graph can be replayed."""
    most: int
    """A bound on `step + 1`, which the host knows."""


def attend(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, place: Place) -> Tensor:
    """[rows, heads, width] in and out. It adds `k` and `v` to `past`."""
    output: Tensor = choose(DECODING, Shapes.of(q, Sizes.of(kernel, q, v)))(kernel, q, k, v, past, place)
    return output


def _reference(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, place: Place) -> Tensor:
    (prompt_k, prompt_v, own_k, own_v), (live, lengths, step, seen) = past, place
    (prompts, heads, longest, _), samples = prompt_k.shape, own_k.shape[2]
    prompt, sample, steps = live // samples, live % samples, step.expand(len(live))
    own_k[prompt, :, sample, steps], own_v[prompt, :, sample, steps] = k.to(own_k), v.to(own_v)
    # `query` runs over the query heads of one key head.
    grid = prompt_k.new_zeros(prompts, heads, samples, q.shape[1] // heads, q.shape[2])
    grid[prompt, :, sample] = rearrange(q, "live (head query) width -> live head query width", head=heads).to(grid)
    scores = kernel.scores(torch.cat([_by_prompt(grid, prompt_k.mT), grid @ own_k[:, :, :, :seen].mT], dim=-1))

    places = torch.arange(max(longest, seen), device=q.device)
    in_prompt, in_own = lengths[:, None] + step - places[:longest], (step - places[:seen]).expand(prompts, -1)
    hidden = torch.cat([in_prompt <= step, in_own < 0], dim=1)
    hidden = hidden | (torch.cat([in_prompt, in_own], dim=1) >= kernel.window) if kernel.window else hidden
    sinks = None if kernel.sinks is None else kernel.sinks.view(heads, 1, -1, 1)
    weights = softmax(scores.masked_fill(hidden[:, None, None, None], -torch.inf), sinks).to(own_v)
    mixed = _by_prompt(weights[..., :longest], prompt_v) + weights[..., longest:] @ own_v[:, :, :, :seen]
    return rearrange(mixed[prompt, :, sample], "live head query width -> live (head query) width")


def _by_prompt(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows @ matrix, where a prompt's matrix meets its whole group at once."""
    product = rearrange(rows, "prompt head sample query x -> prompt head (sample query) x") @ matrix
    return rearrange(product, "prompt head (sample query) y -> prompt head sample query y", sample=rows.shape[2])


def _example(shapes: Shapes) -> tuple[Any, ...]:
    sizes, heads = shapes.sizes, shapes.sizes.key_heads
    widths = {"k": sizes.width, "v": sizes.value_width}
    q = shapes.random(3, sizes.heads, sizes.width, scale=3).detach()
    k, v, *past = (
        shapes.random(*rows, width, name=name).detach()
        for rows in ((3, heads), (2, heads, 170), (2, heads, 2, 80))
        for name, width in widths.items()
    )
    sinks = shapes.random(sizes.heads, dtype=torch.float32, scale=5).detach() if sizes.sinks else None
    live, lengths, step = (torch.tensor(x, device=shapes.device) for x in ([0, 1, 3], [170, 5], 70))
    return attrs.evolve(sizes.kernel(), sinks=sinks), q, k, v, Past(*past), Place(live, lengths, step, 80)


def _fits_flash(sizes: Sizes) -> bool:
    return sizes.width == sizes.value_width and not (sizes.windowed or sizes.capped or sizes.sinks or sizes.dropout)


DECODING = Op(
    "decoding",
    _reference,
    _example,
    (
        Candidate("fstep", "fstep.kernels.cpu.decoding:attend", "cpu", (torch.float32,), _fits_flash),
        Candidate("triton", "fstep.kernels.cuda.decoding:attend", "cuda", HALF, lambda s: s.fits_triton),
    ),
)
