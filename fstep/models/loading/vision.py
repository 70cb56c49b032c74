"""Loading a model for pictures: its processor, its towers' weights, and which of those train."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fstep.data.pictures.processor import Processor
from fstep.models import quantized
from fstep.models.loading.pretrained import Pretrained
from fstep.models.loading.supported import why_no_pictures
from fstep.models.loading.towers import towers
from fstep.validation.errors import InputError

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
