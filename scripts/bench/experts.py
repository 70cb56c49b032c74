"""A step of a random mixture of 64 experts on two CPU ranks: sharded, with its experts divided, and in transformers.

All train the same model on the same random tokens, with AdamW and clipping. The sequences are of one length and every
token is a target, so fstep gains nothing from packing. Each contender runs in its own job, and its first step is left
out. The bytes are those that crossed the loopback interface, so nothing else may use it meanwhile.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import random_models
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fstep
from fstep.cli import process

Trainer = Callable[[Tensor], float]
LAYOUTS: dict[str, dict[str, Any]] = {
    "`shard = true`": {"shard": True},
    "`expert_parallel = 2`": {"expert_parallel": 2},
    "both": {"expert_parallel": 2, "shard": True},
}
PEER = "transformers' expert parallelism"
RATE = 2e-5


def ours(folder: str, precision: Any, layout: dict[str, Any]) -> Trainer:
    mesh = fstep.parallel.Mesh(device="cpu", **layout)
    model, params = fstep.models.load(folder, mesh=mesh, precision=precision)
    step = fstep.accumulate(fstep.objectives.sft(model), donate=True)
    state = fstep.init(params, fstep.optim.AdamW(RATE), clip_norm=1.0, mesh=mesh)

    def train(tokens: Tensor) -> float:
        nonlocal state
        window = [fstep.data.Example((fstep.data.Tokens(row, [1] * len(row)),)) for row in tokens.tolist()]
        state, metrics = step(state, model.microbatches(window))
        return float(metrics["loss"])

    return train


def theirs(folder: str, precision: str) -> Trainer:
    """With all-to-all, and FSDP2 for the other weights. Its gradients lie on two meshes, so it does not clip."""
    from transformers.distributed import DistributedConfig

    layout = DistributedConfig(fsdp_size=2, ep_size=2, fsdp_mixed_precision=precision == "bf16")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, distributed_config=layout).train()
    groups = [{"params": [weight]} for weight in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=RATE, weight_decay=0.0, fused=True)

    def train(tokens: Tensor) -> float:
        own = tokens.chunk(2)[dist.get_rank()]
        (loss := model(own, labels=own, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().float())
        return float(total) / 2

    return train


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def work(arguments: argparse.Namespace) -> None:
    process.quieten_libraries()
    process.keep_freed_memory()
    dist.init_process_group("gloo")
    name, folder, precision = arguments.worker, arguments.folder, arguments.precision
    train = theirs(folder, precision) if name == PEER else ours(folder, precision, LAYOUTS[name])
    steps = []
    for step in range(arguments.steps):
        tokens = torch.randint(3, 40000, (arguments.batch, arguments.length), generator=fstep.Key(step).generator())
        dist.barrier()
        started, before = time.perf_counter(), loopback_bytes()
        loss = train(tokens)
        dist.barrier()
        steps.append((time.perf_counter() - started, loopback_bytes() - before, loss))
    dist.all_reduce(peak := torch.tensor(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        seconds, sent, losses = zip(*steps[1:], strict=True)
        print(json.dumps([statistics.median(seconds), statistics.median(sent), int(peak), losses[-1]]))
    dist.destroy_process_group()


def compare(arguments: argparse.Namespace) -> None:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    print("| on 2 ranks | s a step | speed | MB sent | share | a rank's peak, GB | last loss |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        random_models.save("mixture", AutoTokenizer.from_pretrained(arguments.tokenizer), Path(folder))
        first = None
        for name in (*LAYOUTS, PEER):
            command = [sys.executable, *torchrun, __file__, *sys.argv[1:], f"--folder={folder}", f"--worker={name}"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                print(f"| {name} | failed: {[line for line in done.stderr.splitlines() if 'Error' in line][:1]} |")
                continue
            seconds, sent, peak, loss = result = json.loads(done.stdout.splitlines()[-1])
            first = first or result
            cells = f"{seconds:.2f} | {first[0] / seconds:.2f}x | {sent / 1e6:,.0f} | {sent / first[1]:.0%}"
            print(f"| {name} | {cells} | {peak / 1e9:.1f} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--batch", type=int, default=4, help="sequences a step, over both ranks")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    (work if parsed.worker else compare)(parsed)
