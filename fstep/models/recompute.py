"""Running a layer on one chunk of the nodes at a time, so that it keeps nothing but its inputs.

Forward builds no graph. Backward first runs each chunk as far as the layer's last mixer, to find the keys, values and
states again. Then it runs the chunks with a graph, last first, and takes each one's gradients at once.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.utils import output_capturing

from fstep.core.state import working_dtype
from fstep.data.split import Chunk, Split
from fstep.kernels.choice import autocast
from fstep.models.forward_pass import ForwardPass
from fstep.models.layout import Carried, Carry, Filled

Weights = dict[str, Tensor]
Layer = Callable[[ForwardPass, Weights, Sequence[Any], Mapping[str, Any]], Any]
_COLLECTOR = output_capturing._active_collector  # noqa: SLF001
_ROUTERS = "router_logits"


def applies(call: ForwardPass) -> bool:
    return call.split is not None and len(call.split.chunks) > 1


def run(call: ForwardPass, layer: Layer, fetch: Callable[[bool], Weights], args: Any, kwargs: dict[str, Any]) -> Any:
    """`layer(call, fetch(forward), args, kwargs)`. The weights are fetched once for forward, and once for backward.

    A layer has two outputs beside what it returns: its routers' logits, which transformers collects by a hook, and
    what it puts in a mapping that it is passed, as Gemma 4 does with the keys that later layers share.
    """
    assert call.split is not None
    stores = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    leaves, form = pytree.tree_flatten((args, kwargs | {name: dict(store) for name, store in stores.items()}))
    tensors, weights = [x for x in leaves if isinstance(x, Tensor)], fetch(True)
    dims = [_token_dim(x, call.split.rows) for x in tensors]
    kinds = {name: type(store) for name, store in stores.items()}
    work = _Work(call, call.split, layer, fetch, [*weights], _Form.of(leaves, form), kinds, dims)
    found = _Chunked.apply(work, *tensors, *weights.values())  # type: ignore[no-untyped-call]
    output, stored, routers = work.results.filled(found)
    for name, entries in stored.items():
        stores[name].update(entries)
    if routers:
        _COLLECTOR.get()[_ROUTERS].extend(routers)
    return output


def watch_routers(model: nn.Module, prefix: str) -> None:
    """transformers adds its hooks at a model's first forward, which the copy of backward's thread has not had."""
    parts = prefix.split(".")[:-1]
    outer = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]
    output_capturing.maybe_install_capturing_hooks([m for m in outer if isinstance(m, PreTrainedModel)][-1])


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("RMSNorm", "LayerNorm"))


def has_tokens(call: ForwardPass, args: Sequence[Any]) -> bool:
    return call.split is not None and len(args) > 0 and _token_dim(args[0], call.split.rows) is not None


def _token_dim(x: Tensor, rows: int) -> int | None:
    """The last of that size, unless that is the features': [1, heads, tokens, width] may have it three times."""
    dims = [dim for dim, size in enumerate(x.shape) if size == rows]
    if len(dims) > 1 and dims[-1] == x.ndim - 1 and x.is_floating_point():
        dims.pop()
    return dims[-1] if dims else None


def _part(x: Tensor, dim: int | None, chunk: Chunk) -> Tensor:
    return x if dim is None else x[(slice(None),) * dim + (chunk.rows,)]


@attrs.frozen
class _Form:
    """A tree without its tensors."""

    others: dict[int, Any]
    spec: pytree.TreeSpec

    @classmethod
    def of(cls, leaves: Sequence[Any], spec: pytree.TreeSpec) -> "_Form":
        return cls({at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}, spec)

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        each = iter(tensors)
        return self.spec.unflatten(
            [self.others[n] if n in self.others else next(each) for n in range(self.spec.num_leaves)]
        )


@attrs.define(eq=False)
class _Work:
    """It lives as long as the graph, so it holds no activation and no fetched weight."""

    call: ForwardPass
    split: Split
    layer: Layer
    fetch: Callable[[bool], Weights]
    names: list[str]
    arguments: _Form
    stores: dict[str, Any]
    dims: list[int | None]
    """Of the tokens, in each tensor of the arguments."""
    dtype: torch.dtype = attrs.field(init=False)
    """That of autocast, or fp32 if it is off."""
    # The first chunk shows these.
    results: _Form = attrs.field(init=False)
    result_dims: list[int | None] = attrs.field(init=False)
    mixers: int = attrs.field(init=False)

    def stepper(self, weights: Sequence[Tensor]) -> Callable[..., tuple[list[Tensor], Carry]]:
        """For one pass over the chunks, which share what the mixers carry, and each weight's bf16 copy."""
        call = attrs.evolve(self.call, weights=attrs.evolve(self.call.weights, copies=WeakIdKeyDictionary()))
        return functools.partial(self._step, call, dict(zip(self.names, weights, strict=True)), Carried())

    def parts(self, tensors: Sequence[Tensor], chunk: Chunk) -> list[Tensor]:
        views = [_part(x.detach(), dim, chunk) for x, dim in zip(tensors, self.dims, strict=True)]
        if not self.call.execution.compile:
            return views
        # A graph is made for its inputs' offsets and strides, which differ from one view to the next.
        return [x.clone(memory_format=torch.contiguous_format) for x in views]

    def _step(
        self, call: ForwardPass, weights: Weights, carried: Carried, chunk: Chunk, parts: Any, stop_after: Any = None
    ) -> tuple[list[Tensor], Carry]:
        assert call.ids is not None
        carry = Carry(chunk, self.split.chunks[-1].stop, call.planned, carried, stop_after)
        args, given = self.arguments.filled(parts)
        stores = {name: kind(given[name]) for name, kind in self.stores.items()}
        with _collecting(call.routers) as routers, autocast(call.ids.device, self.dtype, cache=False):
            output = self.layer(
                attrs.evolve(call, ids=call.ids[chunk.rows], carry=carry), weights, args, given | stores
            )
        new = {n: {k: v for k, v in store.items() if given[n].get(k) is not v} for n, store in stores.items()}
        leaves, spec = pytree.tree_flatten((output, new, routers))
        self.results = _Form.of(leaves, spec)
        return [x for x in leaves if isinstance(x, Tensor)], carry


@contextmanager
def _collecting(on: bool) -> Iterator[list[Tensor]]:
    routers: list[Tensor] = []
    token = _COLLECTOR.set({_ROUTERS: routers} if on else None)
    try:
        yield routers
    finally:
        _COLLECTOR.reset(token)


def _whole(part: Tensor, dim: int | None, rows: int) -> Tensor:
    if dim is None:
        raise ValueError(f"a layer gives a tensor of shape {list(part.shape)}, which has no row for each token")
    return part.new_empty(*part.shape[:dim], rows, *part.shape[dim + 1 :])


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, *given: Tensor) -> tuple[Tensor, ...]:
        tensors, weights = given[: len(work.dims)], given[len(work.dims) :]
        work.dtype = work.call.weights.dtype if torch.is_autocast_enabled(given[0].device.type) else torch.float32
        step, wholes = work.stepper([weight.detach() for weight in weights]), list[Tensor]()
        for chunk in work.split.chunks:
            found, carry = step(chunk, work.parts(tensors, chunk))
            if not wholes:
                work.mixers, work.result_dims = carry.mixers, [_token_dim(x, chunk.rows.stop) for x in found]
                wholes = [_whole(x, dim, work.split.rows) for x, dim in zip(found, work.result_dims, strict=True)]
            for whole, dim, x in zip(wholes, work.result_dims, found, strict=True):
                _part(whole, dim, chunk).copy_(x)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.work = work
        return tuple(wholes)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        work, tensors, wanted = ctx.work, ctx.saved_tensors, ctx.needs_input_grad[1:]
        fetched = work.fetch(False)
        weights = [fetched[name].detach() for name in work.names]
        for weight, on in zip(weights, wanted[len(tensors) :], strict=True):
            if on:
                weight.requires_grad_().grad_dtype = working_dtype(weight)
        step, grads = work.stepper(weights), dict[int, Tensor]()
        for chunk in work.split.chunks[:-1] if work.mixers else ():
            with suppress(Filled):
                step(chunk, work.parts(tensors, chunk), work.mixers)
        for chunk in reversed(work.split.chunks):
            parts = [x.requires_grad_(on) for x, on in zip(work.parts(tensors, chunk), wanted, strict=False)]
            with torch.enable_grad():
                found, carry = step(chunk, parts)
            pairs = zip(found, upstream, work.result_dims, strict=True)
            roots = [(x, _part(grad, dim, chunk)) for x, grad, dim in pairs if grad is not None] + carry.owed
            if roots := [(x, grad) for x, grad in roots if x.requires_grad]:
                torch.autograd.backward([x for x, _ in roots], [grad for _, grad in roots])
            for at, part in enumerate(parts):
                if part.grad is not None:
                    if at not in grads:
                        grads[at] = torch.zeros_like(tensors[at])
                    _part(grads[at], work.dims[at], chunk).add_(part.grad)
        return None, *map(grads.get, range(len(tensors))), *(weight.grad for weight in weights)
