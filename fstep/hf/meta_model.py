"""A module without its weights. They lie on the meta device, so a weight that is not passed in cannot be used."""

import copy
import functools
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

T = TypeVar("T")
LINEAR = nn.Linear | Conv1D
BUILDING = threading.RLock()
"""Held while transformers builds a model. It patches its classes meanwhile, so two threads at once could leave the
tying of weights off for the whole process."""


@attrs.frozen(eq=False)
class MetaModel:
    module: Any
    """A transformers model, or a peft model around one. Its buffers are real."""
    names: Mapping[str, str]
    """For every place that holds a parameter, the name that the parameter goes by. Tied weights share a name."""
    prefix: str
    """What peft puts before each name."""
    towers: Mapping[str, Tensor] = attrs.field(factory=dict)
    """The module's towers hold no weights. These are the ones that the base's files lack, by place, on the host."""

    def covers(self, name: str) -> bool:
        """Whether the name is that of one of the module's weights, or lies inside one of its parts."""
        return name.partition(".")[0] in self._parts

    @functools.cached_property
    def _parts(self) -> frozenset[str]:
        return frozenset(place.partition(".")[0] for place in self.names)

    def placed(self, weights: Mapping[str, T]) -> dict[str, T]:
        """`weights` under the name of every place in the transformers model that holds them."""
        if wrong := weights.keys() ^ set(self.names.values()):
            name = min(wrong)
            raise KeyError(f"params {'holds the unknown weight' if name in weights else 'lacks'} {name}")
        return {place: weights[name] for place, name in self.names.items()}

    def filled(self, weights: Mapping[str, Tensor]) -> Any:
        """An ordinary module that holds `weights`, with its ties."""
        module = clone(self.module)
        parameters = {name: nn.Parameter(weight, requires_grad=False) for name, weight in weights.items()}
        for place, parameter in self.placed(parameters).items():
            assign(module, self.prefix + place, parameter)
        for place, weight in self.towers.items():
            assign(module, self.prefix + place, nn.Parameter(weight, requires_grad=False))
        return module


def clone(module: Any, shared: Iterable[object] = ()) -> Any:
    """A deep copy that has the very objects in `shared`."""
    memo: dict[int, Any] = {id(value): value for value in shared}
    for part in module.modules():  # deepcopy would spend most of its time on each module's empty tables of hooks
        empty = (value for value in vars(part).values() if type(value) in (dict, OrderedDict, set) and not value)
        memo |= {id(value): type(value)() for value in empty}
    return copy.deepcopy(module, memo)


def inner(module: Any) -> Any:
    """The transformers model inside a peft one."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def assign(module: nn.Module, place: str, tensor: Tensor | None) -> None:
    owner, _, attribute = place.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


def strip(module: Any, towers: Mapping[str, Tensor] | None = None) -> tuple[MetaModel, dict[str, nn.Parameter]]:
    """Take the parameters out of `module`. Unlike `.to("meta")`, this keeps tied weights tied."""
    model = inner(module)
    parameters = dict(model.named_parameters())
    first = {id(parameter): name for name, parameter in parameters.items()}
    names = {place: first[id(parameter)] for place, parameter in model.named_parameters(remove_duplicate=False)}
    hollow = {
        name: nn.Parameter(torch.empty(p.shape, device="meta"), requires_grad=p.requires_grad)
        for name, p in parameters.items()
    }
    for place, name in names.items():
        assign(model, place, hollow[name])
    return MetaModel(module, names, "" if model is module else "base_model.model.", towers or {}), parameters


def layers(model: Any) -> dict[str, nn.Module]:
    """The model's repeated blocks, by name. Those of an emptied tower do not count."""
    classes = getattr(model, "_no_split_modules", None) or ()
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_layer = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in classes
        if is_layer and not name.startswith(tuple(f"{outer}." for outer in found)):
            found[name] = module
    return {name: layer for name, layer in found.items() if any(True for _ in layer.parameters())}


def holds_experts(module: nn.Module) -> bool:
    """Whether its weights of three dimensions have a matrix for each expert."""
    return "Expert" in type(module).__name__ or hasattr(module, "has_gate")


def experts(model: Any) -> dict[str, nn.Parameter]:
    """By place, the stacks of matrices that transformers multiplies in their own dtype, whatever autocast says."""
    return {
        f"{name}.{place}": weight
        for name, module in model.named_modules()
        if hasattr(module, "has_gate")  # has_gate marks its interface for experts
        for place, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and not any(size % 8 for size in weight.shape[1:])  # grouped_mm's alignment in bf16
    }


def head_of(model: Any) -> Any:
    """The last linear map: to a score, or to the vocabulary."""
    head = model.score if hasattr(model, "score") else model.get_output_embeddings()
    inner = getattr(model, "language_model", None)  # a few wrappers do not pass the question on
    return inner.get_output_embeddings() if head is None and inner is not None else head
