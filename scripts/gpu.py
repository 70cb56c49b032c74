"""Checks and times fstep on this machine's GPU, in ten minutes and without a network.

It checks each kernel against its reference, each objective against its plain twin, a resume and a retry. Then it times
SFT, LoRA, DPO and GRPO beside TRL, or beside a plain transformers loop, and profiles them. It goes on past a failure.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

from proving import jobs, plan, simulated
from proving.report import Report

_MOST_WORKERS = 12  # each holds a context of about half a gigabyte on the device


def main(arguments: argparse.Namespace, folder: Path) -> int:
    fake = arguments.simulated
    deadline = time.monotonic() + 60 * (arguments.minutes or (60 if fake else 10))
    if fake and (obstacle := simulated.obstacle()):
        sys.exit(f"error: {obstacle}.")
    os.environ |= {"FSTEP_CACHE": str(folder), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    sys.path += [
        str(Path(__file__).with_name("bench")),
        str(Path(__file__).parent.parent),
    ]  # fstep need not be installed
    importlib.import_module("fstep.cli.process").avoid_gpu_fragments()  # as `fstep train` does, and for the peers too
    jobs.preload(["proving.simulated.preloaded"] * fake + ["proving.twins", "fstep.run.api"])
    (machine,) = jobs.run([jobs.Job("device", "device", "machine:describe")], 1, deadline)
    if machine["status"] == "failed":
        sys.exit(f"error: {machine['why']}." + " To check fstep on a simulated one, add --simulated." * (not fake))
    report, workers = Report(arguments.json, fake), min(_MOST_WORKERS, os.cpu_count() or 1)
    report.add(machine | ({"name": f"a simulated {machine['name']}"} if fake else {}))
    for stage in plan.stages(arguments.only, arguments.works, arguments.shape, folder, fake):
        for result in jobs.run(stage.jobs, 1 if stage.alone else workers, deadline):
            report.add(result)
    for work in arguments.works if "peers" in arguments.only and not fake else ():
        report.compare(work)
    failed = [result["name"] for result in report.results if result["status"] == "failed"]
    print(f"FAILED: {'; '.join(failed)}" if failed else "PASSED" + ", on a simulated device" * fake)
    return int(bool(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--simulated", action="store_true", help="run small checks on a simulated device; its figures are estimates")
    add("--json", type=Path, metavar="FILE", help="write the results there as they come, with any tracebacks")
    add("--only", nargs="+", choices=plan.SECTIONS, default=plan.SECTIONS, help="the parts to run")
    add("--works", nargs="+", choices=plan.WORKS, default=plan.WORKS[:4], help="what to time on a real GPU")
    add("--shape", choices=("qwen3-0.6b", "qwen3-1.7b", "qwen3-8b"), default="qwen3-1.7b", help="of the timed model")
    add("--minutes", type=float, help="what has not ended by then has failed (default: 10, or 60 if simulated)")
    with tempfile.TemporaryDirectory(prefix="fstep-gpu-") as name:
        sys.exit(main(parser.parse_args(), Path(name)))
