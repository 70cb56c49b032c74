"""The numbers of a model that decide its memory. They come from a module without weights."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import attrs
import torch

from fstep.models import meta_model
from fstep.models.config import HeadKind, LoraConfig, ModelConfig
from fstep.models.loading import supported, towers, weights
from fstep.models.loading.pretrained import Pretrained
from fstep.objectives.config import ObjectiveConfig

_FOUR_BIT, _FP8 = 4.5 / 8, 1.0


@attrs.frozen
class Weights:
    """Numbers of elements, by how they are held."""

    trained_matrices: int = 0
    trained_others: int = 0
    narrow: int = 0
    """Frozen matrices that were published in bf16, and stay so where matmuls are."""
    quantized: int = 0
    wide: int = 0

    @property
    def trained(self) -> int:
        return self.trained_matrices + self.trained_others

    @property
    def total(self) -> int:
        return self.trained + self.narrow + self.quantized + self.wide


@attrs.frozen
class ModelSizes:
    in_layers: Weights
    outside: Weights
    """The embedding, the head and the like."""
    quantized_bytes: float
    published_narrow: bool
    layers: int
    width: int
    queries: int
    keys: int
    """These two are the widths of all the heads together."""
    inner: int
    """The MLP's hidden units that one token uses."""
    normed_heads: bool
    vocabulary: int
    """The head's outputs."""
    head_trains: bool


def of(module: Any, source: Pretrained, config: ModelConfig, frozen: bool = False) -> ModelSizes:
    """`module` has its adapter, if there is one. With `frozen`, none of it trains."""
    model, published = meta_model.inner(module), supported.quantization(source.config)
    text, head = model.config.get_text_config(), meta_model.head_of(model)
    adapted, is_narrow = model is not module, bool(published) or source.config.dtype == torch.bfloat16
    counts: list[dict[str, int]] = [dict.fromkeys(attrs.fields_dict(Weights), 0) for _ in range(2)]
    on_towers = tuple(f"{name}." for name in towers.towers(model))
    layers = tuple(f"{name}." for name in meta_model.layers(model) if not f"{name}.".startswith(on_towers))
    embedding, head_trains = model.get_input_embeddings().weight, False
    for place, weight in model.named_parameters():
        if place.startswith(on_towers) and not config.pictures:
            continue
        inside, matrix = place.startswith(layers), weight.ndim > 1
        still = frozen or (place.startswith(on_towers) and not source.train_vision)
        trains = weight.requires_grad and not still and not any(fnmatchcase(place, each) for each in config.freeze)
        head_trains |= trains and any(weight is own for own in head.parameters() if own.numel() >= head.weight.numel())
        if trains:
            multiplied = matrix and (weight is not embedding or weight is head.weight)
            kind = "trained_matrices" if multiplied else "trained_others"
        elif matrix and inside and adapted and (config.quantize or published):
            kind = "quantized"
        else:
            kind = "narrow" if matrix and is_narrow and weight is not embedding else "wide"
        counts[inside][kind] += weight.numel()
    width = embedding.shape[1]
    heads = _first(text, ("num_attention_heads",), 1)
    each = _first(text, ("head_dim",), width // heads)
    fp8 = published and supported.method(published) == "fp8" and not config.quantize
    return ModelSizes(
        Weights(**counts[True]),
        Weights(**counts[False]),
        _FP8 if fp8 else _FOUR_BIT,
        is_narrow,
        max(len(layers), 1),
        width,
        heads * each,
        _first(text, ("num_key_value_heads",), heads) * each,
        _inner(text, width),
        any(name.endswith("q_norm") for name, _ in model.named_modules()),
        len(head.weight),
        head_trains,
    )


def without_loading(
    source: Pretrained, config: ModelConfig, lora: LoraConfig | None, head: HeadKind, frozen: bool = False
) -> ModelSizes:
    hollow = weights.hollow_model(source, head == "reward")
    if lora is None:
        return of(hollow, source, config, frozen)
    from fstep.models.loading import adapters  # peft takes seconds to import

    return of(adapters.on_hollow(hollow, source, lora, head == "reward"), source, config)


def of_others(objective: ObjectiveConfig, sources: Mapping[str, Pretrained]) -> list[ModelSizes]:
    """`sources` are those of the objective's `models()`, by label."""
    return [
        without_loading(sources[label], ModelConfig(name=other.name), None, other.head, frozen=True)
        for label, other in objective.models().items()
    ]


def _inner(config: Any, width: int) -> int:
    """An expert also keeps its own copies of the token and of its output."""
    dense = _first(config, ("intermediate_size", "n_inner", "ffn_dim"), 4 * width)
    if not (taken := _first(config, ("num_experts_per_tok", "top_k_experts"), 0)):
        return dense
    expert = _first(config, ("moe_intermediate_size",), dense)
    shared = _first(config, ("shared_expert_intermediate_size",), expert * _first(config, ("n_shared_experts",), 0))
    return taken * (expert + width) + shared


def _first(config: Any, names: Iterable[str], default: int) -> int:
    """Of a size that differs among the layers, as Gemma 4's heads do, the largest."""
    varying = getattr(config, "per_layer_attributes", None) or ()
    values = (
        max(getattr(layer, name) or 0 for layer in config.per_layer_config)
        if name in varying
        else getattr(config, name, None)
        for name in names
    )
    return next((value for value in values if isinstance(value, int) and value), default)
