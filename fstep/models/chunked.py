"""Running a layer on one chunk of the nodes at a time, so that it keeps nothing but its inputs.

Forward builds no graph. Backward first runs each chunk as far as the layer's last mixer, to find the keys, values and
states again. Then it runs the chunks with a graph, last first, and takes each one's gradients at once.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from fstep.core.state import working_dtype
from fstep.data.split import Chunk, Split
from fstep.hf import patch
from fstep.kernels.choice import autocast
from fstep.models.forward_pass import ForwardPass
from fstep.models.layout import Chunked, Filled, Packed

Weights = dict[str, Tensor]
Layer = Callable[[ForwardPass, Weights, Sequence[Any], Mapping[str, Any]], Any]


def run(call: ForwardPass, layer: Layer, fetch: Callable[[bool], Weights], args: Any, kwargs: dict[str, Any]) -> Any:
    """`layer(call, fetch(forward), args, kwargs)`. The weights are fetched once for forward, and once for backward.

    A layer has two outputs beside what it returns: its routers' logits, which transformers collects by a hook, and
    what it puts in a mapping that it is passed, as Gemma 4 does with the keys that later layers share.
    """
    assert call.split is not None
    stores = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    tensors, arguments = _Tree.split((args, kwargs | {name: dict(store) for name, store in stores.items()}))
    weights = fetch(True)
    dims = [_token_dim(x, call.split.rows) for x in tensors]
    store_types = {name: type(store) for name, store in stores.items()}
    shapes = {name: weight.shape for name, weight in weights.items()}
    work = _Work(call, call.split, layer, fetch, shapes, arguments, store_types, dims)
    outputs = _InChunks.apply(work, *tensors, *weights.values())  # type: ignore[no-untyped-call]
    output, stored, routers = work.results.filled(outputs)
    for name, entries in stored.items():
        stores[name].update(entries)
    if routers:
        patch.report_routers(routers)
    return output


def applies(call: ForwardPass) -> bool:
    return call.split is not None and len(call.split.chunks) + call.split.repeats > 1


def has_tokens(call: ForwardPass, args: Sequence[Any]) -> bool:
    """Whether the first argument has a row for each of this rank's nodes."""
    return call.split is not None and len(args) > 0 and _token_dim(args[0], call.split.rows) is not None


@attrs.frozen
class _Tree:
    """A pytree without its tensors."""

    others: dict[int, Any]
    spec: pytree.TreeSpec

    @classmethod
    def split(cls, tree: Any) -> tuple[list[Tensor], "_Tree"]:
        leaves, spec = pytree.tree_flatten(tree)
        others = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)], cls(others, spec)

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [self.others[n] if n in self.others else next(remaining) for n in range(self.spec.num_leaves)]
        return self.spec.unflatten(leaves)


@attrs.define(eq=False)
class _Work:
    """One call of a layer. It lives as long as the graph, so it holds no activation and no fetched weight."""

    call: ForwardPass
    split: Split
    layer: Layer
    fetch: Callable[[bool], Weights]
    weight_shapes: dict[str, torch.Size]
    """In an exact run, a stack of experts that tracks its gradient is repeated for each rank that sends it tokens."""
    arguments: _Tree
    store_types: dict[str, Any]
    dims: list[int | None]
    """The dimension of the tokens, in each tensor of the arguments."""
    dtype: torch.dtype = attrs.field(init=False)
    """That of autocast, or fp32 if it is off."""
    # The first chunk shows these.
    results: _Tree = attrs.field(init=False)
    result_dims: list[int | None] = attrs.field(init=False)
    mixers: int = attrs.field(init=False)

    def parts(self, tensors: Sequence[Tensor], chunk: Chunk) -> list[Tensor]:
        """This chunk's part of each tensor of the arguments."""
        views = [_part(x.detach(), dim, chunk) for x, dim in zip(tensors, self.dims, strict=True)]
        if not self.call.execution.compile:
            return views
        # A graph is made for its inputs' offsets and strides, which differ from one view to the next.
        return [x.clone(memory_format=torch.contiguous_format) for x in views]

    def turns(self) -> list[tuple[Chunk, bool]]:
        """Each chunk, and whether it counts. The repeats, which do not, come before the last chunk."""
        *earlier, last = ((chunk, True) for chunk in self.split.chunks)
        return [*earlier, *[(self.split.chunks[0], False)] * self.split.repeats, last]

    def stepper(self, weights: Sequence[Tensor]) -> Callable[..., tuple[list[Tensor], Chunked]]:
        """A function that runs one chunk. Its calls share what the mixers hand on, and each weight's bf16 copy."""
        call = attrs.evolve(self.call, weights=attrs.evolve(self.call.weights, copies=WeakIdKeyDictionary()))
        named = dict(zip(self.weight_shapes, weights, strict=True))
        assert call.planned is not None
        shared = Chunked(self.split.chunks[0], self.split.chunks[-1].stop, call.planned)

        def step(
            chunk: Chunk, counts: bool, parts: list[Tensor], stop_after: int | None = None
        ) -> tuple[list[Tensor], Chunked]:
            assert call.ids is not None and call.forest is not None
            layout = attrs.evolve(shared, chunk=chunk, stop_after=stop_after, owed=[])
            if not counts:
                layout = attrs.evolve(layout, pasts={}, rows={})
            # A forest that is here only for its repeats must round as it would without them.
            is_whole = counts and len(self.split.chunks) == chunk.dealt.group.size == 1
            mixing = Packed(call.forest, layout.planned) if is_whole else layout
            on_chunk = attrs.evolve(call, ids=call.ids[chunk.rows], layout=mixing)
            args, kwargs = self.arguments.filled(parts)
            stores = {name: kind(kwargs[name]) for name, kind in self.store_types.items()}
            with patch.diverting_routers(call.routers) as routers, autocast(call.ids.device, self.dtype, cache=False):
                output = self.layer(on_chunk, named, args, kwargs | stores)
            stored = {n: {k: v for k, v in store.items() if kwargs[n].get(k) is not v} for n, store in stores.items()}
            outputs, self.results = _Tree.split((output, stored, routers))
            return outputs, layout

        return step


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors, weights = inputs[: len(work.dims)], inputs[len(work.dims) :]
        work.dtype = work.call.weights.dtype if torch.is_autocast_enabled(inputs[0].device.type) else torch.float32
        step = work.stepper([weight.detach() for weight in weights])
        wholes: list[Tensor] = []
        for chunk, counts in work.turns():
            outputs, layout = step(chunk, counts, work.parts(tensors, chunk))
            if not wholes:
                work.mixers = layout.mixers
                work.result_dims = [_token_dim(x, chunk.rows.stop) for x in outputs]
                wholes = [_whole(x, dim, work.split.rows) for x, dim in zip(outputs, work.result_dims, strict=True)]
            for whole, dim, x in zip(wholes, work.result_dims, outputs, strict=True) if counts else ():
                _part(whole, dim, chunk).copy_(x)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.work = work
        return tuple(wholes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        work, tensors = ctx.work, ctx.saved_tensors
        needs_grad = ctx.needs_input_grad[1:]
        fetched = work.fetch(False)
        weights = [fetched[name].detach().expand(shape) for name, shape in work.weight_shapes.items()]
        for weight, needed in zip(weights, needs_grad[len(tensors) :], strict=True):
            if needed:
                weight.requires_grad_().grad_dtype = working_dtype(weight)
        step = work.stepper(weights)
        for chunk, counts in work.turns()[:-1] if work.mixers else ():
            with suppress(Filled):
                step(chunk, counts, work.parts(tensors, chunk), stop_after=work.mixers)

        grads: dict[int, Tensor] = {}
        for chunk, counts in reversed(work.turns()):
            parts = [x.requires_grad_(on) for x, on in zip(work.parts(tensors, chunk), needs_grad, strict=False)]
            with torch.enable_grad():
                outputs, layout = step(chunk, counts, parts)
            results = zip(outputs, upstream, work.result_dims, strict=True)
            roots = [(x, _part(grad, dim, chunk)) for x, grad, dim in results if grad is not None] + layout.owed
            if roots := [(x, grad) for x, grad in roots if x.requires_grad]:
                torch.autograd.backward(
                    [x for x, _ in roots], [grad if counts else torch.zeros_like(grad) for _, grad in roots]
                )
            for index, part in enumerate(parts):
                if part.grad is not None:
                    if index not in grads:
                        grads[index] = torch.zeros_like(tensors[index])
                    _part(grads[index], work.dims[index], chunk).add_(part.grad)
        return None, *map(grads.get, range(len(tensors))), *(weight.grad for weight in weights)


def _token_dim(x: Tensor, rows: int) -> int | None:
    """The last dimension of size `rows`, other than the features'. [1, heads, tokens, width] may have three."""
    dims = [dim for dim, size in enumerate(x.shape) if size == rows]
    if len(dims) > 1 and dims[-1] == x.ndim - 1 and x.is_floating_point():
        dims.pop()
    return dims[-1] if dims else None


def _part(x: Tensor, dim: int | None, chunk: Chunk) -> Tensor:
    return x if dim is None else x[(slice(None),) * dim + (chunk.rows,)]


def _whole(part: Tensor, dim: int | None, rows: int) -> Tensor:
    if dim is None:
        raise ValueError(f"a layer gives a tensor of shape {list(part.shape)}, which has no row for each token")
    return part.new_empty(*part.shape[:dim], rows, *part.shape[dim + 1 :])
