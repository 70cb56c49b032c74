"""Any `torch.optim.Optimizer` as a pure one. It is built anew for each update, and all its state lives in the slots."""

import inspect
import random
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fstep.errors import InputError
from fstep.optim.optimizers import Slots

# State that belongs to no one parameter is kept in the first parameter's slots, under these keys.
_GROUP, _OBJECT, _SHARED = "fstep.group", "fstep.object", "fstep.shared"
_PERMUTED = "fstep.permuted"
_TRIAL_STEPS = 6


class ParamGroup(NamedTuple):
    """The arguments of `Optimizer.update`."""

    params: list[Tensor]
    grads: list[Tensor]
    slots: list[Slots]
    lr: float
    weight_decay: float


class Torch:
    """An adapter for a `torch.optim.Optimizer` class whose step needs no closure.

    The state of each parameter, of each group and of the object itself is kept. `fstep.init` first compares a few
    updates with a plain loop, and refuses a class whose state cannot be kept.

    Args:
        cls: The class, or a function that makes the optimizer from the same arguments.
        lr: The peak rate.
        **options: The class's other keyword arguments.

    Example:
        >>> state = fstep.init({"w": torch.tensor(1.0)}, fstep.optim.Torch(torch.optim.Adagrad, lr=0.5))
        >>> fstep.accumulate(lambda params, x: fstep.Sum(params["w"] * x, 1))(state, [2.0])[0].params
        {'w': tensor(0.5000)}
    """

    def __init__(self, cls: Callable[..., torch.optim.Optimizer], lr: float, **options: Any) -> None:
        self.cls = cls
        self.lr = lr
        self.options = options
        self._blank = self._build([[nn.Parameter(torch.zeros(1, 1))]])
        self._checked_devices = set[torch.device]()
        kind = type(self._blank)
        self._name = kind.__name__
        closure = inspect.signature(kind.step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise InputError(f"{self._name} evaluates the loss itself, so it cannot take a reduced gradient.")
        if hasattr(self._blank, "eval"):
            warnings.warn(
                f"fstep never calls {self._name}.eval(), so the weights that are evaluated and exported are those "
                "of its training mode, not its average.",
                stacklevel=2,
            )
        self.weight_decay: float = self._blank.defaults.get("weight_decay", 0.0)
        self.joint = not kind.__module__.startswith("torch.")
        """Whether it must see all its params at once, as one that takes a norm over them does."""
        self.elementwise = not self.joint and self._name not in ("Adafactor", "Muon")

    def init(self, param: Tensor) -> Slots:
        if param.device not in self._checked_devices:
            self._check_against_plain_loop(param.device)
            self._checked_devices.add(param.device)
        return {}  # torch's optimizers fill their state on the first update

    def update(
        self, params: list[Tensor], grads: list[Tensor], slots: list[Slots], lr: float, weight_decay: float
    ) -> None:
        self.update_groups([ParamGroup(params, grads, slots, lr, weight_decay)])

    @torch.no_grad()
    def update_groups(self, groups: Sequence[ParamGroup]) -> None:
        """Build one optimizer for all these `groups`, give it their state, take a step, and take the state back."""
        if "weight_decay" not in self._blank.defaults and any(group.weight_decay for group in groups):
            raise InputError(f"{self._name} has no weight decay, so a group cannot set one.")
        views = [[nn.Parameter(param) for param in group.params] for group in groups]
        param_ids = {id(view) for group_views in views for view in group_views}
        all_slots = [slot for group in groups for slot in group.slots]
        first = all_slots[0]

        # From the slots into a new optimizer.
        for slot in all_slots:
            slot.update(pytree.tree_map(_unpacked, slot, is_leaf=_is_packed))
        optimizer = self._build(views)
        _restore(vars(optimizer), first.pop(_OBJECT, {}))
        _restore(optimizer.state, first.pop(_SHARED, {}))
        for group, group_views, table in zip(groups, views, optimizer.param_groups, strict=True):
            _restore(table, group.slots[0].pop(_GROUP, {}) | {"lr": group.lr, "weight_decay": group.weight_decay})
            for view, grad, slot in zip(group_views, group.grads, group.slots, strict=True):
                view.grad = grad.clone()  # some optimizers write to it
                if slot:  # and some make their first state on construction
                    optimizer.state[view] = dict(slot)

        before = _unstorable(optimizer, param_ids)
        _step(optimizer)
        for name, contents in _unstorable(optimizer, param_ids).items():
            if contents != before.get(name):
                raise self._refusal(f"its {name!r} changes, and is not made of tensors and plain values")

        # And back into the slots.
        for group, group_views, table in zip(groups, views, optimizer.param_groups, strict=True):
            for view, param, slot in zip(group_views, group.params, group.slots, strict=True):
                if view.data_ptr() != param.data_ptr():  # it assigned to .data
                    param.copy_(view)
                slot.clear()
                slot.update(optimizer.state.pop(view, {}))
                for key, value in slot.items():
                    if not _storable(value, param_ids):
                        raise self._refusal(f"its state {key!r} is not made of tensors and plain values")
            _keep(group.slots[0], _GROUP, _without(table, "lr", "weight_decay"), self._blank.param_groups[0], param_ids)
        _keep(first, _OBJECT, _without(vars(optimizer), "state", "param_groups"), vars(self._blank), param_ids)
        _keep(first, _SHARED, optimizer.state, {}, param_ids)
        for slot in all_slots:
            slot.update(pytree.tree_map_only(Tensor, _packed, slot))

    def _build(self, groups: list[list[Any]]) -> Any:
        params = groups[0] if len(groups) == 1 else [{"params": list(group)} for group in groups]
        return self.cls(list(params), lr=self.lr, **self.options)

    def _check_against_plain_loop(self, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        start, *gradients = (list(x) for x in torch.randn(1 + _TRIAL_STEPS, 2, 8, 4, generator=generator).to(device))
        plain = [nn.Parameter(x.clone()) for x in start]
        adapted = [x.clone() for x in start]
        slots: list[Slots] = [{}, {}]
        devices = [device] if device.type == "cuda" else []
        try:
            with torch.random.fork_rng(devices):
                optimizer = self._build([plain])
                for grads in gradients:
                    for param, grad in zip(plain, grads, strict=True):
                        param.grad = grad.clone()
                    _step(optimizer)
        except Exception as error:
            raise InputError(f"{self._name} fails in a plain loop on two small matrices: {error}") from error
        try:
            with torch.random.fork_rng(devices):
                for grads in gradients:
                    self.update(adapted, grads, slots, self.lr, self.weight_decay)
                    adapted, slots = pytree.tree_map_only(Tensor, torch.clone, (adapted, slots))
        except InputError:
            raise
        except Exception as error:
            raise self._refusal(f"built anew and given that state, it raises {error!r}") from error
        if not torch.allclose(torch.stack(adapted), torch.stack(list(plain)), rtol=0, atol=0, equal_nan=True):
            raise self._refusal("built anew and given that state, it does not match a plain loop")

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"fstep cannot keep all the state of {self._name}: {reason}. Use another optimizer, or write this one as "
            "an fstep.optim.Optimizer."
        )


def _step(optimizer: Any) -> None:
    """Take a step, with Python's and numpy's generators seeded as torch's is, so that a resume draws the same."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(torch.initial_seed())
    np.random.seed(torch.initial_seed() % 2**32)
    try:
        optimizer.step()
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _restore(table: Any, kept: Mapping[Any, Any]) -> None:
    for key, value in kept.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):  # it may be a defaultdict
            table[key] = table[key].copy()
            table[key].clear()
            table[key].update(value)
        else:
            table[key] = value


def _keep(slot: Slots, key: str, table: Mapping[Any, Any], blank: Mapping[Any, Any], param_ids: set[int]) -> None:
    """Store `table` under `key`, but for what a new optimizer has too: a loaded state takes the options it is given."""
    for name, value in table.items():
        if _storable(value, param_ids):
            has_arrays = any(isinstance(x, Tensor | np.ndarray) for x in pytree.tree_leaves([value, blank.get(name)]))
            if has_arrays or name not in blank or blank[name] != value:
                slot.setdefault(key, {})[name] = value


def _without(table: Mapping[Any, Any], *keys: str) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if key not in keys}


def _packed(tensor: Tensor) -> Any:
    """Record a tensor's layout. Copies and checkpoints are contiguous, but a matmul rounds by its inputs' layout."""
    if tensor.is_contiguous():
        return tensor
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    return {_PERMUTED: (tensor.permute(order).contiguous(), [order.index(dim) for dim in range(tensor.ndim)])}


def _is_packed(value: object) -> bool:
    return isinstance(value, dict) and _PERMUTED in value


def _unpacked(value: Any) -> Any:
    return torch.permute(*value[_PERMUTED]) if _is_packed(value) else value


def _storable(value: object, param_ids: set[int]) -> bool:
    """Whether a checkpoint can hold it. A reference to a parameter would come back as a copy."""
    if isinstance(value, dict):
        return all(_storable(part, param_ids) for item in value.items() for part in item)
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(_storable(part, param_ids) for part in value)
    plain = isinstance(value, Tensor | np.ndarray | np.generic | int | float | str | bytes)
    return value is None or (plain and id(value) not in param_ids)


def _unstorable(optimizer: Any, param_ids: set[int]) -> dict[object, list[object]]:
    """The contents of what a checkpoint could not hold, such as a helper object, which no step may change."""
    shared = {key: value for key, value in optimizer.state.items() if id(key) not in param_ids}
    contents: dict[object, list[object]] = {}
    for table in (_without(vars(optimizer), "state", "param_groups"), shared, *optimizer.param_groups):
        for name, value in table.items():
            if not _storable(value, param_ids):
                contents.setdefault(name, []).extend(_contents(value, {id(optimizer), *param_ids}))
    return contents


def _contents(value: Any, seen: set[int]) -> Iterator[object]:
    """Values that differ once anything inside `value` has changed."""
    if value is None or isinstance(value, int | float | str | bytes):
        yield repr(value)
    elif id(value) not in seen and not (inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)):
        seen.add(id(value))
        if isinstance(value, Tensor | np.ndarray):
            yield id(value), getattr(value, "_version", None)
            return
        items = value.values() if isinstance(value, Mapping) else value
        for part in (*(items if isinstance(items, Collection) else ()), *getattr(value, "__dict__", {}).values()):
            yield from _contents(part, seen)
