"""Which tiles of the attention matrix a forest needs. It is worked out on the host, once for all layers.

Put the sequences in depth-first order, and those that pass through a node are a range of them, from `first` to `last`.
Node i sees node j if j is no later than i, and i's first sequence is in j's range.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fstep.data.batch.forest import Forest, to_device
from fstep.data.batch.split import Chunk

ROUND = 128
"""The nodes are padded to a multiple of this, which every tile's sides divide."""


class Visits(NamedTuple):
    tree: Tensor
    """[3, padded nodes]: first, last and depth."""
    bounds: Tensor
    """Program p visits `blocks[bounds[2p]:bounds[2p + 1]]` without a mask, and from there to `bounds[2p + 2]` with."""
    blocks: Tensor


def plan(
    forest: Forest, window: int | None, queries: int, keys: int, by_key: bool, chunk: Chunk | None = None
) -> Visits:
    """For tiles of `queries` x `keys` nodes. A program has a block of queries, or with `by_key` a block of keys.

    With a `chunk`, the queries are this rank's nodes of it, and the keys and the tree end with it.
    """
    tree = _tree(forest.on_host, chunk.stop if chunk else len(forest.tokens))
    table = np.concatenate([tree, np.arange(tree.shape[1])[None]])
    asking = table[:, _padded(chunk.nodes)] if chunk else table
    by_query, of_keys = asking.reshape(4, -1, 1, queries), table.reshape(4, 1, -1, keys)
    q_low, q_high, k_low, k_high = by_query.min(-1), by_query.max(-1), of_keys.min(-1), of_keys.max(-1)
    first, last, depth, node = range(4)
    reach = window or tree.shape[1] + 1
    some = (k_low[node] <= q_high[node]) & (k_low[first] <= q_high[first]) & (q_low[first] <= k_high[last])
    some &= q_low[depth] - k_high[depth] < reach
    every = (k_high[node] <= q_low[node]) & (k_high[first] <= q_low[first]) & (q_high[first] <= k_low[last])
    every &= q_high[depth] - k_low[depth] < reach
    kinds = np.stack([kind.T if by_key else kind for kind in (every, some & ~every)], 1)
    bounds = np.concatenate([[0], kinds.sum(-1).cumsum()])
    arrays = tree, bounds, kinds.nonzero()[2]
    return Visits(*(to_device(torch.from_numpy(x.astype(np.int32)), forest.tokens.device) for x in arrays))


def query_nodes(forest: Forest, chunk: Chunk) -> Tensor:
    return to_device(torch.from_numpy(_padded(chunk.nodes).astype(np.int32)), forest.tokens.device)


def _padded(nodes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.pad(nodes, [(0, 0)] * (nodes.ndim - 1) + [(0, -nodes.shape[-1] % ROUND)], "edge")


def _tree(forest: Forest, nodes: int) -> NDArray[np.int64]:
    paths = np.split(forest.paths.numpy(), np.cumsum([span.length for span in forest.spans])[:-1])
    tree = np.stack([forest.depth.numpy()] * 3)
    ordered = list(enumerate(sorted(paths, key=lambda path: path.astype(">u4").tobytes())))
    for (rank, path), (earlier, other) in zip(ordered, reversed(ordered), strict=True):
        tree[1, path], tree[0, other] = rank, earlier
    return _padded(tree[:, :nodes])
