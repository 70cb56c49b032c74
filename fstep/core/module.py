"""Any `nn.Module` as a pure function. Its dropout is keyed, and its buffers are part of the state.

A step works on copies of the buffers in the state's `extra`, and the new state gets the results.
"""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from fstep.core.module_checkpoint import recomputing_in, wrap_torch
from fstep.core.module_dropout import EveryDropout, check_batch_first
from fstep.core.ranks import Ranks
from fstep.core.rng import Key
from fstep.core.state import Params, TreePath, tensors_in
from fstep.errors import InputError

_LEDGER: ContextVar["BufferLedger | None"] = ContextVar("ledger", default=None)


def functional(module: nn.Module) -> tuple[dict[str, Tensor], Callable[..., Any]]:
    """Split a module into its trainable parameters and `call(params, *args, key=None, ids=None, buffers=None, **kw)`.

    Given `ids`, one integer for each row of the batch, the module's dropout is keyed as in `fstep.dropout`, and off
    when `key` is None. In `Step.evaluate` its dropout is off, and its layers are in eval mode. The same key
    gives the same masks, so give a second pass its own: `context.key and context.key.fold("second")`.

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
    wrap_torch()
    params = {name: param.detach() for name, param in module.named_parameters() if param.requires_grad}
    frozen = {name: param for name, param in module.named_parameters() if not param.requires_grad}
    layers = [x for x in module.modules() if isinstance(x, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer)]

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
        if key and ids is not None and ids.ndim:
            check_batch_first(layers)
        ledger = _LEDGER.get()
        given = buffers or {}
        before = dict(module.named_buffers()) | {name: ledger.read(x) if ledger else x for name, x in given.items()}
        copies = {name: buffer.clone() for name, buffer in before.items() if ledger or name not in given}
        tensors = {**frozen, **given, **copies, **params}
        dropout = None if ids is None else EveryDropout(key, ids, tensors.values())
        with _Setting(module, tensors, given, bool(ledger and ledger.evaluating)).entered(dropout):
            # It puts into `tensors` any buffer that the module has replaced.
            output = torch.func.functional_call(module, tensors, args, kwargs, strict=True)
        if dropout:
            dropout.log(module)
        if ledger:
            for name, buffer in given.items():
                ledger.write(buffer, tensors[name].detach(), _norm_call(module, name, before, tensors))
        return output

    return params, call


class _Setting(NamedTuple):
    """What a module runs with in one call, and again wherever backward recomputes a checkpointed block of it."""

    module: nn.Module
    tensors: dict[str, Tensor]
    given_buffers: Collection[str]
    evaluating: bool

    @contextmanager
    def entered(self, dropout: EveryDropout | None) -> Iterator[None]:
        with ExitStack() as stack:
            if self.evaluating:
                stack.enter_context(_evaluating(self.module, self.given_buffers))
            if dropout:
                stack.enter_context(dropout)
            stack.enter_context(recomputing_in(lambda: functools.partial(self._again, dropout and dropout.copy())))
            yield

    @contextmanager
    def _again(self, dropout: EveryDropout | None) -> Iterator[None]:
        """Put the call's tensors back in the module. The buffers are copies, so that none moves twice."""
        copies = {name: self.tensors[name].clone() for name, _ in self.module.named_buffers() if name in self.tensors}
        with (
            _reparametrize_module(self.module, self.tensors | copies, tie_weights=True),
            self.entered(dropout and dropout.copy()),
        ):
            yield


@contextmanager
def _evaluating(module: nn.Module, buffers: Collection[str]) -> Iterator[None]:
    """Turn dropout off, and put the layers in eval mode: torch's own modules, and the inner ones that hold no other.

    The rest keep their mode, since a network may return something else in eval mode, as a detector gives boxes in place
    of its losses. So does a norm whose running statistics are not among the `buffers`, since it has none worth using.
    """
    modes = {part: part.training for part in module.modules()}
    for name, part in module.named_modules():
        has_statistics = getattr(part, "running_mean", None) is not None
        is_layer = type(part).__module__.startswith("torch.") or (name and not list(part.children()))
        if is_layer and (not has_statistics or f"{name}.running_mean".lstrip(".") in buffers):
            part.training = False
    try:
        with EveryDropout(key=None):
            yield
    finally:
        for part, training in modes.items():
            part.training = training


class _NormCall(NamedTuple):
    """One call of a BatchNorm: its momentum, and its count of batches before and after."""

    momentum: float | None
    before: Tensor
    after: Tensor


class _Change(NamedTuple):
    """What one call did to a running statistic, in the microbatch that has this index in the window."""

    microbatch: int
    before: Tensor
    after: Tensor
    call: _NormCall


class BufferLedger:
    """Records how the buffers in one state's `extra` change, during one gradient or one evaluation."""

    def __init__(self, extra: Any, evaluating: bool = False) -> None:
        self.evaluating = evaluating
        self._extra = extra
        self._microbatch: int | None = None
        self._latest: dict[TreePath, Tensor] = {}
        self._calls = Counter[TreePath]()
        self._changes: dict[TreePath, list[_Change]] = defaultdict(list)

    @contextmanager
    def opened(self, microbatch: int | None = None) -> Iterator[None]:
        """Send the modules' buffers through this ledger. Changes count only given the index of a `microbatch`.

        Give it in the pass that trains, on a microbatch that is this rank's own.
        """
        token = _LEDGER.set(self)
        outer, self._microbatch = self._microbatch, microbatch
        try:
            yield
        finally:
            self._microbatch = outer
            _LEDGER.reset(token)

    @property
    def used(self) -> bool:
        return bool(self._latest)

    def read(self, buffer: Tensor) -> Tensor:
        """The buffer's value after the microbatches so far."""
        path = self._paths.get(id(buffer))
        return buffer if path is None else self._latest.get(path, buffer)

    def write(self, buffer: Tensor, value: Tensor, call: _NormCall | None) -> None:
        if self._microbatch is None:
            return
        if (path := self._paths.get(id(buffer))) is not None:
            if call:
                self._changes[path].append(_Change(self._microbatch, self.read(buffer), value, call))
            self._latest[path] = value
            self._calls[path] += 1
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
        starts = dict(tensors_in(self._extra))
        if ranks.exact:
            changed = any(not value.equal(starts[path]) for path, value in self._latest.items())
            if ranks.all_reduce_max(changed, everyone=True):
                raise InputError(
                    "An exact step cannot hold with a module that changes its buffers, as BatchNorm does, since each "
                    "rank changes its own. Put such layers in eval mode, or leave out exact."
                )
            return {}
        if ranks.data_size == 1:
            return self._latest
        reports = ranks.all_gather_json([self._report(path) for path in starts])
        reports = reports[:: ranks.size // ranks.data_size]  # the ranks of one tensor-parallel group did the same
        parts = {}
        for (path, start), *of_ranks in zip(starts.items(), *reports, strict=True):
            if steps := [step for report in of_ranks for step in report["steps"]]:
                parts[path] = self._part_of_running_mean(path, start, sorted(steps, key=lambda step: step[:2]))
            elif calls := sum(report["calls"] for report in of_ranks):
                parts[path] = self._part_of_change(path, start, calls)
        return {
            path: (starts[path] + torch.as_tensor(change).to(starts[path].device)).to(starts[path].dtype)
            for path, change in zip(parts, ranks.all_reduce_sum(list(parts.values())), strict=True)
        }

    @functools.cached_property
    def _paths(self) -> dict[int, TreePath]:
        return {id(tensor): path for path, tensor in tensors_in(self._extra)}

    def _report(self, path: TreePath) -> dict[str, Any]:
        """What the other ranks must know of this rank's calls."""
        steps = [
            [microbatch, index, call.momentum, int(call.before), int(call.after)]
            for index, (microbatch, _, _, call) in enumerate(self._changes[path])
        ]
        return {"calls": self._calls[path], "steps": steps}

    def _part_of_change(self, path: TreePath, start: Tensor, calls: int) -> Tensor:
        """This rank's change to a buffer. A float's is weighed by this rank's share of all `calls`."""
        end = self._latest.get(path, start)
        change = torch.where(end == start, 0, end.double() - start.double())  # a mask may hold infinities
        return change * self._calls[path] / calls if start.is_floating_point() else change

    def _part_of_running_mean(self, path: TreePath, start: Tensor, steps: list[list[Any]]) -> Tensor:
        """This rank's part of what all ranks' `steps`, taken in the window's order, add to a running mean."""
        changes = {(change.microbatch, index): change for index, change in enumerate(self._changes[path])}
        seen = steps[0][3]
        part = torch.zeros_like(start, dtype=torch.float64)
        for microbatch, index, momentum, before, after in steps:
            batches = after - before
            rate = _rate(momentum, seen, batches)
            local_rate = _rate(momentum, before, batches)
            seen += batches
            part *= 1 - rate
            if (change := changes.get((microbatch, index))) and local_rate:
                statistic = change.before.double() + (change.after.double() - change.before.double()) / local_rate
                part += rate * (statistic - start.double())
        return part


def _rate(momentum: float | None, seen: int, batches: int) -> float:
    """The weight of new `batches` in a running mean. Without a momentum, BatchNorm weighs all batches alike."""
    return batches / max(1, seen + batches) if momentum is None else 1 - (1 - momentum) ** batches


def _norm_call(module: nn.Module, name: str, before: Params, after: Params) -> _NormCall | None:
    """The call that changed the buffer `name`, if that is a BatchNorm's running statistic."""
    owner, dot, attribute = name.rpartition(".")
    norm = module.get_submodule(owner)
    if isinstance(norm, nn.modules.batchnorm._BatchNorm) and attribute in ("running_mean", "running_var"):
        counter = f"{owner}{dot}num_batches_tracked"
        return _NormCall(norm.momentum, before[counter], after[counter])
    return None
