"""The tiles of Triton's attention: how large they are, and which of them a forest needs.

A few sizes are tried on each kind of card, and the fastest is kept. Which tiles to visit is worked out on the host,
once for all layers. Put the sequences in depth-first order, and those that pass through a node are a range of them,
from `first` to `last`. Node i sees node j if j is no later than i, and i's first sequence is in j's range.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Final, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton.runtime.errors import OutOfResources

from fstep.kernels import attention
from fstep.kernels.choice import Shapes, Work, fastest
from fstep.kernels.cuda import padded
from fstep.kernels.forest import Chunk, Forest, Ints, lengths_of, paths_of, upload

ROUND = 128
"""The nodes are padded to a multiple of this, which every tile's sides divide."""
LATER_TURN: Final = "later turn"
Part = Chunk | Literal["later turn"] | None
"""Which tokens are queries: this rank's nodes of a chunk, those of a later turn, or all."""

# No program takes more than this share of the keys' gradient, unless it has so few queries that dividing would not pay.
_PROGRAMS = 512
_FEWEST_QUERIES = 2048


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.queries} x {self.keys}, {self.warps} warps, {self.stages} stages"


# By kernel, and then by the head's width. Each takes seconds to compile, so they are few. The last of each row fits
# the 64 KB of shared memory that the smallest cards give a program.
TILES: dict[str, dict[int, tuple[Tile, ...]]] = {
    "output": {
        64: (Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)),
        128: (Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 2)),
        256: (Tile(64, 32, 8, 2), Tile(64, 16, 4, 2), Tile(32, 16, 4, 2)),
    },
    "queries' gradient": {
        64: (Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(64, 32, 4, 3)),
        128: (Tile(128, 64, 8, 3), Tile(64, 64, 4, 2), Tile(64, 32, 4, 2)),
        256: (Tile(64, 16, 8, 2), Tile(32, 16, 4, 2)),
    },
    "keys' gradient": {
        64: (Tile(64, 64, 4, 2), Tile(32, 64, 4, 3)),
        128: (Tile(64, 128, 8, 2), Tile(32, 64, 4, 3), Tile(16, 64, 4, 2)),
        256: (Tile(16, 32, 8, 2),),
    },
}

Trial = Callable[[str, Tile, tuple[Any, ...]], Work]
"""`trial(stage, tile, arguments)` gives the work of that kernel, for one call of `attention.workload`."""


class Visits(NamedTuple):
    tree: Tensor
    """[3, padded nodes]: first, last and depth."""
    bounds: Tensor
    """Program p visits `blocks[bounds[2p]:bounds[2p + 1]]` without a mask, and from there to `bounds[2p + 2]` with."""
    blocks: Tensor


class Pieces(NamedTuple):
    """How the programs divide the blocks of keys.

    A block that many queries see, such as a chat header's, would keep one program busy long after all others have
    ended. So several share it, and each writes its part of the gradient to a spare block after the real ones.
    """

    owners: Tensor
    """The block of keys that each program reads."""
    targets: Tensor
    """The block that it writes."""
    blocks: int
    """The real blocks and the spare ones."""
    divided: Tensor
    """The blocks that several programs share."""
    members: Tensor
    """[divided, spare]: 1 where the spare block is a part of the divided one."""

    def added(self, blocks: Tensor) -> Tensor:
        """`blocks`, with the spare ones added up into the real ones."""
        if len(self.divided):
            flat = blocks.flatten(1)
            spare = flat[-self.members.shape[1] :]
            with torch.autocast("cuda", enabled=False):
                flat.index_copy_(0, self.divided, self.members.to(flat.dtype) @ spare)
        return blocks


def fastest_tile(stage: str, shapes: Shapes, trial: Trial) -> Tile:
    """The tile for one of the kernels in `TILES`. Those that the card has no room for are left out."""
    tiles = _options(stage, max(shapes.sizes.width, shapes.sizes.value_width))

    def works() -> dict[str, Work]:
        calls = attention.workload(shapes)
        fitting: dict[str, Work] = {}
        for name, tile in tiles.items():
            work = functools.partial(_run_all, [trial(stage, tile, call) for call in calls])
            with contextlib.suppress(OutOfResources):
                work()
                fitting[name] = work
        if not fitting:
            raise RuntimeError("no tile fits this card's shared memory")
        return fitting

    what = f"tile of attention's {stage}, {shapes.dtype}, {shapes.sizes}"
    return tiles[fastest(shapes.device, what, list(tiles), works)]


@functools.cache
def _options(stage: str, width: int) -> dict[str, Tile]:
    return {str(tile): tile for tile in TILES[stage][max(64, padded(width))]}


@torch.no_grad()
def _run_all(works: list[Work]) -> None:
    for work in works:
        work()


def for_queries(forest: Forest, window: int | None, queries: int, keys: int, part: Part) -> Visits:
    """The visits for tiles of `queries` x `keys` nodes, where each program has a block of queries."""
    tree, kinds = _tiles(forest, window, queries, keys, part)
    bounds = np.concatenate([[0], kinds.sum(-1).cumsum()])
    return Visits(*_on_device(forest, tree, bounds, kinds.nonzero()[2]))


def for_keys(
    forest: Forest, window: int | None, queries: int, keys: int, key_heads: int, part: Part
) -> tuple[Visits, Pieces]:
    """As `for_queries`, where each program has a block of keys, or some of its visits."""
    tree, kinds = _tiles(forest, window, queries, keys, part)
    kinds = kinds.transpose(2, 1, 0)
    unmasked = kinds[:, 0].sum(-1)
    visits = kinds.sum((1, 2))
    longest = max(_FEWEST_QUERIES // queries, int(visits.sum()) * key_heads // _PROGRAMS)
    counts = np.maximum(1, -(-visits // longest))

    owners = np.repeat(np.arange(len(counts)), counts)
    number = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    first_visit = (visits.cumsum() - visits)[owners]
    starts, ends = (first_visit + visits[owners] * n // counts[owners] for n in (number, number + 1))
    first_masked = np.clip(first_visit + unmasked[owners], starts, ends)
    bounds = np.append(np.stack([starts, first_masked], 1), visits.sum())

    spare = counts[owners] > 1
    targets = np.where(spare, len(counts) + spare.cumsum() - 1, owners)
    divided = np.flatnonzero(counts > 1)
    members = divided[:, None] == owners[spare]
    *plan, device_owners, device_targets = _on_device(forest, tree, bounds, kinds.nonzero()[2], owners, targets)
    merging = (upload(x, forest.depth.device) for x in (divided, members))
    return Visits(*plan), Pieces(device_owners, device_targets, len(counts) + int(spare.sum()), *merging)


def query_nodes(forest: Forest, part: Part) -> Tensor:
    """Each query's index among the keys, on the device."""
    return _on_device(forest, _padded(_query_indices(forest, part)))[0]


def _tiles(forest: Forest, window: int | None, queries: int, keys: int, part: Part) -> tuple[Ints, NDArray[np.bool_]]:
    """The tree, and [query blocks, 2, key blocks]: the tiles that are needed without a mask, and those with one."""
    tree = _chains(forest) if isinstance(part, str) else _tree(forest, part.stop if part else len(forest.depth))
    table = np.concatenate([tree, np.arange(tree.shape[1])[None]])
    of_queries = table[:, _padded(_query_indices(forest, part))] if part else table
    of_queries, of_keys = of_queries.reshape(4, -1, 1, queries), table.reshape(4, 1, -1, keys)
    q_low, q_high, k_low, k_high = of_queries.min(-1), of_queries.max(-1), of_keys.min(-1), of_keys.max(-1)
    first, last, depth, node = range(4)
    reach = window or tree.shape[1] + 1
    some = (k_low[node] <= q_high[node]) & (k_low[first] <= q_high[first]) & (q_low[first] <= k_high[last])
    some &= q_low[depth] - k_high[depth] < reach
    every = (k_high[node] <= q_low[node]) & (k_high[first] <= q_low[first]) & (q_high[first] <= k_low[last])
    every &= q_high[depth] - k_low[depth] < reach
    return tree, np.stack([every, some & ~every], 1)


def _query_indices(forest: Forest, part: Part) -> Ints:
    if part and not isinstance(part, str):
        return part.nodes
    cached = np.array([span.shared for span in forest.spans])
    indices: Ints = np.arange(len(forest.depth)) + np.repeat(cached.cumsum(), lengths_of(forest) - cached)
    return indices


def _on_device(forest: Forest, *arrays: NDArray[np.integer[Any]]) -> list[Tensor]:
    return [upload(x.astype(np.int32), forest.depth.device) for x in arrays]


def _chains(forest: Forest) -> Ints:
    """The tree of whole sequences that share nothing."""
    lengths = lengths_of(forest)
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    depth = np.arange(len(sequence)) - (lengths.cumsum() - lengths)[sequence]
    return _padded(np.stack([sequence, sequence, depth]))


def _padded(nodes: Ints) -> Ints:
    return np.pad(nodes, [(0, 0)] * (nodes.ndim - 1) + [(0, -nodes.shape[-1] % ROUND)], "edge")


def _tree(forest: Forest, nodes: int) -> Ints:
    """[3, padded nodes]: first, last and depth of the first `nodes` nodes."""
    tree = np.stack([forest.on_host.depth.numpy()] * 3)
    ordered = list(enumerate(sorted(paths_of(forest), key=lambda path: path.astype(">u4").tobytes())))
    for (rank, path), (earlier, other) in zip(ordered, reversed(ordered), strict=True):
        tree[1, path] = rank
        tree[0, other] = earlier
    return _padded(tree[:, :nodes])
