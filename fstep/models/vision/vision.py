"""A model's towers, and the two ways to show it pictures: in a forest, or through its own forward."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fstep.core.state import Params
from fstep.data.batch.forest import Forest
from fstep.data.example import Tokens
from fstep.data.pictures.picture import Picture
from fstep.data.pictures.processor import Processor
from fstep.kernels.choice import HALF
from fstep.models.forward.forward_pass import ForwardPass
from fstep.models.forward.runner import Runner
from fstep.models.vision import shortcuts, tower
from fstep.models.vision.shown import Block, Shown
from fstep.models.vision.tower import Recent, Seen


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
        inputs = tower.on_device(self.processor.inputs(tokens), ids.device) | tower.unpadded(ids)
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
            for_decoder |= {tower.DEEPSTACK: deeper, "visual_pos_masks": mask[None]}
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
        run = functools.partial(tower.see, self.runner, call, *arguments)
        if not (self.trained or self.uses_model):
            with torch.no_grad(), shortcuts.taken(call.weights, next(iter(arguments[0].values())).device):
                self._recent.add(key, found := run())
            return found
        if call.execution.recompute and torch.is_grad_enabled():
            return Seen(*checkpoint(run, use_reentrant=False, preserve_rng_state=False))
        return run()

    def _weights(self, call: ForwardPass) -> dict[str, Tensor]:
        wide = call.weights.dtype == torch.float32
        return {p: w.float() if wide and w.dtype in HALF else w for p, w in self.frozen.items()} | {**call.towers}
