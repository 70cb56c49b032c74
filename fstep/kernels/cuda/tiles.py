"""The sizes of the attention kernels' tiles. A few are tried on each kind of card, and the fastest is kept."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from fstep.kernels import attention, timing
from fstep.kernels.choice import Shapes
from fstep.kernels.cuda.launching import padded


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

Trial = Callable[[str, Tile, tuple[Any, ...]], timing.Work]
"""`trial(stage, tile, arguments)` gives the work of that kernel, for one call of `attention.workload`."""


def fastest_tile(stage: str, shapes: Shapes, trial: Trial) -> Tile:
    """The tile for one of the kernels in `TILES`. Those that the card has no room for are left out."""
    tiles = _options(stage, max(shapes.sizes.width, shapes.sizes.value_width))

    def works() -> dict[str, timing.Work]:
        calls = attention.workload(shapes)
        fitting: dict[str, timing.Work] = {}
        for name, tile in tiles.items():
            work = functools.partial(_run_all, [trial(stage, tile, call) for call in calls])
            with contextlib.suppress(OutOfResources):
                work()
                fitting[name] = work
        if not fitting:
            raise RuntimeError("no tile fits this card's shared memory")
        return fitting

    what = f"tile of attention's {stage}, {shapes.dtype}, {shapes.sizes}"
    return tiles[timing.fastest(shapes.device, what, list(tiles), works)]


@functools.cache
def _options(stage: str, width: int) -> dict[str, Tile]:
    return {str(tile): tile for tile in TILES[stage][max(64, padded(width))]}


@torch.no_grad()
def _run_all(works: list[timing.Work]) -> None:
    for work in works:
        work()
