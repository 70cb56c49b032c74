"""The built-in objectives. Each takes a model and returns a loss function for `accumulate`."""

from typing import TYPE_CHECKING

from fstep import lazy

if TYPE_CHECKING:
    from fstep.objectives.interface import Objective, PrepareContext, Updates, objective
    from fstep.objectives.methods.distill import distill
    from fstep.objectives.methods.dpo import dpo
    from fstep.objectives.methods.grpo import grpo, policy_loss
    from fstep.objectives.methods.kto import kto
    from fstep.objectives.methods.ppo import ppo
    from fstep.objectives.methods.reward import reward
    from fstep.objectives.methods.sft import sft
    from fstep.objectives.rl.advantages import group_advantages
    from fstep.objectives.rl.episode import Episode, Turn
    from fstep.objectives.rl.rewards import Reward, Scorer
    from fstep.objectives.rl.rollout import Actor, actor
else:
    from fstep.objectives.config import BUILT_IN as _BUILT_IN

    __getattr__ = lazy.exports(
        __name__,
        {
            **{kind: f"methods.{kind}" for kind in _BUILT_IN},
            **dict.fromkeys(("Objective", "PrepareContext", "Updates", "objective"), "interface"),
            **dict.fromkeys(("Actor", "actor"), "rl.rollout"),
            **dict.fromkeys(("Episode", "Turn"), "rl.episode"),
            **dict.fromkeys(("Reward", "Scorer"), "rl.rewards"),
            "group_advantages": "rl.advantages",
            "policy_loss": "methods.grpo",
        },
    )

__all__ = [
    "Actor",
    "Episode",
    "Objective",
    "PrepareContext",
    "Reward",
    "Scorer",
    "Turn",
    "Updates",
    "actor",
    "distill",
    "dpo",
    "group_advantages",
    "grpo",
    "kto",
    "objective",
    "policy_loss",
    "ppo",
    "reward",
    "sft",
]
