"""Randomness that is derived from names, never carried from one call to the next."""

import hashlib
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

# The constants of the SplitMix64 and MurmurHash3 finalizers.
_ROUNDS_64 = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_ROUNDS_32 = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
_ROW = 4096  # of draws for rounding
_SEEDING = threading.RLock()


@frozen
class Key:
    """A point in a tree of random streams. `Key(seed).fold(step, "site")` is the same wherever it is computed.

    Args:
        seed: Any whole number from 0 to 2**63.

    Example:
        >>> key = fstep.Key(0).fold("noise", 7)
        >>> torch.rand(3, generator=key.generator()).equal(torch.rand(3, generator=key.generator()))
        True
    """

    seed: int

    def fold(self, *names: int | str) -> "Key":
        """An independent key for these `names`."""
        path = [int(self.seed), *(name if isinstance(name, str) else int(name) for name in names)]
        return Key(int.from_bytes(hashlib.blake2b(ascii(path).encode(), digest_size=8).digest()) >> 1)

    def generator(self, device: torch.device | str = "cpu") -> torch.Generator:
        """A fresh torch generator for this key, on `device`."""
        return torch.Generator(device).manual_seed(self.seed)


def dropout(x: Tensor, p: float, key: Key | None, ids: Tensor) -> Tensor:
    """Dropout whose mask for a row depends on the key and that row's id, so it is the same in any split.

    Within a row, a value is known by its index in each dimension, so padding at their ends changes no mask.

    Args:
        x: The input.
        p: The probability of dropping a value.
        key: Give each site its own: `context.key and context.key.fold("hidden")`. With None, `x` is returned.
        ids: An integer for each row of `x`, or for each entry of its leading dimensions, such as the example's index.

    Example:
        >>> x, ids = torch.ones(4, 8), torch.arange(4)
        >>> fstep.dropout(x, 0.5, fstep.Key(0), ids)[2:].equal(fstep.dropout(x[2:], 0.5, fstep.Key(0), ids[2:]))
        True
    """
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability must be between 0 and 1, not {p}.")
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"Dropout needs one id a row: the input is {tuple(x.shape)} and ids is {tuple(ids.shape)}. The rows must "
            "be the first dimension wherever there is dropout, as with batch_first=True."
        )
    if key is None or p == 0:
        return x
    columns, *others = (torch.arange(size, device=x.device) for size in x.shape[ids.ndim :] or [1])
    for indices in others:
        columns = combine(columns[:, None], indices).flatten()
    return drop(x, p, key, ids.to(x.device), columns)


def drop(x: Tensor, p: float, key: Key, rows: Tensor, columns: Tensor) -> Tensor:
    """Dropout on `x`, which holds one value for each row id and column id."""
    if p == 1:
        return x * 0
    kept = random_bits(key, rows, columns) >= threshold(p)
    return x * kept.view(x.shape) / (1 - p)


def threshold(p: float) -> int:
    """Dropout keeps a value whose random bits are at least this."""
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def random_bits(key: Key, rows: Tensor, columns: Tensor) -> Tensor:
    """Uniform int32s of shape [*rows.shape, len(columns)], each a function of (key, row id, column id) alone.

    A hash, unlike a generator, gives the same draw in any batch and on any device.
    """
    by_row = combine(key.fold("row").seed, rows).int()
    by_column = combine(key.fold("column").seed, columns).int()
    return _mix(by_row[..., None] ^ by_column, _ROUNDS_32)


def rounded_at_random(near: Tensor, error: Tensor, key: Key, offset: int = 0) -> Tensor:
    """Round `near + error` to the 16 bits of `near`: to `near` or to its neighbour, in proportion to the distances.

    `offset` says where these elements begin in a larger tensor, and is a multiple of 4,096.
    """
    far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(error.to(near.dtype)))
    uniform = rounding_draws(near, key, offset) / 2**24
    return torch.where(uniform < error / (far.float() - near), far, near)


def rounding_draws(x: Tensor, key: Key, offset: int) -> Tensor:
    """The 24 random bits by which `rounded_at_random` rounds each element of `x`."""
    rows = torch.arange(-(-x.numel() // _ROW), device=x.device) + offset // _ROW
    bits = random_bits(key, rows, torch.arange(_ROW, device=x.device)).flatten()[: x.numel()]
    return bits.view(x.shape).bitwise_and_(0xFFFFFF)


def combine(first: Tensor | int, second: Tensor) -> Tensor:
    """One int64 id for each (broadcast) pair of ids."""
    scrambled = _mix(second.long() + _signed(0x9E3779B97F4A7C15, 64), _ROUNDS_64)
    return _mix(scrambled + first, _ROUNDS_64)


def _mix(x: Tensor, rounds: tuple[tuple[int, int], ...]) -> Tensor:
    """Xorshift and multiply in place. Products wrap around, and the mask makes torch's signed shift a logical one."""
    bits = 8 * x.element_size()
    for shift, factor in rounds:
        x.bitwise_xor_((x >> shift).bitwise_and_((1 << (bits - shift)) - 1)).mul_(_signed(factor, bits))
    return x


def _signed(value: int, bits: int) -> int:
    return value - (1 << bits) if value >> (bits - 1) else value


@contextmanager
def seeded(key: Key, exclusive: bool = True) -> Iterator[None]:
    """Seed the global generators of torch, Python and numpy from `key`, and put them back afterwards.

    They belong to the whole process, so threads take turns. A block that waits for other threads, as a rollout waits
    for its tools, must not be `exclusive`: one of them may need a turn.
    """
    with _SEEDING if exclusive else nullcontext():
        with _SEEDING:
            restore = restorer()
            _seed(key)
        try:
            yield
        finally:
            with _SEEDING:
                restore()


def drawn_from(key: Key) -> list[str]:
    """At the end of a block that is `seeded` from `key`: the libraries whose global generators it has drawn from."""
    # For Python and numpy, the next draw tells as much as the state, and is far quicker to read.
    of_torch = [generator.get_state() for generator in global_generators()]
    of_python = random.random()
    of_numpy = np.random.random()
    _seed(key)
    unused = {
        "torch": all(map(torch.equal, of_torch, (generator.get_state() for generator in global_generators()))),
        "Python": of_python == random.random(),
        "numpy": of_numpy == np.random.random(),
    }
    return [library for library in unused if not unused[library]]


def _seed(key: Key) -> None:
    for generator in global_generators():
        generator.manual_seed(key.seed)
    random.seed(int(key.seed))
    np.random.seed(key.seed % 2**32)


def restorer() -> Callable[[], None]:
    """A function that puts the global generators back as they are now."""
    of_torch = [(generator, generator.get_state()) for generator in global_generators()]
    of_python = random.getstate()
    of_numpy: Any = np.random.get_state(legacy=False)
    if "key" in of_numpy["state"]:  # numpy reads a list twenty times as fast as an array
        of_numpy["state"]["key"] = of_numpy["state"]["key"].tolist()

    def restore() -> None:
        for generator, state in of_torch:
            generator.set_state(state)
        random.setstate(of_python)
        np.random.set_state(of_numpy)

    return restore


def global_generators() -> list[torch.Generator]:
    """Torch's own generators that are in use."""
    cuda = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
    return [torch.default_generator, *cuda]
