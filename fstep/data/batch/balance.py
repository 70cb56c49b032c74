"""Balancing a window's examples over the ranks, by what they cost."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fstep.data.example import Example
from fstep.data.windows.window import sequence_lengths


def costs(examples: Sequence[Example], width: int) -> NDArray[np.float64]:
    """In tokens. A token takes about 24 width^2 FLOPs in a layer's matmuls, and 4 width for each that it attends to."""
    lengths, counts = sequence_lengths(examples)
    each = lengths * (1 + lengths / (12 * width))
    return np.bincount(np.repeat(np.arange(len(counts)), counts), each, len(counts)).astype(np.float64)


def balance(cost: NDArray[np.float64], ranks: int) -> list[list[int]]:
    """Each rank's indices: the costliest example first, each to the rank that has least so far."""
    parts: list[list[int]] = [[] for _ in range(ranks)]
    loads, order = [(0.0, rank) for rank in range(ranks)], np.argsort(-cost, kind="stable")
    for index, more in zip(order.tolist(), cost[order].tolist(), strict=True):
        load, rank = loads[0]
        parts[rank].append(index)
        heapq.heapreplace(loads, (load + more, rank))
    return parts
