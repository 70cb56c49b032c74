"""What kernels read of a microbatch. The classes of `fstep.data.batch` and `fstep.data.split` satisfy these protocols.

A forest has a node for each distinct prefix of its sequences, and a node comes after its ancestors.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fstep.core.ranks import to_device

Ints = NDArray[np.int64]


class Span(Protocol):
    """One sequence: its first `shared` nodes belong to earlier sequences, and the rest are new and contiguous."""

    @property
    def length(self) -> int: ...
    @property
    def shared(self) -> int: ...


class Forest(Protocol):
    """Each node's depth, id for dropout and parent (or -1), and in `paths` the nodes of one sequence after another."""

    @property
    def depth(self) -> Tensor: ...
    @property
    def ids(self) -> Tensor: ...
    @property
    def paths(self) -> Tensor: ...
    @property
    def spans(self) -> Sequence[Span]: ...
    @property
    def on_host(self) -> "Forest": ...
    def parents(self) -> Ints: ...


class Chunk(Protocol):
    """The nodes from `start` to `stop` of a forest that is too large to run at once. This rank runs `nodes` of them."""

    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...
    @property
    def nodes(self) -> Ints: ...


class Targets(Protocol):
    """For each token with loss: the `node` that predicts it, the `token` and its `weight`."""

    @property
    def node(self) -> Tensor: ...
    @property
    def token(self) -> Tensor: ...
    @property
    def weight(self) -> Tensor: ...


def lengths_of(forest: Forest) -> Ints:
    return np.array([span.length for span in forest.spans], np.int64)


def paths_of(forest: Forest) -> list[Ints]:
    """Each sequence's nodes, on the host."""
    return np.split(forest.on_host.paths.numpy(), lengths_of(forest).cumsum()[:-1])


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an index array to `device`, without making the host wait."""
    return to_device(torch.from_numpy(array), device)


class _ExampleSpan(NamedTuple):
    length: int
    shared: int


@attrs.frozen(eq=False)
class ExampleForest:
    """A `Forest` on which kernels are proved and timed."""

    spans: Sequence[Span]
    _parents: Ints
    _host: "ExampleForest | None"
    depth: Tensor
    ids: Tensor
    paths: Tensor

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int]], device: torch.device) -> "ExampleForest":
        nodes: dict[tuple[int, int, int], int] = {}  # by parent, depth and token
        paths, spans = [], []
        for tokens in sequences:
            earlier = len(nodes)
            node = -1
            for depth, token in enumerate(tokens):
                node = nodes.setdefault((node, depth, token), len(nodes))
                paths.append(node)
            spans.append(_ExampleSpan(len(tokens), len(tokens) - (len(nodes) - earlier)))
        parents, depths, _ = np.array([*nodes]).T.copy()
        arrays = depths, np.arange(len(nodes)), np.array(paths)
        host = cls(spans, parents, None, *map(torch.from_numpy, arrays))
        return cls(spans, parents, host, *(upload(array, device) for array in arrays))

    @property
    def on_host(self) -> "ExampleForest":
        return self._host or self

    def parents(self) -> Ints:
        return self._parents

    def planned(self, plan: Callable[..., Any], *settings: Any) -> Any:
        return plan(self, *settings)
