"""Copying nested containers of tensors and plain values."""

import copy
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor


def copy_tree(tree: Any) -> Any:
    """A copy that shares no storage with `tree`."""
    match tree:
        case Tensor():
            return tree.detach().clone(memory_format=torch.contiguous_format)
        case np.ndarray():
            return tree.copy()
        case Mapping():
            return {key: copy_tree(value) for key, value in tree.items()}
        case _ if type(tree) in (list, tuple):
            return type(tree)(map(copy_tree, tree))
        case _ if attrs.has(type(tree)):
            twin = copy.copy(tree)  # not by its constructor, whose converters have had their turn
            for field in attrs.fields(type(tree)):
                object.__setattr__(twin, field.name, copy_tree(getattr(tree, field.name)))
            return twin
    return tree
