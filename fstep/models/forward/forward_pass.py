"""All that one call of a model depends on, beside its tokens. It reaches the layers in one context variable."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import attrs
from torch import Tensor

from fstep.core.rng import Key
from fstep.data.batch.forest import Forest
from fstep.data.batch.split import Split
from fstep.models.execution import Execution
from fstep.models.forward.layer_weights import LayerWeights
from fstep.models.forward.offload import Offload
from fstep.models.forward.overflow import Watch
from fstep.models.mixers.cache import Cache
from fstep.models.mixers.carry import Carry
from fstep.models.vision.shown import Shown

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
    """The input of the site's last linear map, for the next one: see `fstep.models.forward.linear`."""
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
