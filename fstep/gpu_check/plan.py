"""What `fstep check-gpu` runs, most important first. It imports no torch, so the jobs' parent stays off the device."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fstep.gpu_check.jobs import Job, Result
from fstep.gpu_check.works import WORKS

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
    ("dense", "grpo", "auto"),
    ("hybrid", "sft", "auto"),
    ("mixture", "dpo", "auto"),
    ("dense", "sft", "fp16"),
    ("dense", "sft", "fp8"),
)
_PEERS = {"TRL": "trl_peer", "Unsloth": "unsloth_peer", "a plain loop": "plain_peer"}


def checks(only: Sequence[str], simulated: bool) -> list[Job]:
    """The jobs that can share the device."""
    jobs = [_job("kernels", part, "kernels:check", part, simulated) for part in KERNELS]
    jobs += [_job("twins", name, "twins:check", name, cases, simulated) for name in TWINS for cases in TWINS[name]]
    jobs += [_job("runs", f"a resume, {', '.join(case)}", "runs:resume", *case, simulated) for case in _RESUMES]
    jobs.append(_job("runs", "out of memory", "runs:out_of_memory", simulated))
    jobs.append(_job("runs", "NCCL", "runs:nccl", simulated))
    return [job for job in jobs if job.label["section"] in only]


def preparation(works: Sequence[str], shape: str, folder: Path) -> Job:
    return _job("speed", "preparing", "runs:prepare", folder, shape, works)


def timings(only: Sequence[str], works: Sequence[str], folder: Path, machine: Result) -> list[Job]:
    """The jobs that each need the device to themselves."""
    if not {"speed", "peers"} & set(only):
        return []
    jobs = [_job("speed", f"{work}, fstep", "runs:ours", folder, work, {}) for work in works]
    variants: dict[str, dict[str, Any]] = {"deterministic": {"deterministic": True}}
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
        for preference, keys in enumerate(_settings(work, peer, machine["flash"]))
    ]
    # Every work's likeliest best setting comes before any work's second, in case the time runs out.
    return jobs + [job for _, job in sorted(peers, key=lambda pair: pair[0])]


def _job(section: str, name: str, function: str, *arguments: Any) -> Job:
    return Job(section, name, f"{__package__}.{function}", *arguments)


def _installed_peers() -> list[str]:
    if not importlib.util.find_spec("trl"):
        return ["a plain loop"]
    return ["TRL", "Unsloth"] if importlib.util.find_spec("unsloth") else ["TRL"]


def _settings(work: str, peer: str, has_flash: bool) -> list[dict[str, Any]]:
    """A peer's settings for this work, the likeliest to be fastest first."""

    def batches(*sizes: int, **more: bool) -> list[dict[str, Any]]:
        common = {"gradient_checkpointing": work == "long", **more}
        return [{"per_device_train_batch_size": size, **common} for size in ([1] if work == "long" else sizes)]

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
