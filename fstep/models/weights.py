"""Supplying each layer with its weights, gathered and dequantized, for no longer than it needs them."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from fstep.core.autograd import Copies
from fstep.core.rank_group import SINGLE
from fstep.core.ranks import ALONE, Ranks
from fstep.hf.quantized import Quantized, Weights, restored
from fstep.kernels import fp8
from fstep.kernels.choice import HALF
from fstep.kernels.linear import Matrix
from fstep.kernels.matmul import Library
from fstep.models.offload import Offload

# Where a model's weights lie. This is the case of one process; `fstep.parallel` has that of several.


def spill(tensor: Tensor, folder: Path | None) -> Tensor:
    """A copy in a nameless file, which the kernel can page out. It lets a rank handle more weights than it can hold."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        if tensor.nbytes and hasattr(os, "posix_fallocate"):  # or a full disk would show as SIGBUS in the copy
            os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape).copy_(tensor)


class Placement:
    ranks: Ranks = ALONE
    context = SINGLE
    """The ranks that split a microbatch's tokens."""
    sharded = False
    splits_blocks = False
    notes: tuple[str, ...] = ()

    def piece(self, name: str, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A copy of what this rank holds of `weight`."""
        return weight.to(device, dtype, copy=True, memory_format=torch.contiguous_format)

    def start(
        self, weights: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]
    ) -> Callable[[], dict[str, Tensor]]:
        """Begin to bring these weights together. The result waits, and gives the tensors that a layer computes with.

        A weight that has to travel does so in its dtype in `dtypes`, if it has one.
        """
        return lambda: dict(weights)

    def wrap_blocks(self, model: Any) -> None:
        """Add the collectives around the blocks that are split."""

    def runs(self, own: int) -> int:
        """How many forward passes this rank must make, if it needs `own`: sharded ranks gather together."""
        return own


@attrs.define(eq=False)
class LayerWeights:
    """For one call of a model."""

    weights: Weights
    """By place: see `MetaModel.placed`."""
    placement: Placement
    layers: Mapping[str, Sequence[str]]
    """The places under each layer's prefix, in the order that the layers run."""
    matrices: frozenset[str]
    """The places of the weights that autocast would narrow."""
    experts: frozenset[str]
    """The places of those that it would not, though they are only multiplied."""
    dtype: torch.dtype = torch.float32
    whole: bool = False
    """Undo tensor parallelism too, without gradients. The probe compares the two."""
    copies: Copies | None = None
    """Where the weights' narrow copies are kept, if they are."""
    library: Library = "torch"
    _ahead: dict[tuple[str, bool], Callable[[], dict[str, Tensor]]] = attrs.field(factory=dict, init=False)

    @functools.cached_property
    def root(self) -> dict[str, Tensor]:
        """What lies outside the layers, such as the embedding and the head. It is held for the whole call."""
        inside = {place for places in self.layers.values() for place in places}
        return self._start([place for place in self.weights if place not in inside])()

    def matrix(self, weight: Tensor) -> Matrix:
        """`weight`, with its copy in the dtype of the matmuls."""
        if weight.dtype == self.dtype or self.copies is None:
            return Matrix(weight, weight.detach().to(self.dtype), self.library)
        if (copy := self.copies.get(weight)) is None:
            copy = self.copies[weight] = weight.detach().to(self.dtype)
        return Matrix(weight, copy, self.library)

    def in_fp8(self, matrix: Matrix) -> Matrix:
        """`matrix`, with its codes if it suits FP8. They last as long as its 16-bit copy does."""
        if not fp8.suits(matrix.held):
            return matrix
        original = matrix.held.dtype != self.dtype or id(matrix.held) in self._held
        if self.copies is None or self.placement.sharded or not original:
            return matrix._replace(fp8=fp8.Weight(fp8.quantized(matrix.narrow), kept=False))
        key = matrix.held if matrix.held.dtype == self.dtype else matrix.narrow
        if key not in self.copies:
            self.copies[key] = fp8.Weight(fp8.quantized(matrix.narrow))
        return matrix._replace(fp8=self.copies[key])

    @functools.cached_property
    def _held(self) -> set[int]:
        """The identities of the weights themselves, as against what is gathered or dequantized from them."""
        return {id(weight) for weight in self.weights.values()}

    def converts(self, place: str) -> bool:
        """Whether each use of this frozen weight makes a copy: from quantized codes, or from bf16 to fp16."""
        weight = self.weights[place]
        return isinstance(weight, Quantized) or (weight.dtype, self.dtype) == (torch.bfloat16, torch.float16)

    @torch.no_grad()
    def converted(self, room: float) -> tuple["LayerWeights", int]:
        """For many passes without gradients: convert now as many weights as fit in `room` bytes, and count those."""
        weights, used = dict(self.weights), 0
        for place in filter(self.converts, self.weights):
            size = weights[place].shape.numel() * self.dtype.itemsize
            if used + size <= room:
                weights[place] = restored(weights[place], self.dtype).to(self.dtype)
                used += size
        return attrs.evolve(self, weights=weights), used

    @torch.no_grad()
    def gathered(self) -> "LayerWeights":
        """For many passes without gradients: every layer is gathered and dequantized now, and never again."""
        whole = dict(self.root)
        for prefix in self.layers:
            whole |= self.fetch(prefix, forward=True)
        return attrs.evolve(self, weights=whole, placement=Placement())

    def fetch(self, prefix: str, forward: bool) -> dict[str, Tensor]:
        """A layer's weights. Those of the layer that comes next, forward or backward, are sent for meanwhile."""
        tracking = torch.is_grad_enabled()
        finish = self._ahead.pop((prefix, tracking), None) or self._start(self.layers[prefix])
        if self.placement.sharded and not self.whole:
            order = list(self.layers)
            if 0 <= (following := order.index(prefix) + (1 if forward else -1)) < len(order):
                self._ahead[order[following], tracking] = self._start(self.layers[order[following]])
        return finish()

    @contextmanager
    def lend(self, prefix: str, offload: Offload | None = None) -> Iterator[dict[str, Tensor]]:
        """A layer's weights, for a pass whose graph is kept. Backward fetches again those that were made for it."""
        tensors = self.fetch(prefix, forward=True)
        keep, restore = (offload.pack, offload.unpack) if offload else (Tensor.detach, lambda tensor: tensor)
        if offload:
            offload.leave_out(tensors.values())
        made = [place for place in tensors if self.placement.sharded or self.converts(place)]
        if not made or not torch.is_grad_enabled():
            yield tensors
            return
        homes = {_storage(tensors[place]): place for place in made}
        # Only the saved tensors hold on to this, so it goes when the layer's backward has run.
        again = functools.cache(torch.no_grad()(lambda: self.fetch(prefix, forward=False)))

        def pack(tensor: Tensor) -> Any:
            place = homes.get(_storage(tensor))
            return (place, tensor.shape, tensor.stride(), tensor.storage_offset()) if place else keep(tensor)

        def unpack(saved: Any) -> Any:
            # Any saved tensor starts the fetch, so that all ranks make it whichever weights their tokens used.
            fetched = again()
            return fetched[saved[0]].as_strided(*saved[1:]) if isinstance(saved, tuple) else restore(saved)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield tensors

    def _start(self, places: Sequence[str]) -> Callable[[], dict[str, Tensor]]:
        parts: dict[str, Tensor] = {}
        for place in places:
            weight = self.weights[place]
            parts |= (
                {place: weight} if isinstance(weight, Tensor) else {place: weight.codes, f"{place}/": weight.scales}
            )
        narrow = {p: self.dtype for p in places if p in self.matrices or p in self.experts if f"{p}/" not in parts}
        arrive = None if self.whole else self.placement.start(parts, narrow if self.dtype in HALF else {})

        def finish() -> dict[str, Tensor]:
            found = arrive() if arrive else {place: self.placement.ranks.whole(part) for place, part in parts.items()}
            for place in places:
                if isinstance(weight := self.weights[place], Quantized):
                    gathered = attrs.evolve(weight, codes=found[place], scales=found.pop(f"{place}/"))
                    found[place] = gathered.restore(self.dtype)
                elif place in self.experts and self.dtype in HALF and found[place].dtype != self.dtype:
                    found[place] = _Narrowed.apply(*self.matrix(found[place])[:2])  # type: ignore[no-untyped-call]
                elif weight.dtype in HALF or (self.placement.sharded and place in self.matrices):
                    # The probe widens a narrow weight. Autograd would keep autocast's copy of a gathered one.
                    found[place] = found[place].to(self.dtype)
            return found

        return finish


class _Narrowed(torch.autograd.Function):
    """A cast that was already made."""

    @staticmethod
    def forward(ctx: Any, held: Tensor, narrow: Tensor) -> Tensor:
        return narrow.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
