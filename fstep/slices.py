"""Tensors on disk as slices of their whole shape, so that any layout reads what any other wrote."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fstep import atomic
from fstep.ranks import Ranks, Region, Sharding


class Slice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    file: Annotated[str, msgspec.Meta(pattern=r"^[\w-]+\.safetensors$")]  # a bare name: it cannot leave the folder
    offset: list[int]


class Stored(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shape: list[int]
    dtype: str
    device: str
    slices: list[Slice]


class Writer:
    """Every rank adds the same tensors in the same order, and keeps the pieces that are its to write."""

    def __init__(self, ranks: Ranks) -> None:
        self.stored: dict[str, Stored] = {}
        self._ranks = ranks
        self._own: dict[str, Tensor] = {}
        self._storages: set[int] = set()

    def add(self, name: str, tensor: Tensor) -> str:
        piece, sharding = self._ranks.split(tensor.detach())
        return self._add(name, piece, sharding, self._ranks.owners(sharding, turn=len(self.stored)))

    def add_first(self, name: str, tensor: Tensor) -> str:
        """A tensor that may differ between ranks, unless it is split among them."""
        piece, sharding = self._ranks.split(tensor.detach())
        return self._add(name, piece, sharding, self._ranks.owners(sharding))

    def write(self, folder: Path) -> None:
        if self._own:
            save_file(self._own, folder / _file(self._ranks.rank))
            atomic.flush(folder / _file(self._ranks.rank))

    def _add(self, name: str, piece: Tensor, sharding: Sharding, owners: dict[int, Region]) -> str:
        while name in self.stored:
            name += "'"
        parts = [Slice(_file(rank), [span.start for span in region]) for rank, region in owners.items()]
        self.stored[name] = Stored(
            list(sharding.shape), str(piece.dtype).removeprefix("torch."), piece.device.type, parts
        )
        if self._ranks.rank in owners:
            piece = piece.contiguous()
            address = piece.untyped_storage().data_ptr()
            self._own[name] = piece.clone() if address in self._storages else piece  # safetensors refuses aliases
            self._storages.add(address)
        return name


class Reader(ExitStack):
    def __init__(self, folder: Path, stored: dict[str, Stored]) -> None:
        super().__init__()
        self._folder, self._stored = folder, stored
        self._files: dict[str, Any] = {}

    def __enter__(self) -> Self:
        for name in {part.file for stored in self._stored.values() for part in stored.slices}:
            self._files[name] = self.enter_context(safe_open(self._folder / name, "pt"))
        return self

    def read(self, name: str, region: Region | None = None, device: torch.device | str | None = None) -> Tensor:
        """A copy of one region of a tensor. The files are memory-mapped, so the rest of it is never read."""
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


def _file(rank: int) -> str:
    return f"tensors-{rank}.safetensors"
