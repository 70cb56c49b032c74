"""A second line between the ranks, for a thread: its collectives would interleave with those of training."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fstep.core.ranks import Ranks
from fstep.storage.atomic import Exchange


@contextmanager
def side_exchange(ranks: Ranks) -> Iterator[Exchange]:
    """`ranks.all_gather_json`, on the CPU and on a process group of its own. Every rank must enter."""
    if ranks.size == 1:
        yield ranks.all_gather_json
        return
    group = dist.new_group(backend="gloo")
    try:
        dist.all_reduce(torch.zeros(1), group=group)  # else an idle rank may close it while another still connects
        yield partial(_exchange, group, ranks.size)
    finally:
        dist.destroy_process_group(group)


def _exchange(group: Any, size: int, value: Any) -> list[Any]:
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text))
    dist.all_reduce(longest, dist.ReduceOp.MAX, group)
    own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8)
    rows = [torch.empty_like(own) for _ in range(size)]
    dist.all_gather(rows, own, group)
    return [json.loads(bytes(row.tolist())) for row in rows]
