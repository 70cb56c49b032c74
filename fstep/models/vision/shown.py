"""What one pass of a model is given of its pictures, beside its tokens."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.kernels.reference import Kernel


class Block(NamedTuple):
    """A picture in a forest, within which attention goes both ways."""

    path: Tensor
    """The nodes of a sequence, up to the picture's end."""
    reach: Mapping[str | None, Tensor]
    """By the kind of layer: for each of the picture's tokens, the last of them that it sees."""


@attrs.frozen(eq=False)
class Shown:
    anchor: Tensor | None = None
    """A zero that depends on a trained tower. With it backward reaches every layer, as on the ranks with a picture."""

    # For the model's own forward, which runs its towers.
    towers: Mapping[str, Tensor] = attrs.field(factory=dict)
    inputs: Mapping[str, Any] = attrs.field(factory=dict)

    # For a forest, whose pictures have been through them.
    nodes: Tensor | None = None
    features: Tensor | None = None
    """The embeddings of `nodes`."""
    for_decoder: Mapping[str, Any] = attrs.field(factory=dict)
    """The language model's other arguments, such as positions on several axes."""
    blocks: Sequence[Block] = ()
    shifts: Tensor | None = None
    """For each sequence, how far the position of a next token is from its index."""

    @contextmanager
    def entered(self, model: Any) -> Iterator[None]:
        """`model` is this thread's copy of the meta model."""
        # A wrapper may keep a prompt's positions for its next call, which here is another sequence.
        keepers = [part for part in (model, *model.children()) if "rope_deltas" in vars(part)]
        with ExitStack() as stack:
            if self.anchor is not None:
                stack.enter_context(model.get_input_embeddings().register_forward_hook(lambda *at: at[2] + self.anchor))
            if self.nodes is not None:
                stack.enter_context(model.get_decoder().register_forward_pre_hook(self._put, with_kwargs=True))
            for keeper in keepers:
                stack.callback(setattr, keeper, "rope_deltas", None)
            yield

    def _put(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        assert self.features is not None
        text = kwargs["inputs_embeds"]
        embeddings = text.index_copy(1, self.nodes, self.features[None].to(text.dtype))
        return args, {**kwargs, **self.for_decoder, "inputs_embeds": embeddings}

    def both_ways(
        self, module: Any, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, ids: Tensor, causal: Tensor
    ) -> Tensor:
        """`causal` is the output of the attention layer `module`. Its rows inside pictures are computed again."""
        kinds = getattr(module.config, "layer_types", None)
        nodes, rows = [], []
        for path, reaches in self.blocks:
            if (reach := reaches.get(None, reaches.get(kinds and kinds[module.layer_idx]))) is not None:
                nodes.append(own := path[-len(reach) :])
                rows.append(kernel.reaching(q[own], k[path], v[path], reach + len(path) - len(own), ids[own]))
        return causal.index_copy(0, torch.cat(nodes), torch.cat(rows).to(causal.dtype)) if nodes else causal
