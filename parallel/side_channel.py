"""A second line between the ranks, for a thread: its collectives would interleave with those of training."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fstep.core.ranks import Ranks
from fstep.storage.atomic import Exchange


@contextmanager
def side_gather(ranks: Ranks) -> Iterator[Callable[[bytes], list[bytes]]]:
    """An all-gather of bytes, on the CPU and on a process group of its own. Every rank must enter."""
    if ranks.size == 1:
        yield lambda own: [own]
        return
    group = dist.new_group(backend="gloo")
    try:
        dist.all_reduce(torch.zeros(1), group=group)  # else an idle rank may close it while another still connects
        yield partial(_all_gather, group, ranks.size)
    finally:
        dist.destroy_process_group(group)


@contextmanager
def side_exchange(ranks: Ranks) -> Iterator[Exchange]:
    """`ranks.all_gather_json`, on such a line."""
    if ranks.size == 1:
        yield ranks.all_gather_json
        return
    with side_gather(ranks) as all_gather:
        yield lambda value: [json.loads(text) for text in all_gather(json.dumps(value).encode())]


def _all_gather(group: Any, size: int, content: bytes) -> list[bytes]:
    lengths = [torch.tensor(0) for _ in range(size)]
    dist.all_gather(lengths, torch.tensor(len(content)), group)
    own = torch.frombuffer(bytearray(content.ljust(max(1, *map(int, lengths)))), dtype=torch.uint8)
    rows = [torch.empty_like(own) for _ in range(size)]
    dist.all_gather(rows, own, group)
    return [row[:length].numpy().tobytes() for row, length in zip(rows, lengths, strict=True)]
