"""A mixture's experts as transformers and peft hold them: stacks of matrices, and LoRA on such a stack.

peft builds each expert's whole update; here the factors meet only the routed tokens.
"""

import copy
import functools
import inspect
import re
import warnings
from collections.abc import Iterable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from fstep.hf import meta_model

_MATMULS = (torch.bmm, torch.matmul, Tensor.matmul, Tensor.__matmul__)
_TRAINED_WHOLE = re.compile(r"\.(original_module|modules_to_save\.default)$")  # as peft wraps one of `lora.train`


def sites(model: nn.Module) -> dict[str, Any]:
    """By name, the modules that hold a layer's experts, or the adapter's wrapper around each."""
    outermost: dict[str, Any] = {}
    for prefix, layer in meta_model.layers(model).items():
        for name, module in layer.named_modules(prefix=prefix):
            inner = unwrapped(module)[0]
            holds = meta_model.holds_experts(inner) and meta_model.has_weights(inner)
            if holds and "shared" not in name.rpartition(".")[2] and not meta_model.inside(name, outermost):
                outermost[name] = module
    return outermost


def routers(model: nn.Module) -> list[str]:
    """The names of the modules within which each token's experts are picked."""
    layers = meta_model.layers(model)
    blocks = dict.fromkeys(_TRAINED_WHOLE.sub("", name).rpartition(".")[0] for name in sites(model))
    # Gemma 4 has no block around its router and its experts.
    return [f"{name}.router" if hasattr(layers.get(name), "router") else name for name in blocks]


def unwrapped(site: Any) -> tuple[Any, dict[str, "ExpertLora"]]:
    """The experts themselves, and their adapters by the name of the stack. peft nests one wrapper for each."""
    adapters = {}
    while wraps_stack(site):
        adapters[site.parameter_name] = site
        site = site.base_layer
    return site, adapters


def stack_names(experts: Any) -> tuple[str, str]:
    """In transformers' interface for experts, the two stacks, in the order of their use."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def weight_names(experts: Any) -> list[str]:
    """In that interface, the weights that have a part for each expert."""
    return [f"{name}{suffix}" for name in stack_names(experts) for suffix in ("", "_bias")[: 1 + experts.has_bias]]


def weights(model: nn.Module) -> list[str]:
    """The names of all such weights in a model."""
    names = []
    for name, site in sites(model).items():
        experts, adapters = unwrapped(site)
        names += [f"{name}{'.base_layer' * len(adapters)}.{weight}" for weight in weight_names(experts)]
    return names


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
        """The module's own forward, with a stand-in for each adapted weight."""
        experts, wrappers = unwrapped(self)
        twin = copy.copy(experts)
        vars(twin).update({name: wrapper.factored(*args, *kwargs.values()) for name, wrapper in wrappers.items()})
        if meta_model.follows_interface(
            experts
        ):  # the forward that the class wrote, which takes one expert's matrix at a time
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
