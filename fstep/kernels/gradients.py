"""Adding a weight's gradient to its sum inside the matmul that makes it, which saves a copy and a pass."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def open_sum(node: Any) -> Tensor | None:
    """The fp32 `grad` of the leaf at this node of the graph, if this backward would add to it and no hook would see
    the term. A backward that adds to it returns None for that input."""
    leaf = getattr(node, "variable", None)
    if leaf is not None and leaf.grad is not None and leaf.grad.dtype == torch.float32 and not leaf._backward_hooks:
        with contextlib.suppress(RuntimeError):  # as under torch.autograd.grad, which adds to nothing
            return leaf.grad if torch._C._will_engine_execute_node(node) else None
    return None
