"""Dealing a window's examples to the ranks, by what they cost."""

import heapq
from collections.abc import Sequence

from fstep.data.example import Example


def cost(example: Example, width: int) -> float:
    """In tokens. A token takes about 24 width^2 FLOPs in a layer's matmuls, and 4 width for each that it attends to."""
    return sum(len(tokens) * (1 + len(tokens) / (12 * width)) for tokens in example.sequences)


def deal(examples: Sequence[Example], ranks: int, width: int) -> list[list[Example]]:
    """The costliest first, each to the rank that has least so far."""
    if ranks == 1:
        return [list(examples)]
    parts: list[list[Example]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for example in sorted(examples, key=lambda example: -cost(example, width)):
        load, rank = loads[0]
        parts[rank].append(example)
        heapq.heapreplace(loads, (load + cost(example, width), rank))
    return parts
