"""Running a meta model on the weights that it is given.

One wrapper around every layer fetches its weights, keys its dropout, and recomputes, chunks or compiles it.
"""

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

from fstep.core import autograd, checks, rng
from fstep.core.module_dropout import KeyedDropout
from fstep.data.batch import Forest
from fstep.errors import InputError
from fstep.hf import meta_model, patch
from fstep.hf.quantized import Weights
from fstep.kernels import attention
from fstep.kernels.backends import no_cudnn_attention
from fstep.kernels.choice import HALF, Shapes, autocast, fast
from fstep.kernels.linear import LINEAR
from fstep.kernels.rounding import rounded, with_gradient
from fstep.models import chunked, experts, fused, mixers, padded, routing
from fstep.models.forward_pass import ForwardPass, Pictures
from fstep.models.layout import Chunked, Packed, planner
from fstep.models.weights import LayerWeights, Placement

BACKEND = "inductor"
_VARIANTS = 32  # of one compiled function: with and without gradients, the first layer, a single token, a teacher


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
    """A meta model on one path: packed with the forest's attention, padded with `shared`, and otherwise plain.

    `shared` names the modules that run once for each node. With `defers`, the layers leave their residual additions to
    their norms. `functional_call` binds weights by writing them into the modules, so each thread runs its own copy.
    """

    def __init__(
        self,
        model: Any,
        implementation: str | None,
        placement: Placement,
        shared: Sequence[str] = (),
        defers: bool = False,
    ) -> None:
        self.shared = shared
        self._defers = defers
        self._packed = implementation == mixers.IMPLEMENTATION
        self._placement = placement
        self._thread = _PerThread()
        self.template = meta_model.clone(model)
        """What the copies are made from. It is never run."""
        if implementation:
            self.template.config._attn_implementation = implementation
        layers = meta_model.layers(self.template)
        if embedding := meta_model.plain_embedding(self.template):
            embedding.register_forward_hook(_rows_in_fp32)
        self._fused_matrices: set[str] = set()
        if self._packed or shared:  # the plain path stays the model's own, and checks these
            fused.fuse_norms(self.template)
            fused.fuse_gates(self.template)
            fused.fuse_embeddings(self.template)
            maps = (name for name, module in self.template.named_modules() if type(module) is nn.Linear)
            self._fused_matrices = {f"{name}.weight" for name in maps}
            fused.fuse_linear_maps(self.template, layers.values())
        modules = dict(self.template.named_modules())
        head = meta_model.head_of(self.template)
        self.head_prefix = next(f"{name}." for name, module in modules.items() if module is head)
        self._head_names = _weight_names(head)
        self.layer_weight_names = {f"{name}.": _weight_names(layer, name) for name, layer in layers.items()}
        matrices = (f"{name}.weight" for name, module in modules.items() if isinstance(module, meta_model.LINEAR))
        self._matrices = frozenset(name for name in matrices if name.startswith(tuple(self.layer_weight_names)))
        self._experts = frozenset(meta_model.experts(self.template))

    @property
    def modules(self) -> _Modules:
        if self._thread.modules is None:
            self._thread.modules = self._copy()
        return self._thread.modules

    def supply(
        self, weights: Weights, dtype: torch.dtype = torch.float32, whole: bool = False, keep: bool = True
    ) -> LayerWeights:
        """Arrange `weights` by layer. With `keep`, a bf16 copy serves every call while its weight cannot change."""
        names = self.layer_weight_names, self._matrices, self._experts
        return LayerWeights(weights, self._placement, *names, dtype, whole, autograd.copies() if keep else None)

    def run(self, call: ForwardPass, tokens: Tensor, ids: Tensor, forest: Forest | None, to_head: bool) -> list[Tensor]:
        """The head's input (or, without `to_head`, the logits), then each router's logits, all with a row a token.

        With `forest` the tokens are its nodes; without, they are one sequence. `ids` are their dropout identities.
        """
        model, head, *_ = self.modules
        keep = call.split.dealt.keep if call.split else lambda rows: rows
        tokens = keep(tokens)
        call = _on_forest(call, forest, keep(ids)) if forest else attrs.evolve(call, ids=ids)
        inputs = {"input_ids": tokens[None], "use_cache": False}
        grid = padded.grid_of(call) if self.shared else None
        if grid:
            inputs["input_ids"] = tokens[grid.nodes]
            call = attrs.evolve(call, ids=ids[grid.nodes])
        elif forest:
            inputs["position_ids"] = keep(forest.depth)[None]
        features: list[Tensor] = []
        routers: list[Tensor] = []

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            features.append(inputs[0])
            raise _AtHead

        with ExitStack() as stack, suppress(_AtHead):
            if to_head:
                stack.enter_context(head.register_forward_pre_hook(stop))
            if call.routers:
                inputs["output_router_logits"] = True
                # Llama 4's base_model is the model itself, whose forward ends at the head.
                body = getattr(model, "model", model.base_model)
                stack.enter_context(body.register_forward_hook(lambda _, __, out: routers.extend(out.router_logits)))
            features.append(self.forward(call, inputs).logits)
        outputs = [grid.to_nodes(x.flatten(0, -2)) if grid else x for x in (*features, *routers)]
        return [x.reshape(len(tokens), x.shape[-1]) for x in outputs]

    def forward(self, call: ForwardPass, inputs: dict[str, Any]) -> Any:
        """What the transformers model returns for these keyword arguments."""
        model, _, _, rotaries = self.modules
        media = call.media or Pictures()
        with _restoring(rotaries), _entered(call, ""), autocast(inputs["input_ids"].device, call.weights.dtype):
            weights = {**call.weights.root, **media.towers}
            with media.entered(model):
                return functional_call(model, weights, (), {**inputs, **media.inputs}, tie_weights=False)

    def head_weights(self, call: ForwardPass) -> dict[str, Tensor]:
        return {name: call.weights.root[self.head_prefix + name] for name in self._head_names}

    def apply_head(self, dtype: torch.dtype, weights: dict[str, Tensor], features: Tensor) -> Tensor:
        head = self.modules.head
        if dtype in HALF and isinstance(head, meta_model.LINEAR) and not autograd.transformed():
            weights = weights | {"weight": with_gradient(weights["weight"], rounded(weights["weight"], dtype))}
        # An adapter on the head runs without dropout: its rows are targets, whose masks would follow the chunks.
        with autocast(features.device, dtype), KeyedDropout(lambda: None, lambda x, p, key: x):
            logits: Tensor = functional_call(head, weights, features, tie_weights=False)
        return logits.float()

    def _copy(self) -> _Modules:
        """Copy and wrap the modules. They share the template's tensors and configs, so autograd's mode is moot."""
        attributes = (value for module in self.template.modules() for value in vars(module).values())
        shared = [*self.template.parameters(), *self.template.buffers(), self.template.config]
        shared += [value for value in attributes if isinstance(value, Tensor)]
        model = meta_model.clone(self.template, shared)
        (mixers.ON_PACKED_PATH if self._packed else mixers.ON_OTHER_PATHS).bind(model)
        # The plain path stays the model's own, unless its experts are divided or must round as if they were.
        is_own = not (self._packed or self.shared or self._placement.divided or self._placement.ranks.exact)
        experts.take_over(model, always=not is_own)
        routing.watch_routers(model)
        self._placement.wrap_blocks(model)
        padded.share(model, self.shared)
        layers = {}
        for prefix in self.layer_weight_names:
            layer = model.get_submodule(prefix[:-1])
            layers[prefix] = copy.copy(layer)
            layer.forward = functools.partial(self._layer, prefix)
        for name, module in model.named_modules() if self._packed else ():
            if type(module).__name__.endswith(("RMSNorm", "LayerNorm")) and not f"{name}.".startswith(tuple(layers)):
                layers[f"{name}."] = copy.copy(module)
                module.forward = functools.partial(self._outer_norm, f"{name}.")
        rotaries = [module for module in model.modules() if hasattr(module, "rope_type") and [*module.buffers()]]
        return _Modules(model, meta_model.head_of(model), layers, rotaries)

    def _layer(self, prefix: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a layer's forward. Stock checkpointing would recompute it with the weights unbound."""
        call = ForwardPass.current()
        run = functools.partial(self._unwrapped, prefix)
        fetch = functools.partial(call.weights.fetch, prefix)
        attempts = itertools.count()

        def recomputable(*args: Any) -> Any:
            return run(call, fetch(forward=next(attempts) == 0), args, kwargs)

        with call.offload.layer() if call.offload else nullcontext():
            if chunked.applies(call):
                output = chunked.run(call, run, fetch, args, kwargs)
            elif call.execution.recompute and torch.is_grad_enabled():
                # No result depends on the global generator, and another thread may be using it.
                output = checkpoint(recomputable, *args, use_reentrant=False, preserve_rng_state=False)
            else:
                with call.weights.lend(prefix, call.offload) as weights:
                    output = run(call, weights, args, kwargs)
        if call.watch:
            call.watch.layer(prefix.removesuffix("."), (args, kwargs), output)
        return output

    def _outer_norm(self, prefix: str, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for a norm outside the layers. Whole, it would save several tensors as large as a layer's input."""
        call = ForwardPass.current()
        norm = self.modules.layers[prefix]
        if not (chunked.applies(call) and chunked.has_tokens(call, args)):
            return norm.forward(*args, **kwargs)
        weights: dict[str, Tensor] = dict(norm.named_parameters())
        with call.offload.layer() if call.offload else nullcontext():
            return chunked.run(call, functools.partial(self._unwrapped, prefix), lambda _: weights, args, kwargs)

    def _unfused(self, call: ForwardPass, weights: dict[str, Tensor]) -> frozenset[str]:
        """The matrices among `weights` that no kernel of fstep's will round."""
        names = self._matrices.intersection(weights)
        if not names or call.execution.compile:
            return names
        shapes = Shapes(weights[min(names)].device, call.weights.dtype, False)
        return names - self._fused_matrices if self._fused_matrices and fast(LINEAR, shapes) else names

    def _unwrapped(self, prefix: str, call: ForwardPass, weights: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
        """Run the layer's or the norm's own forward on `weights`."""
        if call.weights.dtype in HALF and not autograd.transformed():
            weights = weights | {name: call.weights.operand(weights[name]) for name in self._unfused(call, weights)}
        weights = {name.removeprefix(prefix): weight for name, weight in weights.items()}
        modules = self.modules  # backward may be on another thread, whose copy has had no forward
        is_layer = prefix in self.layer_weight_names
        if is_layer and call.routers and chunked.applies(call):
            patch.hook_routers(modules.model, prefix)
        with _entered(call, prefix), _compiled(modules.layers[prefix], call.execution.compile) as layer:
            run = functools.partial(functional_call, layer, weights, kwargs=kwargs, tie_weights=False)
            defers = is_layer and self._defers and not call.execution.compile
            return fused.deferring(run, args) if defers else run(args)


def _rows_in_fp32(embedding: nn.Module, inputs: object, rows: Tensor) -> Tensor:
    """The hidden states are in fp32, though a frozen embedding may be held in bf16."""
    return rows.float() if rows.dtype in HALF else rows


def _weight_names(module: nn.Module, prefix: str = "") -> list[str]:
    return [name for name, _ in module.named_parameters(prefix, remove_duplicate=False)]


def _on_forest(call: ForwardPass, forest: Forest, ids: Tensor) -> ForwardPass:
    """`call` with the forest and its layout. Where there are several chunks, each gets its layout inside a layer."""
    planned = planner(forest)
    layout = call.layout
    if call.split is None:
        layout = layout or Packed(forest, planned)
    elif not chunked.applies(call):
        (chunk,) = call.split.chunks
        layout = Chunked(chunk, chunk.stop, planned)
    return attrs.evolve(call, forest=forest, planned=planned, layout=layout, ids=ids)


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
    """Make `call` current. Dropout's draws are numbered within a site, so a recomputed layer draws the same masks."""
    call = attrs.evolve(call, site=site, draws=itertools.count(), chain=[])
    with call.entered(), no_cudnn_attention(), ExitStack() as stack:
        if call.dropout:
            stack.enter_context(KeyedDropout(call.next_key, _drop))
        stack.callback(call.chain.clear)  # the graph may hold on to `call`
        yield


def _drop(x: Tensor, p: float, key: rng.Key) -> Tensor:
    """The model's dropout, keyed by the identities of its tokens."""
    call = ForwardPass.current()
    if (rows := call.row_ids(x)) is not None:
        return call.row_mask(x, p, key, rows)(x)
    assert call.ids is not None
    sequences, length = torch.atleast_2d(call.ids).shape
    is_attention = x.ndim == 4 and (len(x), *x.shape[2:]) == (sequences, length, length)
    if is_attention and (call.ids.ndim == 2 or not call.forest):
        return attention.drop_weights(x, p, key, call.ids, torch.arange(length, device=x.device), call.head_part)
    if call.forest:
        raise mixers.UnsupportedError("it applies dropout to something other than tokens")
    return rng.drop(x, p, key, call.ids[-1], torch.arange(x.numel(), device=x.device))


def check(dropout: bool, device: torch.device) -> None:
    """Refuse `execution.compile` where it cannot work."""
    if dropout:
        raise InputError(
            "execution.compile cannot trace the keyed dropout that makes a run repeatable. Leave it out, or set "
            "model.dropout = false and lora.dropout = 0."
        )
    if device.type == "cpu" and not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++"))):
        raise InputError("execution.compile needs a C++ compiler on CPU. Install g++, or leave the key out.")


@contextmanager
def _compiled(layer: nn.Module, on: bool) -> Iterator[nn.Module]:
    """`layer`, compiled if `on`. Attention stays outside, so no graph depends on the forest.

    Weights are inputs and sizes are symbols, so one compilation serves every layer and length.
    """
    if not on:
        yield layer
        return
    if "_fstep_compiled" not in vars(layer):
        twin = copy.copy(layer)
        forward: Any = type(layer).forward
        while hasattr(forward, "__wrapped__"):  # a decorator would be traced up to the attention, for an empty graph
            torch._dynamo.eval_frame.skip_code(forward.__code__)
            forward = forward.__wrapped__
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


class OwnCache:
    """Runs one prompt's samples through the model's own cache. They are equally long, so nothing is padded."""

    def __init__(self, runner: Runner, call: ForwardPass, to_head: bool) -> None:
        self._runner = runner
        self._call = call
        self._to_head = to_head
        self._cache: dict[str, Any] = {}

    def feed(self, tokens: Tensor) -> Tensor:
        """The logits that follow `tokens`, [rows, new tokens]. The first call gives the prompt, as one row."""
        with ExitStack() as stack:
            if self._to_head:
                head = self._runner.modules.head
                stack.enter_context(head.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:], *inputs[1:])))
            output = self._runner.forward(self._call, {"input_ids": tokens, "use_cache": True, **self._cache})
        name = next(name for name in ("cache", "past_key_values", "cache_params") if name in output)
        self._cache = {name: output[name]}
        logits: Tensor = output.logits[:, -1]
        return logits.float()

    def select(self, rows: list[int], device: torch.device) -> None:
        """Go on with these rows. One that is named several times forks."""
        for cache in self._cache.values():
            cache.reorder_cache(torch.tensor(rows, device=device))
