"""What `fstep check-gpu` runs, most important first, and its report on the screen and in a JSON file.

Each job has a process of its own, so that one which crashes or spoils the device takes no other along. This module
imports no torch, so the jobs' parent stays off the device.
"""

import contextlib
import importlib.util
import json
import multiprocessing
import os
import pkgutil
import signal
import statistics
import sys
import tempfile
import time
import traceback
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, cast

from fstep.errors import InputError
from fstep.gpu_check.works import WORKS

Result = dict[str, Any]
"""Its "status" is passed, failed or skipped. A check that sets none has passed."""
_AHEAD = 2  # jobs that import their libraries while they wait for a turn
_CONTEXT = multiprocessing.get_context("forkserver")
SECTIONS = ("kernels", "twins", "runs", "speed", "peers")
KERNELS = ("Qwen3", "gpt-oss", "Gemma 2", "latent heads", "Phi-3", "head", "layer")
_OBJECTIVES = [["sft", "dpo", "kto", "sampling"], ["reward", "distill", "grpo", "ppo"]]
_CHUNKS = ["in chunks", "LoRA, in chunks and offloaded"]
_PRECISIONS = ["fp16", "fp16, QLoRA in chunks", "sampling in fp16", "fp8", "fp8, LoRA, recomputed"]
TWINS = {
    "dense": [
        *_OBJECTIVES,
        ["offloaded", "QLoRA, recomputed and offloaded", *_CHUNKS],
        _PRECISIONS,
        ["the attention that was passed over"],
    ],
    "hybrid": [*_OBJECTIVES, ["offloaded", *_CHUNKS]],
    "mixture": [*_OBJECTIVES, ["LoRA with dropout", "QLoRA", "fp16"], _CHUNKS],
    "biases": [["sft", "LoRA with dropout", "LoRA, recomputed", "QLoRA", "recomputed", "sampling with QLoRA"]],
    "soft caps": [["sft", "grpo", "sampling", "in chunks"]],
    "sinks": [["sft", "sampling", "in chunks"]],
}
_RESUMES = (
    ("dense", "grpo", "auto", "deterministic"),
    ("hybrid", "sft", "auto", "deterministic"),
    ("mixture", "dpo", "auto", "deterministic"),
    ("dense", "sft", "fp16", "deterministic"),
    ("dense", "sft", "fp8", "deterministic"),
    ("dense", "grpo", "auto", "exact"),
    ("mixture", "dpo", "auto", "exact"),
)
_PEERS = {"TRL": "trl_peer", "Unsloth": "unsloth_peer", "a plain loop": "plain_peer"}
_UNLISTED = ("name", "status", "section", "work", "traceback", "profile", "output", "kernels", "picks", "elapsed")
_MOST_WORKERS = 12  # each holds a context of about half a gigabyte on the device
_LARGE_CARD_GB = 120


class Job:
    """`function` is "module:function". It yields results, which may have names of their own."""

    def __init__(self, section: str, name: str, function: str, *arguments: Any) -> None:
        self.label = {"section": section, "name": name}
        self.function = function
        self.arguments = arguments


class Simulation(NamedTuple):
    """A device that only calls itself a GPU. The checks are then small, and nothing is timed."""

    module: str
    """Importing it installs the device."""
    estimates: Sequence[Job]


def check(arguments: Namespace, simulation: Simulation | None = None) -> int:
    """Run `fstep check-gpu`, and return its exit status: 1 if anything has failed."""
    deadline = time.monotonic() + 60 * (arguments.minutes or (60 if simulation else 15))
    report = Report(arguments.json, simulated=bool(simulation))
    with tempfile.TemporaryDirectory(prefix="fstep-gpu-") as folder:
        os.environ |= {"FSTEP_CACHE": folder, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
        libraries = ["fstep.gpu_check.libraries"]
        preload([simulation.module, *libraries] if simulation else libraries)
        (machine,) = run([Job("device", "device", "fstep.gpu_check.runs:describe")], 1, deadline)
        if machine["status"] == "failed":
            raise InputError(f"{machine['why']}.")
        report.add(machine | ({"name": f"a simulated {machine['name']}"} if simulation else {}))

        together = checks(arguments.only, simulated=bool(simulation))
        alone = [] if simulation else timings(arguments.only, arguments.works, Path(folder), machine)
        if alone:
            together.insert(0, preparation(arguments.works, arguments.shape, Path(folder)))
        if simulation and "speed" in arguments.only:
            together += simulation.estimates
        for stage, workers in ((together, min(_MOST_WORKERS, os.cpu_count() or 1)), (alone, 1)):
            for result in run(stage, workers, deadline):
                report.add(result)
    if alone and "peers" in arguments.only:
        for work in arguments.works:
            report.compare(work)
    failed = [result["name"] for result in report.results if result["status"] == "failed"]
    passed = "PASSED, on a simulated device" if simulation else "PASSED"
    print(f"FAILED: {'; '.join(failed)}" if failed else passed)
    return int(bool(failed))


def checks(only: Sequence[str], simulated: bool) -> list[Job]:
    """The jobs that can share the device."""
    jobs = [_job("kernels", part, "kernels:check", part, simulated) for part in KERNELS]
    jobs += [_job("twins", name, "twins:check", name, cases, simulated) for name in TWINS for cases in TWINS[name]]
    jobs += [_job("runs", f"a resume, {', '.join(case)}", "runs:resume", *case, simulated) for case in _RESUMES]
    jobs.append(_job("runs", "out of memory", "runs:out_of_memory", simulated))
    jobs.append(_job("twins", "experts", "mixtures:exchange", simulated))
    jobs.append(_job("twins", "mixture, routing held still", "mixtures:routing", simulated))
    jobs += [_job("runs", f"NCCL, {family}", "runs:nccl", family, simulated) for family in ("dense", "mixture")]
    return [job for job in jobs if job.label["section"] in only]


def preparation(works: Sequence[str], shape: str, folder: Path) -> Job:
    return _job("speed", "preparing", "runs:prepare", folder, shape, works)


def timings(only: Sequence[str], works: Sequence[str], folder: Path, machine: Result) -> list[Job]:
    """The jobs that each need the device to themselves."""
    if not {"speed", "peers"} & set(only):
        return []
    jobs = [_job("speed", f"{work}, fstep", "runs:ours", folder, work, {}) for work in works]
    variants: dict[str, dict[str, Any]] = {key: {key: True} for key in ("deterministic", "exact")}
    if machine["fp8"]:
        variants["fp8"] = {"precision": "fp8"}
    if "sft" in works and "speed" in only:
        jobs += [_job("speed", f"sft, fstep, {name}", "runs:ours", folder, "sft", variants[name]) for name in variants]
    if "peers" not in only:
        return jobs
    peers = [
        (preference, _job("peers", f"{work}, {peer}, {_label(keys)}", f"{_PEERS[peer]}:timed", folder, work, keys))
        for peer in _installed_peers()
        for work in works
        for preference, keys in enumerate(_settings(work, peer, machine))
    ]
    # Every work's likeliest best setting comes before any work's second, in case the time runs out.
    return jobs + [job for _, job in sorted(peers, key=lambda pair: pair[0])]


def _job(section: str, name: str, function: str, *arguments: Any) -> Job:
    return Job(section, name, f"{__package__}.{function}", *arguments)


def _installed_peers() -> list[str]:
    if not importlib.util.find_spec("trl"):
        return ["a plain loop"]
    return ["TRL", "Unsloth"] if importlib.util.find_spec("unsloth") else ["TRL"]


def _settings(work: str, peer: str, machine: Result) -> list[dict[str, Any]]:
    """A peer's settings for this work, the likeliest to be fastest first. A large card takes larger batches."""
    has_flash = machine["flash"]
    factor = 2 if machine["gb"] > _LARGE_CARD_GB else 1

    def batches(*sizes: int, **more: bool) -> list[dict[str, Any]]:
        common = {"gradient_checkpointing": work == "long", **more}
        tried = [1] if work == "long" else [factor * size for size in sizes]
        return [{"per_device_train_batch_size": size, **common} for size in tried]

    if peer == "a plain loop":
        return batches(4, 8)
    if peer == "Unsloth":
        return batches(16, 8) if WORKS[work].kind == "sft" else []
    liger = bool(importlib.util.find_spec("liger_kernel"))
    if work == "grpo":  # it pads prompts on the left, which only SDPA serves here
        return batches(32, 16, use_liger_kernel=liger)
    if work == "dpo":
        return batches(8, 4, flash=has_flash, use_liger_kernel=liger)
    if work == "long":  # one row needs no mask, so SDPA takes the fastest kernel that it has
        return batches(1, use_liger_kernel=liger)
    return batches(16, 8, padding_free=has_flash, flash=has_flash, use_liger_kernel=liger)


def _label(settings: dict[str, Any]) -> str:
    switches = [key for key, value in settings.items() if value is True]
    return ", ".join([f"batch {settings['per_device_train_batch_size']}", *switches])


def preload(modules: list[str]) -> None:
    """Every job is forked from a process that has imported these. None of them may start CUDA."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # The fork server does not get this process's own path.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    _CONTEXT.set_forkserver_preload(modules)


def run(jobs: Iterable[Job], workers: int, deadline: float) -> Iterator[Result]:
    """The results as they come. What has not ended by the deadline, on `time.monotonic`, is reported as unfinished."""
    queue = list(jobs)
    waiting: list[tuple[Connection, Job, Any]] = []
    running: dict[Any, tuple[Job, Any]] = {}
    try:
        while (queue or waiting or running) and time.monotonic() < deadline:
            while queue and len(waiting) + len(running) < workers + _AHEAD:
                ours, theirs = _CONTEXT.Pipe()
                process = _CONTEXT.Process(target=_serve, args=(queue[0], theirs))
                process.start()
                theirs.close()
                waiting.append((ours, queue.pop(0), process))
            while waiting and len(running) < workers:
                pipe, job, process = waiting.pop(0)
                running[pipe] = job, process
                with contextlib.suppress(ConnectionError):  # one that failed on import has already reported
                    pipe.send("go")
            for ready in cast(list[Connection], wait(list(running), max(0, deadline - time.monotonic()))):
                job, process = running[ready]
                try:
                    yield {**job.label, "status": "passed", **ready.recv()}
                except (EOFError, ConnectionError):
                    process.join()
                    del running[ready]
                    if process.exitcode:
                        yield {**job.label, "status": "failed", "why": f"its process ended with {process.exitcode}"}
        for job in [*(job for job, _ in running.values()), *(job for _, job, _ in waiting), *queue]:
            yield {**job.label, "status": "failed", "why": "the time ran out before it ended; raise --minutes"}
    finally:
        for process in [*(process for _, process in running.values()), *(process for *_, process in waiting)]:
            process.kill()


def _serve(job: Job, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for stream in (1, 2):  # what the runs and the libraries say would bury the results
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    try:
        function = pkgutil.resolve_name(job.function)
        pipe.recv()
        for result in function(*job.arguments):
            pipe.send(result)
    except Exception:
        pipe.send(failure())


def failure() -> Result:
    """The result for the exception that is being handled."""
    text = traceback.format_exc()
    return {"status": "failed", "why": f"{text.strip().splitlines()[-1]:.300}", "traceback": text}


def verdict(good: object) -> str:
    return "passed" if good else "failed"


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
