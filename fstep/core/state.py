"""The training state: one immutable value that holds everything a run needs to go on."""

import copy
import math
import operator
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from fstep.core.loss_scale import LossScale
from fstep.core.offload import StateOffload
from fstep.core.ranks import ALONE, Ranks, Sharding
from fstep.core.read_only import ReadOnlyDict, ReadOnlyList
from fstep.core.rng import Key, seeded
from fstep.errors import InputError
from fstep.optim.optimizers import Optimizer, Slots, is_elementwise
from fstep.optim.rule import Constant, Group, Rule, Schedule, check_groups, group_of

Params = Mapping[str, Tensor]
TreePath = tuple[Hashable, ...]
"""The keys, indices and attribute names that lead to a value in a tree: nested containers, such as `extra`."""


class Cursor(NamedTuple):
    """The next window to train on.

    Args:
        epoch: The epoch, from 0.
        window: The window within that epoch, from 0.

    Example:
        >>> fstep.data.Order(range(4), batch_size=2, shuffle=False).window(fstep.Cursor(0, 1))
        ([2, 3], Cursor(epoch=1, window=0))
    """

    epoch: int = 0
    window: int = 0


def _read_only(tree: Any) -> Any:
    """The tree with dicts and lists that refuse to change. Its leaves are the same objects."""
    if isinstance(tree, ReadOnlyDict | ReadOnlyList):
        return tree
    return map_tree(tree, lambda _, leaf: leaf, dict_type=ReadOnlyDict, list_type=ReadOnlyList)


class Past(NamedTuple):
    """What a state held after an earlier step. A run with a lag keeps it for the rollout that began from there."""

    step: int
    pieces: dict[str, Tensor]
    """This rank's pieces of the params. Nothing writes to them."""
    extra: Any


@attrs.frozen(eq=False)
class TrainState:
    """Everything that a run needs to go on, as one immutable value. `fstep.init` and `fstep.load` make it.

    Its dicts and lists are read-only. `with_params` and `with_extra` give a state with other ones.

    Attributes:
        params: The weights, by name.
        opt_state: The optimizer's state for each parameter that is not frozen.
        seed: What all of the run's randomness is derived from.
        key: This step's randomness.
        step: The windows consumed, skipped ones too. Schedules follow it.
        updates: The updates applied.
        cursor: The next window.
        extra: Yours: a tree of tensors and plain values that is saved with the rest.
        loss_scale: In fp16, its `value` multiplies the loss before backward. Otherwise it is None.

    Example:
        >>> state = fstep.init({"w": torch.zeros(2)}, fstep.optim.SGD(lr=0.1))
        >>> state.with_extra({"best": 0.5}).extra, state.extra
        ({'best': 0.5}, None)
    """

    _local: "LocalState" = attrs.field(repr=False)
    rule: Rule = attrs.field(repr=False)
    seed: int
    step: int = 0
    updates: int = 0
    cursor: Cursor = attrs.field(factory=Cursor)
    extra: Any = attrs.field(default=None, repr=False, converter=_read_only)
    loss_scale: LossScale | None = attrs.field(default=None, repr=False)
    progress: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    """What `fstep train` keeps, apart from the user's `extra`: the tokens so far, and a stream's position."""
    past: tuple[Past, ...] = attrs.field(default=(), repr=False)
    """With a lag, the weights of the rollouts that are under way, oldest first."""

    @property
    def params(self) -> Params:
        return ReadOnlyDict(self.local().joined(self.local().params))

    @property
    def opt_state(self) -> Mapping[str, Slots]:
        join = self.local().ranks.join
        shardings = self.slot_shardings()
        joined = {
            name: {key: join(x, shardings[id(x)]) if id(x) in shardings else x for key, x in slots.items()}
            for name, slots in self.local().slots.items()
        }
        return ReadOnlyDict(_read_only(joined))

    @property
    def key(self) -> Key:
        return Key(self.seed).fold("step", self.step)

    @property
    def donated(self) -> bool:
        return self._local.donated

    @torch.no_grad()
    def with_params(self, params: Params) -> "TrainState":
        """A copy of this state with other `params`: a tensor for each name, which takes that weight's dtype and device.

        On a mesh every rank calls it, with whole or split tensors. A weight that is not split is the first rank's.
        """
        old = self.local()
        _check_fit(params, old.shardings)
        pieces = {
            name: torch.empty_like(piece).copy_(old.piece_of(name, params[name])) for name, piece in old.params.items()
        }
        old.ranks.broadcast(piece for name, piece in pieces.items() if not old.shardings[name].is_split)
        local = attrs.evolve(old, params=pieces, slots=copy_tree(old.slots))
        return attrs.evolve(self, local=local, extra=copy_tree(self.extra))

    def with_extra(self, extra: Any) -> "TrainState":
        """This state with a copy of `extra`. Donating either state ends both."""
        return attrs.evolve(self, local=self.local(), extra=copy_tree(extra))

    def local(self) -> "LocalState":
        """This rank's own tensors. It raises if they were donated."""
        if self._local.donated:
            raise RuntimeError(
                f"The state at step {self.step} was donated, and its tensors now belong to the next one. Use the state "
                "that the step returned, or leave out donate=True."
            )
        return self._local

    def slot_shardings(self) -> dict[int, Sharding]:
        """The shardings of the slots that are pieces, as their parameter is, by each slot's identity."""
        local = self.local()
        return {
            id(slot): local.shardings[name]
            for name, slots in local.slots.items()
            for slot in slots.values()
            if isinstance(slot, Tensor) and slot.shape == local.params[name].shape
            if is_elementwise(self.rule.optimizer_of(name, slot.ndim))
        }


def _check_fit(params: Params, shardings: Mapping[str, Sharding]) -> None:
    if not isinstance(params, Mapping):
        raise InputError(f"with_params got a {type(params).__name__}. Give a dict of tensors, as state.params is.")
    if unknown := [name for name in params if name not in shardings]:
        raise InputError(f"with_params: the state has no weight {unknown[0]!r}. To add one, start from fstep.init.")
    for name, sharding in shardings.items():
        if name not in params:
            raise InputError(f"with_params: {name!r} is missing. To replace only some, pass {{**state.params, **new}}.")
        given = tuple(params[name].shape) if isinstance(params[name], Tensor) else f"a {type(params[name]).__name__}"
        if given != sharding.shape:
            raise InputError(f"with_params: {name!r} is {given}. Give a tensor of the shape {sharding.shape}.")


def init(
    params: Params,
    optimizer: Optimizer,
    *,
    seed: int = 0,
    schedule: Schedule | None = None,
    groups: Iterable[Group] = (),
    clip_norm: float = 0.0,
    extra: Any = None,
    mesh: Ranks | None = ALONE,
    offload: bool = False,
    loss_scale: float | None = None,
) -> TrainState:
    """The state at step 0.

    Args:
        params: A flat mapping of names to tensors. The state gets copies.
        optimizer: One of `fstep.optim`, or your own.
        seed: What `context.key` is derived from.
        schedule: A function from the steps already taken to a factor on the rate. Default: constant.
        groups: Other settings for some of the params.
        clip_norm: The limit on the gradient's global norm. 0 turns clipping off.
        extra: Your own tree of tensors and plain values, which is saved with the state.
        mesh: The ranks that share each step. All start from the first rank's params.
        offload: Keep the optimizer's state in host memory between updates, if the params are on a GPU.
        loss_scale: The first loss scale, such as 1024, for a model of your own that computes in fp16. A model from
            `fstep.models.load` asks for one itself.

    Example:
        >>> state = fstep.init({"w": torch.zeros(2)}, fstep.optim.AdamW(lr=1e-3), clip_norm=1.0)
        >>> state.step, sorted(state.opt_state["w"])
        (0, ['exp_avg', 'exp_avg_sq', 'step'])
    """
    if not isinstance(params, Mapping):
        raise TypeError("params must map names to tensors. For a module: params, call = fstep.functional(module).")
    if not params:
        raise ValueError("params is empty: there is nothing to train.")
    if not clip_norm >= 0:
        raise ValueError(f"clip_norm must be 0 (off) or more, not {clip_norm}.")
    if loss_scale is not None and not (type(loss_scale) in (int, float) and 0 < loss_scale < math.inf):
        raise ValueError(f"loss_scale must be a positive number, such as 1024, or None, not {loss_scale!r}.")
    mesh = mesh or ALONE
    rule = Rule(optimizer, schedule or Constant(), tuple(groups), clip_norm)
    check_groups(rule.groups, params)

    pieces, shardings = {}, {}
    for name, param in params.items():
        if not isinstance(param, Tensor):
            raise TypeError(f"params[{name!r}] is a {type(param).__name__}. params must be a flat dict of tensors.")
        if not param.is_floating_point() and not group_of(name, rule.groups).frozen:
            raise TypeError(f"params[{name!r}] is {param.dtype}, which cannot train. Freeze it, or keep it in extra.")
        pieces[name], shardings[name] = mesh.split(param.detach())
    local = LocalState(copy_tree(pieces), {}, shardings, mesh, offload=StateOffload() if offload else None)
    mesh.broadcast(piece for name, piece in local.params.items() if not shardings[name].is_split)

    with seeded(Key(seed).fold("optimizer")):
        for name, piece in local.params.items():
            if not group_of(name, rule.groups).frozen:
                local.add_slots(name, local.first_slots(name, rule.optimizer_of(name, piece.ndim)))
    scale = LossScale(float(loss_scale)) if loss_scale else None
    return TrainState(local, rule, seed, extra=copy_tree(extra), loss_scale=scale)


@attrs.define(eq=False)
class LocalState:
    """This rank's pieces of the tensors that an update writes. States that share them are donated together."""

    params: dict[str, Tensor]
    slots: dict[str, Slots]
    """An elementwise optimizer's are pieces. Any other's are whole, but for the DTensors that `split_slots` made."""
    shardings: dict[str, Sharding]
    ranks: Ranks
    # The fused kernels do not bump a tensor's version, so autograd would never notice.
    donated: bool = False
    offload: StateOffload | None = None

    def joined(self, pieces: Params) -> dict[str, Tensor]:
        """Pieces of the params' shapes, as users see them: DTensors where they are split."""
        return {name: self.ranks.join(piece, self.shardings[name]) for name, piece in pieces.items()}

    def whole(self, name: str, piece: Tensor) -> Tensor:
        """All of a tensor that is split as this parameter is. Every rank must ask."""
        return self.ranks.whole(self.ranks.join(piece, self.shardings[name]))

    def piece_of(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's piece of a tensor that has this parameter's shape, however it is split. Every rank must ask."""
        piece, sharding = self.ranks.split(tensor)
        if sharding.is_split and sharding == self.shardings[name]:
            return piece
        return self.ranks.whole(tensor)[self.ranks.region(self.shardings[name])]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Lend the tensors to a user's code. Any that it keeps are left to it, so that no update overwrites them."""
        tables: list[dict[str, Any]] = [self.params, *self.slots.values()]
        entries = [(table, key) for table in tables for key in table if type(table[key]) is Tensor]
        before = [_references(table[key]) for table, key in entries]
        yield
        after = [_references(table[key]) for table, key in entries]
        for (table, key), counts, earlier in zip(entries, after, before, strict=True):
            if any(map(operator.gt, counts, earlier)):
                table[key] = table[key].clone()

    def first_slots(self, name: str, optimizer: Optimizer) -> Slots:
        """The optimizer's initial state for one parameter."""
        piece = self.params[name].to(working_dtype(self.params[name]))
        if is_elementwise(optimizer):
            return optimizer.init(piece)
        return self.split_slots(name, optimizer.init(self.whole(name, piece)))

    def add_slots(self, name: str, slots: Slots) -> None:
        """Store a parameter's slots, on the host if they are offloaded."""
        self.slots[name] = self.offload.parked(slots, self.params[name]) if self.offload else slots

    def split_slots(self, name: str, slots: Slots) -> Slots:
        """Given the slots of a whole parameter, split those that have its shape as it is split."""
        sharding = self.shardings[name]
        return dict(slots) | {
            key: self.ranks.join(copy_tree(slot[self.ranks.region(sharding)]), sharding)
            for key, slot in slots.items()
            if sharding.is_split and isinstance(slot, Tensor) and slot.shape == sharding.shape
        }


def _references(tensor: Tensor) -> tuple[int, int]:
    """Count the references to a tensor, and the tensors and arrays that share its memory."""
    return sys.getrefcount(tensor), torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def working_dtype(param: Tensor) -> torch.dtype:
    """The dtype of a parameter's gradient and moments. It is at least fp32: a bf16 sum of ones stalls at 256."""
    return torch.promote_types(param.dtype, torch.float32)


def copy_tree(tree: Any) -> Any:
    """A copy that shares no storage with `tree`."""

    def copied(_: TreePath, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone(memory_format=torch.contiguous_format)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_tree(tree, copied)


def map_tree(
    tree: Any, function: Callable[[TreePath, Any], Any], dict_type: type[Any] = dict, list_type: type[Any] = list
) -> Any:
    """Build the tree anew, with `function(path, leaf)` for each leaf, and with dicts and lists of these types."""

    def built(node: Any, path: TreePath) -> Any:
        if isinstance(node, Mapping):
            return dict_type((key, built(value, (*path, key))) for key, value in node.items())
        if type(node) in (list, ReadOnlyList, tuple):
            sequence_type = tuple if type(node) is tuple else list_type
            return sequence_type(built(value, (*path, index)) for index, value in enumerate(node))
        if attrs.has(type(node)):
            twin = copy.copy(node)  # not by its constructor, whose converters have already run
            for name in attrs.fields_dict(type(node)):
                object.__setattr__(twin, name, built(getattr(node, name), (*path, name)))
            return twin
        return function(path, node)

    return built(tree, ())


def tensors_in(tree: Any, path: TreePath = ()) -> Iterator[tuple[TreePath, Tensor]]:
    """Each tensor in the tree, with its path."""
    if isinstance(tree, Tensor):
        yield path, tree
    elif attrs.has(type(tree)):
        yield from tensors_in(attrs.asdict(tree, recurse=False), path)
    elif isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from tensors_in(value, (*path, key))
