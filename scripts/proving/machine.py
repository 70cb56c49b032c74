"""What the checks run on."""

import importlib.metadata
import platform
from collections.abc import Iterator

import torch

from proving.jobs import Result

_LIBRARIES = ("torch", "transformers", "peft", "triton", "liger-kernel", "fla-core", "flash-attn", "trl")


def describe() -> Iterator[Result]:
    if not torch.cuda.is_available():
        yield {"status": "failed", "why": "torch finds no CUDA device"}
        return
    versions = {found.name.replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    card = {"name": torch.cuda.get_device_name(), "devices": torch.cuda.device_count()}
    card["gb"] = torch.cuda.get_device_properties(0).total_memory / 1e9
    yield (
        card | {"python": platform.python_version()} | {name: versions[name] for name in _LIBRARIES if name in versions}
    )
