"""Optimizers, schedules and parameter groups. All are plain data, so a checkpoint holds them without pickle."""

from fstep.optim.optimizers import SGD, AdamW, Muon, Optimizer
from fstep.optim.rule import Constant, Cosine, Group, Linear, Schedule, WarmupStableDecay
from fstep.optim.torch_adapter import Torch

__all__ = [
    "SGD",
    "AdamW",
    "Constant",
    "Cosine",
    "Group",
    "Linear",
    "Muon",
    "Optimizer",
    "Schedule",
    "Torch",
    "WarmupStableDecay",
]
