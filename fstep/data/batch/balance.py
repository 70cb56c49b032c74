"""Balancing a window's examples over the ranks, by what they cost."""

import heapq
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fstep.data.example import Example
from fstep.data.windows.window import sequence_lengths

_WORTH_A_ROUND = 16


def costs(examples: Sequence[Example], width: int) -> NDArray[np.float64]:
    """In tokens. A token takes about 24 width^2 FLOPs in a layer's matmuls, and 4 width for each that it attends to."""
    lengths, counts = sequence_lengths(examples)
    each = lengths * (1 + lengths / (12 * width))
    return np.bincount(np.repeat(np.arange(len(counts)), counts), each, len(counts)).astype(np.float64)


def balance(cost: NDArray[np.float64], ranks: int) -> list[NDArray[np.intp]]:
    """Each rank's indices: the costliest example first, each to the rank that has least so far."""
    order = np.argsort(-cost, kind="stable")
    loads, homes = np.zeros(ranks), np.empty(len(order), np.intp)
    done = _in_rounds(cost[order], loads, homes)
    heap = sorted(zip(loads.tolist(), range(ranks), strict=True))
    for at, more in enumerate(cost[order[done:]].tolist(), done):
        load, homes[at] = heap[0]
        heapq.heapreplace(heap, (load + more, heap[0][1]))
    return np.split(order[np.argsort(homes, kind="stable")], np.cumsum(np.bincount(homes, minlength=ranks))[:-1])


def _in_rounds(cost: NDArray[np.float64], loads: NDArray[np.float64], homes: NDArray[np.intp]) -> int:
    """Place the first examples many at a time, as one at a time would, and say how many.

    The ranks take one each, least loaded first, until one that has taken its turn is the least loaded again.
    """
    done, count = 0, len(loads)
    while count >= _WORTH_A_ROUND and done < len(cost):
        turns = np.argsort(loads, kind="stable")[: len(cost) - done]
        after = loads[turns] + cost[done : done + len(turns)]
        overtaken = np.minimum.accumulate(after)[:-1] <= loads[turns[1:]]
        count = int(overtaken.argmax()) + 1 if overtaken.any() else len(turns)
        loads[turns[:count]], homes[done : done + count] = after[:count], turns[:count]
        done += count
    return done
