"""Microbatches. Each is a forest of token prefixes: no padding, and a prefix that sequences share appears once."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
from attrs import field, frozen
from numpy.typing import NDArray
from torch import Tensor

from fstep.core import rng
from fstep.data.example import Example

Sharing = Literal["all", "example", "none"]
"""Which sequences may share a prefix."""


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
    """A microbatch. Its sequences are those of `examples`, in order."""

    examples: tuple[Example, ...]
    targets: Targets
    tokens: Tensor
    """Each node's token."""
    depth: Tensor
    """Each node's position in its sequences."""
    multiplicity: Tensor
    """How many sequences pass through each node. Statistics over tokens must weigh by it."""
    ids: Tensor
    """Each node's identity for dropout: a hash of its example, branch and depth."""
    paths: Tensor
    """The nodes of each sequence, one sequence after another."""
    spans: tuple[Span, ...]
    filler: bool = False
    """It only keeps a rank in step with the others, and the reducer counts nothing of it."""
    _trimmed: list["Forest"] = field(factory=list, init=False)
    """It may hold the same without the tails, which no prediction depends on. An altered copy starts without."""

    @property
    def _computed(self) -> "Forest":
        """What the model that made it runs."""
        return self._trimmed[0] if self._trimmed else self

    def per_sequence(self, values: Tensor) -> Tensor:
        """The weighted sum, for each sequence, of one value a target."""
        parts = (values * self.targets.weight).split([span.targets for span in self.spans])
        return torch.stack([part.sum() for part in parts]) if self.spans else values


_Ids = NDArray[np.int64]


class _Trie:
    """Sequences in sorted order: a new one shares the most with one of its two neighbours."""

    def __init__(self, sharing: Sharing, tails: bool = True) -> None:
        self._sharing, self._tails = sharing, tails
        self._sorted: list[tuple[_Ids, _Ids]] = []
        self.size = 0

    def add(self, example: Example) -> Iterator[tuple[_Ids, int]]:
        """Each sequence's nodes, and how many of them were there already."""
        for branch, sequence in enumerate(example.sequences):
            if self._sharing == "none" or (self._sharing == "example" and branch == 0):
                self._sorted.clear()
            own = sequence.ids if self._tails else sequence.ids[: sequence.targets.max(initial=1)]
            at = bisect.bisect(self._sorted, own.tobytes(), key=lambda entry: entry[0].tobytes())
            prefixes = [path[: _common(ids, own)] for ids, path in self._sorted[max(0, at - 1) : at + 1]]
            prefix = max(prefixes, key=len, default=np.zeros(0, np.int64))
            path = np.concatenate([prefix, self.size + np.arange(len(own) - len(prefix))])
            self.size += len(own) - len(prefix)
            self._sorted.insert(at, (own, path))
            yield path, len(prefix)


def _common(first: _Ids, second: _Ids) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """From pinned memory, so that the host need not wait for the work that the device still has."""
    cuda = torch.device(device).type == "cuda"
    return (tensor.pin_memory() if cuda else tensor).to(device, non_blocking=cuda)


def forest(
    examples: Iterable[Example], *, sharing: Sharing = "all", device: torch.device | str = "cpu", tails: bool = True
) -> Forest:
    """One microbatch of all these examples. Without `tails`, a sequence ends just before its last target."""
    examples, trie = tuple(examples), _Trie(sharing, tails)
    spans: list[Span] = []
    paths, nodes, records, weights = [], [], [], []
    for example in examples:
        for branch, (sequence, (path, shared)) in enumerate(zip(example.sequences, trie.add(example), strict=True)):
            depth, at = np.arange(shared, len(path)), sequence.targets
            owner = np.full(len(path), branch)  # a common prefix is its first branch's, even where it is repeated
            for earlier in reversed(range(branch)):
                owner[: _common(example.sequences[earlier].ids, sequence.ids)] = earlier
            paths.append(path)
            nodes.append(np.stack(np.broadcast_arrays(sequence.ids[depth], depth, example.id, owner[shared:])))
            records.append(np.stack(np.broadcast_arrays(path[at - 1], sequence.ids[at], len(spans))))
            weights.append(sequence.weights[at])
            spans.append(Span(len(path), shared, len(at)))

    def join(parts: list[NDArray[np.generic]], empty: Tensor) -> Tensor:
        return torch.from_numpy(np.concatenate(parts, axis=-1)) if parts else empty

    none = torch.zeros(4, 0, dtype=torch.int64)
    tokens, depths, owners, branches = to_device(join(nodes, none), device)
    node, token, sequences = to_device(join(records, none[:3]), device)
    all_paths = join(list(paths), none[0])
    return Forest(
        examples,
        Targets(node, token, sequences, to_device(join(list(weights), torch.zeros(0)), device)),
        tokens,
        depths,
        to_device(torch.bincount(all_paths), device),
        rng.combine(rng.combine(owners, branches), depths),
        to_device(all_paths, device),
        tuple(spans),
    )


def pack(examples: Iterable[Example], budget: int, sharing: Sharing = "all") -> list[list[Example]]:
    """Cut a window into groups of at most `budget` nodes. An example over the budget gets a group of its own."""
    groups: list[list[Example]] = []
    trie = _Trie(sharing)
    # Sorted, examples that share a prefix are neighbours.
    for example in sorted(examples, key=lambda example: example.sequences[0].ids.tobytes()):
        list(trie.add(example))
        if not groups or trie.size > budget:
            groups.append([])
            trie = _Trie(sharing)
            list(trie.add(example))
        groups[-1].append(example)
    return groups
