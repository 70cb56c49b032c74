"""The towers of a multimodal model: finding them, emptying them, and choosing which of their weights train.

Text does not reach a tower, so its weights stay in the base's files unless the model is loaded for pictures.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fstep.data.processor import Processor
from fstep.errors import InputError
from fstep.hf import meta_model, quantized
from fstep.hf.meta_model import inside
from fstep.hf.pretrained import Pretrained, is_multimodal, why_no_pictures

# Ends of module and class names. The first lie inside the language model, and the second beside it.
_FOR_MEDIA = ("embed_tokens_extend", "git.image_encoder", "git.visual_projection", "CrossAttentionDecoderLayer")
_FOR_TEXT = ("Gemma3nMultimodalEmbedder",)
_PROJECTOR = re.compile(r"\w*merger(_list)?")  # some families keep it inside the encoder
_ADVICE = "Give another model, or leave out the pictures, model.pictures and model.train_vision."


def towers(model: Any) -> tuple[str, ...]:
    """The names of the encoders and projectors in `model`, a transformers model, which need hold no weights.

    Each is a module, or a weight of its own such as LLaVA's `image_newline`. A model of text alone has none.
    """
    if not is_multimodal(model.config):
        return ()
    text = [model.get_decoder(), model.get_input_embeddings(), meta_model.head_of(model)]
    text += [part for part in model.modules() if type(part).__name__.endswith(_FOR_TEXT)]
    encoders = [model.get_encoder(modality=modality) for modality in ("image", "audio")]
    within = (
        name
        for name, part in model.named_modules()
        if name.endswith(_FOR_MEDIA)
        or type(part).__name__.endswith(_FOR_MEDIA)
        or (part in encoders and not any(inner in text for inner in part.modules()))
    )
    return tuple(dict.fromkeys([*_beside(model, text, ""), *within]))


def _beside(module: nn.Module, text: list[Any], prefix: str) -> Iterator[str]:
    """The names of the largest parts of `module` that have weights, and none of the modules in `text`."""
    if module in text:
        return
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if any(part in text for part in child.modules()):
            yield from _beside(child, text, f"{prefix}{name}.")
        elif meta_model.has_weights(child):
            yield prefix + name


def _picture_towers(model: Any) -> list[str]:
    return [name for name in towers(model) if "audio" not in name]


def _tensors_inside(model: Any, modules: Collection[str]) -> dict[str, Tensor]:
    prefixes = tuple(f"{name}." for name in modules)
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {name: tensor for name, tensor in tensors if f"{name}.".startswith(prefixes)}


def tower_weights(model: Any) -> dict[str, Tensor]:
    """The parameters and buffers of the towers, by name."""
    return {name: tensor.detach() for name, tensor in _tensors_inside(model, towers(model)).items()}


def empty_towers(model: Any, as_read: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Take the towers' weights out, and return those that an adapter has added, wrapped or changed since `as_read`."""
    weights = tower_weights(model)
    names = towers(model)
    for name, tower in model.named_modules():
        if name in names and hasattr(tower, "config"):  # some wrappers ask for its device, even for text
            tower.parameters = functools.partial(_parameters_and_placeholder, tower)
    for name in weights:
        meta_model.assign(model, name, None)
    unchanged = {name for name in weights.keys() & as_read if weights[name].data_ptr() == as_read[name].data_ptr()}
    return {name: weight for name, weight in weights.items() if name not in unchanged}


def _parameters_and_placeholder(tower: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    yield from nn.Module.parameters(tower, recurse)  # it has some while a picture goes through it
    yield torch.empty(0)


def check_config(source: Pretrained) -> None:
    """Refuse a kind of model that cannot take pictures."""
    if why := why_no_pictures(source.config):
        raise InputError(f"{source.key}: {source.base} takes no pictures here: {why}. {_ADVICE}")


def check(source: Pretrained, meta: Any) -> None:
    """Refuse a class without towers, or a processor that cannot be followed, before the weights load."""
    processor = Processor.of(source.tokenizer)
    if processor is None or not _picture_towers(meta):
        raise InputError(f"{source.key}: {source.base} takes no pictures as a {type(meta).__name__}. {_ADVICE}")
    processor.sample  # noqa: B018 - it raises the refusal


class Parts(NamedTuple):
    """The parts of the towers that train: names of modules, or of weights that stand alone."""

    encoder: tuple[str, ...] = ()
    projector: tuple[str, ...] = ()

    def include(self, name: str) -> bool:
        return inside(name, self.encoder + self.projector)


def trained_parts(model: Any, train_vision: str | None) -> Parts:
    """What `model.train_vision` names in a transformers model."""
    if train_vision is None:
        return Parts()
    names = _picture_towers(model)
    encoder = model.get_encoder(modality="image")
    modules = {name: module for name, module in model.named_modules() if inside(name, names)}
    encoders = [name for name in names if name in modules and encoder in modules[name].modules()]
    within = [name for name in modules if inside(name, encoders) and _PROJECTOR.fullmatch(name.rpartition(".")[2])]
    projector = (*(name for name in names if name not in encoders), *within)
    if train_vision == "projector" and not (encoders and projector):
        raise InputError('model.train_vision: this model\'s projector cannot be told from its encoder. Use "all".')
    return Parts(tuple(encoders) if train_vision == "all" else (), projector)


def for_adapter(model: Any, parts: Parts) -> tuple[list[str], list[str]]:
    """The encoder's linear maps, which get an adapter, and the projector's modules, which train in full."""
    adapted: list[str] = []
    whole: list[str] = []
    for name, module in model.named_modules():
        if inside(name, parts.projector):
            if list(module.parameters(recurse=False)) and not inside(name, whole):
                whole.append(name)
        elif inside(name, parts.encoder) and type(module) is nn.Linear:
            adapted.append(name)
    return adapted, whole


def take_weights(model: Any, parts: Parts) -> dict[str, Tensor]:
    """Turn off the picture towers' dropout, and return their weights. Those that train require a gradient."""
    names = _picture_towers(model)
    for name, module in model.named_modules():
        module.training &= not inside(name, names)
    weights = {}
    for name, weight in _tensors_inside(model, names).items():
        dense = weight.quantized.restore(torch.float32) if isinstance(weight, quantized.StandIn) else weight.detach()
        weights[name] = dense.requires_grad_(weight.requires_grad and parts.include(name))
    if parts != Parts() and not any(weight.requires_grad for weight in weights.values()):
        raise InputError("model.train_vision: this adapter has nothing on those parts. Train from a merged export.")
    return weights


def to_device(
    weights: Mapping[str, Tensor], freeze: Collection[str], device: torch.device, matmul_dtype: torch.dtype
) -> dict[str, Tensor]:
    """Copy each to the device in fp32, but for frozen matrices that were published in the matmuls' dtype."""
    copies = {}
    for name, weight in weights.items():
        trains = weight.requires_grad and not any(fnmatchcase(name, pattern) for pattern in freeze)
        keeps_dtype = weight.dtype == matmul_dtype and weight.ndim == 2 and not (trains or "embed" in name)
        dtype = torch.float32 if weight.is_floating_point() and not keeps_dtype else weight.dtype
        copies[name] = weight.detach().to(device, dtype, copy=True).requires_grad_(trains)
    return copies
