"""Running a meta model on the weights that it is given, with one wrapper around every layer."""

import copy
import functools
import itertools
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.fx.experimental import _config as shape_config
from torch.utils.checkpoint import checkpoint

from fstep.core import autograd as constancy
from fstep.core import checks
from fstep.core.module import KeyedDropout
from fstep.data.batch import Forest
from fstep.errors import InputError
from fstep.hf import meta_model
from fstep.hf.quantized import Weights
from fstep.kernels.backends import no_cudnn_attention
from fstep.kernels.choice import autocast
from fstep.models import binding, dropout
from fstep.models import fused as gates
from fstep.models import fused as linear
from fstep.models import fused as norms
from fstep.models import fused as residual
from fstep.models import mixers as attention
from fstep.models import padded as general
from fstep.models import recompute as chunked
from fstep.models.forward_pass import ForwardPass, Shown
from fstep.models.weights import LayerWeights, Placement

# `torch.compile`, inside the wrapper of each layer. Attention stays outside, so no graph depends on the forest.


BACKEND = "inductor"
_VARIANTS = 32  # of one function: with and without gradients, the first layer, a single token, a teacher


def check(dropout: bool, device: torch.device) -> None:
    if dropout:
        raise InputError(
            "execution.compile cannot trace the keyed dropout that makes a run repeatable. Leave it out, or set "
            "model.dropout = false and lora.dropout = 0."
        )
    if device.type == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++"))):
        raise InputError("execution.compile needs a C++ compiler on CPU. Install g++, or leave the key out.")


@contextmanager
def compiled(layer: nn.Module, on: bool) -> Iterator[nn.Module]:
    """Weights are inputs and sizes are symbols, so one compilation serves every layer and length."""
    if not on:
        yield layer
        return
    if "_fstep_compiled" not in vars(layer):
        twin = copy.copy(layer)
        _skip_decorators(type(layer).forward)
        twin.compile(dynamic=True, backend=BACKEND)
        vars(layer)["_fstep_compiled"] = twin  # not by setattr, which would make it a child
    # Recomputation must meet the graph that forward met, and backward has no module hook.
    with (
        checks.watching_modules(False),
        torch._dynamo.config.patch(recompile_limit=_VARIANTS),
        # Or sizes that were equal by chance in the first call would share a symbol.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield vars(layer)["_fstep_compiled"]


def _skip_decorators(forward: Any) -> None:
    """Each would be traced as far as the attention, only to give an empty graph."""
    while hasattr(forward, "__wrapped__"):
        torch._dynamo.eval_frame.skip_code(forward.__code__)
        forward = forward.__wrapped__


class _AtHead(Exception):  # a signal, not an error
    pass


class _Modules(NamedTuple):
    """One thread's copy of the meta model."""

    model: Any
    head: nn.Module
    layers: dict[str, nn.Module]
    """By prefix, without their wrapper. On the packed path, the norms outside the layers are here too."""
    rotaries: list[nn.Module]


class _PerThread(threading.local):
    modules: _Modules | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _PerThread, ()  # a copy of a runner makes its own modules


class Runner:
    """A meta model on one path. With the forest's attention it is packed; with `shared`, the modules that run once for
    each node, it is padded; otherwise it is plain.

    `functional_call` binds the weights by writing them into the modules, so each thread runs a copy of its own.
    """

    def __init__(
        self,
        model: Any,
        implementation: str | None,
        placement: Placement,
        shared: Sequence[str] = (),
        defers: bool = False,
    ) -> None:
        """With `defers`, the layers' residual additions are left to their norms."""
        self._defers = defers
        self.shared, self._packed = shared, implementation == attention.IMPLEMENTATION
        self.template = meta_model.clone(model)
        """What the copies are made from. It is never run."""
        if implementation:
            self.template.config._attn_implementation = implementation
        if self._packed or shared:  # the plain path stays the model's own, and checks these
            norms.install(self.template)
            gates.gates_install(self.template)
            linear.linear_install(self.template, meta_model.layers(self.template).values())
        self._placement, self._thread = placement, _PerThread()
        modules, head = dict(self.template.named_modules()), meta_model.head_of(self.template)
        self.head_prefix = next(f"{name}." for name, module in modules.items() if module is head)
        self._head_places = _places(head)
        layers = meta_model.layers(self.template).items()
        self.layer_places = {f"{name}.": [f"{name}.{place}" for place in _places(layer)] for name, layer in layers}
        maps = (f"{name}.weight" for name, module in modules.items() if isinstance(module, meta_model.LINEAR))
        self._matrices = frozenset(place for place in maps if place.startswith(tuple(self.layer_places)))
        self._experts = frozenset(meta_model.experts(self.template))

    @property
    def modules(self) -> _Modules:
        """This thread's."""
        if self._thread.modules is None:
            self._thread.modules = self._copy()
        return self._thread.modules

    def supply(
        self, weights: Weights, dtype: torch.dtype = torch.float32, whole: bool = False, keep: bool = True
    ) -> LayerWeights:
        """With `keep`, a weight's bf16 copy serves every call for as long as the weight cannot change."""
        places = self.layer_places, self._matrices, self._experts
        return LayerWeights(weights, self._placement, *places, dtype, whole, constancy.copies() if keep else None)

    def run(self, call: ForwardPass, tokens: Tensor, ids: Tensor, forest: Forest | None, to_head: bool) -> list[Tensor]:
        """The head's input (or, without `to_head`, the logits), then each router's logits, all with a row a token.

        With `forest` the tokens are its nodes; without, they are one sequence. `ids` are their dropout identities.
        """
        model, head, *_ = self.modules
        found: list[Tensor] = []
        routers: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            found.append(inputs[0])
            raise _AtHead

        keep = call.split.dealt.keep if call.split else lambda rows: rows
        tokens, call = keep(tokens), attrs.evolve(call, forest=forest, ids=keep(ids))
        inputs = {"input_ids": tokens[None], "use_cache": False}
        if grid := call.planned(general.grid) if self.shared else None:
            inputs["input_ids"], call = tokens[grid.nodes], attrs.evolve(call, ids=ids[grid.nodes])
        elif forest:
            inputs["position_ids"] = keep(forest.depth)[None]
        with ExitStack() as stack, suppress(_AtHead):
            if to_head:
                stack.enter_context(head.register_forward_pre_hook(stop))
            if call.routers:
                inputs["output_router_logits"] = True
                # Llama 4's base_model is the model itself, whose forward ends at the head.
                collect = getattr(model, "model", model.base_model).register_forward_hook
                stack.enter_context(collect(lambda _, __, out: routers.extend(out.router_logits)))
            found.append(self.forward(call, inputs).logits)
        outputs = [grid.to_nodes(x.flatten(0, -2)) if grid else x for x in (*found, *routers)]
        return [x.reshape(len(tokens), x.shape[-1]) for x in outputs]

    def forward(self, call: ForwardPass, inputs: dict[str, Any]) -> Any:
        """What the transformers model returns for these keyword arguments."""
        model, _, _, rotaries = self.modules
        with _restoring(rotaries), _entered(call, ""), autocast(inputs["input_ids"].device, call.weights.dtype):
            weights, media = dict(call.weights.root), call.media or Shown()
            with media.entered(model):
                return functional_call(
                    model, {**weights, **media.towers}, (), {**inputs, **media.inputs}, tie_weights=False
                )

    def head_weights(self, call: ForwardPass) -> dict[str, Tensor]:
        return {place: call.weights.root[self.head_prefix + place] for place in self._head_places}

    def apply_head(self, dtype: torch.dtype, weights: dict[str, Tensor], features: Tensor) -> Tensor:
        head = self.modules.head
        # An adapter on the head runs without dropout: its rows are targets, whose masks would follow the chunks.
        with autocast(features.device, dtype), KeyedDropout(lambda: None, lambda x, p, key: x):
            logits: Tensor = functional_call(head, weights, features, tie_weights=False)
        return logits.float()

    def _copy(self) -> _Modules:
        """It shares the template's tensors and configs, so it is the same under any autograd mode."""
        held = (value for module in self.template.modules() for value in vars(module).values())
        shared = [*self.template.parameters(), *self.template.buffers(), self.template.config]
        shared += [value for value in held if isinstance(value, Tensor)]
        model = meta_model.clone(self.template, shared)
        binding.bind(model, self._packed)
        self._placement.wrap_blocks(model)
        general.share(model, self.shared)
        layers = {}
        for prefix in self.layer_places:
            layer = model.get_submodule(prefix[:-1])
            layers[prefix], layer.forward = copy.copy(layer), functools.partial(self._layer, prefix)
        for name, norm in model.named_modules() if self._packed else ():
            if chunked.is_norm(norm) and not f"{name}.".startswith(tuple(layers)):
                layers[f"{name}."], norm.forward = copy.copy(norm), functools.partial(self._norm, f"{name}.")
        rotaries = [module for module in model.modules() if hasattr(module, "rope_type") and [*module.buffers()]]
        return _Modules(model, meta_model.head_of(model), layers, rotaries)

    def _layer(self, prefix: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a layer's forward."""
        output = self._run_layer(prefix, args, kwargs)
        if watch := ForwardPass.current().watch:
            watch.layer(prefix.removesuffix("."), (args, kwargs), output)
        return output

    def _run_layer(self, prefix: str, args: Any, kwargs: Any) -> Any:
        """Gather, dequantize, call and recompute. Stock checkpointing would recompute with the weights unbound."""
        call, attempts = ForwardPass.current(), itertools.count()

        def recomputable(*args: Any) -> Any:
            return self._unwrapped(prefix, call, call.weights.fetch(prefix, forward=next(attempts) == 0), args, kwargs)

        with call.offload.layer() if call.offload else nullcontext():
            if chunked.applies(call):
                fetch = functools.partial(call.weights.fetch, prefix)
                return chunked.run(call, functools.partial(self._unwrapped, prefix), fetch, args, kwargs)
            if call.execution.recompute and torch.is_grad_enabled():
                # No result depends on the global generator, and another thread may be using it.
                return checkpoint(recomputable, *args, use_reentrant=False, preserve_rng_state=False)
            with call.weights.lend(prefix, call.offload) as tensors:
                return self._unwrapped(prefix, call, tensors, args, kwargs)

    def _norm(self, prefix: str, /, *args: Any, **kwargs: Any) -> Any:
        """One that lies outside the layers. Whole, it would save several tensors as large as a layer's input."""
        call, norm = ForwardPass.current(), self.modules.layers[prefix]
        if not (chunked.applies(call) and chunked.has_tokens(call, args)):
            return norm.forward(*args, **kwargs)
        tensors: dict[str, Tensor] = dict(norm.named_parameters())
        with call.offload.layer() if call.offload else nullcontext():
            return chunked.run(call, functools.partial(self._unwrapped, prefix), lambda _: tensors, args, kwargs)

    def _unwrapped(self, prefix: str, call: ForwardPass, tensors: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
        own = {place.removeprefix(prefix): tensor for place, tensor in tensors.items()}
        modules = self.modules  # backward may be on another thread than forward was
        if call.routers and call.carry and prefix in self.layer_places:
            chunked.watch_routers(modules.model, prefix)
        with _entered(call, prefix), compiled(modules.layers[prefix], call.execution.compile) as layer:
            run = functools.partial(functional_call, layer, own, kwargs=kwargs, tie_weights=False)
            defers = self._defers and prefix in self.layer_places and not call.execution.compile
            return residual.deferring(run, args) if defers else run(args)


def _places(module: nn.Module) -> list[str]:
    return [place for place, _ in module.named_parameters(remove_duplicate=False)]


@contextmanager
def _restoring(rotaries: list[Any]) -> Iterator[None]:
    """Dynamic RoPE and LongRoPE rewrite their frequencies as they run. Let them do it to copies."""
    saved = [(module, dict(vars(module))) for module in rotaries]
    for module in rotaries:
        module._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}  # noqa: SLF001
    try:
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


@contextmanager
def _entered(call: ForwardPass, site: str) -> Iterator[None]:
    call = call.at(site)
    with call.entered(), no_cudnn_attention(), ExitStack() as stack:
        if call.dropout:
            stack.enter_context(KeyedDropout(call.next_key, dropout.drop))
        stack.callback(call.chain.clear)  # the graph may hold on to `call`
        yield
