"""The steps a second that `objective.lag` gains, where a judge or the tools wait.

A run with no wait first shows how long a step computes. The others wait a multiple of that in each rollout: a judge all
at once, and tools half in each of two turns. Only steps that both begin a rollout and train on one are timed.
"""

import argparse
import functools
import statistics
import tempfile
import time
from contextlib import nullcontext
from typing import Any

import episodes

import fstep
from fstep.cli.process import quieten_libraries

CASES = ((1, 1), (4, 3))  # the wait as a multiple of the computing, and the lag


def seconds_a_step(arguments: argparse.Namespace, waiter: str, wait: float, lag: int) -> float:
    def judge(completion_ids: list[list[int]]) -> list[float]:
        time.sleep(wait if waiter == "judge" else 0)
        return [sum(ids) % 5 for ids in completion_ids]

    @functools.wraps(episodes.tables_free)
    def tool(day: int, guests: int) -> str:
        time.sleep(wait / (episodes.TURNS - 1))
        return episodes.tables_free(day, guests)

    objective: dict[str, Any] = {"kind": "grpo", "rewards": [judge], "lag": lag, "group_size": episodes.GROUP}
    objective |= {"tools": [tool], "max_new_tokens": 256} if waiter == "tools" else {"max_new_tokens": 24}
    rows = [{"prompt": [{"role": "user", "content": f"Book a table for {n} people."}]} for n in range(2, 50)]
    warm_up = lag + 1
    steps = warm_up + (arguments.steps if lag else 3)
    seconds: list[float] = []

    def watch(info: fstep.StepInfo) -> fstep.Control:
        seconds.append(info.metrics["step_seconds"])
        return fstep.Control(stop=info.step == steps)

    with tempfile.TemporaryDirectory(prefix="fstep-bench-") as folder:
        config = {
            "output": f"{folder}/run",
            "model": {"name": arguments.model},
            "objective": objective,
            "train": {"batch_size": 1, "steps": steps + lag},
        }
        with episodes.scripted() if waiter == "tools" else nullcontext():
            fstep.train(config, data=rows, callbacks=[watch])
    return statistics.fmean(seconds[warm_up:])


def main(arguments: argparse.Namespace) -> None:
    quieten_libraries()
    lines = ["| what waits | computing, s | waiting, s | lag | s a step with none | with it | gain |", "|---" * 7 + "|"]
    for waiter in arguments.only:
        computing = seconds_a_step(arguments, waiter, 0, 0)
        for multiple, lag in CASES:
            without, lagged = (seconds_a_step(arguments, waiter, multiple * computing, k) for k in (0, lag))
            times = f"{computing:.2f} | {multiple * computing:.2f} | {lag} | {without:.2f} | {lagged:.2f}"
            lines.append(f"| {waiter} | {times} | {without / lagged:.2f}x |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=("judge", "tools"), default=["judge", "tools"])
    parser.add_argument("--steps", type=int, default=8, help="the steps that are timed with a lag: a multiple of 4")
    main(parser.parse_args())
