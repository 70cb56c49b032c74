"""Estimate the speed of two mixtures of experts on 8 to 256 H100s, with and without expert parallelism.

It traces fstep's own step as estimate.py does, on tensors without data. Those cannot be routed, so each token is taken
to choose its experts evenly at random. docs/performance.md has the model of time.
"""

import math
from collections import Counter, defaultdict
from typing import Any
from unittest import mock

import estimate
import numpy as np
import torch.distributed as dist
from estimate import BATCH, CARD, HOP_SECONDS, HOST, MICROBATCH, NETWORKS, NVLINK, RATE

from fstep.kernels import grouped
from fstep.parallel import experts

EXPERTS, CHOSEN = 128, 8
_QWEN3 = {"model_type": "qwen3_moe", "vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 4}
_QWEN3 |= {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
SHAPES = {
    "Qwen3-30B-A3B": {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32},
    "Qwen3-235B-A22B": {"hidden_size": 4096, "moe_intermediate_size": 1536, "num_attention_heads": 64},
}
LAYERS = {"Qwen3-30B-A3B": 48, "Qwen3-235B-A22B": 94}
RANKS = (8, 64, 256)
_ALL_REDUCE_PASSES = 2


def even_trip(group: Any, counts: Any) -> tuple[Any, Any]:
    """A rank gets each token that has chosen at least one of its experts."""
    ranks = dist.get_world_size(group)
    missed = math.comb(EXPERTS - EXPERTS // ranks, CHOSEN) / math.comb(EXPERTS, CHOSEN)
    rows = [round(MICROBATCH * (1 - missed))] * ranks
    return experts.Trip(group, rows, rows), np.array([[rows[0], MICROBATCH * CHOSEN // ranks]] * ranks)


def seconds(cost: Counter[Any], network: float, microbatches: float) -> float:
    """Of a step. Gathers and scatters hide behind the compute. Exchanges of tokens and the all-reduce do not."""
    times: dict[str, float] = defaultdict(float)
    for kind, members, stride in {key[:3] for key in cost if isinstance(key, tuple)}:
        size = cost[kind, members, stride, "bytes"]
        on_host = max(1, min(members, HOST // stride))
        hops = cost[kind, members, stride, "calls"] * HOP_SECONDS
        if kind == "alltoall":  # each rank sends over its own share of the network
            took = max(size * (on_host - 1) / NVLINK, size * (members - on_host) / (network / HOST)) / members + hops
        else:  # a ring leaves a host once, over the shares of all its members there
            rate = NVLINK if on_host == members else min(NVLINK, network * on_host / HOST)
            took = (members - 1) * (size / members / rate + hops)
        times[kind] += took
    hidden = max(cost["flops"] / RATE, times["allgather"] + times["reduce_scatter"])
    return microbatches * (hidden + times["alltoall"]) + _ALL_REDUCE_PASSES * times["allreduce"]


def main() -> None:
    estimate.without_data()
    mock.patch.object(experts, "_trip", even_trip).start()
    mock.patch.object(grouped, "choose", return_value=grouped.at_once).start()
    networks = (f"{network * 8 / 0.8e9:,.0f} Gb/s a host" for network in NETWORKS)
    columns = "shape", "ranks", "`shard_group`", "`expert_parallel`", "state, GB", "GB a microbatch", *networks
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name, sizes in SHAPES.items():
        for ranks in RANKS:
            for group, size in dict.fromkeys([(ranks, 1), (ranks, HOST), (ranks, min(ranks, EXPERTS)), (HOST, HOST)]):
                with estimate.job(ranks, shard_group=group, expert_parallel=size) as mesh:
                    cost = estimate.extrapolated(_QWEN3 | sizes | {"num_hidden_layers": LAYERS[name]}, mesh, MICROBATCH)
                if (state := cost["state"] / 1e9) > CARD:
                    continue
                microbatches = BATCH / MICROBATCH / ranks
                moved = sum(cost[f"{kind} bytes"] for kind in ("allgather", "reduce_scatter", "alltoall")) / 1e9
                steps = [seconds(cost, network, microbatches) for network in NETWORKS]
                cells = [f"{step:.1f} s, {microbatches * cost['flops'] / RATE / step:.0%}" for step in steps]
                print(
                    "| "
                    + " | ".join(map(str, [name, ranks, group, size, f"{state:.0f}", f"{moved:.0f}", *cells]))
                    + " |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
