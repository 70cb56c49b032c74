"""The paths on which a model can run, which are packed, padded and plain, and running a microbatch on one of them."""

import math
from collections.abc import Callable, Iterable

import attrs
import torch
from torch import Tensor

from fstep.data.batch import Forest
from fstep.data.example import Example, Tokens
from fstep.errors import InputError
from fstep.hf import meta_model
from fstep.kernels.head import Head
from fstep.models.forward_pass import ForwardPass
from fstep.models.routing import Picks
from fstep.models.runner import Runner
from fstep.models.vision import Vision


@attrs.frozen
class LogitTransform:
    """What a model does to its head's output: cap * tanh(scale * x / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap


@attrs.frozen(eq=False)
class Capabilities:
    """What the probe found that a model can do."""

    plain: Runner
    """The model's own forward, a sequence at a time."""
    packed: Runner | None = None
    """The way that shares prefixes: the packed path, or else the padded one."""
    why_plain: str = ""
    """Why it is not on the packed path at every length."""
    max_packed_length: float = math.inf
    """The longest sequence that packs exactly. Longer ones take the plain path."""
    logit_transform: LogitTransform | None = None
    """None where the head cannot be run apart from the model."""
    width: int = 1
    """The size of the head's output."""
    dropout: bool = True
    layerdrop: bool = False
    """Whether it draws a number for LayerDrop, which it then compares with a rate of 0."""
    cached_per_token: int = 0
    """The elements of keys and values that the packed path caches while it samples."""
    cached_per_sequence: int = 0
    """The same for its recurrent states."""
    own_cache: bool = False
    """Off the packed path, whether the model's own cache was seen to be right."""
    picks: Picks = attrs.field(factory=dict)
    """What the routers of a mixture pick for each token, where that can be recorded and replayed."""
    vision: Vision | None = None
    """None unless it was loaded for pictures."""
    splitting: list[str] = attrs.field(factory=list, init=False)
    """What is wrong with running it in chunks, once `fstep.models.probe` has looked."""

    @property
    def pads(self) -> bool:
        return bool(self.packed and self.packed.shared)

    @property
    def to_head(self) -> bool:
        """Whether a run stops at the head's input."""
        return self.logit_transform is not None

    @property
    def always_packs(self) -> bool:
        return bool(self.packed) and self.max_packed_length == math.inf and not self._plain_pictures

    @property
    def _plain_pictures(self) -> str:
        return self.vision.why_plain if self.vision else ""

    def linear_head(self, call: ForwardPass, features: Tensor) -> Callable[[], Head] | None:
        """A function that gives the head's parts, if a fused kernel could stand for it on these features."""
        transform = self.logit_transform
        weights = self.head_weights(call)
        if not (self.packed and transform and type(meta_model.head_of(self.plain.template)) is torch.nn.Linear):
            return None
        dtypes = {x.dtype for x in (features, *weights.values())}
        if not len(features) or not dtypes <= {torch.float32, call.weights.dtype}:
            return None
        return lambda: Head(call.weights.matrix(weights["weight"]), weights.get("bias"), transform.scale, transform.cap)

    @property
    def packs_without_padding(self) -> bool:
        """Whether it takes the packed path, which fstep's own cache and chunks need, and not the padded one."""
        return self.packed is not None and not self.pads

    def packs(self, examples: Iterable[Example]) -> bool:
        """Whether all of these can take the packed or the padded path."""
        sequences = (sequence for example in examples for sequence in example.sequences)
        fits = (len(s) <= self.max_packed_length and not (s.media and self._plain_pictures) for s in sequences)
        return self.always_packs or (bool(self.packed) and all(fits))

    def seeing(self) -> Vision:
        if self.vision is None:
            raise InputError(
                "An example has a picture, and this model was loaded for text alone. If it is a vision-language model, "
                "set model.pictures = true, or pass pictures=True to fstep.models.load."
            )
        return self.vision

    def logits(self, dtype: torch.dtype, weights: dict[str, Tensor], features: Tensor) -> Tensor:
        """The fp32 logits of the `features` that a run gave. `weights` are from `head_weights`."""
        if self.logit_transform is None:
            return features.float()
        return self.logit_transform(self.plain.apply_head(dtype, weights, features))

    def head_weights(self, call: ForwardPass) -> dict[str, Tensor]:
        return self.plain.head_weights(call) if self.to_head else {}

    def describe(self) -> str:
        if not self.packed:
            return f"plain ({self.why_plain})"
        name = "padded" if self.pads else "packed"
        if self.max_packed_length < math.inf:
            name += f" up to {self.max_packed_length} tokens"
        if self.why_plain:
            name += f" ({self.why_plain})"
        return f"{name}; plain with pictures ({self._plain_pictures})" if self._plain_pictures else name


def node_features(capabilities: Capabilities, call: ForwardPass, batch: Forest) -> list[Tensor]:
    """Run `batch` on the path that it can take. The outputs are `Runner.run`'s, with a row for each local node."""
    packed = capabilities.packed if capabilities.packs(batch.examples) else None
    paths = () if packed else batch.paths.split([span.length for span in batch.spans])
    passes = len(paths) or 1
    fillers = 0 if capabilities.always_packs else call.weights.placement.runs(passes) - passes
    # LayerDrop's draws decide nothing, and would set off a SplitWarning.
    with torch.random.fork_rng(devices=[], enabled=capabilities.layerdrop):
        if packed:
            call = with_pictures(capabilities, call, batch)
            runs = [packed.run(call, batch.tokens, batch.ids, batch, capabilities.to_head)]
        else:
            pairs = zip((tokens for example in batch.examples for tokens in example.sequences), paths, strict=True)
            runs = [alone(capabilities, call, tokens, batch.tokens[path], batch.ids[path]) for tokens, path in pairs]
        for _ in range(fillers):  # their empty outputs keep them in the graph, so backward stays in lockstep too
            outputs = capabilities.plain.run(call, batch.tokens[:1], batch.ids[:1], None, capabilities.to_head)
            runs.append([x[:0] for x in outputs])
    if call.offload:
        call.offload.finish()
    return runs[0] if len(runs) == 1 else [torch.cat(outputs) for outputs in zip(*runs, strict=True)]


def with_pictures(capabilities: Capabilities, call: ForwardPass, batch: Forest) -> ForwardPass:
    """`call` for the packed path, with the pictures of `batch` if it has any."""
    shown = any(tokens.media for example in batch.examples for tokens in example.sequences)
    return capabilities.seeing().in_forest(call, batch) if shown else call


def alone(capabilities: Capabilities, call: ForwardPass, sequence: Tokens, tokens: Tensor, ids: Tensor) -> list[Tensor]:
    """The plain path's outputs for `tokens`, which are those of `sequence` on the device."""
    if sequence.media:
        call, tokens = capabilities.seeing().alone(call, sequence, tokens)
    return capabilities.plain.run(call, tokens, ids, None, capabilities.to_head)
