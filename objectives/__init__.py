"""The built-in objectives. Each takes a model and returns a loss function for `accumulate`."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep.objectives.interface import Objective, Updates, objective
    from fstep.objectives.methods.distill import distill
    from fstep.objectives.methods.dpo import dpo
    from fstep.objectives.methods.grpo import grpo
    from fstep.objectives.methods.kto import kto
    from fstep.objectives.methods.ppo import ppo
    from fstep.objectives.methods.reward import reward
    from fstep.objectives.methods.sft import sft
    from fstep.objectives.rl.rewards import Reward
else:
    from fstep.objectives.config import BUILT_IN as _BUILT_IN

    __getattr__ = lazy.exports(
        __name__,
        {
            **{kind: f"methods.{kind}" for kind in _BUILT_IN},
            **dict.fromkeys(("Objective", "Updates", "objective"), "interface"),
            "Reward": "rl.rewards",
        },
    )

__all__ = ["Objective", "Reward", "Updates", "distill", "dpo", "grpo", "kto", "objective", "ppo", "reward", "sft"]
