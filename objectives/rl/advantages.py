"""GRPO's advantages: the comparison with a group's mean, or a function of the user's."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Literal

from fstep import user_code, waiting
from fstep.core.rank_group import RankGroup
from fstep.core.rng import Key
from fstep.core.tasks import aside_on_first_rank
from fstep.errors import InputError
from fstep.objectives.rl.calling import Caller, Request, columns_of
from fstep.objectives.rl.episode import Episode
from fstep.objectives.rl.results import as_number, is_list

Advantage = float | list[float]
"""An episode's: one number, or one for each of its tokens."""
GIVEN = ("rewards", "turn_rewards", "episodes")


def group_advantages(
    rewards: Sequence[float | None], baseline: Literal["mean", "leave_one_out"] = "mean", scale_rewards: bool = True
) -> list[float]:
    """GRPO's advantages in one group. A completion with no reward has none, and equal rewards give exactly 0.

    Args:
        rewards: Those of one prompt's episodes.
        baseline: What a reward is compared with: the mean of all, or of the others.
        scale_rewards: Divide by the standard deviation of the rewards, plus 1e-4.

    Example:
        >>> fstep.objectives.group_advantages([1.0, 0.0, None], scale_rewards=False)
        [0.5, -0.5, 0.0]
    """
    if baseline not in ("mean", "leave_one_out"):
        raise InputError(f'baseline is "mean" or "leave_one_out", and not {baseline!r}.')
    rewards = [None if reward is None else float(reward) for reward in rewards]
    if not all(math.isfinite(reward or 0) for reward in rewards):
        raise InputError(f"group_advantages takes finite rewards, or None for one that does not apply: {rewards}.")
    if are_equal(rewards):
        return [0.0] * len(rewards)
    known = [reward for reward in rewards if reward is not None]
    # Against the mean of the others, a reward stands out by n / (n - 1) more than against the mean of all.
    scale = len(known) / (len(known) - 1) if baseline == "leave_one_out" else 1.0
    if scale_rewards:
        scale /= statistics.stdev(known) + 1e-4
    mean = statistics.fmean(known)
    return [0.0 if reward is None else scale * (reward - mean) for reward in rewards]


def are_equal(rewards: Sequence[float | None]) -> bool:
    return len({reward for reward in rewards if reward is not None}) < 2


def of_function(
    function: Callable[..., Any],
    groups: Sequence[Sequence[Episode]],
    step: int,
    key: Key,
    seconds: float,
    ranks: RankGroup,
) -> list[list[Advantage]]:
    """Have the first rank call a user's `function` on each group."""
    name = user_code.name_of(function).removeprefix(user_code.IN_PYTHON)
    names = columns_of([episode for group in groups for episode in group])  # a group's row may lack a field

    def of_group(index: int, group: Sequence[Episode]) -> list[Advantage]:
        columns = {column: [None] * len(group) for column in names} | columns_of(group)
        columns["rewards"] = [episode.reward for episode in group]
        columns["turn_rewards"] = [episode.turn_rewards for episode in group]
        columns["episodes"] = list(group)
        rows = [episode.row for episode in group]
        caller = Caller(function, given=GIVEN)
        request = Request(f"The advantage {name}", caller, rows, columns, step, key.fold("advantage", index), seconds)
        with waiting.void_after_signal():
            return list(map(functools.partial(_checked, request), request.values(), group))

    return aside_on_first_rank(ranks, lambda: [of_group(index, group) for index, group in enumerate(groups)])


def _checked(request: Request, value: Any, episode: Episode) -> Advantage:
    try:
        if not is_list(value):
            return as_number(value)
        numbers = [as_number(number) for number in (value.tolist() if hasattr(value, "tolist") else value)]
    except ValueError as error:
        raise request.fault(str(error)) from None
    if len(numbers) == len(episode.turns):
        return [number for number, turn in zip(numbers, episode.turns, strict=True) for _ in turn.tokens]
    if len(numbers) != len(episode.tokens):
        sizes = f"{len(episode.turns)} turn(s) and {len(episode.tokens)} token(s)"
        raise request.fault(f"returned {len(numbers)} numbers for an episode of {sizes}")
    return numbers
