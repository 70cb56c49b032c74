"""Second derivatives and `torch.func` transforms through a model. The plain path has them, and any other refuses."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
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
    """The settings that must change, since they bring in a backward that is written for first derivatives only."""
    execution, placement = model.execution, model.placement
    adapter = getattr(model.meta_model.module, "peft_config", {}).get("default")
    found: Mapping[str, object] = {
        "packed=False": model.capabilities.packed,
        "recompute=False": execution.recompute,
        "compile=False": execution.compile,
        'precision="fp32"': execution.precision != "fp32" and transformed(),  # autocast misses forward-mode tangents
        "offload=False": execution.offload,
        "shard=False": placement.sharded,
        "tensor_parallel=1": placement.splits_blocks,
        "weights that are not quantized": any(isinstance(weight, Quantized) for weight in model.frozen.values()),
        "lora.targets that leave out the experts": adapter and adapter.target_parameters,
    }
    return [setting for setting, needed in found.items() if needed]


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


def attention(differentiable: bool) -> AbstractContextManager[Any]:
    """Within this, a formula stands in for torch's fused attention or grouped matmul, where that has no derivative."""
    return _Formulas() if differentiable and (torch.is_grad_enabled() or transformed()) else nullcontext()


class _Formulas(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._grouped_mm and transformed():  # noqa: SLF001
            return _in_turn(*args, **kwargs)
        if func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        device = given["query"].device.type
        autocast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def formula(*inputs: Any) -> Any:
            with sdpa_kernel(SDPBackend.MATH), torch.autocast(device, *autocast):
                return func(**options, **dict(zip(names, inputs, strict=True)))

        names, options = list(tensors), {name: x for name, x in given.items() if name not in tensors}
        if transformed():
            return formula(*tensors.values())
        return recomputed(func(*args, **kwargs), formula, *tensors.values())


def _in_turn(rows: Tensor, matrices: Tensor, offs: Tensor, bias: None = None, out_dtype: None = None) -> Tensor:
    """`grouped_mm`, as the experts of a mixture call it."""
    spans = itertools.pairwise([0, *map(int, offs)])
    return torch.cat([rows[start:end] @ matrix for (start, end), matrix in zip(spans, matrices, strict=True)])


# Finding the part of a model in which fp16 overflows.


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
