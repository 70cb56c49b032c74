"""Each way to attend over a forest, against a loop over its nodes."""

import itertools
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fstep.data import Example, Tokens
from fstep.data.batch.forest import forest
from fstep.kernels.cpu import tiles
from fstep.kernels.cuda import varlen
from fstep.kernels.reference import Kernel

# Two letters, so that sequences share prefixes of every depth, repeat, and end inside one another.
SEQUENCES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=14), min_size=1, max_size=6)
WINDOWS = st.sampled_from([None, 1, 3, 20])


def by_node(batch, q, k, v, window):
    rows = {}
    for path in batch.paths.split([span.length for span in batch.spans]):
        for depth, node in enumerate(path.tolist()):
            seen = path[max(0, depth + 1 - (window or 99)) : depth + 1]
            keys, values = (x[seen].repeat_interleave(2, 1) for x in (k, v))
            rows[node] = torch.einsum("sh,shd->hd", (0.3 * (keys * q[node]).sum(-1)).softmax(0), values)
    return torch.stack([rows[node] for node in range(len(q))])


def assert_attends(way, sequences, window, tolerance=1e-5):
    batch = forest([Example((Tokens(ids, [0] * len(ids)),)) for ids in sequences])
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (torch.randn(len(batch.tokens), heads, 8, generator=generator) for heads in (4, 2, 2, 4))
    inputs = [x.requires_grad_() for x in inputs]
    outputs = way(batch, *inputs).float(), by_node(batch, *inputs, window)
    found, wanted = ([output, *torch.autograd.grad(output, inputs, upstream)] for output in outputs)
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


@given(SEQUENCES, WINDOWS, *map(st.sampled_from, ([2, 8, 96], [1, 20, 4096], [0, 48], [0, 16, 999])))
def test_tiles_attend_to_exactly_the_ancestors(sequences, window, queries, keys, slack, copy):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_QUERIES": queries, "_KEYS": keys, "_SLACK": slack, "_COPY": copy}.items():
            patch.setattr(tiles, name, value)
        assert_attends(lambda b, *qkv: tiles.attend(*qkv, 0.3, tiles.plan(b, window, 2, 2)), sequences, window)


@given(SEQUENCES, WINDOWS)
def test_the_plain_kernel_attends_to_exactly_the_ancestors(sequences, window):
    assert_attends(Kernel(0.3, window), sequences, window)


def test_the_pairs_that_tiles_compute_grow_with_the_pack_not_with_its_square():
    def pairs(count):
        batch = forest([Example((Tokens([n] * 150, [0] * 150),)) for n in range(count)])
        return sum(tile.bias.numel() for bundle in tiles.plan(batch, None, 1, 1).bundles for tile in bundle.tiles)

    assert pairs(40) == 10 * pairs(4) < 40 * 150**2


def flash(at_the_end=True):
    """The flash kernel's documented rule, since the kernel itself has no CPU form."""

    def kernel(q, k, v, queries, keys, most_queries, most_keys, *, scale, window_size):
        assert (q.dtype, queries.dtype, q.shape[1]) == (torch.bfloat16, torch.int32, k.shape[1])
        assert (queries.diff().max(), keys.diff().max(), keys[-1]) == (most_queries, most_keys, len(k))
        outputs = []
        for (a, b), (c, d) in zip(itertools.pairwise(queries), itertools.pairwise(keys), strict=True):
            behind = torch.arange(b - a)[:, None] + at_the_end * ((d - c) - (b - a)) - torch.arange(d - c)
            seen = (behind >= -window_size[1]) & ((behind <= window_size[0]) | (window_size[0] < 0))
            scores = torch.einsum("qhd,khd->hqk", q[a:b].float(), k[c:d].float()) * scale
            outputs.append(torch.einsum("hqk,khd->qhd", scores.where(seen, -torch.inf).softmax(-1), v[c:d].float()))
        return torch.cat(outputs)

    return kernel


@given(SEQUENCES, WINDOWS)
def test_the_flash_kernel_is_given_exactly_the_ancestors(sequences, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "varlen_attn", flash())
        kernel = Kernel(0.3, window)
        assert_attends(lambda b, *qkv: varlen.attend(b, *qkv, kernel, varlen.plan(b)), sequences, window, 0.05)


@pytest.mark.parametrize(("kernel", "good"), [(flash(), True), (flash(at_the_end=False), False), (None, False)])
def test_a_flash_kernel_that_is_wrong_or_missing_is_not_used(kernel, good, monkeypatch):
    monkeypatch.setattr(varlen, "varlen_attn", kernel or varlen.varlen_attn)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert varlen.proven.__wrapped__(torch.device("cpu"), 8, True) == good
    assert any("a sequence at a time" in str(warning.message) for warning in caught) != good
