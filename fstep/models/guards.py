"""Guards against results that would be silently wrong.

Only the plain path has second derivatives and `torch.func` transforms, so any other refuses them. In fp16,
`OverflowWatch` names the part of a model that overflows.
"""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fstep.core import loss_scale
from fstep.core.autograd import recomputed, transformed
from fstep.errors import InputError
from fstep.hf.quantized import Quantized

if TYPE_CHECKING:
    from fstep.models.model import Model


def obstacles(model: "Model") -> list[str]:
    """The settings that higher derivatives need. Without each, some backward is written for first derivatives only."""
    execution, placement = model.execution, model.placement
    adapter = getattr(model.meta_model.module, "peft_config", {}).get("default")
    needs: dict[str, object] = {
        "packed=False": model.capabilities.packed,
        "recompute=False": execution.recompute,
        "compile=False": execution.compile,
        'precision="fp32"': execution.precision != "fp32" and transformed(),  # autocast misses forward-mode tangents
        "offload=False": execution.offload,
        "shard=False": placement.sharded,
        "tensor_parallel=1": placement.splits_blocks,
        "expert_parallel=1": placement.divided,
        "exact=False": model.ranks.exact and model.capabilities.picks,  # it takes fstep's operation for experts
        "weights that are not quantized": any(isinstance(weight, Quantized) for weight in model.frozen.values()),
        "lora.targets that leave out the experts": adapter and adapter.target_parameters,
    }
    return [setting for setting, needed in needs.items() if needed]


def refusal(model: "Model", what: str) -> InputError:
    return InputError(
        f"{what} through this model needs {' and '.join(obstacles(model))}. Set that in fstep.models.load, or in a "
        "config's [execution] section."
    )


def first_order_only(model: "Model", outputs: Iterable[Tensor]) -> None:
    """Make a backward through these outputs raise if it builds a graph, which would silently lack terms."""

    def check(_: object) -> None:
        if torch.is_grad_enabled():
            raise refusal(model, "A second derivative (create_graph=True)")

    for output in outputs:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(check)


def formulas(differentiable: bool) -> AbstractContextManager[Any]:
    """In this block a formula stands in for torch's fused attention or grouped matmul, if that has no derivative."""
    return _Formulas() if differentiable and (torch.is_grad_enabled() or transformed()) else nullcontext()


class _Formulas(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._grouped_mm and transformed():  # noqa: SLF001
            return _grouped_mm(*args, **kwargs)
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        options = {name: x for name, x in named.items() if name not in tensors}
        names = list(tensors)  # `formula` outlives this call, and must hold no tensor
        device = named["query"].device.type
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def formula(*inputs: Any) -> Any:
            with sdpa_kernel(SDPBackend.MATH), torch.autocast(device, *autocast):
                return func(**options, **dict(zip(names, inputs, strict=True)))

        if transformed():
            return formula(*tensors.values())
        return recomputed(func(*args, **kwargs), formula, *tensors.values())


def _grouped_mm(rows: Tensor, matrices: Tensor, offs: Tensor, bias: None = None, out_dtype: None = None) -> Tensor:
    """torch's `grouped_mm`, as the experts of a mixture call it, by one matmul for each."""
    spans = itertools.pairwise([0, *map(int, offs)])
    return torch.cat([rows[start:end] @ matrix for (start, end), matrix in zip(spans, matrices, strict=True)])


@attrs.define(eq=False)
class OverflowWatch:
    """Looks for a part that turns finite values into others. Only `report` waits for the device."""

    model: str
    overflows: list[str] | None
    """Where the reducer collects such parts from all ranks. Without it, the first one raises."""
    _seen: list[tuple[str, Tensor]] = attrs.field(factory=list, init=False)

    @classmethod
    def of(cls, model: str) -> "OverflowWatch | None":
        """A watch, or None in the reducer, which asks for one only after an overflow in the loss or gradient."""
        attempt = loss_scale.running()
        if attempt and attempt.overflows is None:
            return None
        return cls(model, attempt.overflows if attempt else None)

    def layer(self, name: str, inputs: Any, outputs: Any) -> None:
        before, after = _hidden_states(inputs), _hidden_states(outputs)

        def in_backward(gradients: Sequence[Tensor | None]) -> None:
            if gradients[0] is not None and gradients[1] is not None:
                self._compare(name, gradients[0], gradients[1])
                self.report()

        self._compare(name, before, after)
        if before.requires_grad and self.overflows is not None:
            torch.autograd.graph.register_multi_grad_hook((after, before), in_backward)

    def head(self, features: Tensor, outputs: Tensor) -> None:
        """Check the head's `outputs`: logits, of which a model may set some to -inf, or what a kernel made of them."""
        self._compare("the head", features, outputs.amax(-1) if outputs.ndim == 2 else outputs)
        self.report()

    def report(self) -> None:
        seen, self._seen = self._seen, []
        flags = torch.stack([flag for _, flag in seen]).tolist() if seen else []
        for name, _ in itertools.compress(seen, flags):
            if self.overflows is None:
                raise loss_scale.overflow_error(f"{name} of {self.model}")
            self.overflows.append(f"{name} of {self.model}")

    def _compare(self, name: str, before: Tensor, after: Tensor) -> None:
        self._seen.append((name, before.isfinite().all() & ~after.isfinite().all()))


def _hidden_states(tree: Any) -> Tensor:
    return next(x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_floating_point())
