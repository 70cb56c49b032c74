"""A causal depthwise convolution on a forest: each node's window is its ancestors."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fstep.kernels.forest import Forest, Ints, upload


def convolve(x: Tensor, taps: Tensor, sources: Tensor) -> Tensor:
    """Convolve `x`, [nodes, channels], with `taps`, [width, channels]. `sources` has each node's row for each tap."""
    padded = functional.pad(x, (0, 0, 0, 1))
    output = x * taps[-1]
    for tap, rows in zip(taps[:-1], sources.T, strict=False):
        output = torch.addcmul(output, padded.index_select(0, rows), tap)
    return output


def ancestors(forest: Forest, reach: int) -> Tensor:
    """[nodes, reach + 1]: each node's ancestors, the farthest first, and then itself. One past the last is nobody."""
    return upload(_ancestors(forest, reach), forest.depth.device)


def _ancestors(forest: Forest, reach: int) -> Ints:
    nobody = len(forest.depth)
    parents = np.append(forest.parents() % (nobody + 1), nobody)
    columns = [np.arange(nobody)]
    for _ in range(reach):
        columns.append(parents[columns[-1]])
    return np.stack(columns[::-1], 1)


def within(forest: Forest, reach: int, start: int, stop: int) -> tuple[Tensor, list[int], list[int]]:
    """For the nodes from `start` to `stop`: `ancestors`, the earlier nodes that they read, and their own that later
    nodes read. The rows are numbered from `start`, and those earlier nodes follow them."""
    table = _ancestors(forest, reach)
    inside, later = table[start:stop], table[stop:]
    taken = np.unique(inside[inside < start])
    handed = np.unique(later[(later >= start) & (later < stop)])
    rows = np.where(inside < start, len(inside) + np.searchsorted(taken, inside), inside - start)
    rows = np.where(inside == len(table), len(inside) + len(taken), rows)  # nobody
    return upload(np.pad(rows, ((0, len(taken)), (0, 0))), forest.depth.device), taken.tolist(), handed.tolist()


def windows(x: Tensor, rows: Tensor) -> Tensor:
    """The rows of `x`, [nodes, channels], that some rows of `ancestors` name."""
    return x[rows.clamp(max=len(x) - 1)] * (rows < len(x))[..., None]
