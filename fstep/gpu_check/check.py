"""Running the checks and the timings, and reporting each result as it comes, on the screen and in a JSON file."""

import json
import os
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fstep.errors import InputError
from fstep.gpu_check import jobs, plan
from fstep.gpu_check.jobs import Result, verdict

_UNLISTED = ("name", "status", "section", "work", "traceback", "profile", "output", "kernels", "picks", "elapsed")
_MOST_WORKERS = 12  # each holds a context of about half a gigabyte on the device


class Simulation(NamedTuple):
    """A device that only calls itself a GPU. The checks are then small, and nothing is timed."""

    module: str
    """Importing it installs the device."""
    estimates: Sequence[jobs.Job]


def check(arguments: Namespace, simulation: Simulation | None = None) -> int:
    """Run `fstep check-gpu`, and return its exit status: 1 if anything has failed."""
    deadline = time.monotonic() + 60 * (arguments.minutes or (60 if simulation else 15))
    report = Report(arguments.json, simulated=bool(simulation))
    with tempfile.TemporaryDirectory(prefix="fstep-gpu-") as folder:
        os.environ |= {"FSTEP_CACHE": folder, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        libraries = ["fstep.gpu_check.twins", "fstep.run.api"]
        jobs.preload([simulation.module, *libraries] if simulation else libraries)
        (machine,) = jobs.run([jobs.Job("device", "device", "fstep.gpu_check.runs:describe")], 1, deadline)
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
    passed = "PASSED, on a simulated device" if simulation else "PASSED"
    print(f"FAILED: {'; '.join(failed)}" if failed else passed)
    return int(bool(failed))


class Report:
    def __init__(self, path: Path | None, simulated: bool) -> None:
        self.results: list[Result] = []
        self._path = path
        self._simulated = simulated
        self._started = time.monotonic()
        if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK) and not path.is_dir()):
            raise InputError(f"--json: {path} cannot be written. Give a file in a folder that exists.")

    def add(self, result: Result) -> None:
        self.results.append({**result, "elapsed": round(time.monotonic() - self._started)})
        if self._simulated:
            self.results[-1]["estimate"] = True
        shown = [f"{key.replace('_', ' ')} {_shown(value)}" for key, value in result.items() if key not in _UNLISTED]
        label = "[estimate] " if self._simulated and result["section"] == "speed" else ""
        heading = f"{result['status']:<8}{result['section']:<9}{result['name']}"
        print(f"{heading}: {label}{', '.join(shown)}" if shown else heading + label, flush=True)
        for line in result.get("profile", [])[:12]:
            print(f"{line['share']:>23.1%}{line['launches']:>7}  {line['kernel']:.90}")
        if self._path:
            self._path.write_text(json.dumps({"simulated": self._simulated, "results": self.results}, indent=1))

    def compare(self, work: str) -> None:
        """Compare fstep's defaults with the peer's fastest setting. They must have trained on the same thing."""
        timed = [result for result in self.results if result.get("work") == work]
        ours = next((result for result in timed if result["name"] == f"{work}, fstep"), None)
        peers = [result for result in timed if result["section"] == "peers"]
        label = {"section": "speed", "name": f"{work}, compared"}
        if not ours or not peers:
            self.add({**label, "status": "failed", "why": "one side has no timing"})
            return
        best = min(peers, key=lambda peer: statistics.median(peer["seconds"]))
        ratios = [peer / fstep for peer, fstep in zip(best["seconds"], ours["seconds"], strict=True)]
        figures = {"best_peer": best["name"].partition(", ")[2], "speed_over_it": statistics.median(ratios)}
        figures |= {"range": [min(ratios), max(ratios)], "memory_over_it": ours["peak_gb"] / best["peak_gb"]}
        if "sampling_seconds" in best:
            figures["sampling_over_it"] = best["sampling_seconds"] / ours["sampling_seconds"]
        if "first_loss" in best:
            figures["loss_gap"] = abs(best["first_loss"] - ours["first_loss"])
            figures["norm_gap"] = abs(best["first_norm"] / ours["first_norm"] - 1)
        good = figures.get("loss_gap", 0) < 0.05 and figures.get("norm_gap", 0) < 0.2
        self.add({**label, "status": verdict(good), **figures})


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_shown, value))
    if isinstance(value, float):
        return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"
    return str(value)
