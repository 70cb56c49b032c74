"""A rank's peak memory, by part. scripts/bench/peaks.py compares it with whole runs on the simulated device.

The widths that a layer saves were read from traces of Llama and Qwen3 layers. Other kinds of layer count as those.
"""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import attrs
import torch

from fstep.hf import meta_model, weights
from fstep.hf import pretrained as supported
from fstep.hf import vision as towers
from fstep.hf.config import HeadKind, LoraConfig, ModelConfig
from fstep.hf.pretrained import Pretrained
from fstep.models.execution import Execution
from fstep.models.heads import CHUNK_LOGITS
from fstep.objectives.config import ObjectiveConfig
from fstep.parallel.mesh import Axes
from fstep.run.config.sections import OptimizerConfig, RunConfig

# The numbers of a model that decide its memory. They come from a module without weights.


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
    from fstep.hf import adapters  # peft takes seconds to import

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


_MOMENTS = {None: 8, "fp32": 8, "bf16": 4, "8bit": 2}
_STAGED = 3 * 2**26  # the elements whose offloaded state is on the device at once
_CHUNK_COPIES = 4  # of a chunk of logits in fp32, in a loss that is written in plain torch


class Microbatch(NamedTuple):
    tokens: int
    targets: int
    several: bool = True
    """Whether an update has others before it, whose gradients are then held beside its activations."""


class Estimate(NamedTuple):
    parts: dict[str, float]
    host: float
    """What offload keeps in host memory."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


@attrs.frozen
class Job:
    config: RunConfig
    sizes: ModelSizes
    others: Sequence[ModelSizes]
    """Of a teacher and of reward models."""
    axes: Axes
    device: str

    def estimate(self, how: Execution, batch: Microbatch) -> Estimate:
        sizes, size = self.sizes, how.dtype.itemsize
        trained = self._share(sizes.in_layers.trained, sizes.outside.trained)
        state, offloads = _slot_bytes(self.config.optimizer), how.offload and self.device != "cpu"
        saved, working, keeps_copies = self._activations(how, batch)
        host = saved * (1 + 1 / sizes.layers) + state * trained if offloads else 0.0  # with the last norm's input
        saved = 0 if offloads else saved
        parts = {
            "weights": self._held(sizes, size),
            "gradients": 4 * trained,
            "optimizer": state * (min(trained, _STAGED) if offloads else trained),
            "other models": self._reference(size) + sum(self._held(other, size) for other in self.others),
            "copies of weights": self._copies(size, keeps_copies),
            # With one microbatch, each layer's activations have gone by the time that its gradients come.
            "activations": saved if batch.several else max(0, saved - 4 * trained),
            "working memory": max(working, self._head(how, batch, keeps_copies)),
        }
        # The export's check widens the head and the towers, at a time when there are no activations.
        checking = 4 * sizes.outside.narrow * (size == 2)
        parts["working memory"] = max(parts["working memory"], checking - parts["activations"])
        return Estimate(parts, host)

    def _share(self, in_layers: float, outside: float) -> float:
        return (in_layers / self.axes.tensor + outside) / self.axes.shard

    def _held(self, sizes: ModelSizes, size: int) -> float:
        def bytes_of(weights: Weights) -> float:
            wide = weights.trained + weights.wide
            return 4 * wide + size * weights.narrow + sizes.quantized_bytes * weights.quantized

        return self._share(bytes_of(sizes.in_layers), bytes_of(sizes.outside))

    def _reference(self, size: int) -> float:
        if not self.config.objective.keeps_reference:
            return 0
        inside, outside = self.sizes.in_layers, self.sizes.outside
        narrow = size if self.sizes.published_narrow and not self.config.lora else 4
        return self._share(narrow * inside.trained, 4 * outside.trained)

    def _copies(self, size: int, kept: bool) -> float:
        """In bf16, gathered from other ranks, or restored from 4 bits."""
        inside, outside = self.sizes.in_layers, self.sizes.outside
        layer = inside.total / self.sizes.layers / self.axes.tensor
        if self.axes.shard > 1:
            return 3 * outside.total + 2 * outside.trained + 2 * size * layer
        if kept and size == 2:
            own = 2 * (inside.trained_matrices / self.axes.tensor + outside.trained_matrices)
            return own + size * layer * bool(inside.quantized)
        return size * layer * bool(inside.quantized or (size == 2 and not inside.narrow))

    def _activations(self, how: Execution, batch: Microbatch) -> tuple[float, float, bool]:
        """What forward leaves for backward, what one layer's backward adds, and whether the graph keeps the weights."""
        sizes, tokens = self.sizes, -(-batch.tokens // self.axes.context)
        size = how.dtype.itemsize if self.device != "cpu" else 4  # a CPU's autocast keeps most of them in fp32
        heads = (3 if sizes.normed_heads else 2) * (sizes.queries + sizes.keys)
        layer = size * (4 * sizes.width + (3 * sizes.inner + heads) / self.axes.tensor)
        if (self.device, how.precision) == ("cpu", "fp32"):  # the norms' outputs and the gate's are computed again
            layer -= size * (2 * sizes.width + sizes.inner / self.axes.tensor)
        backward = size * (sizes.inner / self.axes.tensor + 3 * sizes.width)
        inputs = 4 * sizes.width * sizes.layers * tokens
        chunked = how.chunked and tokens > how.microbatch_tokens
        if chunked or self.axes.context > 1:
            keys = 2 * sizes.keys / self.axes.tensor * (size + 4) * batch.tokens
            at_once = min(tokens, how.microbatch_tokens) if chunked else tokens
            return inputs, keys + 16 * sizes.width * tokens + (layer + backward) * at_once, False
        if how.recompute:
            return inputs, (layer + backward) * tokens, False
        return layer * sizes.layers * tokens, (backward + 3 * sizes.width) * tokens, True

    def _head(self, how: Execution, batch: Microbatch, keeps_copies: bool) -> float:
        """A chunk of logits, and the head's own gradient on its way to the sum."""
        sizes, size, reads = self.sizes, how.dtype.itemsize, self.config.objective.reads
        logits, most = batch.targets // self.axes.context * sizes.vocabulary, CHUNK_LOGITS[self.device]
        if how.chunked:
            logits = min(logits, how.microbatch_tokens * sizes.vocabulary)
        fused = reads != "logits"
        chunk = size * min(logits, most * (4 if size == 2 else 1)) if fused else 4 * _CHUNK_COPIES * min(logits, most)
        elements = sizes.vocabulary * sizes.width
        gradient = 4 * elements * sizes.head_trains
        cast = 2 * elements * (size == 2 and sizes.head_trains and not keeps_copies)
        features = 12 * sizes.width * batch.tokens // self.axes.context
        # The fused cross-entropy takes the gradient in forward and scales it in backward, by when the chunk has gone.
        return features + (max(chunk + cast, gradient) if reads == "cross_entropy" else chunk + cast) + gradient


def _slot_bytes(config: OptimizerConfig) -> int:
    """For each trained weight. An optimizer of your own counts as Adam."""
    if config.kind == "sgd":
        return 4 * bool(config.momentum)
    return 4 if config.kind == "muon" else _MOMENTS[config.moments]
