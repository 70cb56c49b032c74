"""LoRA on stacked experts. peft builds each expert's whole update; here the factors meet only the routed tokens."""

import copy
import functools
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from fstep.kernels.grouped import Update, grouped_linear

_MATMULS = (torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_AGREES: dict[type, bool] = {}
"""For each class of experts, whether `_routed` gives what its own forward gives."""


def install(lora_layers: Iterable[Any]) -> None:
    """Give those of peft's layers that lie on a stack the methods of `ExpertLora`."""
    for layer in filter(wraps_stack, lora_layers):
        layer.__class__ = _subclass(layer.__class__)


def wraps_stack(lora_layer: nn.Module) -> bool:
    """Whether it is peft's ParamWrapper, which adapts one weight of a module and not the module."""
    return hasattr(lora_layer, "parameter_name")


@functools.cache
def _subclass(wrapper_class: type) -> type:
    return type(ExpertLora.__name__, (ExpertLora, wrapper_class), {})


def _blank(wrapper_class: type) -> object:
    """For pickle, which cannot find a class that was made at run time."""
    return object.__new__(_subclass(wrapper_class))


class ExpertLora:
    """A mixin for peft's ParamWrapper. peft nests one wrapper for each stack, and the outermost runs them all."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        experts: Any = self
        wrappers = {}
        while isinstance(experts, ExpertLora):
            wrapper: Any = experts
            wrappers[wrapper.parameter_name] = wrapper
            experts = wrapper.base_layer
        # transformers gives has_gate to the classes that follow its interface for experts.
        if hasattr(experts, "has_gate") and len(args) == 3 and not kwargs and _agrees(experts, wrappers, *args):
            return _routed(experts, wrappers, *args)
        twin = copy.copy(experts)
        vars(twin).update({name: wrapper.factored(*args, *kwargs.values()) for name, wrapper in wrappers.items()})
        if hasattr(experts, "has_gate"):  # the forward that the class wrote, which takes one expert's matrix at a time
            return inspect.unwrap(type(twin).forward)(twin, *args, **kwargs)
        return twin(*args, **kwargs)

    @property
    def multiplied_stacks(self: Any) -> list[Tensor]:
        """The frozen weights that it multiplies in autocast's dtype, so that they need not be held in fp32."""
        return [weight for weight in self.get_base_layer().parameters(recurse=False) if weight.ndim == 3]

    def factors(self: Any) -> tuple[Tensor, Tensor]:
        """[experts, rank, inputs] and [experts, rank, outputs], with the scale in the second."""
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        up = up.unflatten(1, (-1, self.num_experts)).permute(2, 1, 0).contiguous()
        return down.unflatten(0, (self.num_experts, -1)), up * self.scaling["default"]

    def mask(self: Any, like: Tensor, tokens: int, width: int) -> Tensor | None:
        """Dropout's factors, a row a token. Its experts share them, so they do not depend on the routing."""
        dropout = self.lora_dropout["default"]
        return dropout(like.new_ones(tokens, width)) if isinstance(dropout, nn.Dropout) else None

    def factored(self: Any, x: Tensor, *routing: object) -> "Tensor | Factored":
        """What stands in for the weight, in a call with these arguments."""
        weight = self.get_param()
        down, up = self.factors()
        if weight.ndim == 2:  # a router, which is small
            return torch.add(weight, up[0].T @ down[0])
        left, right = (down, up) if getattr(self.get_base_layer(), "is_transposed", False) else (up, down)
        if not routing:  # as in Llama 4, x has a copy of the tokens for each expert
            return Factored(weight, left.mT, right, self.mask(x, len(x) // self.num_experts, weight.shape[1]))
        if isinstance(self.lora_dropout["default"], nn.Dropout):
            kind = type(self.get_base_layer()).__name__
            warnings.warn(f"lora.dropout does not apply to {kind}, whose rows are not one a token.", stacklevel=1)
        return Factored(weight, left.mT, right)


def _routed(experts: Any, wrappers: Mapping[str, ExpertLora], x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """The sum of the experts that each token has chosen, weighted by its `shares`."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    expert_ids, order = choices.flatten().sort(stable=True)
    tokens = order // choices.shape[1]
    counts = expert_ids.new_zeros(len(experts.down_proj)).scatter_add_(0, expert_ids, torch.ones_like(expert_ids))

    def project(name: str, rows: Tensor) -> Tensor:
        weight = getattr(experts, name)
        update = None
        if name in wrappers:
            mask = wrappers[name].mask(rows, len(x), rows.shape[1])
            update = Update(*wrappers[name].factors(), None if mask is None else mask[tokens].to(dtype))
        rows = grouped_linear(rows.to(dtype), counts, weight if experts.is_transposed else weight.mT, update)
        return rows + getattr(experts, f"{name}_bias").to(dtype)[expert_ids] if experts.has_bias else rows

    with torch.autocast(device, enabled=False):
        rows = x.index_select(0, tokens)
        if experts.has_gate:
            rows = experts._apply_gate(project("gate_up_proj", rows))  # noqa: SLF001
        else:
            rows = experts.act_fn(project("up_proj", rows))
        rows = project("down_proj", rows)
        if getattr(experts, "has_post_expert_norm", False):
            rows = experts._apply_post_expert_norm(rows, expert_ids)  # noqa: SLF001
        rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, choices.shape)
        return torch.sum(rows * shares[..., None], 1).to(x.dtype)


def _agrees(experts: Any, wrappers: Mapping[str, ExpertLora], *inputs: Tensor) -> bool:
    """Whether `_routed` can serve. A class's first call is compared with its own, on a few tokens and without LoRA."""
    kind = type(experts)
    if kind not in _AGREES:
        few = [tensor[:4] for tensor in inputs]
        with torch.no_grad():
            expected = experts(*few)
            try:
                _AGREES[kind] = not (_routed(experts, {}, *few) - expected).norm() > 0.03 * expected.norm()
            except (AttributeError, RuntimeError):
                _AGREES[kind] = False
        if not _AGREES[kind]:
            warnings.warn(
                f"fstep's code for experts does not match {kind.__name__}. Its own code runs, which is slower.",
                stacklevel=2,
            )
    return _AGREES[kind] and wrappers.keys() <= {"gate_up_proj", "up_proj", "down_proj"}


@attrs.frozen(eq=False)
class Factored:
    """`weight + left @ right`, which stands in for a stack of matrices in a module's own code.

    Indexing, transposing and multiplying leave the sum unmade, and all else makes it.
    """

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
