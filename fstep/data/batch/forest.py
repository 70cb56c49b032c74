"""Microbatches. Each is a forest of token prefixes: no padding, and a prefix that sequences share appears once."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from attrs import field, frozen
from numpy.typing import NDArray
from torch import Tensor

from fstep.core import rng
from fstep.data.batch.trie import Sharing, Trie
from fstep.data.example import Example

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
    trimmed: list["Forest"] = field(factory=list, init=False, repr=False)
    """It may hold the same without the tails, which no prediction depends on. An altered copy starts without."""
    original: list["Forest"] = field(factory=list, init=False, repr=False)
    """Likewise, the forest on the host that this is a copy of."""

    @property
    def on_host(self) -> "Forest":
        """For planning, which should not wait for the device."""
        return self if self.tokens.is_cpu else self.original[0] if self.original else self._moved("cpu")

    @property
    def computed(self) -> "Forest":
        """What the model that made it runs."""
        return self.trimmed[0] if self.trimmed else self

    @property
    def fingerprint(self) -> int:
        """See `fstep.core.checks.same_window`."""
        return checksum(self.examples)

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
        paths, parents = self.on_host.paths.numpy(), np.empty(len(self.tokens), np.int64)
        parents[paths] = np.roll(paths, 1)
        return np.where(self.on_host.depth.numpy() > 0, parents, -1)

    def per_sequence(self, values: Tensor) -> Tensor:
        """The weighted sum, for each sequence, of `values`, which has one for each target."""
        parts = (values * self.targets.weight).split([span.targets for span in self.spans])
        return torch.stack([part.sum() for part in parts]) if self.spans else values


def checksum(examples: Iterable[Example]) -> int:
    """Of their tokens, in order."""
    return zlib.crc32(b"".join(tokens.ids.tobytes() for example in examples for tokens in example.sequences))


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """From pinned memory, so that the host need not wait for the work that the device still has."""
    cuda = torch.device(device).type == "cuda"
    return (tensor.pin_memory() if cuda else tensor).to(device, non_blocking=cuda)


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

    def of(kept: _Ints) -> Forest:
        """The forest of these entries, with its nodes numbered as they first appear."""
        first = np.full(len(token), len(token))
        np.minimum.at(first, label[kept], kept)
        nodes, number = kept[first[label[kept]] == kept], np.empty_like(label)
        number[label[nodes]] = np.arange(len(nodes))
        paths = number[label[kept]]
        length, own, trained = (np.bincount(sequence[at], minlength=len(lengths)) for at in (kept, nodes, targets))
        records = number[label[targets - 1]], token[targets], sequence[targets], weight[targets]
        columns = token[nodes], depth[nodes], np.bincount(paths), identity[nodes], paths
        tokens, depths, multiplicity, ids, all_paths = map(torch.from_numpy, columns)
        spans = tuple(map(Span, length.tolist(), (length - own).tolist(), trained.tolist()))
        found = Targets(*map(torch.from_numpy, records))
        return Forest(examples, found, tokens, depths, multiplicity, ids, all_paths, spans, filler, budget)

    whole = of(np.arange(len(token)))
    if trim:  # a sequence ends just before its last target, and one without targets keeps a token
        ends = np.ones_like(lengths)
        np.maximum.at(ends, sequence[targets], depth[targets])
        whole.trimmed.append(of(np.flatnonzero(depth < ends[sequence])))
    return whole


def _prefixes(
    examples: Sequence[Example], sharing: Sharing, lengths: _Ints, sequence: _Ints, depth: _Ints
) -> tuple[_Ints, NDArray[np.bool_]]:
    """For each token, the number of the prefix that ends in it, and whether that prefix first appears there."""
    trie, starts = Trie(sharing), (np.cumsum(lengths) - lengths).tolist()
    matches = [match for example in examples for match in trie.add(example)]
    new = depth >= np.array([match.shared for match in matches], np.int64)[sequence]
    prefix = np.cumsum(new) - 1
    for start, (shared, earlier) in zip(starts, matches, strict=True):
        prefix[start : start + shared] = prefix[starts[earlier] : starts[earlier] + shared]
    return prefix, new
