"""All that one call of a model depends on, beside its tokens. It reaches the layers in one context variable."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from fstep.core.rng import Key
from fstep.data.batch import Forest
from fstep.data.split import Split
from fstep.kernels.attention import Kernel, Planned
from fstep.kernels.elementwise import Mask
from fstep.models.execution import Execution
from fstep.models.guards import OverflowWatch
from fstep.models.layout import Layout
from fstep.models.offload import Offload
from fstep.models.weights import LayerWeights

_CURRENT: ContextVar["ForwardPass"] = ContextVar("forward_pass")


@attrs.frozen(eq=False)
class ForwardPass:
    """One call of a model. Recomputation closes over it, so a layer sees the same one in backward, on any thread."""

    weights: LayerWeights
    key: Key | None = None
    execution: Execution = attrs.field(factory=Execution)
    dropout: bool = True
    """Whether the model may call dropout. Watching for it slows every operation a little."""
    routers: bool = False
    """Whether to collect the router logits of a mixture of experts."""
    routing: Callable[[tuple[str, int], Tensor, int], Tensor] | None = None
    """What sees the routers' picks, and gives those to use: see `fstep.models.routing`."""
    towers: Mapping[str, Tensor] = attrs.field(factory=dict)
    """The towers' weights that train."""
    media: "Pictures | None" = None
    split: Split | None = None
    """Which of the forest's nodes this rank runs, and in which chunks. None if it runs them all at once."""
    layout: Layout | None = None
    """How the mixers reach earlier tokens. Sampling brings its own, and otherwise the runner sets it."""
    offload: Offload | None = None
    watch: OverflowWatch | None = None

    # The runner sets these, as it enters the model and then each layer.
    forest: Forest | None = None
    """None on the plain path."""
    planned: Planned | None = None
    """The forest's `layout.planner`."""
    ids: Tensor | None = None
    """Each token's identity for dropout. On the padded path they are [sequences, longest]."""
    site: str = ""
    """The running layer's prefix."""
    chain: list[Any] = attrs.field(factory=list)
    """The input of the site's last linear map, for the next one: see `fstep.models.fused`."""
    draws: Iterator[int] = attrs.field(factory=itertools.count)

    # Tensor parallelism sets these: which of several equal parts the running code holds, so that dropout draws the
    # masks of the whole.
    head_part: int = 0
    feature_part: int = 0

    # The layers fill these, for the probe.
    windows: dict[int | None, int | None] = attrs.field(factory=dict)
    """The sliding window that each layer asked for."""
    mixers: set[str] = attrs.field(factory=set)
    """The kinds of mixer that ran on the forest."""
    cached: dict[tuple[str, str], int] = attrs.field(factory=dict)
    """The elements that sampling would cache at each site, for each "token" or each "sequence"."""
    dropped: set[str] = attrs.field(factory=set)
    """The sites that applied dropout."""

    @staticmethod
    def current() -> "ForwardPass":
        return _CURRENT.get()

    @contextmanager
    def entered(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def layout_for(self, mixer: str) -> Layout:
        """Note that this kind of mixer runs, and return its layout. Of several chunks, only a layer has one."""
        if self.layout is None:
            raise ValueError("it mixes tokens outside its layers")
        self.mixers.add(mixer)
        return self.layout

    def next_key(self) -> Key | None:
        """The key of the site's next dropout mask, or None if dropout is off."""
        self.dropped.add(self.site)
        return self.key and self.key.fold(self.site, next(self.draws))

    def row_ids(self, x: Tensor) -> Tensor | None:
        """The identities of the rows of `x`, if it has one for each token."""
        assert self.ids is not None
        # On the padded path, a module that runs once for each node has the forest's rows.
        for ids in (self.ids, self.forest.ids if self.forest else self.ids):
            if x.shape[:-1] in (torch.atleast_2d(ids).shape, (ids.numel(),)):
                return ids
        return None

    def row_mask(self, x: Tensor, p: float, key: Key, ids: Tensor) -> Mask:
        """The dropout mask of `x`, whose rows have these `ids`."""
        return Mask(p, key, ids, self.feature_part * x.shape[-1])


class Block(NamedTuple):
    """A picture in a forest, within which attention goes both ways."""

    path: Tensor
    """The nodes of a sequence, up to the picture's end."""
    reach: Mapping[str | None, Tensor]
    """By the kind of layer: for each of the picture's tokens, the last of them that it sees."""


@attrs.frozen(eq=False)
class Pictures:
    """What one pass of a model is given of its pictures."""

    anchor: Tensor | None = None
    """A zero that depends on a trained tower. With it backward reaches every layer, as on the ranks with a picture."""

    # For the model's own forward, which runs its towers.
    towers: Mapping[str, Tensor] = attrs.field(factory=dict)
    inputs: Mapping[str, Any] = attrs.field(factory=dict)
    embedded_ids: Tensor | None = None
    """The placeholder's id where the forward was given text in its place, and elsewhere -1."""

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
        """In this block `model`, this thread's copy of the meta model, is shown the pictures."""
        with ExitStack() as stack:
            if self.anchor is not None:
                embedding = model.get_input_embeddings()
                stack.enter_context(embedding.register_forward_hook(lambda _, __, output: output + self.anchor))
            if self.embedded_ids is not None:
                stack.enter_context(model.get_input_embeddings().register_forward_pre_hook(self._unhide))
            if self.nodes is not None:
                stack.enter_context(model.get_decoder().register_forward_pre_hook(self._insert, with_kwargs=True))
            # A wrapper may keep a prompt's positions for its next call, which here is another sequence.
            for part in (model, *model.children()):
                if "rope_deltas" in vars(part):
                    stack.callback(setattr, part, "rope_deltas", None)
            yield

    def _unhide(self, _: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        assert self.embedded_ids is not None
        if args[0].shape != self.embedded_ids.shape:  # some families also look up single tokens
            return args
        return torch.where(self.embedded_ids < 0, args[0], self.embedded_ids), *args[1:]

    def _insert(self, _: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        assert self.features is not None
        text = kwargs["inputs_embeds"]
        embeddings = text.index_copy(1, self.nodes, self.features[None].to(text.dtype))
        return args, {**kwargs, **self.for_decoder, "inputs_embeds": embeddings}

    def both_ways(
        self, module: Any, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, ids: Tensor, causal: Tensor
    ) -> Tensor:
        """`causal`, the output of the attention layer `module`, with its rows inside pictures computed again."""
        kinds = getattr(module.config, "layer_types", None)
        nodes, rows = [], []
        for path, reaches in self.blocks:
            reach = reaches.get(None, reaches.get(kinds and kinds[module.layer_idx]))
            if reach is not None:
                inside = path[-len(reach) :]
                nodes.append(inside)
                rows.append(kernel.reaching(q[inside], k[path], v[path], reach + len(path) - len(inside), ids[inside]))
        return causal.index_copy(0, torch.cat(nodes), torch.cat(rows).to(causal.dtype)) if nodes else causal
