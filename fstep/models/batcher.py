"""Cutting a window into microbatches. A rank reads, packs and builds only its own share."""

import bisect
import functools
import itertools
from collections import UserList
from collections.abc import Callable, Iterable, Sequence

import attrs
import numpy as np
import torch
from numpy.typing import NDArray

from fstep.core.ranks import Ranks
from fstep.data.batch import Forest, Sharing, balance, contents, costs, forest, pack
from fstep.data.example import Example
from fstep.data.windows import LazyExamples, Window
from fstep.models.capabilities import Capabilities


@attrs.frozen(eq=False)
class Batcher:
    """Packs examples into forests for one model."""

    capabilities: Capabilities
    needs_tails: bool
    """Whether the tokens after the last target must run, as for a score or the experts' balance."""
    width: int
    """The model's hidden size, which sets what attention costs beside the matmuls."""
    ranks: Ranks
    device: torch.device
    check: Callable[[Example], None]
    """Refuses an example that the model cannot read."""

    def __call__(self, examples: Iterable[Example], budget: int) -> "Shares":
        examples = examples.settled() if isinstance(examples, LazyExamples) else examples
        return Shares(self, examples if isinstance(examples, Window) else list(examples), budget)

    def forest(self, examples: Sequence[Example], filler: bool = False, budget: int | None = None) -> Forest:
        """One microbatch, on the host."""
        for example in examples:
            self.check(example)
        sharing = self._sharing if self.capabilities.packs(examples) else "none"
        return forest(examples, sharing=sharing, trim=self.trims(examples), filler=filler, budget=budget)

    def groups(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        """The examples of each microbatch. Those that take the plain path come last, in their own."""
        capabilities = self.capabilities
        packed, plain = ([e for e in examples if capabilities.packs([e]) == packs] for packs in (True, False))
        tower = capabilities.vision.cost if capabilities.vision else 0.0
        shared = pack(packed, budget * self.ranks.context_size, self._sharing, capabilities.pads, tower)
        return shared + pack(plain, budget, "none", tower=tower)

    def even_groups(self, examples: Sequence[Example], budget: int) -> list[list[Example]]:
        """As `groups`, but of like sizes and, where they can be, a power of two. So they suit most numbers of ranks."""
        cut = functools.cache(lambda tokens: self.groups(examples, tokens))
        count = 1 << max(len(cut(budget)) - 1, 0).bit_length()
        if count == 1:
            return cut(budget)
        budgets = [budget * n // 32 for n in range(12, 33)]
        return cut(budgets[bisect.bisect_left(budgets, True, hi=len(budgets) - 1, key=lambda n: len(cut(n)) <= count)])

    def trims(self, examples: Iterable[Example]) -> bool:
        """Whether tokens after the last target can be dropped. The plain path's outputs may depend on the length."""
        return not self.needs_tails and self.capabilities.packs(examples)

    @property
    def _sharing(self) -> Sharing:
        if self.capabilities.dropout:  # a node that two examples shared would need two masks
            return "example"
        # On a GPU, a few shared tokens save less than the copies and the extra launches that they cause.
        return "long" if self.device.type == "cuda" else "all"


class Shares:
    """A window, balanced over the ranks and cut to a budget. Nothing is done until it is asked for."""

    def __init__(self, batcher: Batcher, examples: Sequence[Example], budget: int) -> None:
        self.ranks = batcher.ranks
        self.budget = budget
        self._batcher = batcher
        self._examples = examples
        self._built: dict[int, list[Forest]] = {}

    def build(self, rank: int) -> list[Forest]:
        """One data-parallel rank's forests, on the host. No other rank and no device is needed, so any thread may."""
        if rank not in self._built:
            self._built[rank] = [self._batcher.forest(group, budget=self.budget) for group in self._groups(rank)]
        return self._built[rank]

    @property
    def idle(self) -> int:
        """In an exact run, the ranks that get no microbatch."""
        return max(0, self.ranks.data_size - len(self._exact_groups)) if self.ranks.exact else 0

    def busy_budget(self) -> int | None:
        """About the largest budget at which an exact run has no idle rank. None if there are too few examples."""
        examples = list(self._examples)
        budget = self.budget
        while budget and len(self._batcher.even_groups(examples, budget)) < self.ranks.data_size:
            budget = budget * 7 // 8
        return budget or None

    def local(self) -> list[Forest]:
        """This rank's forests, as many as every other rank's. Every rank must ask."""
        return self.padded(self.ranks.data_rank, self.most_forests())

    def all(self) -> list[Forest]:
        """Every rank's first forest, then every rank's second, and so on."""
        ranks = range(self.ranks.data_size)
        count = max(len(self.build(rank)) for rank in ranks)
        return list(itertools.chain(*zip(*(self.padded(rank, count) for rank in ranks), strict=True)))

    def most_forests(self) -> int:
        """The most forests that a rank has. Every rank must ask."""
        return self.ranks.all_reduce_max(len(self.build(self.ranks.data_rank)))

    def padded(self, rank: int, count: int) -> list[Forest]:
        """A rank's forests, with fillers up to `count`. This rank's own are on its device."""
        forests = self.build(rank) + [self._filler for _ in range(count - len(self.build(rank)))]
        return [batch.to(self._batcher.device) for batch in forests] if rank == self.ranks.data_rank else forests

    def to_fingerprint(self) -> object:
        """What the ranks must agree on. A `Window` stands for itself, since a rank reads only its own share."""
        return self._examples if isinstance(self._examples, Window) else contents(self._examples)

    def _groups(self, rank: int) -> list[list[Example]]:
        if self.ranks.exact:
            return self._exact_groups[rank :: self.ranks.data_size]
        indices = self._balanced[rank].tolist() if self.ranks.data_size > 1 else range(len(self._examples))
        return self._batcher.groups([self._examples[index] for index in indices], self.budget)

    @functools.cached_property
    def _exact_groups(self) -> list[list[Example]]:
        """A cut that ignores the ranks. Each of them reads the whole window for it."""
        return self._batcher.even_groups(list(self._examples), self.budget)

    @functools.cached_property
    def _costs(self) -> NDArray[np.float64]:
        return costs(self._examples, self._batcher.width)

    @functools.cached_property
    def _balanced(self) -> list[NDArray[np.intp]]:
        return balance(self._costs, self.ranks.data_size)

    @functools.cached_property
    def _filler(self) -> Forest:
        """The cheapest example with a target, so that a loss function does with it all that it does on other ranks."""
        order = np.argsort(self._costs, kind="stable").tolist()
        trained = (i for i in order if any(len(tokens.targets) for tokens in self._examples[i].sequences))
        return self._batcher.forest([self._examples[next(trained, order[0])]], filler=True, budget=self.budget)


class Microbatches(UserList[Forest]):
    """A list of every rank's forests. A step builds only this rank's; any use of it as a list builds them all."""

    def __init__(self, forests: Shares | Iterable[Forest] = ()) -> None:
        self._shares = forests if isinstance(forests, Shares) else None
        if not isinstance(forests, Shares):  # UserList makes its slices and sums this way
            super().__init__(forests)

    @functools.cached_property
    def data(self) -> list[Forest]:  # type: ignore[override]
        assert self._shares is not None
        return self._shares.all()

    def to_fingerprint(self) -> object:
        """See `fstep.core.fingerprint`."""
        return self._shares or self.data

    def __copy__(self) -> "Microbatches":
        return self.copy()

    def local_share(self, ranks: Ranks) -> list[Forest] | None:
        """This rank's forests. See `fstep.core.ranks.Distributed`."""
        shares = self._shares
        if shares is None or (ranks.data_rank, ranks.data_size) != (shares.ranks.data_rank, shares.ranks.data_size):
            return None
        count = shares.most_forests()  # even if the list is built here, since it may not be on the other ranks
        if "data" in vars(self):  # the user may have edited the list
            return None
        return shares.padded(ranks.data_rank, count)
