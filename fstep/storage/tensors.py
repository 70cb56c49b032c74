"""A checkpoint's tensors, stored as slices of their whole shape, so that any layout reads what any other wrote.

The containers around the tensors go to and from JSON, without pickle.
"""

import base64
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_origin

import attrs
import cattrs
import msgspec
import numpy as np
import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from fstep.core.ranks import Ranks, Region, Sharding
from fstep.core.read_only import ReadOnlyList
from fstep.errors import InputError
from fstep.storage.files import plain_file, write_hashed

T = TypeVar("T")
Size = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]
FILE_PATTERN = r"^tensors-\d+\.safetensors$"  # a bare name: it cannot leave the folder

_LEAVES: tuple[Any, ...] = (Tensor, np.ndarray)
_CONVERTER = cattrs.Converter(use_alias=True)
_CONVERTER.register_structure_hook_func(lambda kind: (get_origin(kind) or kind) in _LEAVES, lambda leaf, _: leaf)


class Slice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    file: Annotated[str, msgspec.Meta(pattern=FILE_PATTERN)]
    offset: list[Size]


class Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shape: list[Size]
    dtype: str
    device: str
    slices: list[Slice]


class ShardWriter:
    """Collects the pieces of tensors that this rank must write.

    Every rank adds the same tensors in the same order, and keeps the pieces that are its to write.

    With `copy` it keeps copies in host memory, so that the tensors may change before they are written.
    """

    def __init__(self, ranks: Ranks, copy: bool) -> None:
        self.stored: dict[str, Stored] = {}
        self._ranks = ranks
        self._copy = copy
        self._own: dict[str, Tensor] = {}

    def add(self, name: str, tensor: Tensor, sharding: Sharding | None = None, first_rank: bool = False) -> str:
        """Add a tensor, or with a `sharding` this rank's piece of one, and return the name that it is stored under.

        Ranks that hold copies take turns to write them, unless `first_rank` says that the copies may differ.
        """
        piece, sharding = (tensor.detach(), sharding) if sharding else self._ranks.split(tensor.detach())
        owners = self._ranks.owners(sharding, rotation=0 if first_rank else len(self.stored))
        while name in self.stored:
            name += "'"
        slices = [Slice(_file_name(rank), [span.start for span in region]) for rank, region in owners.items()]
        dtype = str(piece.dtype).removeprefix("torch.")
        self.stored[name] = Stored(list(sharding.shape), dtype, piece.device.type, slices)
        if self._ranks.rank in owners:
            self._own[name] = piece.to("cpu", copy=True, memory_format=torch.contiguous_format) if self._copy else piece
        return name

    def write(self, folder: Path) -> dict[str, str]:
        """Write and flush this rank's file, if it has one, and give its checksum by name. No other rank is needed."""
        if not self._own:
            return {}
        name = _file_name(self._ranks.rank)
        digest = write_hashed(folder / name, safetensors_bytes(self._own))
        self._own.clear()
        return {name: digest}


def safetensors_bytes(
    tensors: Mapping[str, Tensor], read: Callable[[Tensor], Tensor] = Tensor.cpu, metadata: dict[str, str] | None = None
) -> Iterator[Any]:
    """The bytes of a safetensors file, a tensor at a time. `read` gives each one's values on the host.

    The library's writer needs all of them in host memory at once, and leaves no way to hash them on their way out.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        dense = read(tensors[name]).resolve_conj().resolve_neg().contiguous()
        yield dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    ((_, described),) = safetensors.deserialize(safetensors.torch.save({"x": torch.zeros(1, dtype=dtype)}))
    return str(described["dtype"])


def _file_name(rank: int) -> str:
    return f"tensors-{rank}.safetensors"


def file_names(stored: dict[str, Stored]) -> list[str]:
    return sorted({part.file for tensor in stored.values() for part in tensor.slices})


class ShardReader(ExitStack):
    """Reads regions of a checkpoint's tensors. The files are open within its context."""

    def __init__(self, folder: Path, stored: dict[str, Stored]) -> None:
        super().__init__()
        self._folder = folder
        self._stored = stored
        self._files: dict[str, Any] = {}
        self._unread = set(stored)

    def __enter__(self) -> Self:
        for name in file_names(self._stored):
            self._files[name] = self.enter_context(safe_open(plain_file(self._folder / name), "pt"))
        return self

    def read(self, name: str, region: Region | None = None, device: torch.device | str | None = None) -> Tensor:
        """A copy of one region of a tensor. The files are memory-mapped, so the rest of it is never read."""
        if name not in self._unread:  # or a small manifest could ask for any amount of memory
            raise ValueError(f"{name} is not stored, or is named twice")
        self._unread.remove(name)
        stored = self._stored[name]
        region = region or tuple(slice(0, size) for size in stored.shape)
        device = device or (stored.device if stored.device == "cuda" and torch.cuda.is_available() else "cpu")
        pieces = [self._files[part.file].get_tensor(name) for part in stored.slices]
        if sum(piece.numel() for piece in pieces) != math.prod(stored.shape):
            raise ValueError(f"the slices of {name} do not make up its shape")
        result = torch.empty([span.stop - span.start for span in region], dtype=pieces[0].dtype, device=device)
        filled = 0
        for part, piece in zip(stored.slices, pieces, strict=True):
            if str(piece.dtype) != f"torch.{stored.dtype}":
                raise ValueError(f"{name} is not {stored.dtype}")
            source, target = [], []
            for offset, size, span in zip(part.offset, piece.shape, region, strict=True):
                start = max(offset, span.start)
                stop = max(start, min(offset + size, span.stop))
                source.append(slice(start - offset, stop - offset))
                target.append(slice(start - span.start, stop - span.start))
            filled += result[tuple(target)].copy_(piece[tuple(source)]).numel()
        if filled != result.numel():
            raise ValueError(f"the slices of {name} leave a gap")
        return result


def encode(tree: Any, path: str, store: Callable[[str, Tensor], str]) -> Any:
    """JSON for `tree`. Tensors go to `store`, which names them; what JSON cannot tell apart becomes {tag: value}."""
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
        case _ if type(tree) in (list, ReadOnlyList):
            return [encode(value, f"{path}/{index}", store) for index, value in enumerate(tree)]
        case _ if type(tree) is tuple:
            return {"tuple": encode(list(tree), path, store)}
        case _ if attrs.has(type(tree)):
            return encode(_CONVERTER.unstructure(tree), path, store)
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


def as_loaded(tree: Any, path: str) -> Any:
    """`tree` as it would come back from a checkpoint, with the same tensors."""
    tensors: list[Tensor] = []

    def store(name: str, tensor: Tensor) -> str:
        tensors.append(tensor)
        return str(len(tensors) - 1)

    return decode(encode(tree, path, store), lambda name: tensors[int(name)])


def structure(tree: Any, kind: type[T]) -> T:
    """Turn the dicts of a decoded tree back into the attrs classes of `kind`, such as `list[Average]`."""
    try:
        return _CONVERTER.structure(tree, kind)
    except Exception as error:  # cattrs' own, or whatever the class's validators raise
        raise InputError("; ".join(cattrs.transform_error(error))) from error
