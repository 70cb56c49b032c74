import numpy as np
import pytest

from fstep.data.batch import balance


@pytest.mark.parametrize("ranks", [1, 3, 16, 100])
@pytest.mark.parametrize("count", [0, 5, 1500])
def test_each_example_goes_to_the_least_loaded_rank_the_costliest_first(ranks, count):
    draw = np.random.default_rng(0)
    for cost in (draw.uniform(32, 224, count), draw.integers(1, 4, count) * 1.0, draw.pareto(1, count)):
        loads, expected = [0.0] * ranks, [[] for _ in range(ranks)]
        for index in sorted(range(count), key=lambda index: -cost[index]):
            rank = loads.index(min(loads))
            loads[rank] += cost[index]
            expected[rank].append(index)
        assert [part.tolist() for part in balance(cost, ranks)] == expected
