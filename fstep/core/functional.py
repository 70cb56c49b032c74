"""Any `nn.Module` as a pure function, with its dropout keyed."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fstep.core.buffers import BufferLedger, RunningMean
from fstep.core.rng import Key, dropout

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
