"""Attention while sampling, without gradients.

`attend` takes one new token of each sample, which sees its prompt's keys and its own. `resume` takes a later turn, in
which each sequence's new tokens see its cached ones and each other.
"""

import math
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from fstep.kernels.attention import Kernel, Planned, Sizes, flash_candidates, softmax, triton_candidate
from fstep.kernels.choice import HALF, ON_CPU, Candidate, Op, Shapes, choose
from fstep.kernels.forest import ExampleForest, Forest

_PAGE = 32  # a CPU reads the keys of this many tokens at once, so its cache holds a multiple of them
# From this many samples of a prompt of this many tokens, a CPU attends to it for all of them at once.
_GROUP = 4
_LONG = 170


class Past(NamedTuple):
    """One layer's keys and values: the prompts', and each sample's own."""

    prompt_k: Tensor
    """[prompts, heads, longest, width]"""
    prompt_v: Tensor
    own_k: Tensor
    """[prompts, heads, samples, steps, width]"""
    own_v: Tensor
    tables: tuple[Tensor, ...] = ()
    """On a CPU, the memory of all the keys, as rows of `_PAGE` tokens, and of all the values, as a row a token."""
    group_k: Tensor | None = None
    """On a CPU, for many samples of long prompts: `prompt_k` again, but contiguous."""

    @classmethod
    def of(cls, k: Tensor, v: Tensor, samples: int, steps: int) -> "Past":
        """The prompts' keys and values, with zeros for `steps` tokens of each sample."""
        prompts, heads, longest, _ = k.shape
        if not k.is_cpu:
            own_k, own_v = (x.new_zeros(prompts, heads, samples, steps, x.shape[-1]) for x in (k, v))
            return cls(k.contiguous(), v.contiguous(), own_k, own_v)
        shapes = (prompts, heads, _in_pages(longest)), (prompts, heads, samples, _in_pages(steps))
        tokens = [math.prod(shape) for shape in shapes]
        keys, values = (x.new_zeros(sum(tokens), x.shape[-1]) for x in (k, v))
        prompt_k, own_k = (x.view(*s[:-1], -1, s[-1]).mT for x, s in zip(keys.split(tokens), shapes, strict=True))
        prompt_v, own_v = (x.view(*s, -1) for x, s in zip(values.split(tokens), shapes, strict=True))
        prompt_k[:, :, :longest] = k
        prompt_v[:, :, :longest] = v
        group_k = prompt_k.contiguous() if _is_large(samples, longest) and k.shape == v.shape else None
        return cls(prompt_k, prompt_v, own_k, own_v, (keys.view(-1, _PAGE), values), group_k)

    @staticmethod
    def tokens(device: torch.device, longest: int, samples: int, steps: int) -> int:
        """The room that one prompt and its samples take, in tokens. `group_k` has keys alone, so it counts half."""
        if device.type != "cpu":
            return longest + samples * steps
        return _in_pages(longest) * (3 if _is_large(samples, longest) else 2) // 2 + samples * _in_pages(steps)

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for x in (*self[:4], self.group_k) if x is not None)


def _is_large(samples: int, longest: int) -> bool:
    return samples >= _GROUP and longest >= _LONG


def _in_pages(tokens: int) -> int:
    return tokens + -tokens % _PAGE


class Place(NamedTuple):
    """Where the new tokens lie in a `Past`."""

    live: Tensor
    """The slot of each row: sample s of prompt p has p * samples + s."""
    lengths: Tensor
    """Of the prompts."""
    step: Tensor
    """How many tokens each sample has before this one. It lies on the device, so that a graph can be replayed."""
    most: int
    """A bound on `step + 1`, which the host knows."""
    lookups: dict[tuple[Any, ...], "_Lookups"]
    """Empty at first. The layers of one pass share what they put here."""


def attend(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, place: Place) -> Tensor:
    """Add `k` and `v` to `past`, and attend to it. It is [rows, heads, width] in and out."""
    output: Tensor = choose(DECODING, Shapes.of(q, Sizes.of(kernel, q, v)))(kernel, q, k, v, past, place)
    return output


def _reference(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, place: Place) -> Tensor:
    prompt_k, prompt_v, own_k, own_v = past[:4]
    live, _, step, seen, _ = place
    prompts, heads, longest, _ = prompt_k.shape
    samples = own_k.shape[2]
    prompt, sample = live // samples, live % samples
    steps = step.expand(len(live))
    own_k[prompt, :, sample, steps] = k.to(own_k)
    own_v[prompt, :, sample, steps] = v.to(own_v)
    # `query` runs over the query heads of one key head.
    grid = prompt_k.new_zeros(prompts, heads, samples, q.shape[1] // heads, q.shape[2])
    grid[prompt, :, sample] = rearrange(q, "live (head query) width -> live head query width", head=heads).to(grid)
    scores = kernel.scores(torch.cat([_by_prompt(grid, prompt_k.mT), grid @ own_k[:, :, :, :seen].mT], dim=-1))
    hidden = _hidden(kernel, place, longest, seen)
    sinks = None if kernel.sinks is None else kernel.sinks.view(heads, 1, -1, 1)
    weights = softmax(scores.masked_fill(hidden[:, None, None, None], -torch.inf), sinks).to(own_v)
    mixed = _by_prompt(weights[..., :longest], prompt_v) + weights[..., longest:] @ own_v[:, :, :, :seen]
    return rearrange(mixed[prompt, :, sample], "live head query width -> live (head query) width")


def _hidden(kernel: Kernel, place: Place, longest: int, seen: int) -> Tensor:
    """For each prompt, which of its `longest` keys and of a sample's first `seen` the new token does not see."""
    positions = torch.arange(max(longest, seen), device=place.live.device)
    to_prompt = place.lengths[:, None] + place.step - positions[:longest]  # the distances from the new token
    to_own = (place.step - positions[:seen]).expand(len(to_prompt), -1)
    hidden = torch.cat([to_prompt <= place.step, to_own < 0], dim=1)
    return hidden | (torch.cat([to_prompt, to_own], dim=1) >= kernel.window) if kernel.window else hidden


def _by_prompt(rows: Tensor, matrix: Tensor) -> Tensor:
    """rows @ matrix, where a prompt's matrix meets its whole group at once."""
    product = rearrange(rows, "prompt head sample query x -> prompt head (sample query) x") @ matrix
    return rearrange(product, "prompt head (sample query) y -> prompt head sample query y", sample=rows.shape[2])


def attend_on_cpu(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, past: Past, place: Place) -> Tensor:
    """Both products as weighted sums of a table's rows, which is what an embedding bag computes.

    With so few queries for each key, that is three times as fast as a batch of matmuls or torch's fused attention. It
    also skips the samples that have ended, and oneDNN sees no new shape.
    """
    keys, values = past.tables
    grouped = past.group_k is not None and kernel.fusable
    sizes = q.shape, v.shape, kernel.window, grouped
    if sizes not in place.lookups:
        place.lookups[sizes] = _Lookups.of(kernel, q, past, place, grouped)
    lookups = place.lookups[sizes]
    keys.view(-1).index_copy_(0, lookups.new_keys.flatten(), k.to(keys.dtype).flatten())
    values.index_copy_(0, lookups.new_values, v.to(values.dtype).flatten(0, 1))
    products = lookups.scores(keys, q.unsqueeze(2)).view(*q.shape[:2], -1)
    if kernel.softcap:
        scores = kernel.scores(products.float()) + lookups.mask
    else:
        scores = torch.add(lookups.mask, products, alpha=kernel.scale)
    if grouped:  # the prompt is one more score, the log of its sum, whose value is its output
        shared, log_sum = _to_prompts(kernel, q, past, place, lookups.prompt_mask)
        weights = torch.cat([scores, log_sum], -1).softmax(-1)
        return lookups.outputs(values, weights[..., :-1]).view(q.shape).addcmul_(weights[..., -1:], shared)
    weights = softmax(scores, None if kernel.sinks is None else kernel.sinks[:, None])
    return lookups.outputs(values, weights).view(*q.shape[:2], -1)


def _to_prompts(kernel: Kernel, q: Tensor, past: Past, place: Place, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's attention to its prompt alone, and the log of its softmax's sum, by torch's fused kernel."""
    assert past.group_k is not None
    prompts, heads, samples, _, width = past.own_k.shape
    slots = past.own_k.new_zeros(prompts * samples, *q.shape[1:]).index_copy_(0, place.live, q.to(past.own_k.dtype))
    queries = slots.view(prompts, samples, heads, -1, width).transpose(1, 2).flatten(2, 3)
    flash = torch._scaled_dot_product_flash_attention_for_cpu  # noqa: SLF001
    output, log_sum = flash(queries, past.group_k, past.prompt_v, attn_mask=mask, scale=kernel.scale)

    def by_row(x: Tensor) -> Tensor:
        x = x.unflatten(2, (samples, -1)).transpose(1, 2).reshape(len(slots), q.shape[1], -1)
        return x.index_select(0, place.live)

    return by_row(output), by_row(log_sum)


class _Bags:
    """Weighted sums of the rows of a table: one over each run of `indices` along their last axis."""

    def __init__(self, indices: Tensor, dtype: torch.dtype) -> None:
        self._indices = indices.flatten()
        self._starts = torch.arange(0, indices.numel(), indices.shape[-1], dtype=indices.dtype)
        self._weights = torch.empty(indices.shape, dtype=dtype)
        self._flat = self._weights.view(-1)

    def __call__(self, table: Tensor, weights: Tensor) -> Tensor:
        self._weights.copy_(weights)
        bags = torch._embedding_bag_forward_only  # noqa: SLF001  autocast would cast the public one's table to fp32
        return bags(table, self._indices, self._starts, False, 0, False, self._flat)[0]


class _Lookups(NamedTuple):
    """Where one pass writes and reads in `Past.tables`. If it is `grouped`, the bags leave out the prompts."""

    new_keys: Tensor
    new_values: Tensor
    scores: _Bags
    """For each row, query head and page, the rows that hold that page's keys."""
    outputs: _Bags
    """For each row and query head, the values of all its tokens."""
    mask: Tensor
    prompt_mask: Tensor

    @classmethod
    def of(cls, kernel: Kernel, q: Tensor, past: Past, place: Place, grouped: bool) -> "_Lookups":
        prompts, heads, longest, width = past.prompt_k.shape
        samples, steps = past.own_k.shape[2:4]
        step = int(place.step)
        seen = _in_pages(step + 1)
        prompt, sample = np.divmod(place.live.numpy()[:, None, None], samples)
        # The first token of each row's prompt and of its sample, for each key head.
        head = prompt * heads + np.arange(heads)[:, None]
        shared = head * longest
        own = prompts * heads * longest + (head * samples + sample) * steps
        across = np.arange(width)

        def pages(first: Any, length: int, used: int) -> Any:
            return (first[..., None] * width + across * length + np.arange(0, used, _PAGE)[:, None]) // _PAGE

        def bags(*parts: Any) -> _Bags:
            indices = np.concatenate(parts, 2, dtype=np.int32).repeat(q.shape[1] // heads, 1)
            return _Bags(torch.from_numpy(indices), past.own_k.dtype)

        filled = longest if grouped else _in_pages(int(place.lengths.numpy()[prompt].max()))
        used = 0 if grouped else filled
        mask = torch.where(_hidden(kernel, place, filled, seen), -1e30, 0.0)  # a window may hide a whole prompt
        return cls(
            torch.from_numpy(own * width + across * steps + step),
            torch.from_numpy(own + step).flatten(),
            bags(pages(shared, longest, used), pages(own, steps, seen)),
            bags(shared + np.arange(used), own + np.arange(seen)),
            mask[prompt[:, 0], filled - used :],
            mask[:, None, None, :filled].contiguous(),
        )


def _example(shapes: Shapes) -> tuple[Any, ...]:
    sizes = shapes.sizes
    heads = sizes.key_heads
    widths = {"k": sizes.width, "v": sizes.value_width}
    q = shapes.random(3, sizes.heads, sizes.width, scale=3).detach()
    k, v, prompt_k, prompt_v, own_k, own_v = (
        shapes.random(*rows, width, name=name).detach()
        for rows in ((3, heads), (2, heads, _LONG), (2, heads, _GROUP, 80))
        for name, width in widths.items()
    )
    sinks = shapes.random(sizes.heads, dtype=torch.float32, scale=5).detach() if sizes.sinks else None
    live, lengths, step = (torch.tensor(x, device=shapes.device) for x in ([0, 1, 7], [_LONG, 5], 70))
    past = Past.of(prompt_k, prompt_v, _GROUP, 80)
    past.own_k[..., :80, :] = own_k
    past.own_v[..., :80, :] = own_v
    return attrs.evolve(sizes.kernel(), sinks=sinks), q, k, v, past, Place(live, lengths, step, 80, {})


DECODING = Op(
    "decoding",
    _reference,
    _example,
    (
        Candidate("fstep", f"{__name__}:attend_on_cpu", "cpu", ON_CPU),
        Candidate("triton", "fstep.kernels.cuda.attention:decode", "cuda", HALF, lambda sizes: sizes.fits_triton),
    ),
)


def after(new: Any, cached: list[int]) -> Any:
    """A copy of the forest `new`, which shares nothing, with so many cached tokens before each sequence."""
    spans = (span._replace(length=n + span.length, shared=n) for span, n in zip(new.spans, cached, strict=True))
    return attrs.evolve(new, spans=tuple(spans))


def resume(forest: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    """Attend from the forest's nodes to keys that have a row for each token. A span's `shared` tokens were cached."""
    function = choose(RESUMED_ATTENTION, Shapes.of(q, Sizes.of(kernel, q, v)))
    output: Tensor = function(forest, kernel, q, k, v, planned)
    return output


def _resumed_reference(forest: Forest, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, planned: Planned) -> Tensor:
    return kernel(forest, q, k, v)


def _resumed_example(shapes: Shapes) -> tuple[Any, ...]:
    sizes = shapes.sizes
    new, cached = [70, 1, 9], [100, 65, 2]
    forest = after(ExampleForest.of(([n] * length for n, length in enumerate(new)), shapes.device), cached)
    q = shapes.random(sum(new), sizes.heads, sizes.width).detach()
    k = shapes.random(sum(new + cached), sizes.key_heads, sizes.width, name="k").detach()
    v = shapes.random(sum(new + cached), sizes.key_heads, sizes.value_width, name="v").detach()
    sinks = shapes.random(sizes.heads, dtype=torch.float32, scale=3).detach() if sizes.sinks else None
    return forest, attrs.evolve(sizes.kernel(), sinks=sinks), q, k, v, forest.planned


RESUMED_ATTENTION = Op(
    "attention of later turns",
    _resumed_reference,
    _resumed_example,
    (*flash_candidates("resume"), triton_candidate("resume")),
)
