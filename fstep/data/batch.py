"""Microbatches. Each is a forest of token prefixes: no padding, and a prefix that sequences share appears once.

A window's examples are balanced over the ranks by `balance`, cut to a budget by `pack`, and merged by `forest`.
"""

import bisect
import heapq
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np
import torch
from attrs import field, frozen
from numpy.typing import NDArray
from torch import Tensor

from fstep.core import rng
from fstep.core.ranks import to_device
from fstep.data.example import Example, Tokens
from fstep.data.windows import sequence_lengths

Sharing = Literal["all", "long", "example", "none"]
"""Which sequences may share a prefix. "long" is all, but that two examples share none that is shorter than `LONG`."""
LONG = 16
_WORTH_A_ROUND = 16
_Ints = NDArray[np.int64]


class Span(NamedTuple):
    """One sequence: its first `shared` nodes belong to earlier sequences, and the rest are new and contiguous."""

    length: int
    shared: int
    targets: int


@frozen(eq=False)
class Targets:
    """One record for each token that carries loss, in sequence order. A shared node can predict several tokens."""

    node: Tensor
    """The node whose output predicts it."""
    token: Tensor
    sequence: Tensor
    weight: Tensor

    def __len__(self) -> int:
        return len(self.node)


@frozen(eq=False)
class Forest:
    """A microbatch. Each distinct prefix of its sequences is one node, so what they share is computed once.

    Attributes:
        examples: Their sequences, in order, are the forest's.
        targets: For each token with loss: the `node` that predicts it, the `token`, its `sequence` and its `weight`.
        tokens: Each node's token.
        depth: Each node's position in its sequences.
        multiplicity: How many sequences pass through each node. Statistics over tokens must weigh by it.

    Example:
        >>> model, _ = fstep.testing.tiny_model()
        >>> chosen, rejected = fstep.data.Tokens([4, 5, 6], [0, 0, 1]), fstep.data.Tokens([4, 5, 7], [0, 0, 1])
        >>> batch = model.batch([fstep.data.Example((chosen, rejected))])
        >>> batch.tokens.tolist(), batch.multiplicity.tolist(), batch.targets.node.tolist()
        ([4, 5, 6, 7], [2, 2, 1, 1], [1, 1])
    """

    examples: tuple[Example, ...]
    targets: Targets
    tokens: Tensor
    depth: Tensor
    multiplicity: Tensor
    ids: Tensor
    """Each node's identity for dropout: a hash of its example, branch and depth."""
    paths: Tensor
    """The nodes of each sequence, one sequence after another."""
    spans: tuple[Span, ...]
    filler: bool = False
    """It only keeps a rank in step with the others, and the reducer counts nothing of it."""
    budget: int | None = None
    """What it was cut to. If it has more nodes than that, the model runs it in chunks."""
    routes: Tensor | None = field(default=None, repr=False)
    """Each node's row of its sequences' `routes`, if any has them. It is -1 where none is known."""
    trimmed: list["Forest"] = field(factory=list, init=False, repr=False)
    """At most one: this forest without the tails, which no prediction depends on. An altered copy has none."""
    original: list["Forest"] = field(factory=list, init=False, repr=False)
    """Likewise, the forest on the host that this is a copy of."""

    @property
    def on_host(self) -> "Forest":
        """This forest on the host, for planning, which should not wait for the device."""
        if self.tokens.is_cpu:
            return self
        return self.original[0] if self.original else self._moved("cpu")

    @property
    def computed(self) -> "Forest":
        """What the model that made it runs."""
        return self.trimmed[0] if self.trimmed else self

    def to_fingerprint(self) -> object:
        """See `fstep.core.fingerprint`."""
        return contents(self.examples)

    def to(self, device: torch.device | str) -> "Forest":
        """This forest, which is on the host, with its tensors on `device`."""
        if torch.device(device).type == "cpu":
            return self
        batch = self._moved(device)
        batch.trimmed.extend(trimmed.to(device) for trimmed in self.trimmed)
        batch.original.append(self)
        return batch

    def _moved(self, device: torch.device | str) -> "Forest":
        def moved(record: "Forest | Targets") -> dict[str, Any]:
            fields = attrs.asdict(record, recurse=False).items()
            return {name: to_device(value, device) for name, value in fields if isinstance(value, Tensor)}

        return attrs.evolve(self, targets=Targets(**moved(self.targets)), **moved(self))

    def lasts(self) -> Tensor:
        """Each sequence's last node."""
        ends = torch.tensor([span.length for span in self.spans], dtype=torch.long).cumsum(0)
        return self.paths[to_device(ends - 1, self.paths.device)]

    def parents(self) -> _Ints:
        """The node before each node, or -1. They are on the host."""
        paths = self.on_host.paths.numpy()
        parents = np.empty(len(self.tokens), np.int64)
        parents[paths] = np.roll(paths, 1)
        return np.where(self.on_host.depth.numpy() > 0, parents, -1)

    def per_sequence(self, values: Tensor) -> Tensor:
        """The weighted sum, for each sequence, of `values`, which has one for each target."""
        parts = (values * self.targets.weight).split([span.targets for span in self.spans])
        return torch.stack([part.sum() for part in parts]) if self.spans else values


def forest(
    examples: Iterable[Example],
    *,
    sharing: Sharing = "all",
    trim: bool = False,
    filler: bool = False,
    budget: int | None = None,
) -> Forest:
    """One microbatch of all these examples, on the host. With `trim` it also has a form without the tails.

    The arrays here have an entry for each token of each sequence, so the time is in proportion to the tokens.
    """
    examples = tuple(examples)
    sequences = [tokens for example in examples for tokens in example.sequences]
    lengths = np.array([len(tokens) for tokens in sequences], np.int64)
    token = np.concatenate([np.zeros(0, np.int64), *(tokens.ids for tokens in sequences)])
    weight = np.concatenate([np.zeros(0, np.float32), *(tokens.weights for tokens in sequences)])
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    depth = np.arange(len(token)) - (np.cumsum(lengths) - lengths)[sequence]
    (targets,) = np.nonzero((weight != 0) & (depth > 0))

    # For dropout, a common prefix is its first branch's, even where it is repeated.
    prefix, new = _prefixes(examples, "example" if sharing == "none" else sharing, lengths, sequence, depth)
    owners = [(example.id, branch) for example in examples for branch in range(len(example.sequences))]
    with torch._C._DisableFuncTorch():  # inside a transform, the tensors would have no memory for numpy to read
        owner, branch = torch.from_numpy(np.array(owners, np.int64).reshape(-1, 2)[sequence[new]]).T
        identity = rng.combine(rng.combine(owner, branch), torch.from_numpy(depth[new])).numpy()[prefix]
    label = np.arange(len(token)) if sharing == "none" else prefix
    routes = _routes(sequences)

    def forest_of(kept: _Ints) -> Forest:
        """The forest of these entries, with its nodes numbered as they first appear."""
        first = np.full(len(token), len(token))
        np.minimum.at(first, label[kept], kept)
        nodes = kept[first[label[kept]] == kept]
        number = np.empty_like(label)
        number[label[nodes]] = np.arange(len(nodes))
        paths = number[label[kept]]
        length, added, trained = (np.bincount(sequence[at], minlength=len(lengths)) for at in (kept, nodes, targets))
        spans = tuple(map(Span, length.tolist(), (length - added).tolist(), trained.tolist()))
        per_target = number[label[targets - 1]], token[targets], sequence[targets], weight[targets]
        records = Targets(*map(torch.from_numpy, per_target))
        columns = token[nodes], depth[nodes], np.bincount(paths), identity[nodes], paths
        tokens, depths, multiplicity, ids, all_paths = map(torch.from_numpy, columns)
        by_node = None
        if routes is not None:
            is_known = routes[kept, 0] >= 0
            filled = np.full((len(nodes), routes.shape[1]), -1, routes.dtype)
            filled[paths[is_known]] = routes[kept[is_known]]
            by_node = torch.from_numpy(filled)
        return Forest(examples, records, tokens, depths, multiplicity, ids, all_paths, spans, filler, budget, by_node)

    whole = forest_of(np.arange(len(token)))
    if trim:  # a sequence ends just before its last target, and one without targets keeps a token
        ends = np.ones_like(lengths)
        np.maximum.at(ends, sequence[targets], depth[targets])
        whole.trimmed.append(forest_of(np.flatnonzero(depth < ends[sequence])))
    return whole


def _routes(sequences: Sequence[Tokens]) -> NDArray[np.int16] | None:
    """A row for each token of each sequence, if any has `routes`."""
    width = next((tokens.routes.shape[1] for tokens in sequences if tokens.routes is not None), 0)
    if not width:
        return None
    rows = [np.full((len(tokens), width), -1) if tokens.routes is None else tokens.routes for tokens in sequences]
    return np.concatenate(rows, dtype=np.int16)


def _prefixes(
    examples: Sequence[Example], sharing: Sharing, lengths: _Ints, sequence: _Ints, depth: _Ints
) -> tuple[_Ints, NDArray[np.bool_]]:
    """For each token, the number of the prefix that ends in it, and whether that prefix first appears there."""
    trie = Trie(sharing)
    matches = [match for example in examples for match in trie.add(example)]
    new = depth >= np.array([match.shared for match in matches], np.int64)[sequence]
    prefix = np.cumsum(new) - 1
    starts = (np.cumsum(lengths) - lengths).tolist()
    for start, (shared, earlier) in zip(starts, matches, strict=True):
        prefix[start : start + shared] = prefix[starts[earlier] : starts[earlier] + shared]
    return prefix, new


class Match(NamedTuple):
    """The longest prefix that a sequence has in common with an earlier one, and that one's number."""

    shared: int
    earlier: int


class Trie:
    """Finds shared prefixes. It keeps sequences sorted, so a new one shares the most with one of its two neighbours."""

    def __init__(self, sharing: Sharing) -> None:
        self._sharing = sharing
        self._sorted: list[tuple[bytes, int]] = []
        self._keys: list[_Ints] = []
        self._pictures: set[bytes] = set()
        self._longest = 0
        self.nodes = 0
        self.picture_tokens = 0
        """The tokens of its distinct pictures."""

    @property
    def padded(self) -> int:
        """The positions that its sequences take as rows of one length."""
        return len(self._keys) * self._longest

    def add(self, example: Example) -> list[Match]:
        """Add an example, and return a match for each of its sequences."""
        matches = []
        first = len(self._keys)  # the number of its first sequence
        for branch, sequence in enumerate(example.sequences):
            if self._sharing == "none" or (self._sharing == "example" and branch == 0):
                self._sorted.clear()
            keys = sequence.keys
            entry = keys.tobytes(), len(self._keys)
            at = bisect.bisect(self._sorted, entry)
            match = self._best_match(keys, [number for _, number in self._sorted[max(0, at - 1) : at + 1]])
            if self._sharing == "long" and match.shared < LONG:
                match = self._best_match(keys, range(first, len(self._keys)))
            matches.append(match)
            self.nodes += len(sequence) - match.shared
            self._longest = max(self._longest, len(sequence))
            self._sorted.insert(at, entry)
            self._keys.append(keys)
            for start, end, picture in sequence.media:
                self.picture_tokens += 0 if picture.digest in self._pictures else end - start
                self._pictures.add(picture.digest)
        return matches

    def _best_match(self, keys: _Ints, numbers: Iterable[int]) -> Match:
        return max((Match(_common(self._keys[number], keys), number) for number in numbers), default=Match(0, 0))


def _common(first: _Ints, second: _Ints) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    at = int(differs.argmax())
    return at if differs[at] else length


def pack(
    examples: Iterable[Example], budget: int, sharing: Sharing = "all", padded: bool = False, tower: float = 0.0
) -> list[list[Example]]:
    """Cut a window into groups of at most `budget` nodes. An example over the budget gets a group of its own.

    With `padded`, each sequence counts as much as its group's longest. Each token of a distinct picture counts for
    `tower` more, which is the tower's work.
    """
    groups: list[list[Example]] = []
    trie = Trie(sharing)
    # Sorted, examples that share a prefix are neighbours.
    for example in sorted(examples, key=lambda example: example.sequences[0].keys.tobytes()):
        trie.add(example)
        if not groups or (trie.padded if padded else trie.nodes) + tower * trie.picture_tokens > budget:
            groups.append([])
            trie = Trie(sharing)
            trie.add(example)
        groups[-1].append(example)
    return groups


def costs(examples: Sequence[Example], width: int) -> NDArray[np.float64]:
    """What each example costs to run, in tokens."""
    lengths, counts = sequence_lengths(examples)
    # A token takes about 24 width^2 FLOPs in a layer's matmuls, and 4 width for each that it attends to.
    by_sequence = lengths * (1 + lengths / (12 * width))
    return np.bincount(np.repeat(np.arange(len(counts)), counts), by_sequence, len(counts)).astype(np.float64)


def balance(cost: NDArray[np.float64], ranks: int) -> list[NDArray[np.intp]]:
    """Each rank's indices: the costliest example first, each to the rank that has least so far."""
    order = np.argsort(-cost, kind="stable")
    loads = np.zeros(ranks)
    owners = np.empty(len(order), np.intp)
    done = _in_rounds(cost[order], loads, owners)
    heap = sorted(zip(loads.tolist(), range(ranks), strict=True))
    for at, example_cost in enumerate(cost[order[done:]].tolist(), done):
        load, rank = heap[0]
        owners[at] = rank
        heapq.heapreplace(heap, (load + example_cost, rank))
    return np.split(order[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners, minlength=ranks))[:-1])


def _in_rounds(cost: NDArray[np.float64], loads: NDArray[np.float64], owners: NDArray[np.intp]) -> int:
    """Place the first examples many at a time, as one at a time would, and say how many.

    The ranks take one each, least loaded first, until one that has taken its turn is the least loaded again.
    """
    done = 0
    count = len(loads)
    while count >= _WORTH_A_ROUND and done < len(cost):
        ranks = np.argsort(loads, kind="stable")[: len(cost) - done]
        after = loads[ranks] + cost[done : done + len(ranks)]
        overtaken = np.minimum.accumulate(after)[:-1] <= loads[ranks[1:]]
        count = int(overtaken.argmax()) + 1 if overtaken.any() else len(ranks)
        loads[ranks[:count]] = after[:count]
        owners[done : done + count] = ranks[:count]
        done += count
    return done


def contents(examples: Iterable[Example]) -> list[object]:
    """What training depends on in the examples, as a tree for `fstep.core.fingerprint`. Origins may differ by host."""

    def checksum(tokens: Tokens) -> int:
        return zlib.crc32(tokens.keys.tobytes() + tokens.weights.tobytes())

    return [(int(example.id), list(map(checksum, example.sequences)), example.fields) for example in examples]
