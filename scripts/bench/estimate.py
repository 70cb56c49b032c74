"""Estimate a rank's memory, collectives and speed for 8B and 70B Llama shapes, without the hardware.

It runs fstep's own forward and backward, in bf16 with recomputation, on tensors that have a shape and no data, in a
fake process group. Each data-parallel group takes one sequence, and every token is a target. For speed, two and three
layers are traced, and the difference stands for each of the others. docs/performance.md has the model of time.
"""

import argparse
import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from tracing import KINDS, Trace
from transformers import AutoConfig

import fstep
from fstep.data import Example, Tokens
from fstep.hf import meta_model, weights
from fstep.hf.pretrained import Pretrained
from fstep.kernels.cpu import attention
from fstep.models import heads, mixers
from fstep.models.capabilities import Capabilities, LogitTransform
from fstep.models.execution import Execution
from fstep.models.model import Model, ModelInfo
from fstep.models.runner import Runner

_LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256}
SHAPES = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
LAYOUTS = ((8, 1), (64, 1), (64, 8))
LENGTHS = (4096, 32768)
SCALARS = 6  # a step's all-reduces of its turns, counts, sums and computed tokens, whether to stop and whether to save

GROUPS = {"8B": ((8, 8), (64, 64), (64, 8), (512, 512), (512, 8)), "70B": ((8, 8), (64, 64), (512, 512), (512, 64))}
BATCH, MICROBATCH, HOST, CARD = 2**22, 8192, 8, 80
RATE = 0.75 * 750e12  # an H100's matmuls, and their share of a step: see docs/performance.md
NVLINK, NETWORKS = 0.8 * 450e9, (0.8 * 400e9, 0.8 * 50e9)  # bytes a second: 80% of what the links are rated at
HOP_SECONDS = 5e-6


def extrapolated(shape: dict[str, Any], mesh: fstep.parallel.Mesh, length: int) -> Counter[Any]:
    """One microbatch and the update's all-reduce, for all the layers. Its `peak` is of no use."""
    two, three = (trace(shape | {"num_hidden_layers": layers}, mesh, length) for layers in (2, 3))
    return Counter({key: two[key] + (shape["num_hidden_layers"] - 2) * (three[key] - two[key]) for key in three})


def trace(shape: dict[str, Any], mesh: fstep.parallel.Mesh, length: int) -> Counter[Any]:
    """`state` is a rank's bytes of weights, gradients and moments, and `peak` what it holds beyond those."""
    config = AutoConfig.for_model(**_LLAMA | shape, max_position_embeddings=length)
    source = Pretrained("", None, config, None, "")
    module = weights.build_on_meta(source, reward=False)
    placement, (meta, shapes) = mesh.placement(module), meta_model.strip(module)
    runner = Runner(module, mixers.IMPLEMENTATION, placement)
    capabilities = Capabilities(
        runner, runner, logit_transform=LogitTransform(), width=config.vocab_size, dropout=False
    )
    info = ModelInfo("", "lm", length, 0.0, config.vocab_size, None, None)
    how = Execution("bf16", recompute=True, chunked=False)
    model = Model(info, mesh.device, source, meta, {}, capabilities, placement, how)
    # These are made on first use, from real tensors.
    _ = runner.modules
    for sharding in mesh.axes.sharding((1, 1), shard=0), mesh.axes.sharding((1, 1), expert=0):
        mesh.join(torch.empty(1, 1), sharding)
    batch = model.batch([Example((Tokens([1] * length, [1] * length),))])
    with FakeTensorMode(allow_non_fake_inputs=True):
        pieces = {
            n: mesh.split(placement.piece(n, torch.empty(p.shape), mesh.device, p.dtype)) for n, p in shapes.items()
        }
        grads = {name: torch.zeros_like(piece) for name, (piece, _) in pieces.items()}
        for name, (piece, _) in pieces.items():
            piece.requires_grad_().grad = grads[name]
        with Trace([*grads.values(), *(piece for piece, _ in pieces.values())]) as seen:
            loss: Any = fstep.objectives.sft(model)({name: mesh.join(*piece) for name, piece in pieces.items()}, batch)
            loss.terms["loss"].total.backward()
            mesh.all_reduce_gradients(grads, {name: sharding for name, (_, sharding) in pieces.items()})
    gc.freeze()  # collecting an earlier trace's fake tensors corrupts the heap
    found: Counter[Any] = Counter(
        state=4 * sum(grad.nbytes for grad in grads.values()), peak=seen.peak, flops=seen.flops
    )
    found.update(seen.collectives + Counter(allreduce=SCALARS))
    found.update(seen.by_group)
    return found + Counter({f"{kind} bytes": size for kind, size in seen.bytes.items()})


def seconds(cost: Counter[str], ranks: int, group: int, network: float, microbatches: float) -> float:
    """Of a step. Gathers and scatters hide behind the compute, and the all-reduce between shard groups does not."""

    def ring(size: float, calls: int, members: int, rate: float) -> float:
        return (members - 1) * (size / members / rate + calls * HOP_SECONDS)

    within = NVLINK if group <= HOST else min(NVLINK, network)
    sharding = sum(ring(cost[f"{kind} bytes"], cost[kind], group, within) for kind in KINDS[:2])
    # Each of a host's ranks has its own ring between the groups, and so its share of the network.
    between = 2 * ring(cost["allreduce bytes"], cost["allreduce"] - SCALARS, ranks // group, network / HOST)
    return microbatches * max(cost["flops"] / RATE, sharding) + between


@contextmanager
def job(ranks: int, **layout: Any) -> Iterator[fstep.parallel.Mesh]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    with mock.patch("fstep.parallel.mesh._patient_group"):  # a real gloo group cannot be made of fake ranks
        mesh = fstep.parallel.Mesh(device="cpu", **layout)
    yield mesh
    dist.destroy_process_group()


def memory_rows(name: str) -> Iterator[list[object]]:
    for ranks, across in LAYOUTS:
        with job(ranks, shard=True, tensor_parallel=across) as mesh:
            short, long = (trace(SHAPES[name], mesh, length) for length in LENGTHS)
        layout = "sharded" if across == 1 else f"{ranks // across} sharded x {across} tensor parallel"
        sizes = [f"{(short['state'] + peak) / 1e9:.1f}" for peak in (0, short["peak"], long["peak"])]
        yield [name, ranks, layout, *sizes, *(short[kind] for kind in KINDS)]


def speed_rows(name: str) -> Iterator[list[object]]:
    for ranks, group in GROUPS[name]:
        with job(ranks, shard_group=group) as mesh:
            cost = extrapolated(SHAPES[name], mesh, MICROBATCH)
        microbatches, state = BATCH / MICROBATCH / ranks, cost["state"] / 1e9
        steps = [seconds(cost, ranks, group, network, microbatches) for network in NETWORKS]
        cells = [f"{step:.1f} s, {microbatches * cost['flops'] / RATE / step:.0%}" for step in steps]
        yield [name, ranks, group, f"{state:.1f}", *(cells if state < CARD else ["does not fit"] * len(cells))]


def network_rows(name: str) -> Iterator[list[object]]:
    """The gigabytes of a step, as usual and in an exact run: what a rank sends, and what leaves a host.

    A gather or a reduction crosses between hosts once for all of a host's ranks. An exact run's all-to-all crosses for
    each of them, since terms may not be added on the way.
    """
    with job(HOST) as mesh:
        gradient = extrapolated(SHAPES[name], mesh, MICROBATCH)["state"] / 4 / 1e9
    for ranks in (8, 64, 512):
        rounds = BATCH / MICROBATCH / ranks
        # In gradients, of which two gathers of weights in bf16 are one. Each has the usual, then the exact run's two.
        layouts = {"replicated": (2, 1, rounds), "sharded": (2 * rounds, rounds, rounds)}
        for layout, (usual, gathered, exchanged) in layouts.items():
            by_rank = [size * (1 - 1 / ranks) for size in (usual, gathered + exchanged)]
            by_host = [size * (1 - HOST / ranks) for size in (usual, gathered + HOST * exchanged)]
            yield [name, ranks, layout, *(f"{gradient * size:,.0f}" for size in by_rank + by_host)]


def without_data() -> None:
    """Make the CPU take the paths that a GPU would."""
    heads.CHUNK_LOGITS["cpu"] = heads.CHUNK_LOGITS["cuda"]
    # The CPU's own attention and head read their data, which these tensors do not have.
    attention.LONGEST.clear()
    mock.patch("fstep.models.heads.fast", return_value=None).start()
    mock.patch("fstep.kernels.rounding.choose", return_value=torch.Tensor.to).start()  # a GPU's takes no scratch memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    shapes = parser.parse_args().shapes
    without_data()
    memory = "layout", "state, GB", "at 4k, GB", "at 32k, GB", "all-gathers", "reduce-scatters", "all-reduces"
    speed = "`shard_group`", "state, GB", *(f"{network * 8 / 0.8e9:,.0f} Gb/s a host" for network in NETWORKS)
    sent = "layout", "a rank sends, GB", "exact", "a host sends, GB", "exact"
    for columns, rows in ((memory, memory_rows), (speed, speed_rows), (sent, network_rows)):
        print("\n| " + " | ".join(["shape", "ranks", *columns]) + " |\n" + "|---" * (len(columns) + 2) + "|")
        for cells in (cells for name in shapes for cells in rows(name)):
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
