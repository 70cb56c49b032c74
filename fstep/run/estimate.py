"""A rank's peak memory, by part. scripts/bench/peaks.py compares it with whole runs on the simulated device.

The widths that a layer saves were read from traces of Llama and Qwen3 layers. Other kinds of layer count as those.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import attrs
import torch

from fstep.hf import experts as stacked
from fstep.hf import meta_model, pretrained, vision, weights
from fstep.hf.config import HeadKind, LoraConfig, ModelConfig
from fstep.hf.pretrained import Pretrained
from fstep.models import experts
from fstep.models.execution import Execution
from fstep.models.heads import CHUNK_LOGITS
from fstep.objectives.config import ObjectiveConfig
from fstep.parallel.axes import Axes
from fstep.run.config.sections import OptimizerConfig, RunConfig

_FOUR_BIT_BYTES = 4.5 / 8  # of a weight, with its share of the scales
_MOMENT_BYTES = {None: 8, "fp32": 8, "bf16": 4, "8bit": 2}
_STAGED = 3 * 2**26  # the elements whose offloaded state is on the device at once
_CHUNK_COPIES = 4  # of a chunk of logits in fp32, in a loss that is written in plain torch


@attrs.frozen
class Weights:
    """Numbers of weights, by how they are stored."""

    trained_matrices: int = 0
    trained_others: int = 0
    bf16: int = 0
    """Frozen matrices that were published in bf16, and stay in 16 bits if the matmuls are."""
    quantized: int = 0
    fp32: int = 0

    @property
    def trained(self) -> int:
        return self.trained_matrices + self.trained_others

    @property
    def total(self) -> int:
        return self.trained + self.bf16 + self.quantized + self.fp32


@attrs.frozen(kw_only=True)
class ModelSizes:
    """The numbers of a model that decide its memory."""

    in_layers: Weights
    experts: Weights  # those of `in_layers` that expert parallelism divides
    expert_count: int  # in a layer, or 0 if there are none that can be divided
    outside: Weights  # the embedding, the head and the like
    quantized_bytes: float
    published_in_bf16: bool
    layers: int
    width: int
    queries: int  # the width of all the heads together
    keys: int  # likewise
    inner: int  # the MLP's hidden units that one token uses
    normed_heads: bool
    vocabulary: int  # the head's outputs
    head_trains: bool


class Microbatch(NamedTuple):
    tokens: int
    targets: int
    follows_others: bool = True
    """Whether its update has others before it, whose gradients are then held beside its activations."""


class Estimate(NamedTuple):
    parts: dict[str, float]
    host: float
    """What offload keeps in host memory."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())


@attrs.frozen
class Job:
    """A run on one kind of device and one mesh, whose memory can be estimated under any execution settings."""

    config: RunConfig
    sizes: ModelSizes
    others: Sequence[ModelSizes]  # of a teacher and of reward models
    axes: Axes
    device: str

    def estimate(self, execution: Execution, batch: Microbatch) -> Estimate:
        """Estimate the bytes that a rank holds at its peak, while it runs `batch`."""
        sizes = self.sizes
        itemsize = execution.dtype.itemsize
        trained = self._on_one_rank(sizes, _trained)
        slot_bytes = optimizer_bytes(self.config.optimizer)
        saved, working, keeps_copies = self._activations(execution, batch)
        optimizer = slot_bytes * trained
        host = 0.0
        if execution.offload and self.device != "cpu":
            host = saved * (1 + 1 / sizes.layers) + optimizer  # with the last norm's input
            saved = 0
            optimizer = slot_bytes * min(trained, _STAGED)
        # With one microbatch, each layer's activations have gone by the time that its gradients come.
        activations = saved if batch.follows_others else max(0, saved - 4 * trained)
        # The export's check casts the head and the towers to fp32, at a time when there are no activations.
        checking = 4 * sizes.outside.bf16 if itemsize == 2 else 0
        parts = {
            "weights": self._weights(sizes, itemsize),
            "gradients": 4 * trained + self._gradient_of_microbatch(),
            "optimizer": optimizer,
            "other models": self._reference(itemsize) + sum(self._weights(other, itemsize) for other in self.others),
            "copies of weights": self._copies(itemsize, keeps_copies),
            "activations": activations,
            "working memory": max(working, self._head(execution, batch, keeps_copies), checking - activations),
        }
        if lag := self.config.objective.steps_ahead:
            parts["older weights"] = self.older_weights(lag)
        return Estimate(parts, host)

    def older_weights(self, lag: int) -> float:
        """The bytes of a lag's copies: one for each rollout under way, and one for the rollout that trains."""
        return 4 * (lag + 1) * self._on_one_rank(self.sizes, _trained)

    def _on_one_rank(self, sizes: ModelSizes, measure: Callable[[Weights], float]) -> float:
        """What a rank holds of the weights that `measure` counts."""
        experts = measure(sizes.experts)
        others = (measure(sizes.in_layers) - experts) / self.axes.tensor + measure(sizes.outside)
        return others / self.axes.shard + experts / max(self.axes.shard, self._expert_ranks(sizes))

    def _in_use(self, measure: Callable[[Weights], float]) -> float:
        """What a rank computes with of the layers' weights, once they are gathered."""
        experts = measure(self.sizes.experts)
        return (measure(self.sizes.in_layers) - experts) / self.axes.tensor + experts / self._expert_ranks(self.sizes)

    def _expert_ranks(self, sizes: ModelSizes) -> int:
        return 1 if sizes.expert_count % self.axes.expert else self.axes.expert

    def _gradient_of_microbatch(self) -> float:
        """An exact run holds it beside the sum: whole, but only one layer of what is split."""
        sizes = self.sizes
        split = sizes.in_layers if self.axes.shard > 1 else sizes.experts if self.axes.expert > 1 else Weights()
        whole = sizes.in_layers.trained - split.trained + sizes.outside.trained
        return 4 * (whole + split.trained / sizes.layers) if self.config.execution.exact else 0

    def _weights(self, sizes: ModelSizes, itemsize: int) -> float:
        def bytes_of(part: Weights) -> float:
            return 4 * (part.trained + part.fp32) + itemsize * part.bf16 + sizes.quantized_bytes * part.quantized

        return self._on_one_rank(sizes, bytes_of)

    def _reference(self, itemsize: int) -> float:
        if not self.config.objective.keeps_reference:
            return 0
        layer_itemsize = itemsize if self.sizes.published_in_bf16 and not self.config.lora else 4
        return layer_itemsize * self._on_one_rank(self.sizes, _trained)

    def _copies(self, itemsize: int, keeps_copies: bool) -> float:
        """The bytes of weights that are cast to bf16, gathered from other ranks, or restored from 4 bits."""
        inside, outside = self.sizes.in_layers, self.sizes.outside
        layer = itemsize * self._in_use(lambda part: part.total) / self.sizes.layers
        if self.axes.shard > 1:
            return 3 * outside.total + 2 * outside.trained + 2 * layer
        if keeps_copies and itemsize == 2:
            cast = 2 * (self._in_use(lambda part: part.trained_matrices) + outside.trained_matrices)
            return cast + layer if inside.quantized else cast
        return layer if inside.quantized or (itemsize == 2 and not inside.bf16) else 0.0

    def _activations(self, execution: Execution, batch: Microbatch) -> tuple[float, float, bool]:
        """What forward leaves for backward, what one layer's backward adds, and whether the graph keeps the weights."""
        sizes = self.sizes
        tokens = -(-batch.tokens // self.axes.context)
        # A CPU has no kernels for fp16, and its autocast keeps most in fp32.
        itemsize = 4 if self.device == "cpu" and execution.precision == "fp16" else execution.dtype.itemsize
        heads = (3 if sizes.normed_heads else 2) * (sizes.queries + sizes.keys)
        layer = itemsize * (4 * sizes.width + (3 * sizes.inner + heads) / self.axes.tensor)
        if self.device == "cpu" and execution.precision == "fp32":  # the norms' and the gate's outputs are recomputed
            layer -= itemsize * (2 * sizes.width + sizes.inner / self.axes.tensor)
        backward = itemsize * (sizes.inner / self.axes.tensor + 3 * sizes.width)
        inputs = 4 * sizes.width * sizes.layers * tokens
        chunked = execution.chunked and tokens > execution.microbatch_tokens
        if chunked or self.axes.context > 1:
            keys = 2 * sizes.keys / self.axes.tensor * (itemsize + 4) * batch.tokens
            at_once = execution.microbatch_tokens if chunked else tokens
            return inputs, keys + 16 * sizes.width * tokens + (layer + backward) * at_once, False
        if execution.recompute:
            return inputs, (layer + backward) * tokens, False
        return layer * sizes.layers * tokens, (backward + 3 * sizes.width) * tokens, True

    def _head(self, execution: Execution, batch: Microbatch, keeps_copies: bool) -> float:
        """The bytes of a chunk of logits, and of the head's own gradient on its way to the sum."""
        sizes = self.sizes
        itemsize = execution.dtype.itemsize
        logits = batch.targets // self.axes.context * sizes.vocabulary
        if execution.chunked:
            logits = min(logits, execution.microbatch_tokens * sizes.vocabulary)
        if self.config.objective.reads == "logits":
            chunk = 4 * _CHUNK_COPIES * min(logits, CHUNK_LOGITS[self.device])
        else:  # a fused head
            chunk = itemsize * min(
                logits, CHUNK_LOGITS[self.device] * (4 if itemsize == 2 and self.device != "cpu" else 1)
            )
        trained = sizes.vocabulary * sizes.width if sizes.head_trains else 0
        gradient = 4 * trained
        working = chunk + (2 * trained if itemsize == 2 and not keeps_copies else 0)  # with the head in bf16
        if self.config.objective.reads == "cross_entropy":
            # It takes the gradient in forward and scales it in backward, by when the chunk has gone.
            working = max(working, gradient)
        features = 12 * sizes.width * batch.tokens // self.axes.context
        return features + working + gradient


def _trained(part: Weights) -> int:
    return part.trained


def optimizer_bytes(config: OptimizerConfig) -> int:
    """The bytes of optimizer state for each trained weight. A user's own optimizer counts as Adam."""
    if config.kind == "sgd":
        return 4 if config.momentum else 0
    return 4 if config.kind == "muon" else _MOMENT_BYTES[config.moments]


def sizes_of(module: Any, source: Pretrained, config: ModelConfig, frozen: bool = False) -> ModelSizes:
    """Read the sizes of a module, with its adapter if it has one. With `frozen`, none of it trains."""
    model = meta_model.inner(module)
    head = meta_model.head_of(model)
    head_matrices = [weight for weight in head.parameters() if weight.numel() >= head.weight.numel()]
    embedding = model.get_input_embeddings().weight
    quantization = pretrained.quantization(source.config)
    is_quantized = model is not module and (config.quantize or quantization)  # only under an adapter
    is_bf16 = bool(quantization) or source.config.dtype == torch.bfloat16
    towers = tuple(f"{name}." for name in vision.towers(model))
    layers = tuple(f"{name}." for name in meta_model.layers(model) if not f"{name}.".startswith(towers))

    expert_count = experts.divisible(model)
    divided = set(stacked.weights(model) if expert_count else ())
    inside, of_experts, outside = Counter[str](), Counter[str](), Counter[str]()
    head_trains = False
    for name, weight in model.named_parameters():
        if name.startswith(towers) and not config.pictures:
            continue
        is_matrix = weight.ndim > 1
        is_frozen = frozen or not weight.requires_grad or (name.startswith(towers) and not source.train_vision)
        if not is_frozen and not any(fnmatchcase(name, pattern) for pattern in config.freeze):
            head_trains |= any(weight is matrix for matrix in head_matrices)
            is_multiplied = is_matrix and (weight is not embedding or weight is head.weight)
            kind = "trained_matrices" if is_multiplied else "trained_others"
        elif is_matrix and is_quantized and name.startswith(layers):
            kind = "quantized"
        else:
            is_widened = weight is embedding and not meta_model.plain_embedding(model)
            kind = "bf16" if is_matrix and is_bf16 and not is_widened else "fp32"
        counts = inside if name.startswith(layers) else outside
        counts[kind] += weight.numel()
        of_experts[kind] += weight.numel() if name in divided else 0

    text_config = model.config.get_text_config()
    width = embedding.shape[1]
    heads = _size(text_config, "num_attention_heads") or 1
    head_dim = _size(text_config, "head_dim") or width // heads
    is_fp8 = quantization and pretrained.method(quantization) == "fp8" and not config.quantize
    return ModelSizes(
        in_layers=Weights(**inside),
        experts=Weights(**of_experts),
        expert_count=expert_count,
        outside=Weights(**outside),
        quantized_bytes=1.0 if is_fp8 else _FOUR_BIT_BYTES,
        published_in_bf16=is_bf16,
        layers=max(len(layers), 1),
        width=width,
        queries=heads * head_dim,
        keys=(_size(text_config, "num_key_value_heads") or heads) * head_dim,
        inner=_mlp_units(text_config, width),
        normed_heads=any(name.endswith("q_norm") for name, _ in model.named_modules()),
        vocabulary=len(head.weight),
        head_trains=head_trains,
    )


def without_loading(
    source: Pretrained, config: ModelConfig, lora: LoraConfig | None, head: HeadKind, frozen: bool = False
) -> ModelSizes:
    """Read a model's sizes from a copy on the meta device."""
    module = weights.build_on_meta(source, head == "reward")
    if lora is not None:
        from fstep.hf import adapters  # peft takes seconds to import

        module = adapters.attach_on_meta(module, source, lora, head == "reward")
    return sizes_of(module, source, config, frozen)


def of_others(objective: ObjectiveConfig, sources: Mapping[str, Pretrained]) -> list[ModelSizes]:
    """Read the sizes of the objective's `models()`, whose `sources` are given by label."""
    return [
        without_loading(sources[label], ModelConfig(name=other.name), None, other.head, frozen=True)
        for label, other in objective.models().items()
    ]


def _mlp_units(config: Any, width: int) -> int:
    """Count the MLP's hidden units that one token uses. An expert also keeps copies of the token and of its output."""
    dense = _size(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * width
    experts_per_token = _size(config, "num_experts_per_tok", "top_k_experts")
    if not experts_per_token:
        return dense
    expert = _size(config, "moe_intermediate_size") or dense
    shared = _size(config, "shared_expert_intermediate_size") or expert * _size(config, "n_shared_experts")
    return experts_per_token * (expert + width) + shared


def _size(config: Any, *names: str) -> int:
    """Return the first of these sizes that the config has, or 0. Of one that differs among the layers, the largest."""
    for name in names:
        if name in (getattr(config, "per_layer_attributes", None) or ()):  # such as Gemma 4's heads
            value: Any = max(getattr(layer, name) or 0 for layer in config.per_layer_config)
        else:
            value = getattr(config, name, None)
        if isinstance(value, int) and value:
            return value
    return 0
