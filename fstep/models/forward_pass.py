"""All that one call of a model depends on, beside its tokens. It reaches the layers in one context variable."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import attrs
import torch
from torch import Tensor

from fstep.core.rng import Key
from fstep.data.batch import Forest
from fstep.data.split import Split
from fstep.kernels.reference import Kernel
from fstep.models.cache import Cache
from fstep.models.execution import Execution
from fstep.models.guards import Watch
from fstep.models.layout import Carry
from fstep.models.offload import Offload
from fstep.models.weights import LayerWeights

# What one pass of a model is given of its pictures, beside its tokens.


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


T = TypeVar("T")
_CURRENT: ContextVar["ForwardPass"] = ContextVar("forward_pass")


@attrs.frozen(eq=False)
class ForwardPass:
    """Recomputation closes over it, so a layer sees the same one in backward, on whichever thread that runs."""

    weights: LayerWeights
    """The weights, with their placement."""
    key: Key | None = None
    execution: Execution = attrs.field(factory=Execution)
    dropout: bool = True
    """Whether the model may call dropout. Watching for it slows every operation a little."""
    routers: bool = False
    """Whether to collect the router logits of a mixture of experts."""
    cache: Cache | None = None
    towers: Mapping[str, Tensor] = attrs.field(factory=dict)
    """Those of their weights that train."""
    media: Shown | None = None
    """Its pictures."""
    split: Split | None = None
    """Which of the forest's nodes this rank runs, and in which chunks. None if it runs them all at once."""
    offload: Offload | None = None
    watch: Watch | None = None
    """It looks for an overflow of fp16."""

    # The runner sets these, as it enters the model and then each layer.
    forest: Forest | None = None
    """None on the plain path."""
    ids: Tensor | None = None
    """Each token's identity for dropout. On the padded path they are [sequences, longest]."""
    site: str = ""
    carry: Carry | None = None
    """The running chunk, where there are several."""
    chain: list[Any] = attrs.field(factory=list)
    """The input of the site's last linear map, for the next one: see `fstep.models.fused`."""
    draws: Iterator[int] = attrs.field(factory=itertools.count)
    # Tensor parallelism sets these: which of several equal parts the running code holds, so that dropout draws the
    # masks of the whole.
    head_part: int = 0
    feature_part: int = 0

    # The layers fill these.
    plans: dict[Any, Any] = attrs.field(factory=dict)
    """What one layer has worked out about a forest, for the others."""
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

    def at(self, site: str) -> "ForwardPass":
        """Dropout's draws are numbered within their site, so a recomputed layer draws the same masks."""
        return attrs.evolve(self, site=site, draws=itertools.count(), chain=[])

    def planned(self, plan: Callable[..., T], *settings: object) -> T:
        """`plan(forest, *settings)`, worked out once for all the layers."""
        key = plan, self.forest, settings
        if key not in self.plans:
            self.plans[key] = plan(self.forest, *settings)
        found: T = self.plans[key]
        return found

    def chunk(self) -> Carry:
        """Where a mixer runs, if the forest is split."""
        assert self.split is not None
        if self.carry is None and len(self.split.chunks) > 1:
            raise ValueError("it mixes tokens outside its layers")
        return self.carry or Carry(self.split.chunks[0], self.split.chunks[0].stop, self.planned)

    def next_key(self) -> Key | None:
        self.dropped.add(self.site)
        return self.key and self.key.fold(self.site, next(self.draws))
