"""A stack of matrices with a low-rank update, which stands in for the weight in a module's own code."""

from typing import Any

import attrs
import torch
from torch import Tensor

_MATMULS = (torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)


@attrs.frozen(eq=False)
class Factored:
    """weight + left right. Indexing, transposing and multiplying leave the sum unmade, and all else makes it."""

    weight: Tensor
    left: Tensor
    right: Tensor
    mask: Tensor | None = None
    """Dropout's factors, a row a token, for a module that gives every token to every expert at once."""

    def __getitem__(self, expert: int | Tensor) -> "Factored":
        return Factored(self.weight[expert], self.left[expert], self.right[expert], self.mask)

    def transpose(self, first: int, second: int) -> "Factored | Tensor":
        dims = self.weight.ndim
        if {first % dims, second % dims} != {dims - 2, dims - 1}:
            return self.whole().transpose(first, second)
        return Factored(self.weight.mT, self.right.mT, self.left.mT, self.mask)

    def whole(self) -> Tensor:
        return self.weight + (self.left @ self.right).to(self.weight.dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.weight if name in ("shape", "size", "ndim", "dtype", "device") else self.whole(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and not kwargs and isinstance(args[0], Tensor):
            if func in _MATMULS:
                return args[1].applied(args[0])
            if func is torch.nn.functional.linear:
                return args[1].transpose(-2, -1).applied(args[0])
        return func(*(arg.whole() if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))

    def applied(self, x: Tensor) -> Tensor:
        return x @ self.weight + (x if self.mask is None else x * self.mask) @ self.left @ self.right
