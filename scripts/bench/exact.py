"""What `execution.exact` costs: a step's time and the first rank's peak memory, beside the usual run's.

The two runs of a layout have the same budget, and take turns a step at a time. Each one's first step is left out.
"""

import argparse
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from contender import Contender
from trial import Trial, add_inputs

from fstep.cli.process import quieten_libraries

LAYOUTS = {  # the ranks, the threads of each, and whether they shard
    "one thread": (1, 1, False),
    "two threads": (1, 2, False),
    "replicated": (2, 1, False),
    "sharded": (2, 1, True),
}


class Job:
    """A run on some ranks, all of which are paused between its steps."""

    def __init__(self, trial: Trial, layout: str, exact: bool, budget: int, stack: ExitStack) -> None:
        ranks, threads, shard = LAYOUTS[layout]
        output, config = trial.write({"exact": exact, "shard": shard, "microbatch_tokens": budget, "device": "cpu"})
        command = [*trial.work.command, "train", config]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def environment(rank: int) -> dict[str, str]:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1"}
            place |= {"MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
            values = {"OMP_NUM_THREADS": threads, **(place if ranks > 1 else {})}
            return os.environ | {name: str(value) for name, value in values.items()}

        self.first = Contender(layout, command, output, env=environment(0))
        stack.callback(self.first.end)
        self._others = [subprocess.Popen([sys.executable, *command], env=environment(n)) for n in range(1, ranks)]
        for process in self._others:
            stack.enter_context(process)
            stack.callback(process.kill)

    def step(self) -> None:
        for process in self._others:
            process.send_signal(signal.SIGCONT)
        self.first.step()
        for process in self._others:
            process.send_signal(signal.SIGSTOP)


def line(trial: Trial, layout: str, arguments: argparse.Namespace) -> str:
    with ExitStack() as stack:
        jobs = [Job(trial, layout, exact, arguments.budget, stack) for exact in (False, True)]
        for job in jobs * (1 + arguments.steps):
            job.step()
    usual, exact = (job.first for job in jobs)
    ratios = [a / b for a, b in zip(exact.seconds[1:], usual.seconds[1:], strict=True)]
    return (
        f"| {trial.work.title} | {layout} | {statistics.median(usual.seconds[1:]):.1f} "
        f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {usual.peak / 1e9:.1f} | {exact.peak / 1e9:.1f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--works", nargs="+", choices=("sft", "lora", "dpo", "grpo"), default=["sft", "lora"])
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--budget", type=int, default=1024, help="execution.microbatch_tokens")
    parser.add_argument("--steps", type=int, default=5, help="the steps that are timed")
    asked = parser.parse_args()
    if asked.keys:
        parser.error("--keys is not used here")
    quieten_libraries()
    print("| work | layout | usual, s a step | exact over usual (range) | usual peak, GB | exact |")
    print("|---" * 6 + "|")
    for work in asked.works:
        with tempfile.TemporaryDirectory(prefix="fstep-bench-") as folder:
            trial = Trial(asked, work, 8, 1 + asked.steps, Path(folder))
            for layout in asked.layouts:
                print(line(trial, layout, asked), flush=True)
