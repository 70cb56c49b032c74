"""Second derivatives and `torch.func` transforms through a model. The plain path has them, and any other refuses."""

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
    """torch's fused attention has only one backward. Within this, its formula stands in wherever more is asked."""
    return _Attention() if differentiable and (torch.is_grad_enabled() or transformed()) else nullcontext()


class _Attention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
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
