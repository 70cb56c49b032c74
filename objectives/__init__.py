"""The built-in objectives. Each takes a model and returns a loss function for `accumulate`."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep.objectives.critic import ppo
    from fstep.objectives.distillation import distill
    from fstep.objectives.groups import grpo
    from fstep.objectives.interface import Objective, objective
    from fstep.objectives.paired import dpo
    from fstep.objectives.ranking import reward
    from fstep.objectives.rewards import Reward
    from fstep.objectives.supervised import sft
    from fstep.objectives.unpaired import kto
else:
    __getattr__ = lazy.exports(
        __name__,
        {
            "Objective": "interface",
            "Reward": "rewards",
            "grpo": "groups",
            "ppo": "critic",
            "distill": "distillation",
            "dpo": "paired",
            "kto": "unpaired",
            "objective": "interface",
            "reward": "ranking",
            "sft": "supervised",
        },
    )

__all__ = ["Objective", "Reward", "distill", "dpo", "grpo", "kto", "objective", "ppo", "reward", "sft"]
