"""Any `nn.Module` as a pure function, with its dropout keyed."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fstep.core.ranks import Ranks
from fstep.core.rng import Key, dropout
from fstep.core.state import TreePath, tensors_in

# A module's buffers as state. A step works on copies of those in `extra`, and its new state gets the results.


_CURRENT: ContextVar["BufferLedger | None"] = ContextVar("ledger", default=None)


class RunningMean(NamedTuple):
    """How a BatchNorm's statistic moves: its momentum, and its count of batches before and after a call."""

    momentum: float | None
    before: Tensor
    after: Tensor


class _Change(NamedTuple):
    turn: int
    """The microbatch's place in the window."""
    before: Tensor
    after: Tensor
    mean: RunningMean


class BufferLedger:
    """What has become of the buffers in one state's `extra`, during one gradient or one evaluation."""

    def __init__(self, extra: Any, evaluating: bool = False) -> None:
        self.evaluating, self._extra = evaluating, extra
        self._turn: int | None = None
        self._places: dict[int, TreePath] | None = None
        self._latest: dict[TreePath, Tensor] = {}
        self._calls: dict[TreePath, int] = defaultdict(int)
        self._changes: dict[TreePath, list[_Change]] = defaultdict(list)

    @staticmethod
    def current() -> "BufferLedger | None":
        """None outside a step."""
        return _CURRENT.get()

    @contextmanager
    def opened(self, turn: int | None = None) -> Iterator[None]:
        """Changes count only with a `turn`: in the pass that trains, on a microbatch that is this rank's own."""
        token, outer, self._turn = _CURRENT.set(self), self._turn, turn
        try:
            yield
        finally:
            self._turn = outer
            _CURRENT.reset(token)

    @property
    def used(self) -> bool:
        return bool(self._latest)

    def read(self, buffer: Tensor) -> Tensor:
        """Its value after the microbatches so far."""
        return buffer if (place := self._place(buffer)) is None else self._latest.get(place, buffer)

    def write(self, buffer: Tensor, value: Tensor, mean: RunningMean | None) -> None:
        if self._turn is None:
            return
        if (place := self._place(buffer)) is not None:
            if mean:
                self._changes[place].append(_Change(self._turn, self.read(buffer), value, mean))
            self._latest[place] = value
            self._calls[place] += 1
        elif not value.equal(buffer):
            warnings.warn(
                "The module changed buffers that are not in the state, so they are neither saved nor equal on all "
                "ranks. Keep them in extra, and pass buffers=context.extra[...].",
                stacklevel=3,
            )
            buffer.copy_(value)

    def results(self, ranks: Ranks) -> dict[TreePath, Tensor]:
        """The new buffers, which are the same on every rank. Every rank must ask.

        BatchNorm's statistics are those that one process would get. Of the rest, integers add up the ranks' changes,
        and floats take their mean.
        """
        if ranks.data_size == 1:
            return self._latest
        starts = list(tensors_in(self._extra))
        notes = ranks.all_gather_json([self._note(place) for place, _ in starts])
        parts = notes[:: ranks.size // ranks.data_size]  # the ranks of one tensor-parallel group did the same
        moved = {}
        for (place, start), *of_ranks in zip(starts, *parts, strict=True):
            if calls := sum(note["calls"] for note in of_ranks):
                steps = sorted((tuple(step) for note in of_ranks for step in note["steps"]), key=lambda s: s[:2])
                moved[place] = start, self._movement(place, start, steps) if steps else self._share(place, start, calls)
        sums = ranks.all_reduce_sum([movement for _, movement in moved.values()])
        return {
            place: (start + torch.as_tensor(total).to(start.device)).to(start.dtype)
            for (place, (start, _)), total in zip(moved.items(), sums, strict=True)
        }

    def _place(self, buffer: Tensor) -> TreePath | None:
        if self._places is None:
            self._places = {id(tensor): place for place, tensor in tensors_in(self._extra)}
        return self._places.get(id(buffer))

    def _note(self, place: TreePath) -> dict[str, Any]:
        changes = enumerate(self._changes.get(place, ()))
        steps = [[c.turn, n, c.mean.momentum, int(c.mean.before), int(c.mean.after)] for n, c in changes]
        return {"calls": self._calls.get(place, 0), "steps": steps}

    def _share(self, place: TreePath, start: Tensor, calls: int) -> Tensor:
        end = self._latest.get(place, start)
        change = torch.where(end == start, 0, end.double() - start.double())  # a mask may hold infinities
        return change * self._calls.get(place, 0) / calls if start.is_floating_point() else change

    def _movement(self, place: TreePath, start: Tensor, steps: list[tuple[Any, ...]]) -> Tensor:
        """This rank's part of what all ranks' `steps`, taken in the window's order, add to a running mean."""
        own = {(change.turn, n): change for n, change in enumerate(self._changes.get(place, ()))}
        seen, moved = steps[0][3], torch.zeros_like(start, dtype=torch.float64)
        for turn, n, momentum, before, after in steps:
            batches = after - before
            rate, local_rate = (_rate(momentum, count, batches) for count in (seen, before))
            seen, moved = seen + batches, moved * (1 - rate)
            if (change := own.get((turn, n))) and local_rate:
                statistic = change.before.double() + (change.after.double() - change.before.double()) / local_rate
                moved += rate * (statistic - start.double())
        return moved


def _rate(momentum: float | None, seen: int, batches: int) -> float:
    """The weight of new `batches` in a running mean. Without a momentum, BatchNorm weighs all batches alike."""
    return batches / max(1, seen + batches) if momentum is None else 1 - (1 - momentum) ** batches


Drop = Callable[[Tensor, float, Key], Tensor]

_SELU_FLOOR = -1.7580993408473766
_VARIANTS: dict[Any, tuple[int | None, bool]] = {
    nn.functional.dropout1d: (3, False),
    nn.functional.dropout2d: (2, False),
    nn.functional.dropout3d: (5, False),
    nn.functional.alpha_dropout: (None, True),
    nn.functional.feature_alpha_dropout: (2, True),
}
"""For one that drops whole channels, the fewest dimensions that it takes for a batch; and whether it is for SELU."""


class KeyedDropout(TorchFunctionMode):
    """Sends each active `F.dropout` call to `drop`, with the next key. Where there is none, dropout is off."""

    def __init__(self, next_key: Callable[[], Key | None], drop: Drop) -> None:
        super().__init__()
        self._next_key, self._drop = next_key, drop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not nn.functional.dropout:
            return func(*args, **kwargs)
        key = self._next_key() if kwargs["training"] and kwargs["p"] else None
        return self._drop(args[0], kwargs["p"], key) if key else args[0]


class _EveryDropout(KeyedDropout):
    """Also the dropouts of whole channels, and those for SELU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _VARIANTS:
            return super().__torch_function__(func, types, args, kwargs)
        x, p, (batched_ndim, alpha) = args[0], kwargs["p"], _VARIANTS[func]
        if not (key := self._next_key() if kwargs["training"] and p else None):
            return x
        drawn = x.ndim if batched_ndim is None else 2 if x.ndim >= batched_ndim else 1
        factors = self._drop(x.new_ones(*x.shape[:drawn], *[1] * (x.ndim - drawn)), p, key)
        if not alpha or p == 1:
            return x * factors
        # Klambauer et al., 2017: what is dropped goes to SELU's floor, and the mean and the variance are restored.
        scale = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        return scale * (torch.where(factors > 0, x, _SELU_FLOOR) - p * _SELU_FLOOR)


class _NoDropout(_EveryDropout):
    """Also turns off that of fused attention, which cannot be keyed."""

    def __init__(self) -> None:
        super().__init__(lambda: None, lambda x, p, key: x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not nn.functional.scaled_dot_product_attention:
            return super().__torch_function__(func, types, args, kwargs)
        if len(args) > 4:
            args = (*args[:4], 0.0, *args[5:])
        else:
            kwargs = {**(kwargs or {}), "dropout_p": 0.0}
        return super().__torch_function__(func, types, args, kwargs)


def functional(module: nn.Module) -> tuple[dict[str, Tensor], Callable[..., Any]]:
    """Split a module into its trainable parameters and `call(params, *args, key=None, ids=None, buffers=None, **kw)`.

    Given `ids`, one integer for each row of the batch, the module's dropout is keyed as in `fstep.dropout`, and off
    when `key` is None. In `Step.evaluate` its dropout is off, and its layers are in eval mode.

    A call never changes the module's own buffers. To keep running statistics, store buffers in the state's `extra`
    and pass them as `buffers=`. A step then returns a state with their new values. Outside a step, the buffers that
    you pass are updated in place.

    Args:
        module: Any `nn.Module`. Its frozen parameters stay inside `call`.

    Example:
        >>> params, call = fstep.functional(torch.nn.Linear(2, 1))
        >>> call({"weight": torch.ones(1, 2), "bias": torch.zeros(1)}, torch.tensor([3.0, 4.0]))
        tensor([7.])
    """
    params = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    fixed = {name: p for name, p in module.named_parameters() if not p.requires_grad}

    def call(
        params: Mapping[str, Tensor],
        *args: Any,
        key: Key | None = None,
        ids: Tensor | None = None,
        buffers: Mapping[str, Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        if ids is None and key is not None:
            raise ValueError("Keyed dropout needs ids=, one integer for each row of the batch, beside key=.")
        ledger, given = BufferLedger.current(), buffers or {}
        before = dict(module.named_buffers()) | {n: ledger.read(b) if ledger else b for n, b in given.items()}
        copies = {name: buffer.clone() for name, buffer in before.items() if ledger or name not in given}
        tensors = {**fixed, **given, **copies, **params}
        with ExitStack() as stack:
            if ledger and ledger.evaluating:
                stack.enter_context(_evaluating(module, given))
            if ids is not None:
                sites = itertools.count()
                keys, drop = lambda: key and key.fold(next(sites)), lambda x, p, site: dropout(x, p, site, ids)
                stack.enter_context(_EveryDropout(keys, drop))
            # It puts into `tensors` any buffer that the module has replaced.
            output = torch.func.functional_call(module, tensors, args, kwargs, strict=True)
        if ledger:
            for name, buffer in given.items():
                ledger.write(buffer, tensors[name].detach(), _running_mean(module, name, before, tensors))
        return output

    return params, call


@contextmanager
def _evaluating(module: nn.Module, buffers: Collection[str]) -> Iterator[None]:
    """Puts the layers in eval mode: torch's own modules, and the inner ones that hold no other.

    The rest keep their mode, since a network may return something else in eval mode, as a detector gives boxes in place
    of its losses. So does a norm whose running statistics are not among the `buffers`, since it has none worth using.
    """
    modes = {part: part.training for part in module.modules()}
    for name, part in module.named_modules():
        untracked = (
            getattr(part, "running_mean", None) is not None and f"{name}.running_mean".lstrip(".") not in buffers
        )
        is_layer = type(part).__module__.startswith("torch.") or (bool(name) and not any(True for _ in part.children()))
        part.training = part.training and (untracked or not is_layer)
    try:
        with _NoDropout():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def _running_mean(
    module: nn.Module, name: str, before: Mapping[str, Tensor], after: Mapping[str, Tensor]
) -> RunningMean | None:
    owner, dot, attribute = name.rpartition(".")
    norm, counter = module.get_submodule(owner), f"{owner}{dot}num_batches_tracked"
    if isinstance(norm, nn.modules.batchnorm._BatchNorm) and attribute in ("running_mean", "running_var"):
        return RunningMean(norm.momentum, before[counter], after[counter])
    return None
