"""What scripts/gpu.py runs, most important first. It imports no torch, so the jobs' parent stays off the device."""

import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from proving.jobs import Job

SECTIONS = ("kernels", "twins", "runs", "speed", "peers")
WORKS = ("sft", "lora", "dpo", "grpo", "even")
KERNELS = ("Qwen3", "gpt-oss", "Gemma 2", "latent heads", "Phi-3", "head", "layer")
_OBJECTIVES = [["sft", "dpo", "kto", "sampling"], ["reward", "distill", "grpo", "ppo"]]
_CHUNKS = ["in chunks", "LoRA, in chunks and offloaded"]
_PRECISIONS = ["fp16", "fp16, QLoRA in chunks", "sampling in fp16", "fp8", "fp8, LoRA, recomputed"]
TWINS = {
    "dense": [*_OBJECTIVES, ["offloaded", "QLoRA, recomputed and offloaded", *_CHUNKS], _PRECISIONS],
    "hybrid": [*_OBJECTIVES, ["offloaded", *_CHUNKS]],
    "mixture": [*_OBJECTIVES, ["LoRA with dropout", "QLoRA", "fp16"], _CHUNKS],
    "biases": [["sft", "LoRA with dropout", "LoRA, recomputed", "QLoRA", "recomputed", "sampling with QLoRA"]],
    "soft caps": [["sft", "grpo", "sampling", "in chunks"]],
    "sinks": [["sft", "sampling", "in chunks"]],
}
_RESUMES = (("dense", "grpo"), ("hybrid", "sft"), ("mixture", "dpo"))


class Stage(NamedTuple):
    jobs: list[Job]
    alone: bool = False
    """Whether each needs the device to itself."""


def stages(only: Sequence[str], works: Sequence[str], shape: str, folder: Path, simulated: bool) -> Iterator[Stage]:
    checks = [Job("kernels", part, "kernels:check", part, simulated) for part in KERNELS]
    checks += [Job("twins", name, "twins:check", name, cases, simulated) for name in TWINS for cases in TWINS[name]]
    checks += [Job("runs", f"a resume, {a}, {b}", "runs:resume", a, b, simulated) for a, b in _RESUMES]
    checks += [
        Job("runs", "out of memory", "runs:out_of_memory", simulated),
        Job("runs", "NCCL", "runs:nccl", simulated),
    ]
    checks = [job for job in checks if job.section in only]
    if simulated:
        traces = [Job("speed", name, "estimate:traced", name) for name in ("SFT", "LoRA", "shared prompt")]
        yield Stage(checks + traces * ("speed" in only))
        return
    timed = [Job("speed", f"{work}, fstep", "speed:ours", folder, work, {}) for work in works if "speed" in only]
    exact = {"execution": {"deterministic": True}}
    timed += [Job("speed", "sft, fstep, deterministic", "speed:ours", folder, "sft", exact)] * (
        "sft" in works and "speed" in only
    )
    peer, module = ("TRL", "trl_peer") if importlib.util.find_spec("trl") else ("a plain loop", "plain_peer")
    # Every work's likeliest best setting comes before any work's second, in case the time runs out.
    settings = [(turn, work, *each) for work in works for turn, each in enumerate(_settings(work, peer).items())]
    for _, work, label, keys in sorted(settings, key=lambda setting: setting[0]) if "peers" in only else ():
        timed.append(Job("speed", f"{work}, {peer}, {label}", f"{module}:timed", folder, work, keys))
    yield Stage([Job("speed", "preparing", "speed:prepare", folder, shape, works)] * bool(timed) + checks)
    yield Stage(timed, alone=True)


def _settings(work: str, peer: str) -> dict[str, dict[str, Any]]:
    def batch(size: int, **more: bool) -> dict[str, dict[str, Any]]:
        label = ", ".join([f"batch {size}", *(key for key in more if more[key])])
        return {label: {"per_device_train_batch_size": size, "gradient_checkpointing": False, **more}}

    if peer != "TRL":
        return batch(4) | batch(8)
    liger = {"use_liger_kernel": bool(importlib.util.find_spec("liger_kernel"))}
    packed = {"padding_free": True, "flash": True, **liger}
    return {
        "sft": batch(16, **packed) | batch(8, **packed) | batch(8, **liger),
        "lora": batch(16, **packed) | batch(32, **packed) | batch(8, **liger),
        "dpo": batch(4, flash=True, **liger) | batch(8, flash=True, **liger) | batch(4, **liger),
        "grpo": batch(32, **liger) | batch(16, **liger),
        "even": batch(16, **packed) | batch(16, **liger),
    }[work]
