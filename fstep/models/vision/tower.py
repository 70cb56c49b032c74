"""A picture's pass through the towers.

The model's own forward runs on the picture's tokens alone, and is stopped as it enters the language model. What it
hands over there is all that the picture means to it: embeddings, positions and masks. No family needs code here.
"""

import threading
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fstep.data.batch.forest import to_device
from fstep.data.pictures.processor import Processed
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.forward.runner import Runner
from fstep.models.vision.shown import Shown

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
