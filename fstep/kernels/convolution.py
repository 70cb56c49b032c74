"""A causal depthwise convolution on a forest: each node's window is its ancestors."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fstep.data.batch.forest import Forest, to_device


def ancestors(forest: Forest, reach: int) -> Tensor:
    """[nodes, reach + 1]: each node's ancestors, the farthest first, and then itself. One past the last is nobody."""
    nobody = len(forest.tokens)
    parents, columns = np.append(forest.parents() % (nobody + 1), nobody), [np.arange(nobody)]
    for _ in range(reach):
        columns.append(parents[columns[-1]])
    return to_device(torch.from_numpy(np.stack(columns[::-1], 1)), forest.tokens.device)


def windows(x: Tensor, rows: Tensor) -> Tensor:
    """The rows of `x`, [nodes, channels], that some rows of `ancestors` name."""
    return x[rows.clamp(max=len(x) - 1)] * (rows < len(x))[..., None]


def convolve(x: Tensor, taps: Tensor, sources: Tensor) -> Tensor:
    """`x` is [nodes, channels] and `taps` [width, channels]. `sources`, [nodes, width], has each tap's row."""
    padded, output = functional.pad(x, (0, 0, 0, 1)), x * taps[-1]
    for tap, rows in zip(taps[:-1], sources.T, strict=False):
        output = torch.addcmul(output, padded.index_select(0, rows), tap)
    return output
