"""Comparing a window's sums in two splits, for the test kit and for the check before a run's first step."""

import math
from collections.abc import Sequence

from fstep.core.sums import Loss


def named(loss: Loss) -> dict[str, tuple[float, float]]:
    """Each total and count, under the words that a message uses for it."""
    groups = (("term", loss.terms), ("metric", loss.metrics))
    return {f"{role} {n!r}": (float(s.total), float(s.count)) for role, group in groups for n, s in group.items()}


def dependence(whole: Loss, parts: Loss, sizes: Sequence[int], tolerance: float) -> str | None:
    """What differs between one microbatch and several of these `sizes`, with the likely cause."""
    for name, (total, count) in named(parts).items():
        wanted_total, wanted_count = named(whole)[name]
        if not math.isclose(count, wanted_count, rel_tol=tolerance):
            cause = "Its count is not a sum over examples: is this a mean of means, with a count of 1?"
        elif _differ(total, wanted_total, tolerance * max(abs(wanted_total), 0.1 * count)):
            cause = (
                "Its total is no sum over examples. Either it is divided already (a mean of means), or it uses other "
                "examples or a statistic of the microbatch, which belong in measure, or unkeyed randomness."
            )
        else:
            continue
        return (
            f"The {name} depends on the split: {wanted_total:.6g} / {wanted_count:.6g} whole, "
            f"{total:.6g} / {count:.6g} as {list(sizes)}. {cause}"
        )
    return None


def _differ(found: float, wanted: float, most: float) -> bool:
    return math.isfinite(found) != math.isfinite(wanted) or abs(found - wanted) > most
