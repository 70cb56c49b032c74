"""Cutting a forest into chunks, and dealing each among ranks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fstep.core.rank_group import RankGroup
from fstep.data import Example, Tokens
from fstep.data.batch import forest
from fstep.data.split import SMALLEST, split


def of_lengths(lengths, shared=0):
    rows = ([0] * shared + [n + 1] * length for n, length in enumerate(lengths))
    return forest([Example(tuple(Tokens(ids, [0] * len(ids)) for ids in rows))])


@given(st.lists(st.integers(5, 60), min_size=2, max_size=5), st.integers(1, 40), st.integers(2, 7))
def test_each_node_runs_once_and_every_rank_has_from_one_to_the_budget_of_each_chunk(lengths, budget, ranks):
    batch = of_lengths(lengths, shared=9)
    chunks = [chunk for rank in range(ranks) for chunk in split(batch, budget, RankGroup(rank, ranks)).chunks]
    assert sorted(np.concatenate([chunk.nodes for chunk in chunks])) == list(range(len(batch.tokens)))
    assert all(0 < len(chunk.nodes) <= max(budget, SMALLEST) for chunk in chunks)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize(("lengths", "shared"), [([8000], 0), ([900, 40], 6000), ([5000, *[100] * 30], 0)])
def test_the_ranks_attend_to_about_equally_many_keys(lengths, shared, ranks):
    batch = of_lengths(lengths, shared)
    for budget in (None, 700):
        for chunk in split(batch, budget, RankGroup(0, ranks)).chunks:
            keys = np.bincount(chunk.dealt.owners, batch.depth[chunk.start : chunk.stop] + 1)
            assert keys.max() < 1.05 * keys.mean()


def test_a_forest_within_the_budget_or_smaller_than_the_group_is_not_split():
    assert split(of_lengths([30]), 30, RankGroup()) is None
    assert split(of_lengths([2]), 30, RankGroup(1, 3)) is None
