"""What the checks run on."""

import importlib.metadata
import platform
from collections.abc import Iterator

import torch

from fstep.gpu_check.jobs import Result
from fstep.kernels.fp8 import has_fp8

_LIBRARIES = ("torch", "transformers", "peft", "triton", "liger-kernel", "fla-core", "flash-attn", "trl", "unsloth")


def describe() -> Iterator[Result]:
    if not torch.cuda.is_available():
        yield {
            "status": "failed",
            "why": f"torch {torch.__version__} finds no CUDA device. It needs a GPU, and a build of torch for it",
        }
        return
    versions = {found.name.replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    card = {"name": torch.cuda.get_device_name(), "devices": torch.cuda.device_count()}
    card["gb"] = torch.cuda.get_device_properties(0).total_memory / 1e9
    card["flash"] = torch.cuda.get_device_capability() >= (8, 0)
    card["fp8"] = has_fp8(torch.device("cuda"))
    yield (
        card | {"python": platform.python_version()} | {name: versions[name] for name in _LIBRARIES if name in versions}
    )
