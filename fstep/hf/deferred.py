"""A tensor whose values are read or computed only when they are needed, so that a model's are never all in memory."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Deferred(Tensor):
    """A tensor that holds only its shape and dtype. Each operation on it reads its values again.

    `read` gives the rows, along the first dimension, that a slice names.
    """

    read: Callable[[slice], Tensor]

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype, read: Callable[[slice], Tensor]) -> Self:
        self: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)  # noqa: SLF001
        self.read = read
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return args[0].alias()
        if func._schema.is_mutable and isinstance(args[0], Deferred):  # noqa: SLF001
            raise RuntimeError("a weight that is quantized, or has not been read, cannot be changed in place")
        args, kwargs = tree_map_only(Deferred, values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def alias(self) -> "Deferred":
        return Deferred(self.shape, self.dtype, self.read)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """peft copies a module that is to train whole."""
        return torch.nn.Parameter(values(self), self.requires_grad)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001


def values(tensor: Tensor) -> Tensor:
    """Read a deferred tensor. Any other stays as it is."""
    return tensor.read(slice(None)) if isinstance(tensor, Deferred) else tensor


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, without reading a deferred tensor's other rows where it can do without them."""
    if isinstance(tensor, Deferred):
        return tensor.read(rows)
    return tensor if rows == slice(None) else tensor[rows]  # a scalar takes no slice
