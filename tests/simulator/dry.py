"""Dry runs: work on large tensors is left undone, so a model of any size shows its allocations in little real memory.

Whatever is skipped reads as zeros, as it would with weights that are all zero.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tests.simulator.arguments import mapped, tensors
from tests.simulator.trace import NOW

_LARGE = 2**14
_CODES = (torch.uint8, torch.int8)
_HOLLOW: dict[Any, Any] = {}  # torch works out shapes slowly, and every layer asks for the same ones


def skips(arguments: Any) -> bool:
    """Indices and masks are still worked out, since shapes may depend on them."""
    found = tensors(arguments) if NOW.dry else ()
    return any(x.numel() > _LARGE and (x.is_floating_point() or x.dtype in _CODES) for x in found)


def outputs(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], fresh: bool) -> Any:
    """Untouched tensors in the shapes that `function` would give, if it makes `fresh` ones. An empty `out` is sized."""
    unsized = [name for name, x in kwargs.items() if isinstance(x, Tensor) and not x.numel()]
    if not (fresh or unsized):
        return None
    key = (
        function,
        repr(mapped(lambda x: (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x, (args, kwargs))),
    )
    if key not in _HOLLOW:
        hollow_args, hollow = mapped(lambda x: _like(x, "meta"), (args, kwargs))
        _HOLLOW[key] = function(*hollow_args, **hollow), hollow
    found, hollow = _HOLLOW[key]
    for name in unsized:
        kwargs[name].resize_(hollow[name].shape)
    return mapped(lambda x: _like(x, "cuda"), found) if fresh else None


def _like(x: Any, device: str) -> Any:
    if isinstance(x, torch.device):
        return torch.device(device)
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) if isinstance(x, Tensor) else x
