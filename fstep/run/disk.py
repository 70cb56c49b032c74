"""The disk that a run's folder needs at its peak, by part."""

import shutil
from pathlib import Path

import torch

from fstep.hf.pretrained import Pretrained
from fstep.run import origin
from fstep.run.config.sections import RunConfig
from fstep.run.estimate import ModelSizes, optimizer_bytes
from fstep.run.folder import RunFolder

_EXPORT_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2}


def estimate(config: RunConfig, sizes: ModelSizes, source: Pretrained, folder: RunFolder) -> dict[str, float]:
    """Estimate the bytes of each part. A new checkpoint is written before an old one goes."""
    trained = sizes.in_layers.trained + sizes.outside.trained
    everything = sizes.in_layers.total + sizes.outside.total
    checkpoint = trained * (4 * (1 + config.objective.steps_ahead) + optimizer_bytes(config.optimizer))
    kept = config.checkpoint.keep + bool(config.checkpoint.metric)
    is_adapter = config.lora is not None and not config.export.merge
    exported = trained if is_adapter else everything
    export_bytes = _EXPORT_BYTES.get(config.export.dtype, 4 if is_adapter else (source.dtype or torch.float32).itemsize)
    is_branch = origin.is_branch_point(config) or config.model.name == str(folder.start)
    return {
        f"{kept + 1} checkpoints": (kept + 1) * checkpoint,
        # An upload holds on to its checkpoint when training prunes that.
        "slow uploads": kept * checkpoint if folder.mirror else 0,
        "starting model": 4 * everything if is_branch else 0,
        "export": exported * export_bytes,
    }


def free(path: Path) -> int:
    """The free bytes on the disk where `path` is, or will be."""
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free


def used(path: Path) -> int:
    """The bytes of the weights that a run's folder already holds."""
    return sum(file.stat().st_size for file in path.rglob("*.safetensors"))
