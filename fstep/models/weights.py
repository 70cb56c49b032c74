"""Supplying each layer with its weights, gathered and dequantized, for no longer than it needs them."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import attrs
import numpy as np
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
from fstep.kernels.rounding import rounded, rounded_together, with_gradient
from fstep.models.offload import Offload

_SMALL = 2**19  # elements
_ALIGNED = 128  # elements, so that each copy starts where it would by itself


class Placement:
    """Where a model's weights lie. This is the case of one process, and `fstep.parallel` has that of several."""

    ranks: Ranks = ALONE
    context = SINGLE
    """The ranks that split a microbatch's tokens."""
    sharded = False
    splits_blocks = False
    divided: frozenset[str] = frozenset()
    """The names of the experts' weights, if each rank holds only its own experts."""
    dispatch: Callable[..., Tensor] | None = None
    """Then, what stands in for `fstep.models.experts.mixed`."""
    notes: tuple[str, ...] = ()

    @property
    def in_lockstep(self) -> bool:
        """Whether ranks with different microbatches meet in each layer, for its weights or for its experts."""
        return self.sharded or bool(self.divided)

    @property
    def is_spread(self) -> bool:
        """Whether a pass needs other ranks at all for its weights."""
        return self.in_lockstep or self.splits_blocks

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

    def all_experts(self, name: str, own: Tensor) -> Tensor:
        """A weight as `start` gave it, with the other ranks' experts too."""
        return own

    def wrap_blocks(self, model: Any) -> None:
        """Add the collectives around the blocks that are split."""

    def runs(self, own: int) -> int:
        """How many forward passes this rank must make, if it needs `own`. In lockstep, all make as many."""
        return own


@attrs.define(eq=False)
class LayerWeights:
    """The weights of one call of a model."""

    weights: Weights
    """By name. A tied weight is here under each of its names."""
    placement: Placement
    layers: Mapping[str, Sequence[str]]
    """The weights' names under each layer's prefix, in the order that the layers run."""
    matrices: frozenset[str]
    """The names of the weights that autocast casts to 16 bits."""
    experts: frozenset[str]
    """The names of the experts' weights, which autocast does not cast though they are only multiplied."""
    dtype: torch.dtype = torch.float32
    whole: bool = False
    """Undo tensor parallelism too, without gradients. The probe compares the two."""
    copies: Copies | None = None
    """Where the weights' 16-bit copies are kept, if they are."""
    library: Library = "torch"
    _ahead: dict[tuple[str, bool], Callable[[], dict[str, Tensor]]] = attrs.field(factory=dict, init=False)

    @functools.cached_property
    def root(self) -> dict[str, Tensor]:
        """What lies outside the layers, such as the embedding and the head. It is held for the whole call."""
        inside = {name for names in self.layers.values() for name in names}
        return self._start([name for name in self.weights if name not in inside])()

    @property
    def dispatch(self) -> Callable[..., Tensor] | None:
        """What sends tokens to the other ranks' experts, if those are not among these weights."""
        return None if self.whole else self.placement.dispatch

    def matrix(self, weight: Tensor) -> Matrix:
        """`weight`, with its copy in the dtype of the matmuls."""
        if weight.dtype == self.dtype or self.copies is None:
            return Matrix(weight, rounded(weight, self.dtype), self.library)
        if (copy := self.copies.get(weight)) is None and id(weight) in self._small:
            small = list(self._small.values())
            self.copies.update(zip(small, rounded_together(small, self.dtype), strict=True))
            copy = self.copies[weight]
        elif copy is None:
            copy = self.copies[weight] = rounded(weight, self.dtype)
        return Matrix(weight, copy, self.library)

    @functools.cached_property
    def _small(self) -> dict[int, Tensor]:
        """By identity, the matrices that a GPU rounds in less time than the host takes to ask, such as an adapter's."""
        weights = (self.weights[name] for name in sorted(self.matrices.intersection(self.weights)))
        in_fp32 = (x for x in weights if isinstance(x, Tensor) and x.is_cuda and x.dtype == torch.float32)
        return {id(x): x for x in in_fp32 if x.numel() <= _SMALL and x.numel() % _ALIGNED == 0}

    def operand(self, weight: Tensor) -> Tensor:
        """That copy with a gradient, for a module that multiplies by itself. Autocast would round to the nearest."""
        return weight if weight.dtype == self.dtype else with_gradient(weight, self.matrix(weight).cast)

    def in_fp8(self, matrix: Matrix) -> Matrix:
        """`matrix`, with its codes if it suits FP8. They last as long as its 16-bit copy does."""
        if not fp8.suits(matrix.param):
            return matrix
        original = matrix.param.dtype != self.dtype or id(matrix.param) in self._identities
        if self.copies is None or self.placement.sharded or not original:
            return matrix._replace(fp8=fp8.Weight(fp8.quantized(matrix.cast), kept=False))
        key = matrix.param if matrix.param.dtype == self.dtype else matrix.cast
        if key not in self.copies:
            self.copies[key] = fp8.Weight(fp8.quantized(matrix.cast))
        return matrix._replace(fp8=self.copies[key])

    @functools.cached_property
    def _identities(self) -> set[int]:
        """The identities of the weights themselves, as against what is gathered or dequantized from them."""
        return {id(weight) for weight in self.weights.values()}

    def converts(self, name: str) -> bool:
        """Whether each use of this frozen weight makes a copy: from quantized codes, or from bf16 to fp16."""
        weight = self.weights[name]
        return isinstance(weight, Quantized) or (weight.dtype, self.dtype) == (torch.bfloat16, torch.float16)

    @torch.no_grad()
    def converted(self, room: float) -> tuple["LayerWeights", int]:
        """Convert as many weights as fit in `room` bytes, for many passes without gradients, and count the bytes."""
        weights = dict(self.weights)
        used = 0
        for name in filter(self.converts, self.weights):
            size = weights[name].shape.numel() * self.dtype.itemsize
            if used + size <= room:
                weights[name] = restored(weights[name], self.dtype).to(self.dtype)
                used += size
        return attrs.evolve(self, weights=weights), used

    @torch.no_grad()
    def gathered(self) -> "LayerWeights":
        """Gather and dequantize every layer now, for many passes without gradients."""
        whole = dict(self.root)
        for prefix in self.layers:
            whole |= {name: self.placement.all_experts(name, x) for name, x in self.fetch(prefix, True).items()}
        return attrs.evolve(self, weights=whole, placement=Placement())

    def as_gathered(self) -> "LayerWeights":
        """Whole weights, as `gathered` would give them from sharded ones, but still quantized."""
        names = (name for name in self.matrices | self.experts if self.dtype in HALF and not self.converts(name))
        copies = {name: rounded(cast(Tensor, self.weights[name]), self.dtype) for name in names}
        return attrs.evolve(self, weights={**self.weights, **copies}, placement=Placement())

    def fetch(self, prefix: str, forward: bool) -> dict[str, Tensor]:
        """A layer's weights. Those of the layer that comes next, forward or backward, are sent for meanwhile."""
        tracking = torch.is_grad_enabled()
        finish = self._ahead.pop((prefix, tracking), None) or self._start(self.layers[prefix])
        if self.placement.sharded and not self.whole:
            order = list(self.layers)
            following = order.index(prefix) + (1 if forward else -1)
            if 0 <= following < len(order):
                self._ahead[order[following], tracking] = self._start(self.layers[order[following]])
        return finish()

    @contextmanager
    def lend(self, prefix: str, offload: Offload | None = None) -> Iterator[dict[str, Tensor]]:
        """A layer's weights, for a pass whose graph is kept. Backward fetches again those that were made for it."""
        tensors = self.fetch(prefix, forward=True)
        keep, restore = (offload.pack, offload.unpack) if offload else (Tensor.detach, lambda tensor: tensor)
        if offload:
            offload.leave_out(tensors.values())
        made = [name for name in tensors if self.placement.sharded or self.converts(name)]
        if not made or not torch.is_grad_enabled():
            yield tensors
            return
        by_storage = {_storage(tensors[name]): name for name in made}
        # Only the saved tensors hold on to this, so it goes when the layer's backward has run.
        again = functools.cache(torch.no_grad()(lambda: self.fetch(prefix, forward=False)))

        def pack(tensor: Tensor) -> Any:
            name = by_storage.get(_storage(tensor))
            return (name, tensor.shape, tensor.stride(), tensor.storage_offset()) if name else keep(tensor)

        def unpack(saved: Any) -> Any:
            # Any saved tensor starts the fetch, so that all ranks make it whichever weights their tokens used.
            fetched = again()
            return fetched[saved[0]].as_strided(*saved[1:]) if isinstance(saved, tuple) else restore(saved)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield tensors

    def _start(self, names: Sequence[str]) -> Callable[[], dict[str, Tensor]]:
        """Send for these weights. The result waits for them, and dequantizes or casts them."""
        parts: dict[str, Tensor] = {}
        dtypes: dict[str, torch.dtype] = {}
        for name in names:
            weight = self.weights[name]
            if isinstance(weight, Quantized):
                parts |= {name: weight.codes, f"{name}/": weight.scales}
                continue
            parts[name] = weight
            if self.dtype in HALF and (name in self.matrices or name in self.experts):
                dtypes[name] = self.dtype
        arrive = None if self.whole else self.placement.start(parts, dtypes)

        def finish() -> dict[str, Tensor]:
            tensors = arrive() if arrive else {name: self.placement.ranks.whole(part) for name, part in parts.items()}
            for name in names:
                weight = self.weights[name]
                if isinstance(weight, Quantized):
                    codes, scales = tensors[name], tensors.pop(f"{name}/")
                    held = weight.shape[0] * len(codes) // len(weight.codes)  # of a stack, this rank's experts
                    shape = torch.Size((held, *weight.shape[1:]))
                    tensors[name] = Quantized(codes, scales, shape, weight.format).restore(self.dtype)
                # Autograd would keep a module's own copy of a gathered weight. An exact run rounds as if sharded.
                elif name in dtypes and (name in self.experts or self.placement.sharded or self.placement.ranks.exact):
                    tensors[name] = self.operand(tensors[name])
                elif weight.dtype in HALF:  # the probe runs it in fp32
                    tensors[name] = _cast(tensors[name], self.dtype)
            return tensors

        return finish


def _cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`. On a CPU, the fp32 copy of a frozen one lies in numpy's memory.

    torch asks for aligned blocks, and glibc before 2.38 cannot put one into the hole that its like has left. Layer by
    layer, the probe's copies would grow the heap by the whole model in fp32.
    """
    is_plain = type(weight) is Tensor and weight.is_cpu and weight.is_contiguous() and not weight.requires_grad
    if not (is_plain and weight.dtype in HALF and dtype == torch.float32):
        return weight.to(dtype)
    block = np.empty(weight.numel() + 16, np.float32)
    aligned = block[-block.ctypes.data % 64 // 4 :][: weight.numel()]  # BLAS rounds by the alignment
    return torch.from_numpy(aligned.reshape(weight.shape)).copy_(weight)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def spill(tensor: Tensor, folder: Path | None) -> Tensor:
    """A copy in a nameless file, which the OS can page out. It lets a rank handle more weights than it can hold."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        if tensor.nbytes and hasattr(os, "posix_fallocate"):  # or a full disk would show as SIGBUS in the copy
            os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
        mapped = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype)
    return mapped.view(tensor.shape).copy_(tensor)
