"""Seeded permutations from integer arithmetic alone, so that no library's version can change an order."""

import hashlib
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1
_ROUNDS = 8

Bits = TypeVar("Bits", int, NDArray[Any])


def key_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode()).digest()[:8], "little")


def mix(value: Bits) -> Bits:
    """SplitMix64's finalizer: a bijection of 64-bit values, for an int or an array of uint64."""
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB & _MASK
    mixed: Bits = value ^ (value >> 31)
    return mixed


def permute(indices: NDArray[np.int64], size: int, key: int) -> NDArray[np.int64]:
    """Where `indices` go in the permutation of range(size) that `key` picks, without building the rest of it.

    A Feistel network permutes the next even power of two, and is applied again until the result is in range.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 3)  # fewer bits would favour some orders
    low = (1 << half) - 1
    found, moving = indices.astype(np.uint64), np.arange(len(indices))
    while len(moving):
        left, right = found[moving] >> half, found[moving] & low
        for turn in range(_ROUNDS):
            left, right = right, left ^ (mix(right ^ (key ^ (turn << 56))) & low)
        found[moving] = left << half | right
        moving = moving[found[moving] >= size]
    return found.astype(np.int64)
