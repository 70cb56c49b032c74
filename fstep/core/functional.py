"""Any `nn.Module` as a pure function, with its dropout keyed."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fstep.core.rng import Key, dropout

Drop = Callable[[Tensor, float, Key], Tensor]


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


def functional(module: nn.Module) -> tuple[dict[str, Tensor], Callable[..., Any]]:
    """Split a module into its trainable parameters and `call(params, *args, key=None, ids=None, **kwargs)`.

    Given `ids`, one integer for each row of the batch, the module's dropout is keyed as in `fstep.dropout`, and off
    when `key` is None. Each call works on copies of the module's buffers, so it changes nothing; to keep running
    statistics, pass your own `buffers=` and store them in the state's `extra`.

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
        own = {name: buffer.clone() for name, buffer in module.named_buffers()}
        tensors = {**fixed, **own, **(buffers or {}), **params}
        if ids is None:
            if key is not None:
                raise ValueError("Keyed dropout needs ids=, one integer for each row of the batch, beside key=.")
            return torch.func.functional_call(module, tensors, args, kwargs, strict=True)
        sites = itertools.count()
        with KeyedDropout(lambda: key and key.fold(next(sites)), lambda x, p, site: dropout(x, p, site, ids)):
            return torch.func.functional_call(module, tensors, args, kwargs, strict=True)

    return params, call
