"""A module without its weights, and how to find its parts.

The weights lie on the meta device, so one that is not passed in cannot be used.
"""

import copy
import functools
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn
from transformers import Conv1D, GradientCheckpointingLayer

from fstep.lazy import collector_paused

T = TypeVar("T")
LINEAR = nn.Linear | Conv1D
PEFT_PREFIX = "base_model.model."
BUILDING = threading.RLock()
"""Held while transformers builds a model. It patches its classes meanwhile, so two threads at once could leave the
tying of weights off for the whole process."""


@attrs.frozen(eq=False)
class MetaModel:
    """A module whose parameters were taken out, and the names by which they go back in."""

    module: Any
    """A transformers model, or a peft model around one. Its buffers are real."""
    names: Mapping[str, str]
    """From each alias of a parameter to its name in the params. Only a tied weight has several aliases."""
    prefix: str
    """What peft puts before each name."""
    towers: Mapping[str, Tensor] = attrs.field(factory=dict)
    """The module's towers hold no weights. These are the ones that the base's files lack, on the host."""

    def covers(self, name: str) -> bool:
        """Whether the name is that of one of the module's weights, or lies inside one of its parts."""
        return name.partition(".")[0] in self._parts

    @functools.cached_property
    def _parts(self) -> frozenset[str]:
        return frozenset(alias.partition(".")[0] for alias in self.names)

    def placed(self, weights: Mapping[str, T]) -> dict[str, T]:
        """`weights` under every alias that they have in the transformers model."""
        if wrong := weights.keys() ^ set(self.names.values()):
            name = min(wrong)
            raise KeyError(f"params {'holds the unknown weight' if name in weights else 'lacks'} {name}")
        return {alias: weights[name] for alias, name in self.names.items()}

    def filled(self, weights: Mapping[str, Tensor]) -> Any:
        """An ordinary module that holds `weights`, with its ties."""
        module = clone(self.module)
        parameters = {name: nn.Parameter(weight, requires_grad=False) for name, weight in weights.items()}
        for alias, parameter in self.placed(parameters).items():
            assign(module, self.prefix + alias, parameter)
        for name, weight in self.towers.items():
            assign(module, self.prefix + name, nn.Parameter(weight, requires_grad=False))
        return module


def strip(module: Any, towers: Mapping[str, Tensor] | None = None) -> tuple[MetaModel, dict[str, nn.Parameter]]:
    """Take the parameters out of `module`. Unlike `.to("meta")`, this keeps tied weights tied."""
    model = inner(module)
    parameters = dict(model.named_parameters())
    name_of = {id(parameter): name for name, parameter in parameters.items()}
    names = {alias: name_of[id(parameter)] for alias, parameter in model.named_parameters(remove_duplicate=False)}
    on_meta = {
        name: nn.Parameter(torch.empty(parameter.shape, device="meta"), requires_grad=parameter.requires_grad)
        for name, parameter in parameters.items()
    }
    for alias, name in names.items():
        assign(model, alias, on_meta[name])
    return MetaModel(module, names, "" if model is module else PEFT_PREFIX, towers or {}), parameters


@collector_paused()
def clone(module: Any, shared: Iterable[object] = ()) -> Any:
    """A deep copy that has the very objects in `shared`."""
    memo: dict[int, Any] = {id(value): value for value in shared}
    for part in module.modules():  # deepcopy would spend most of its time on each module's empty tables of hooks
        empty = (value for value in vars(part).values() if type(value) in (dict, OrderedDict, set) and not value)
        memo |= {id(value): type(value)() for value in empty}
    return copy.deepcopy(module, memo)


def assign(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


def inner(module: Any) -> Any:
    """The transformers model inside a peft one."""
    return module.get_base_model() if hasattr(module, "get_base_model") else module


def inside(name: str, modules: Iterable[str]) -> bool:
    """Whether the name is one of `modules`, or lies within one."""
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters())


def layers(model: Any) -> dict[str, nn.Module]:
    """The model's repeated blocks, by name. Those of an emptied tower do not count."""
    classes = getattr(model, "_no_split_modules", None) or ()
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_layer = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in classes
        if is_layer and not inside(name, blocks):
            blocks[name] = module
    return {name: block for name, block in blocks.items() if has_weights(block)}


def follows_interface(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, which gives its classes `has_gate`."""
    return hasattr(module, "has_gate")


def holds_experts(module: nn.Module) -> bool:
    """Whether its weights of three dimensions have a matrix for each expert."""
    return "Expert" in type(module).__name__ or follows_interface(module)


def experts(model: Any) -> dict[str, nn.Parameter]:
    """By name, the stacks of matrices that transformers multiplies in their own dtype, whatever autocast says."""
    return {
        name: weight
        for owner, module in model.named_modules()
        if follows_interface(module)
        for name, weight in module.named_parameters(owner, recurse=False)
        if weight.ndim == 3 and not any(size % 8 for size in weight.shape[1:])  # grouped_mm's alignment in bf16
    }


def plain_embedding(model: Any) -> nn.Embedding | None:
    """The embedding of tokens, if it only looks rows up. Such a table may stay in its published dtype."""
    embedding = model.get_input_embeddings()
    return embedding if type(embedding) is nn.Embedding and not embedding.max_norm else None


def head_of(model: Any) -> Any:
    """The last linear map: to a score, or to the vocabulary."""
    head = model.score if hasattr(model, "score") else model.get_output_embeddings()
    language_model = getattr(model, "language_model", None)  # a few wrappers do not pass the question on
    return language_model.get_output_embeddings() if head is None and language_model is not None else head
