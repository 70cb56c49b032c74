"""Walking an operator's arguments. torch's pytrees would take several times as long as a tiny operation does."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [x for part in parts for x in tensors(part)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: mapped(function, part) for name, part in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)([mapped(function, part) for part in tree])
    return function(tree)
