"""Everything that turns a gradient into an update: the optimizer, its schedule, groups and clipping."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import msgspec
from attrs import frozen

from fstep.errors import InputError
from fstep.optim.optimizers import Muon, Optimizer
from fstep.optim.schedules import Schedule


class Group(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Settings for some of the parameters. The first group that matches a name wins.

    Args:
        pattern: A shell pattern for whole names.
        lr: Their peak rate. Default: their optimizer's.
        weight_decay: Their decay. Default: their optimizer's.
        frozen: Whether they do not train at all.
        optimizer: Their own optimizer. The schedule and the clipping are still the state's.

    Example:
        >>> params, groups = {"weight": torch.ones(2), "bias": torch.ones(2)}, [fstep.optim.Group("b*", frozen=True)]
        >>> list(fstep.init(params, fstep.optim.SGD(lr=0.1), groups=groups).opt_state)
        ['weight']
    """

    pattern: str
    lr: float | None = None
    weight_decay: float | None = None
    frozen: bool = False
    optimizer: Optimizer | None = None


_REST = Group("*")


def group_of(name: str, groups: Iterable[Group]) -> Group:
    return next((group for group in groups if fnmatchcase(name, group.pattern)), _REST)


def check_groups(groups: Collection[Group], names: Collection[str]) -> None:
    """A group that takes no parameter is a mistake that would otherwise pass unseen."""
    used = [group_of(name, groups) for name in names]
    for group in groups:
        if group not in used:
            raise InputError(
                f"The group {group.pattern!r} matches no parameter that an earlier group has not taken. Patterns match "
                f"whole names, such as {', '.join(list(names)[:3])}; use * for the parts that vary."
            )
    if all(group.frozen for group in used):
        raise InputError("There is no parameter left to train. Freeze fewer of them.")


@frozen
class Rule:
    optimizer: Optimizer
    schedule: Schedule
    groups: tuple[Group, ...]
    clip_norm: float

    def optimizer_of(self, name: str, ndim: int) -> Optimizer:
        optimizer = self._chosen(group_of(name, self.groups))
        return optimizer.for_param(name, ndim) if isinstance(optimizer, Muon) else optimizer

    def lr(self, step: int, group: Group = _REST) -> float:
        return (self._chosen(group).lr if group.lr is None else group.lr) * self.schedule(step)

    def weight_decay(self, group: Group) -> float:
        return self._chosen(group).weight_decay if group.weight_decay is None else group.weight_decay

    def _chosen(self, group: Group) -> Optimizer:
        return self.optimizer if group.optimizer is None else group.optimizer
