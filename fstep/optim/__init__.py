"""Optimizers, schedules and parameter groups. All are plain data, so a checkpoint holds them without pickle."""

from fstep.optim.optimizers import SGD, AdamW, Optimizer, Torch
from fstep.optim.rule import Group
from fstep.optim.schedules import Constant, Cosine, Linear, Schedule

__all__ = ["SGD", "AdamW", "Constant", "Cosine", "Group", "Linear", "Optimizer", "Schedule", "Torch"]
