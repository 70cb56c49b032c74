"""A model's towers, and the two ways to show it pictures: in a forest, or through its own forward.

For a forest, the model's own forward runs on a picture's tokens alone, and is stopped as it enters the language model.
What it hands over there is all that the picture means to it: embeddings, positions and masks. No family needs code.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from fstep.core.ranks import to_device
from fstep.core.state import Params
from fstep.data.batch import Forest
from fstep.data.example import Tokens
from fstep.data.pictures import Picture
from fstep.data.processor import Processed, Processor
from fstep.kernels.choice import HALF, Shapes, choose
from fstep.kernels.elementwise import GELU
from fstep.kernels.linear import LINEAR
from fstep.models.forward_pass import Block, ForwardPass, Pictures
from fstep.models.runner import Runner
from fstep.models.weights import LayerWeights

_DEEPSTACK = "deepstack_visual_embeds"
_KEPT_PICTURES = 256
_KEPT_BYTES = 2**28


class Encoded(NamedTuple):
    """One picture, as the language model gets it."""

    ids: list[int]
    rows: Tensor
    """Which of its tokens take their embedding from the towers."""
    features: Tensor
    deeper: list[Tensor]
    """What some models add to those rows in their first layers."""
    offsets: Tensor | None
    """[axes, tokens + 1]: each token's position less its index, and the same for the text that follows."""
    reach: Mapping[str | None, Tensor]
    """As in `Block`, for the kinds of layer that look ahead."""

    @property
    def bytes(self) -> int:
        return sum(x.nbytes for x in (self.features, *self.deeper))


class _Recent:
    """The last pictures that went through frozen towers. A reference, a sampler and the policy then share one pass."""

    def __init__(self) -> None:
        self._pictures: OrderedDict[object, Encoded] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Recent, ()

    def get(self, key: object) -> Encoded | None:
        with self._lock:
            if key in self._pictures:
                self._pictures.move_to_end(key)
            return self._pictures.get(key)

    def add(self, key: object, picture: Encoded) -> None:
        with self._lock:
            self._pictures[key] = picture
            while len(self._pictures) > _KEPT_PICTURES or sum(p.bytes for p in self._pictures.values()) > _KEPT_BYTES:
                self._pictures.popitem(last=False)


@attrs.frozen(eq=False)
class Vision:
    """A model's towers. Every rank holds them whole, so that a rank with no picture has no collective to miss."""

    processor: Processor
    runner: Runner
    """The plain one, in which the towers have no weights until a pass brings them."""
    frozen: Mapping[str, Tensor]
    trained: tuple[str, ...]
    """The names of the towers' weights that are in params."""
    placeholder: int
    text: int
    """A token that stands for no picture."""
    why_plain: str = ""
    """Why a sequence with a picture takes the plain path, if it does."""
    looks_ahead: bool = False
    """Whether attention goes both ways within a picture."""
    uses_model: bool = False
    """Whether a picture's embeddings depend on the language model's weights too, which may train."""
    cost: float = 0.0
    """The towers' work for one of a picture's tokens, in tokens of the language model."""
    _recent: _Recent = attrs.field(factory=_Recent, init=False)

    def given(self, call: ForwardPass, params: Params) -> ForwardPass:
        """`call` with the towers' trained weights."""
        if not self.trained:
            return call
        towers = {name: params[name] for name in self.trained}
        first = next((weight for weight in towers.values() if weight.requires_grad), None)
        anchor = first.flatten()[:0].sum() if first is not None and torch.is_grad_enabled() else None
        return attrs.evolve(call, towers=towers, media=Pictures(anchor))

    def alone(self, call: ForwardPass, tokens: Tokens, ids: Tensor) -> tuple[ForwardPass, Tensor]:
        """The call and the ids with which the model's own forward runs one sequence that has pictures."""
        # A sampled completion may hold a placeholder, for which that forward would want features. So only the
        # embedding sees it, and it is an ordinary token, as in a forest and in transformers' `generate`.
        (strays,) = np.nonzero(tokens.keys == self.placeholder)
        embedded_ids = None
        if len(strays):
            places = torch.from_numpy(strays).to(ids.device)
            ids = ids.index_fill(0, places, self.text)
            if self.placeholder < self.runner.template.config.get_text_config().vocab_size:
                embedded_ids = torch.full_like(ids, -1).index_fill(0, places, self.placeholder)[None]
        inputs = _on_device(self.processor.inputs(tokens), ids.device) | _attention_mask(ids)
        media = attrs.evolve(call.media or Pictures(), towers=self._weights(call), inputs=inputs)
        return attrs.evolve(call, media=attrs.evolve(media, embedded_ids=embedded_ids)), ids

    def in_forest(self, call: ForwardPass, batch: Forest) -> ForwardPass:
        """`call`, showing the pictures of `batch`. Each distinct one goes through the towers once."""
        lengths = [span.length for span in batch.spans]
        sequences = [tokens for example in batch.examples for tokens in example.sequences]
        by_digest: dict[bytes, Encoded] = {}
        by_last_node: dict[int, tuple[Tensor, Encoded]] = {}  # once, though several sequences may share it
        offsets = shifts = None
        paths = zip(sequences, batch.paths.split(lengths), batch.on_host.paths.split(lengths), strict=True)
        for index, (tokens, path, on_host) in enumerate(paths):
            moved = None  # the offsets of this sequence's positions
            for start, end, picture in (media for media in tokens.media if media.end <= len(path)):
                encoded = by_digest[picture.digest] = by_digest.get(picture.digest) or self.see(call, picture)
                self.processor.check(encoded.ids, tokens.ids[start:end].tolist())
                by_last_node.setdefault(int(on_host[end - 1]), (path[:end], encoded))
                if encoded.offsets is not None:
                    moved = path.new_zeros(len(encoded.offsets), len(path) + 1) if moved is None else moved
                    moved[:, start:end] += encoded.offsets[:, :-1]
                    moved[:, end:] += encoded.offsets[:, -1:]
            if moved is not None:
                offsets = moved.new_zeros(len(moved), len(batch.tokens)) if offsets is None else offsets
                shifts = moved.new_zeros(len(lengths)) if shifts is None else shifts
                offsets[:, path] = moved[:, :-1]
                shifts[index] = moved[-1, -1]
        if not by_last_node:
            return call

        ordered = [by_last_node[node] for node in sorted(by_last_node)]
        nodes = torch.cat([path[-len(encoded.ids) :][encoded.rows] for path, encoded in ordered])
        for_decoder: dict[str, Any] = {} if offsets is None else {"position_ids": (batch.depth + offsets)[:, None]}
        if deeper := [torch.cat(layer) for layer in zip(*(encoded.deeper for _, encoded in ordered), strict=True)]:
            mask = torch.zeros_like(batch.tokens, dtype=torch.bool).index_fill(0, nodes, True)
            for_decoder |= {_DEEPSTACK: deeper, "visual_pos_masks": mask[None]}
        media = attrs.evolve(
            call.media or Pictures(),
            nodes=nodes,
            features=torch.cat([encoded.features for _, encoded in ordered]),
            for_decoder=for_decoder,
            blocks=[Block(path, encoded.reach) for path, encoded in ordered if encoded.reach],
            shifts=shifts,
        )
        return attrs.evolve(call, media=media)

    def see(self, call: ForwardPass, picture: Picture) -> Encoded:
        """Put one picture through the towers, unless they are frozen and have seen it lately."""
        key = picture.digest, call.weights.dtype, torch.is_inference_mode_enabled()
        if encoded := self._recent.get(key):
            return encoded
        call.weights.root  # noqa: B018 - it is fetched once for the whole call, and must be so with its graph
        towers = self._weights(call)
        run = functools.partial(encode, self, call, towers, self.processor.process(picture))
        if not (self.trained or self.uses_model):
            with torch.no_grad(), taken(call.weights, next(iter(towers.values())).device):
                encoded = run()
            self._recent.add(key, encoded)
            return encoded
        if call.execution.recompute and torch.is_grad_enabled():
            return Encoded(*checkpoint(run, use_reentrant=False, preserve_rng_state=False))
        return run()

    def _weights(self, call: ForwardPass) -> dict[str, Tensor]:
        fp32 = call.weights.dtype == torch.float32
        return {n: w.float() if fp32 and w.dtype in HALF else w for n, w in self.frozen.items()} | {**call.towers}


class _AtDecoder(Exception):  # a signal, not an error
    pass


def encode(vision: Vision, call: ForwardPass, towers: Mapping[str, Tensor], picture: Processed) -> Encoded:
    """Run the model's own forward on one picture, and catch what it gives the language model."""
    device = next(iter(towers.values())).device
    ids = torch.tensor([*picture.ids, vision.text])  # a token of text follows, to show where positions go on
    inputs = {name: torch.cat([x, x.new_zeros(1)])[None] for name, x in picture.by_token.items()}
    media = Pictures(towers=towers, inputs=_on_device(inputs | picture.pixels | _attention_mask(ids), device))
    call = attrs.evolve(call, key=None, dropout=False, split=None, offload=None, media=media)
    caught: dict[str, Any] = {}

    def stop(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
        caught.update(kwargs)
        raise _AtDecoder

    decoder = vision.runner.modules.model.get_decoder()
    with decoder.register_forward_pre_hook(stop, with_kwargs=True), suppress(_AtDecoder):
        vision.runner.forward(call, {"input_ids": to_device(ids[None], device), "use_cache": False})

    rows = to_device((ids == vision.placeholder).nonzero()[:, 0], device)
    index = torch.arange(len(ids), device=device)
    positions = caught.get("position_ids")
    masks = caught.get("attention_mask")
    offsets = positions[:, 0] - index if positions is not None and positions.ndim == 3 else None
    reach: dict[str | None, Tensor] = {}
    for kind, mask in (masks if isinstance(masks, dict) else {None: masks}).items():
        if mask is not None and mask.ndim == 4:
            last = (index * (mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0)).amax(1)
            if (last > index).any():
                reach[kind] = last[: len(picture.ids)]
    deeper = list(caught.get(_DEEPSTACK) or ())
    return Encoded(picture.ids, rows, caught["inputs_embeds"][0, rows], deeper, offsets, reach)


def _attention_mask(ids: Tensor) -> dict[str, Tensor]:
    """The processor's attention mask. Without it, Qwen's Omni models give a picture the positions of text."""
    return {"attention_mask": torch.ones_like(ids)[None]}


def _on_device(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    moved: dict[str, Any] = pytree.tree_map_only(Tensor, lambda x: to_device(x, device), inputs)
    return moved


def taken(weights: LayerWeights, device: torch.device) -> AbstractContextManager[Any]:
    """Faster arithmetic for frozen towers in fp32 on a CPU. It replaces torch's functions, so it fits any family."""
    return _Shortcuts(weights) if (device.type, weights.dtype) == ("cpu", torch.float32) else nullcontext()


class _Shortcuts(TorchFunctionMode):
    def __init__(self, weights: LayerWeights) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) == 3 and args[1].ndim == 2:
            x, weight, bias = args
            return choose(LINEAR, Shapes.of(x, False))(x, self._weights.matrix(weight), bias, None)
        if func is functional.gelu and len(args) == 1 and kwargs == {"approximate": "tanh"}:
            return choose(GELU, Shapes.of(args[0]))(args[0])
        result = func(*args, **kwargs)
        # Patches come from a convolution with their channels first. Every residual sum would inherit that layout, which
        # makes the sums and the norms several times slower.
        return result.contiguous() if func is Tensor.add else result
