"""Running a skeleton on the weights it is given, with one wrapper around every layer."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from fstep.core import rng
from fstep.core.functional import KeyedDropout
from fstep.data.batch.forest import Forest
from fstep.kernels import reference
from fstep.models import meta_model
from fstep.models.forward import lora, norms
from fstep.models.forward.compiling import compiled
from fstep.models.forward.layer_weights import LayerWeights
from fstep.models.mixers import attention
from fstep.models.mixers.kv_cache import KVCache
from fstep.models.placement import PART, Part, Placement
from fstep.models.quantized import Weights


@attrs.frozen(eq=False)
class Call:
    """Everything that one forward pass depends on, beside its tokens. Recomputation closes over it."""

    supply: LayerWeights
    key: rng.Key | None = None
    dropout: bool = True
    """Whether the model may call dropout. Watching for it slows every operation a little."""
    recompute: bool = False
    routers: bool = False
    """Whether to collect the router logits of a mixture of experts."""
    compile: bool = False
    cache: KVCache | None = None
    plans: dict[Any, Any] = attrs.field(factory=dict)
    windows: dict[int | None, int | None] = attrs.field(factory=dict)
    dropped: set[str] = attrs.field(factory=set)
    """Filled with the layers that applied dropout."""


class _AtHead(Exception):  # a signal, not an error
    pass


class Runner:
    """A private copy of a skeleton, with one attention implementation and its layers wrapped."""

    def __init__(self, model: Any, implementation: str | None, placement: Placement) -> None:
        self.model = copy.deepcopy(model)
        if implementation:
            self.model.config._attn_implementation = implementation
        if implementation == attention.IMPLEMENTATION:  # the plain path stays the model's own, and checks these
            norms.install(self.model)
            lora.install(self.model)
        self.head = meta_model.head_of(self.model)
        self._prefixes = {module: name + "." for name, module in self.model.named_modules()}
        self._running: tuple[Call, Tensor, Forest | None] | None = None
        self._rotaries = [module for module in self.model.modules() if hasattr(module, "rope_type")]
        self._placement = placement
        placement.wrap_blocks(self.model)
        layers = meta_model.layers(self.model)
        self._layers = {f"{name}.": [f"{name}.{place}" for place in _places(layer)] for name, layer in layers.items()}
        linear = (f"{name}.weight" for name, part in self.model.named_modules() if isinstance(part, meta_model.LINEAR))
        self._matrices = frozenset(place for place in linear if place.startswith(tuple(self._layers)))
        for layer in layers.values():
            layer.forward = functools.partial(self._layer, self._prefixes[layer], copy.copy(layer))

    def supply(self, weights: Weights, dtype: torch.dtype = torch.float32, whole: bool = False) -> LayerWeights:
        return LayerWeights(weights, self._placement, self._layers, self._matrices, dtype, whole)

    def run(self, call: Call, tokens: Tensor, ids: Tensor, forest: Forest | None, to_head: bool) -> list[Tensor]:
        """The head's input (or, without `to_head`, the logits), then each router's logits, all with a row a token.

        With `forest` the tokens are its nodes; without, they are one sequence. `ids` are their dropout identities.
        """
        found: list[Tensor] = []
        routers: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            found.append(inputs[0])
            raise _AtHead

        inputs = {"input_ids": tokens[None], "use_cache": False}
        if forest:
            inputs["position_ids"] = forest.depth[None]
        with ExitStack() as stack, suppress(_AtHead):
            if to_head:
                stack.enter_context(self.head.register_forward_pre_hook(stop))
            if call.routers:
                inputs["output_router_logits"] = True
                # Llama 4's base_model is the model itself, whose forward ends at the head.
                collect = getattr(self.model, "model", self.model.base_model).register_forward_hook
                stack.enter_context(collect(lambda _, __, out: routers.extend(out.router_logits)))
            stack.enter_context(self._during((call, ids, forest)))
            stack.enter_context(_scope("", call, ids, forest))
            stack.enter_context(_autocast(tokens, call.supply.dtype))
            found.append(functional_call(self.model, dict(call.supply.root), (), inputs, tie_weights=False).logits)
        return [x.reshape(len(tokens), x.shape[-1]) for x in (*found, *routers)]

    def head_weights(self, call: Call) -> dict[str, Tensor]:
        return {place: call.supply.root[self._prefixes[self.head] + place] for place in _places(self.head)}

    def apply_head(self, dtype: torch.dtype, weights: dict[str, Tensor], features: Tensor) -> Tensor:
        # An adapter on the head runs without dropout: its rows are targets, whose masks would follow the chunks.
        with _autocast(features, dtype), KeyedDropout(lambda: None, lambda x, p, key: x):
            logits: Tensor = functional_call(self.head, weights, features, tie_weights=False)
        return logits.float()

    def _layer(self, prefix: str, unwrapped: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Gather, dequantize, call and recompute. Stock checkpointing would recompute with the weights unbound."""
        assert self._running is not None
        call, ids, forest = self._running
        attempts = itertools.count()

        def run(tensors: dict[str, Tensor], *args: Any) -> Any:
            own = {place.removeprefix(prefix): tensor for place, tensor in tensors.items()}
            with _scope(prefix, call, ids, forest), compiled(unwrapped, call.compile) as layer:
                return functional_call(layer, own, args, kwargs, tie_weights=False)

        def recomputable(*args: Any) -> Any:
            return run(call.supply.fetch(prefix, forward=next(attempts) == 0), *args)

        if call.recompute and torch.is_grad_enabled():
            return checkpoint(recomputable, *args, use_reentrant=False)
        with call.supply.lend(prefix) as tensors:
            return run(tensors, *args)

    @contextmanager
    def _during(self, running: tuple[Call, Tensor, Forest | None]) -> Iterator[None]:
        """Dynamic RoPE and LongRoPE rewrite their frequencies as they run. Let them do it to copies."""
        saved = [(module, dict(vars(module))) for module in self._rotaries]
        for module in self._rotaries:
            module._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}
        self._running = running
        try:
            yield
        finally:
            self._running = None
            for module, attributes in saved:
                vars(module).clear()
                vars(module).update(attributes)


def _places(module: nn.Module) -> list[str]:
    return [place for place, _ in module.named_parameters(remove_duplicate=False)]


def _autocast(like: Tensor, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return torch.autocast(like.device.type, torch.bfloat16, enabled=dtype != torch.float32)


@contextmanager
def _scope(site: str, call: Call, ids: Tensor, forest: Forest | None) -> Iterator[None]:
    """Dropout sites are numbered within their layer, so a recomputed layer draws the same masks."""
    sites = itertools.count()

    def next_key() -> rng.Key | None:
        call.dropped.add(site)
        return call.key and call.key.fold(site, next(sites))

    with Part(whole=call.supply.whole).entered(), ExitStack() as stack:
        if forest:
            scope = attention.Scope(forest, next_key, call.windows, call.cache, call.plans)
            stack.callback(attention.SCOPE.reset, attention.SCOPE.set(scope))
        if call.dropout:
            stack.enter_context(KeyedDropout(next_key, _drop(ids, packed=bool(forest))))
        yield


def _drop(ids: Tensor, packed: bool) -> Callable[[Tensor, float, rng.Key], Tensor]:
    def drop(x: Tensor, p: float, key: rng.Key) -> Tensor:
        if x.shape[:-1] in ((1, len(ids)), (len(ids),)):
            columns = torch.arange(x.shape[-1], device=x.device) + PART.get().features * x.shape[-1]
            return rng.drop(x, p, key, ids, columns)
        if packed:
            raise attention.UnsupportedError("it applies dropout to something other than tokens")
        if x.ndim == 4 and (x.shape[0], *x.shape[2:]) == (1, len(ids), len(ids)):
            return reference.drop_weights(x, p, key, ids, torch.arange(len(ids), device=x.device), PART.get().heads)
        return rng.drop(x, p, key, ids[-1], torch.arange(x.numel(), device=x.device))

    return drop
