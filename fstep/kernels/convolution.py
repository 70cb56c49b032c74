"""A causal depthwise convolution on a forest: each node's window is its ancestors."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fstep.data.batch import Forest, to_device


def ancestors(forest: Forest, reach: int) -> Tensor:
    """[nodes, reach + 1]: each node's ancestors, the farthest first, and then itself. One past the last is nobody."""
    nobody = len(forest.tokens)
    parents, columns = np.append(forest.parents() % (nobody + 1), nobody), [np.arange(nobody)]
    for _ in range(reach):
        columns.append(parents[columns[-1]])
    return to_device(torch.from_numpy(np.stack(columns[::-1], 1)), forest.tokens.device)


def within(forest: Forest, reach: int, start: int, stop: int) -> tuple[Tensor, list[int], list[int]]:
    """For the nodes from `start` to `stop`: `ancestors`, the earlier nodes that they read, and their own that later
    nodes read. The rows are numbered from `start`, and those earlier nodes follow them."""
    table, nobody = ancestors(forest.on_host, reach).numpy(), len(forest.tokens)
    own, later = table[start:stop], table[stop:]
    taken, handed = np.unique(own[own < start]), np.unique(later[(later >= start) & (later < stop)])
    rows = np.where(own < start, len(own) + np.searchsorted(taken, own), own - start)
    rows = np.pad(np.where(own == nobody, len(own) + len(taken), rows), ((0, len(taken)), (0, 0)))
    return to_device(torch.from_numpy(rows), forest.tokens.device), taken.tolist(), handed.tolist()


def windows(x: Tensor, rows: Tensor) -> Tensor:
    """The rows of `x`, [nodes, channels], that some rows of `ancestors` name."""
    return x[rows.clamp(max=len(x) - 1)] * (rows < len(x))[..., None]


def convolve(x: Tensor, taps: Tensor, sources: Tensor) -> Tensor:
    """`x` is [nodes, channels] and `taps` [width, channels]. `sources`, [nodes, width], has each tap's row."""
    padded, output = functional.pad(x, (0, 0, 0, 1)), x * taps[-1]
    for tap, rows in zip(taps[:-1], sources.T, strict=False):
        output = torch.addcmul(output, padded.index_select(0, rows), tap)
    return output
