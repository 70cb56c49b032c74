"""Copying and searching nested containers of tensors and plain values."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

TreePath = tuple[Hashable, ...]
"""The keys, indices and attribute names that lead to a value in a tree."""


def copy_tree(tree: Any) -> Any:
    """A copy that shares no storage with `tree`."""
    return map_tree(tree, lambda _, leaf: _copied(leaf))


def map_tree(tree: Any, function: Callable[[TreePath, Any], Any], place: TreePath = ()) -> Any:
    """New containers, with `function(place, leaf)` for each leaf."""
    match tree:
        case Mapping():
            return {key: map_tree(value, function, (*place, key)) for key, value in tree.items()}
        case _ if type(tree) in (list, tuple):
            return type(tree)(map_tree(value, function, (*place, at)) for at, value in enumerate(tree))
        case _ if attrs.has(type(tree)):
            twin = copy.copy(tree)  # not by its constructor, whose converters have had their turn
            for name in attrs.fields_dict(type(tree)):
                object.__setattr__(twin, name, map_tree(getattr(tree, name), function, (*place, name)))
            return twin
    return function(place, tree)


def tensors_in(tree: Any, place: TreePath = ()) -> Iterator[tuple[TreePath, Tensor]]:
    if isinstance(tree, Tensor):
        yield place, tree
    elif attrs.has(type(tree)):
        yield from tensors_in(attrs.asdict(tree, recurse=False), place)
    elif isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from tensors_in(value, (*place, key))


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone(memory_format=torch.contiguous_format)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
