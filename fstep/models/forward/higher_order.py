"""Second derivatives and `torch.func` transforms through a model. The plain path has them, and any other refuses."""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fstep.core.derivatives import recomputed, transformed
from fstep.models.quantized import Quantized
from fstep.validation.errors import InputError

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
