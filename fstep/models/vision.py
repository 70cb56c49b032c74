"""A model's towers, and the two ways to show it pictures: in a forest, or through its own forward."""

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

from fstep.core.state import Params
from fstep.data.batch import Forest, to_device
from fstep.data.example import Tokens
from fstep.data.pictures import Picture
from fstep.data.processor import Processed, Processor
from fstep.kernels.choice import HALF, Shapes, choose
from fstep.kernels.elementwise import GELU
from fstep.kernels.linear import LINEAR
from fstep.models.forward_pass import Block, ForwardPass, Shown
from fstep.models.runner import Runner
from fstep.models.weights import LayerWeights

# Faster arithmetic for a frozen tower, in fp32 on a CPU. It stands in for torch's functions, so it fits any family.


def taken(weights: LayerWeights, device: torch.device) -> AbstractContextManager[Any]:
    """For a pass without gradients."""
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


# A picture's pass through the towers.
#
# The model's own forward runs on the picture's tokens alone, and is stopped as it enters the language model. What it
# hands over there is all that the picture means to it: embeddings, positions and masks. No family needs code here.


DEEPSTACK = "deepstack_visual_embeds"
_KEPT_PICTURES, _KEPT_BYTES = 256, 2**28


class _AtDecoder(Exception):  # a signal, not an error
    pass


class Seen(NamedTuple):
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


def see(
    runner: Runner, call: ForwardPass, towers: Mapping[str, Tensor], picture: Processed, placeholder: int, text: int
) -> Seen:
    """`text` is any token of plain text. One follows the picture, to show where positions go on."""
    device, count = next(iter(towers.values())).device, len(picture.ids)
    ids, found = torch.tensor([*picture.ids, text]), dict[str, Any]()
    inputs = {name: torch.cat([x, x.new_zeros(1)])[None] for name, x in picture.by_token.items()} | picture.pixels
    inputs |= unpadded(ids)

    def stop(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
        found.update(kwargs)
        raise _AtDecoder

    media = Shown(towers=towers, inputs=on_device(inputs, device))
    call = attrs.evolve(call, key=None, dropout=False, split=None, offload=None, media=media)
    with runner.modules.model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True), suppress(_AtDecoder):
        runner.forward(call, {"input_ids": to_device(ids[None], device), "use_cache": False})
    rows, index = to_device((ids == placeholder).nonzero()[:, 0], device), torch.arange(count + 1, device=device)
    positions, masks = found.get("position_ids"), found.get("attention_mask")
    offsets = positions[:, 0] - index if positions is not None and positions.ndim == 3 else None
    reach: dict[str | None, Tensor] = {}
    for kind, mask in (masks if isinstance(masks, dict) else {None: masks}).items():
        if mask is not None and mask.ndim == 4:
            last = (index * (mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0)).amax(1)
            reach |= {kind: last[:count]} if (last > index).any() else {}
    return Seen(picture.ids, rows, found["inputs_embeds"][0, rows], list(found.get(DEEPSTACK) or ()), offsets, reach)


def unpadded(ids: Tensor) -> dict[str, Tensor]:
    """The processor's attention mask. Without it, Qwen's Omni models give a picture the positions of text."""
    return {"attention_mask": torch.ones_like(ids)[None]}


def on_device(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    moved: dict[str, Any] = pytree.tree_map_only(Tensor, lambda x: to_device(x, device), inputs)
    return moved


class Recent:
    """The last pictures that went through frozen towers. A reference, a sampler and the policy then share one pass."""

    def __init__(self) -> None:
        self._seen: OrderedDict[object, Seen] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, ()

    def get(self, key: object) -> Seen | None:
        with self._lock:
            if key in self._seen:
                self._seen.move_to_end(key)
            return self._seen.get(key)

    def add(self, key: object, seen: Seen) -> None:
        with self._lock:
            self._seen[key] = seen
            while len(self._seen) > _KEPT_PICTURES or sum(each.bytes for each in self._seen.values()) > _KEPT_BYTES:
                self._seen.popitem(last=False)


@attrs.frozen(eq=False)
class Vision:
    """Every rank holds the towers whole, so that a rank with no picture has no collective to miss."""

    processor: Processor
    runner: Runner
    """The plain one, in which the towers' places are empty until a pass fills them."""
    frozen: Mapping[str, Tensor]
    trained: tuple[str, ...]
    """The places of the others, which are their names in params."""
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
    _recent: Recent = attrs.field(factory=Recent, init=False)

    def given(self, call: ForwardPass, params: Params) -> ForwardPass:
        """`call` with the towers' trained weights."""
        if not (towers := {name: params[name] for name in self.trained}):
            return call
        first = next((weight for weight in towers.values() if weight.requires_grad), None)
        anchor = first.flatten()[:0].sum() if first is not None and torch.is_grad_enabled() else None
        return attrs.evolve(call, towers=towers, media=Shown(anchor))

    def alone(self, call: ForwardPass, tokens: Tokens, ids: Tensor) -> tuple[ForwardPass, Tensor]:
        """The call and the ids with which the model's own forward runs one sequence."""
        if not tokens.media:
            return call, ids
        # A sampled completion may hold a placeholder, for which that forward would want features.
        (strays,) = np.nonzero(tokens.keys == self.placeholder)
        ids = ids.index_fill(0, torch.from_numpy(strays).to(ids.device), self.text) if len(strays) else ids
        inputs = on_device(self.processor.inputs(tokens), ids.device) | unpadded(ids)
        return attrs.evolve(
            call, media=attrs.evolve(call.media or Shown(), towers=self._weights(call), inputs=inputs)
        ), ids

    def in_forest(self, call: ForwardPass, batch: Forest) -> ForwardPass:
        """`call`, showing the pictures of `batch`. Each distinct one goes through the towers once."""
        lengths, sequences = [span.length for span in batch.spans], [t for e in batch.examples for t in e.sequences]
        seen: dict[bytes, Seen] = {}
        places: dict[int, tuple[Tensor, Seen]] = {}  # by a picture's last node, since sequences may share it
        offsets, shifts = None, None
        paths = zip(sequences, batch.paths.split(lengths), batch.on_host.paths.split(lengths), strict=True)
        for number, (tokens, path, on_host) in enumerate(paths):
            own = None
            for start, end, picture in (media for media in tokens.media if media.end <= len(path)):
                found = seen[picture.digest] = seen.get(picture.digest) or self.see(call, picture)
                self.processor.check(found.ids, tokens.ids[start:end].tolist())
                places.setdefault(int(on_host[end - 1]), (path[:end], found))
                if found.offsets is not None:
                    own = path.new_zeros(len(found.offsets), len(path) + 1) if own is None else own
                    own[:, start:end] += found.offsets[:, :-1]
                    own[:, end:] += found.offsets[:, -1:]
            if own is not None:
                offsets = own.new_zeros(len(own), len(batch.tokens)) if offsets is None else offsets
                shifts = own.new_zeros(len(lengths)) if shifts is None else shifts
                offsets[:, path], shifts[number] = own[:, :-1], own[-1, -1]
        if not places:
            return call
        ordered = [places[node] for node in sorted(places)]
        nodes = torch.cat([path[-len(found.ids) :][found.rows] for path, found in ordered])
        for_decoder: dict[str, Any] = {} if offsets is None else {"position_ids": (batch.depth + offsets)[:, None]}
        if deeper := [torch.cat(layer) for layer in zip(*(found.deeper for _, found in ordered), strict=True)]:
            mask = torch.zeros_like(batch.tokens, dtype=torch.bool).index_fill(0, nodes, True)
            for_decoder |= {DEEPSTACK: deeper, "visual_pos_masks": mask[None]}
        media = attrs.evolve(
            call.media or Shown(),
            nodes=nodes,
            features=torch.cat([found.features for _, found in ordered]),
            for_decoder=for_decoder,
            blocks=[Block(path, found.reach) for path, found in ordered if found.reach],
            shifts=shifts,
        )
        return attrs.evolve(call, media=media)

    def see(self, call: ForwardPass, picture: Picture) -> Seen:
        key = picture.digest, call.weights.dtype, torch.is_inference_mode_enabled()
        if found := self._recent.get(key):
            return found
        call.weights.root  # noqa: B018 - it is fetched once for the whole call, and must be so with its graph
        arguments = self._weights(call), self.processor.process(picture), self.placeholder, self.text
        run = functools.partial(see, self.runner, call, *arguments)
        if not (self.trained or self.uses_model):
            with torch.no_grad(), taken(call.weights, next(iter(arguments[0].values())).device):
                self._recent.add(key, found := run())
            return found
        if call.execution.recompute and torch.is_grad_enabled():
            return Seen(*checkpoint(run, use_reentrant=False, preserve_rng_state=False))
        return run()

    def _weights(self, call: ForwardPass) -> dict[str, Tensor]:
        wide = call.weights.dtype == torch.float32
        return {p: w.float() if wide and w.dtype in HALF else w for p, w in self.frozen.items()} | {**call.towers}
