"""Seconds a step on several CPU ranks, beside plain DDP and plain FSDP2, and the state that each rank holds.

All train the same model on the same random tokens in fp32 with fused AdamW and clipping. The sequences are of one
length and every token is a target, so fstep gains nothing from packing. Each contender runs in its own job, in turn,
and each job's first step is left out. It fails if any loss differs by more than 1e-3.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import fstep
from fstep.cli import process

Trainer = tuple[Callable[[Tensor], float], Callable[[], Iterable[Tensor]]]
PEERS = {"fstep": "DDP", "fstep, sharded": "FSDP2"}


def ours(name: str, shard: bool) -> Trainer:
    process.keep_freed_memory()
    mesh = fstep.parallel.Mesh(shard=shard, device="cpu")
    model, params = fstep.models.load(name, precision="fp32", mesh=mesh)
    step = fstep.accumulate(fstep.objectives.sft(model), donate=True)
    state = fstep.init(params, fstep.optim.AdamW(2e-5), clip_norm=1.0, mesh=mesh)

    def train(tokens: Tensor) -> float:
        nonlocal state
        window = [fstep.data.Example((fstep.data.Tokens(row, [1] * len(row)),)) for row in tokens.tolist()]
        state, metrics = step(state, model.microbatches(window))
        return float(metrics["loss"])

    return train, lambda: [*state.params.values(), *(t for slots in state.opt_state.values() for t in slots.values())]


def plain(name: str, shard: bool) -> Trainer:
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    process.keep_freed_memory()  # the peers get the same allocator
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    for module in (*model.model.layers, model) if shard else ():
        fully_shard(module)
    wrapped: Any = model if shard else torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0.0, fused=True)

    def train(tokens: Tensor) -> float:
        own = tokens.chunk(dist.get_world_size())[dist.get_rank()]
        (loss := wrapped(own, labels=own, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        return float(total) / dist.get_world_size()

    return train, lambda: [*model.parameters(), *(t for slots in optimizer.state.values() for t in slots.values())]


def work(arguments: argparse.Namespace) -> None:
    process.quieten_libraries()
    dist.init_process_group("gloo")
    name = arguments.worker
    train, held = (ours if name in PEERS else plain)(arguments.model, name in ("fstep, sharded", "FSDP2"))
    seconds, losses = [], []
    for step in range(arguments.steps):
        tokens = torch.randint(3, 1000, (arguments.batch, arguments.length), generator=fstep.Key(step).generator())
        dist.barrier()
        started = time.perf_counter()
        losses.append(train(tokens))
        seconds.append(time.perf_counter() - started)
    state = sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in held())
    if dist.get_rank() == 0:
        print(json.dumps({"seconds": seconds[1:], "losses": losses, "state": state}))
    dist.destroy_process_group()


def job(name: str, ranks: int, *changes: str) -> Any:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *torchrun, __file__, *sys.argv[1:], *changes, f"--worker={name}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def compare(arguments: argparse.Namespace) -> int:
    runs: dict[str, list[Any]] = {name: [] for pair in PEERS.items() for name in pair}
    for _ in range(arguments.rounds):
        for name in runs:
            runs[name].append(job(name, 2))
    times = {name: [seconds for run in runs[name] for seconds in run["seconds"]] for name in runs}
    print("| on 2 ranks | median s a step | range | speed over its peer's | state a rank, MB |\n" + "|---" * 5 + "|")
    for name, seconds in times.items():
        median = statistics.median(seconds)
        ratio = f"{statistics.median(times[PEERS[name]]) / median:.2f}" if name in PEERS else ""
        state = runs[name][0]["state"] / 1e6
        print(f"| {name} | {median:.1f} | {min(seconds):.1f} to {max(seconds):.1f} | {ratio} | {state:,.0f} |")
    states = {ranks: job("fstep, sharded", ranks, "--steps=0")["state"] / 1e6 for ranks in (1, 2, 4)}
    print("\nSharded weights and moments a rank:", ", ".join(f"{mb:,.0f} MB on {n}" for n, mb in states.items()))
    steps = zip(*(run["losses"] for name in runs for run in runs[name]), strict=True)
    gap = max(max(losses) - min(losses) for losses in steps)
    print(f"The losses differ by at most {gap:.0e}.")
    return int(gap > 1e-3)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=4, help="sequences a step, over both ranks")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    if parsed.worker:
        work(parsed)
    else:
        sys.exit(compare(parsed))
