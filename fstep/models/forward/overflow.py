"""Finding the layer in which fp16 overflows. Each look waits for the device, so it is done only when asked for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def watch(layer: str, inputs: Any, outputs: Any, overflows: list[str]) -> None:
    """Add `layer` to `overflows` if it turns finite hidden states, or later a finite gradient, into others."""
    before = _hidden_states(inputs)
    after = _hidden_states(outputs)

    def compare(given: Tensor | None, made: Tensor | None) -> None:
        if given is not None and made is not None and given.isfinite().all() and not made.isfinite().all():
            overflows.append(layer)

    def compare_gradients(gradients: Sequence[Tensor | None]) -> None:
        compare(*gradients)

    compare(before, after)
    if before.requires_grad:
        torch.autograd.graph.register_multi_grad_hook((after, before), compare_gradients)


def _hidden_states(tree: Any) -> Tensor:
    return next(x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point())
