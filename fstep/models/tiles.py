"""Attention for short sequences on CPU, as plain matmuls on tiles of the forest.

torch's fused kernel computes the whole square of a short sequence, at half the speed of a matmul. A tile is a run of
nodes against the nodes that any of them sees, so a shared prefix is neither copied nor attended from twice.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from fstep.data.forest import Forest

LONGEST = 1024
"""The weights are kept for backward, so beyond this the fused kernel's memory wins."""
_ROWS = 96
_OVERHEAD = 2048  # the pairs that take as long as starting a tile does


class Tile(NamedTuple):
    rows: slice
    keys: slice | Tensor
    bias: Tensor
    """[rows, 1, keys]: 0 where the node sees the key, else -inf."""


class _Run(NamedTuple):
    """The last `rows` nodes of `path` are the queries."""

    path: NDArray[np.int64]
    rows: int


def plan(forest: Forest, window: int | None) -> list[Tile]:
    groups: list[tuple[list[_Run], NDArray[np.int64]]] = []
    paths = np.split(forest.paths.numpy(), np.cumsum([span.length for span in forest.spans]))
    for span, path in zip(forest.spans, paths, strict=False):
        pieces = -(-(span.length - span.shared) // _ROWS)
        for start, stop in itertools.pairwise(np.linspace(span.shared, span.length, pieces + 1).round().astype(int)):
            run = _Run(path[max(0, start - window + 1) if window else 0 : stop], stop - start)
            runs, keys = groups[-1] if groups else ([], run.path)
            rows, union = sum(other.rows for other in runs), np.union1d(keys, run.path)
            waste = (rows + run.rows) * len(union) - rows * len(keys) - run.rows * len(run.path)
            if runs and waste < _OVERHEAD and rows + run.rows <= _ROWS:
                groups[-1] = [*runs, run], union
            else:
                groups.append(([run], run.path))
    return [_tile(runs, keys, window) for runs, keys in groups]


def _tile(runs: list[_Run], keys: NDArray[np.int64], window: int | None) -> Tile:
    blocks = []
    for path, rows in runs:
        distance = np.arange(len(path) - rows, len(path))[:, None] - np.arange(len(path))
        seen = (distance >= 0) & (distance < (window or len(path)))
        blocks.append(np.full((rows, len(keys)), -np.inf, np.float32))
        blocks[-1][:, np.searchsorted(keys, path)] = np.where(seen, 0, -np.inf)
    bias, first, end = torch.from_numpy(np.concatenate(blocks)), int(keys[0]), int(keys[-1]) + 1
    unbroken = end - first == len(keys)
    return Tile(slice(end - len(bias), end), slice(first, end) if unbroken else torch.tensor(keys), bias[:, None])


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, tiles: list[Tile]) -> Tensor:
    """[nodes, heads, width] in and out."""
    grouped = q.unflatten(1, (k.shape[1], -1))
    output: Tensor = _Tiled.apply(grouped, k, v, scale, tiles)  # type: ignore[no-untyped-call]
    return output.flatten(1, 2)


def _rows(x: Tensor, tile: Tile) -> Tensor:
    """From [nodes, key heads, group, width] to [key heads, rows x group, width]: a key meets its whole group."""
    return x[tile.rows].transpose(0, 1).flatten(1, 2)


def _put(x: Tensor, tile: Tile, rows: Tensor) -> None:
    x[tile.rows] = rows.unflatten(1, (-1, x.shape[2])).transpose(0, 1)


def _keys(x: Tensor, tile: Tile) -> Tensor:
    return (x[tile.keys] if isinstance(tile.keys, slice) else x.index_select(0, tile.keys)).transpose(0, 1)


def _add(x: Tensor, tile: Tile, keys: Tensor) -> None:
    if isinstance(tile.keys, slice):
        x[tile.keys].add_(keys.transpose(0, 1))
    else:
        x.index_add_(0, tile.keys, keys.transpose(0, 1))


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, tiles: list[Tile]) -> Tensor:
        output, kept = q.new_empty(*q.shape[:-1], v.shape[-1]), []
        for tile in tiles:
            scores = torch.bmm(_rows(q, tile), _keys(k, tile).mT)
            by_node = scores.unflatten(1, (-1, q.shape[2]))
            torch.add(tile.bias, by_node, alpha=scale, out=by_node)
            kept.append(torch.softmax(scores, -1, out=scores))
            _put(output, tile, torch.bmm(scores, _keys(v, tile)))
        ctx.save_for_backward(q, k, v, *kept)
        ctx.scale, ctx.tiles = scale, tiles
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        by_q, by_k, by_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        for tile, weights in zip(ctx.tiles, kept, strict=True):
            upstream = _rows(grad, tile)
            _add(by_v, tile, torch.bmm(weights.mT, upstream))
            by_weights = torch.bmm(upstream, _keys(v, tile).mT)
            by_scores = torch._softmax_backward_data(by_weights, weights, -1, weights.dtype)
            _put(by_q, tile, torch.bmm(by_scores, _keys(k, tile)))
            _add(by_k, tile, torch.bmm(by_scores.mT, _rows(q, tile)))
        return by_q.mul_(ctx.scale), by_k.mul_(ctx.scale), by_v, None, None
