"""The parts of a multimodal model that text does not reach. They stay in the base's files, and out of the model."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fstep.models import meta_model
from fstep.models.loading.supported import is_multimodal

# Ends of module and class names. The first lie inside the language model, and the second beside it.
_FOR_MEDIA = ("embed_tokens_extend", "git.image_encoder", "git.visual_projection", "CrossAttentionDecoderLayer")
_FOR_TEXT = ("Gemma3nMultimodalEmbedder",)


def towers(model: Any) -> tuple[str, ...]:
    """The names of the encoders and projectors in `model`, a transformers model, which need hold no weights.

    Each is a module, or a weight of its own such as LLaVA's `image_newline`. A model of text alone has none.
    """
    if not is_multimodal(model.config):
        return ()
    modules = dict(model.named_modules())
    text = [model.get_decoder(), model.get_input_embeddings(), meta_model.head_of(model)]
    text += [part for part in modules.values() if type(part).__name__.endswith(_FOR_TEXT)]
    encoders = [model.get_encoder(modality=modality) for modality in ("image", "audio")]
    within = (
        name
        for name, part in modules.items()
        if name.endswith(_FOR_MEDIA)
        or type(part).__name__.endswith(_FOR_MEDIA)
        or (part in encoders and not any(inner in text for inner in part.modules()))
    )
    return tuple(dict.fromkeys([*_beside(model, text, ""), *within]))


def _beside(module: nn.Module, text: list[Any], prefix: str) -> Iterator[str]:
    if module in text:
        return
    yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
    for name, child in module.named_children():
        if any(part in text for part in child.modules()):
            yield from _beside(child, text, f"{prefix}{name}.")
        elif any(True for _ in child.parameters()):
            yield prefix + name


def weights(model: Any) -> dict[str, Tensor]:
    """The parameters and buffers of the towers, by place."""
    names = tuple(f"{name}." for name in towers(model))
    held = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return {place: tensor.detach() for place, tensor in held if f"{place}.".startswith(names)}


def _placeholder(tower: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    yield from nn.Module.parameters(tower, recurse)  # it has some while a picture goes through it
    yield torch.empty(0)


def remove(model: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Empty the towers, and give those of their weights that an adapter has added, wrapped or changed.

    `stored` is `weights(model)` as it was read.
    """
    found, names = weights(model), towers(model)
    for tower in (part for name, part in model.named_modules() if name in names and hasattr(part, "config")):
        tower.parameters = functools.partial(_placeholder, tower)  # some wrappers ask for its device, even for text
    for place in found:
        meta_model.assign(model, place, None)
    return {p: tensor for p, tensor in found.items() if p not in stored or tensor.data_ptr() != stored[p].data_ptr()}
