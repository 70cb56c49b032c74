"""Running the checks and the timings, and reporting them."""

import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fstep.gpu_check import jobs, plan
from fstep.gpu_check.report import Report
from fstep.validation.errors import InputError

_MOST_WORKERS = 12  # each holds a context of about half a gigabyte on the device


class Simulation(NamedTuple):
    """A device that only calls itself a GPU. The checks are then small, and nothing is timed."""

    module: str
    """Importing it installs the device."""
    estimates: Sequence[jobs.Job]


def check(arguments: Namespace, simulation: Simulation | None = None) -> int:
    """The exit status: 1 if anything has failed."""
    deadline = time.monotonic() + 60 * (arguments.minutes or (60 if simulation else 15))
    report = Report(arguments.json, simulated=bool(simulation))
    with tempfile.TemporaryDirectory(prefix="fstep-gpu-") as folder:
        os.environ |= {"FSTEP_CACHE": folder, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        libraries = ["fstep.gpu_check.twins", "fstep.run.api"]
        jobs.preload([simulation.module, *libraries] if simulation else libraries)
        (machine,) = jobs.run([jobs.Job("device", "device", "fstep.gpu_check.machine:describe")], 1, deadline)
        if machine["status"] == "failed":
            raise InputError(f"{machine['why']}.")
        report.add(machine | ({"name": f"a simulated {machine['name']}"} if simulation else {}))

        together = plan.checks(arguments.only, simulated=bool(simulation))
        alone = [] if simulation else plan.timings(arguments.only, arguments.works, Path(folder), machine)
        if alone:
            together.insert(0, plan.preparation(arguments.works, arguments.shape, Path(folder)))
        if simulation and "speed" in arguments.only:
            together += simulation.estimates
        for stage, workers in ((together, min(_MOST_WORKERS, os.cpu_count() or 1)), (alone, 1)):
            for result in jobs.run(stage, workers, deadline):
                report.add(result)
    if alone and "peers" in arguments.only:
        for work in arguments.works:
            report.compare(work)
    failed = [result["name"] for result in report.results if result["status"] == "failed"]
    print(f"FAILED: {'; '.join(failed)}" if failed else "PASSED, on a simulated device" if simulation else "PASSED")
    return int(bool(failed))
