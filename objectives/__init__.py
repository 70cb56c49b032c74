"""The built-in objectives. Each takes a model and returns a loss function for `accumulate`."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep.objectives.interface import Objective, objective
    from fstep.objectives.methods.distill import distill
    from fstep.objectives.methods.dpo import dpo
    from fstep.objectives.methods.grpo import grpo
    from fstep.objectives.methods.kto import kto
    from fstep.objectives.methods.ppo import ppo
    from fstep.objectives.methods.reward import reward
    from fstep.objectives.methods.sft import sft
    from fstep.objectives.rl.rewards import Reward
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "Objective": "interface",
            "Reward": "rl.rewards",
            "grpo": "methods.grpo",
            "ppo": "methods.ppo",
            "distill": "methods.distill",
            "dpo": "methods.dpo",
            "kto": "methods.kto",
            "objective": "interface",
            "reward": "methods.reward",
            "sft": "methods.sft",
        },
    )

__all__ = ["Objective", "Reward", "distill", "dpo", "grpo", "kto", "objective", "ppo", "reward", "sft"]
