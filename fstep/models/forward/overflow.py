"""Finding the part of a model in which fp16 overflows."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fstep.core import loss_scale


@attrs.define(eq=False)
class Watch:
    """Looks for a part that turns finite values into others. Only `report` waits for the device."""

    model: str
    overflows: list[str] | None
    """Where the reducer collects such parts from all ranks. Without it, the first one raises."""
    _seen: list[tuple[str, Tensor]] = attrs.field(factory=list, init=False)

    @classmethod
    def of(cls, model: str) -> "Watch | None":
        """None inside the reducer, which sees any overflow in the loss or the gradient, and only then has it traced."""
        attempt = loss_scale.running()
        if attempt and attempt.overflows is None:
            return None
        return cls(model, attempt.overflows if attempt else None)

    def layer(self, name: str, inputs: Any, outputs: Any) -> None:
        before = _hidden_states(inputs)
        after = _hidden_states(outputs)

        def in_backward(gradients: Sequence[Tensor | None]) -> None:
            if gradients[0] is not None and gradients[1] is not None:
                self._compare(name, gradients[0], gradients[1])
                self.report()

        self._compare(name, before, after)
        if before.requires_grad and self.overflows is not None:
            torch.autograd.graph.register_multi_grad_hook((after, before), in_backward)

    def head(self, features: Tensor, outputs: Tensor) -> None:
        """`outputs` are logits, of which a model may set some to -inf, or what a kernel has made of them."""
        self._compare("the head", features, outputs.amax(-1) if outputs.ndim == 2 else outputs)
        self.report()

    def report(self) -> None:
        seen, self._seen = self._seen, []
        flags = torch.stack([flag for _, flag in seen]).tolist() if seen else []
        for (name, _), overflowed in zip(seen, flags, strict=True):
            if overflowed and self.overflows is None:
                raise loss_scale.overflow_error(f"{name} of {self.model}")
            if overflowed and self.overflows is not None:
                self.overflows.append(f"{name} of {self.model}")

    def _compare(self, name: str, given: Tensor, made: Tensor) -> None:
        self._seen.append((name, given.isfinite().all() & ~made.isfinite().all()))


def _hidden_states(tree: Any) -> Tensor:
    return next(x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point())
