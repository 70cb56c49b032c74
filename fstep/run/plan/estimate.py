"""A rank's peak memory, by part. scripts/bench/peaks.py compares it with whole runs on the simulated device.

The widths that a layer saves were read from traces of Llama and Qwen3 layers. Other kinds of layer count as those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from fstep.models.execution import Execution
from fstep.models.forward.prediction import CHUNK_LOGITS
from fstep.parallel.axes import Axes
from fstep.run.config.optimizer import OptimizerConfig
from fstep.run.config.sections import RunConfig
from fstep.run.plan.sizes import ModelSizes, Weights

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
