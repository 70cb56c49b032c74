"""The `[objective]` section, one Struct a kind. Nothing heavy is imported, so mistakes are reported at once."""

from fstep.objectives.config.base import ObjectiveConfig, OtherModel, Weight
from fstep.objectives.config.custom import CustomConfig
from fstep.objectives.config.on_policy import (
    POLICY_LOSSES,
    GrpoConfig,
    GrpoOptions,
    PolicyOptions,
    PpoConfig,
    PpoOptions,
    RewardEntry,
)
from fstep.objectives.config.preference import DpoConfig, DpoLoss, KtoConfig, RewardConfig
from fstep.objectives.config.supervised import DistillConfig, DistillOptions, SftConfig

__all__ = [
    "BUILT_IN",
    "POLICY_LOSSES",
    "CustomConfig",
    "DistillConfig",
    "DistillOptions",
    "DpoConfig",
    "DpoLoss",
    "GrpoConfig",
    "GrpoOptions",
    "KtoConfig",
    "ObjectiveConfig",
    "OtherModel",
    "PolicyOptions",
    "PpoConfig",
    "PpoOptions",
    "RewardConfig",
    "RewardEntry",
    "SftConfig",
    "Weight",
]

BUILT_IN: dict[str, type[ObjectiveConfig]] = {
    "sft": SftConfig,
    "dpo": DpoConfig,
    "kto": KtoConfig,
    "reward": RewardConfig,
    "distill": DistillConfig,
    "grpo": GrpoConfig,
    "ppo": PpoConfig,
}
"""Each method's code is in methods/KIND.py, which has `build(config, resources)` and may have `check`."""
