"""Nested containers of tensors and plain values, taken to and from JSON without pickle."""

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_origin

import attrs
import cattrs
import numpy as np
import torch
from torch import Tensor

from fstep.validation.errors import InputError

T = TypeVar("T")

_CONVERTER = cattrs.Converter(use_alias=True)
_LEAVES: tuple[Any, ...] = (Tensor, np.ndarray)
_CONVERTER.register_structure_hook_func(lambda kind: (get_origin(kind) or kind) in _LEAVES, lambda leaf, _: leaf)


def unstructure(record: Any) -> dict[str, Any]:
    """An instance of an attrs class as a plain tree. Its tensors are not copied."""
    tree: dict[str, Any] = _CONVERTER.unstructure(record)
    return tree


def structure(tree: Any, kind: type[T]) -> T:
    """The inverse of `unstructure`, also for containers of attrs classes, such as `list[Average]`."""
    try:
        return _CONVERTER.structure(tree, kind)
    except Exception as error:  # cattrs' own, or whatever the class's validators raise
        raise InputError("; ".join(cattrs.transform_error(error))) from error


def encode(tree: Any, path: str, store: Callable[[str, Tensor], str]) -> Any:
    """JSON for `tree`. Tensors go to `store`, which names them; what JSON cannot tell apart becomes {tag: value}."""

    def items(values: Any) -> list[Any]:
        return [encode(value, f"{path}/{index}", store) for index, value in enumerate(values)]

    match tree:
        case Tensor():
            return {"tensor": store(path, tree)}
        case np.ndarray() | np.generic() if tree.dtype.kind in "biuf":
            tag = "array" if isinstance(tree, np.ndarray) else "scalar"
            return {tag: store(path, torch.from_numpy(np.array(tree)))}
        case float() if not math.isfinite(tree):
            return {"float": repr(tree)}
        case None | bool() | int() | float() | str():
            return tree
        case bytes():
            return {"bytes": base64.b64encode(tree).decode()}
        case Mapping():
            return {"dict": [[encode(k, path, store), encode(v, f"{path}/{k}", store)] for k, v in tree.items()]}
        case _ if type(tree) is list:
            return items(tree)
        case _ if type(tree) is tuple:
            return {"tuple": items(tree)}
        case _ if attrs.has(type(tree)):
            return encode(unstructure(tree), path, store)
    raise TypeError(
        f"{path} is a {type(tree).__name__}, which cannot be saved without pickle. Use tensors, arrays, numbers, "
        "strings and bytes, in plain dicts, lists, tuples and attrs classes."
    )


def decode(tree: Any, fetch: Callable[[str], Tensor]) -> Any:
    """The inverse of `encode`."""
    match tree:
        case list():
            return [decode(value, fetch) for value in tree]
        case {"tensor": str(name)}:
            return fetch(name)
        case {"array": str(name)}:
            return fetch(name).cpu().numpy()
        case {"scalar": str(name)}:
            return fetch(name).cpu().numpy()[()]
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return base64.b64decode(text)
        case {"dict": list(pairs)}:
            return {decode(key, fetch): decode(value, fetch) for key, value in pairs}
        case {"tuple": list(values)}:
            return tuple(decode(values, fetch))
        case dict():
            raise ValueError(f"unknown entry {list(tree)}")
    return tree
