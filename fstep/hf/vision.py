"""Loading a model for pictures: its processor, its towers' weights, and which of those train."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fstep.data.processor import Processor
from fstep.errors import InputError
from fstep.hf import meta_model, quantized
from fstep.hf.pretrained import Pretrained, is_multimodal, why_no_pictures

# The parts of a multimodal model that text does not reach. They stay in the base's files, and out of the model.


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


_PROJECTOR = re.compile(r"\w*merger(_list)?")  # some families keep it inside the encoder
_ADVICE = "Give another model, or leave out the pictures, model.pictures and model.train_vision."


class Parts(NamedTuple):
    """Names of modules, or of weights that stand alone."""

    encoder: tuple[str, ...] = ()
    projector: tuple[str, ...] = ()

    def hold(self, name: str) -> bool:
        return _inside(name, self.encoder + self.projector)


def check_config(source: Pretrained) -> None:
    """Refuse a kind of model that cannot take pictures."""
    if why := why_no_pictures(source.config):
        raise InputError(f"{source.key}: {source.base} takes no pictures here: {why}. {_ADVICE}")


def check(source: Pretrained, hollow: Any) -> None:
    """Refuse a class without towers, or a processor that cannot be followed, before the weights load."""
    if (processor := Processor.of(source.tokenizer)) is None or not _for_pictures(hollow):
        raise InputError(f"{source.key}: {source.base} takes no pictures as a {type(hollow).__name__}. {_ADVICE}")
    processor.sample  # noqa: B018 - it raises the refusal


def trained_parts(model: Any, asked: str | None) -> Parts:
    """What `model.train_vision` names in a transformers model."""
    if asked is None:
        return Parts()
    names, encoder = _for_pictures(model), model.get_encoder(modality="image")
    modules = {name: module for name, module in model.named_modules() if _inside(name, names)}
    own = [name for name in names if name in modules and encoder in modules[name].modules()]
    within = [name for name in modules if _inside(name, own) and _PROJECTOR.fullmatch(name.rpartition(".")[2])]
    projector = (*(name for name in names if name not in own), *within)
    if asked == "projector" and not (own and projector):
        raise InputError('model.train_vision: this model\'s projector cannot be told from its encoder. Use "all".')
    return Parts(tuple(own) if asked == "all" else (), projector)


def for_adapter(model: Any, parts: Parts) -> tuple[list[str], list[str]]:
    """The encoder's linear maps, which get an adapter, and the projector's modules, which train in full."""
    adapted, whole = list[str](), list[str]()
    for name, module in model.named_modules():
        if _inside(name, parts.projector):
            whole += [name] if [*module.parameters(recurse=False)] and not _inside(name, whole) else []
        elif _inside(name, parts.encoder) and type(module) is nn.Linear:
            adapted.append(name)
    return adapted, whole


def take_weights(model: Any, parts: Parts) -> dict[str, Tensor]:
    """By place, those of the towers that pictures need. The ones that train require a gradient. None has dropout."""
    names = _for_pictures(model)
    for name, module in model.named_modules():
        module.training &= not _inside(name, names)
    found = {}
    for place, weight in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        if _inside(place, names):
            held = weight.quantized.restore(torch.float32) if isinstance(weight, quantized.StandIn) else weight.detach()
            found[place] = held.requires_grad_(weight.requires_grad and parts.hold(place))
    if parts != Parts() and not any(weight.requires_grad for weight in found.values()):
        raise InputError("model.train_vision: this adapter has nothing on those parts. Train from a merged export.")
    return found


def placed(
    weights: Mapping[str, Tensor], freeze: Collection[str], device: torch.device, matmuls: torch.dtype
) -> dict[str, Tensor]:
    """A copy of each on the device, in fp32, but for frozen matrices that were published in the matmuls' dtype."""
    found = {}
    for place, weight in weights.items():
        trains = weight.requires_grad and not any(fnmatchcase(place, pattern) for pattern in freeze)
        narrow = weight.dtype == matmuls and weight.ndim == 2 and not (trains or "embed" in place)
        dtype = torch.float32 if weight.is_floating_point() and not narrow else weight.dtype
        found[place] = weight.detach().to(device, dtype, copy=True).requires_grad_(trains)
    return found


def _for_pictures(model: Any) -> list[str]:
    return [name for name in towers(model) if "audio" not in name]


def _inside(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)
