"""Faster forwards for a model's norms, gated MLPs, linear maps, embeddings and rotations.

A module is fused only if it is seen to compute the usual formula, and its shortcut may still decline any call.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fstep.core.rng import Key
from fstep.hf import patch
from fstep.kernels import fp8, gradient_sums, mixed_linear
from fstep.kernels.choice import Function, Shapes, choose, fast
from fstep.kernels.elementwise import ACTIVATIONS, ADD_NORM, GATE, NORM, ROTARY, GateSizes, RotarySizes
from fstep.kernels.linear import LINEAR, LOW_RANK, Matrix, Update
from fstep.models.forward_pass import ForwardPass
from fstep.models.replay import Recording

Shortcut = Callable[..., Any]
"""`shortcut(module, *settings, x)`. Where it returns None, the module's own forward runs."""

_MLP_CHILDREN = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def _add_shortcut(module: nn.Module, shortcut: Shortcut, *settings: object) -> None:
    module.__class__ = _with_shortcut(cast(Any, type(module)), shortcut, settings)


@functools.cache
def _with_shortcut(original: Any, shortcut: Shortcut, settings: tuple[object, ...]) -> type[nn.Module]:
    """A subclass whose forward tries `shortcut` first.

    With a class, compiled layers share their code. The compiler gets the original forward, and fuses that.
    """

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        usual = len(args) == 1 and not kwargs and not torch.compiler.is_compiling()
        output = shortcut(self, *settings, args[0]) if usual else None
        return original.forward(self, *args, **kwargs) if output is None else output

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (original, shortcut, settings), self.__getstate__()

    return type(original.__name__, (original,), {"forward": forward, "__reduce__": reduce})


def _blank(original: Any, shortcut: Shortcut, settings: tuple[object, ...]) -> nn.Module:
    """An empty instance for pickle, which cannot find a class that was made at run time."""
    return object.__new__(_with_shortcut(original, shortcut, settings))


def fuse_norms(model: Any) -> None:
    for module in model.modules():
        if formula := _as_rms_norm(module):
            _add_shortcut(module, _norm, *formula)


def _as_rms_norm(module: nn.Module) -> tuple[float, float] | None:
    """(eps, offset), if the module is seen to give (weight + offset) x / sqrt(mean(x^2) + eps)."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    params = dict(module.named_parameters())
    if not isinstance(eps, float) or eps <= 0 or [*params] != ["weight"] or params["weight"].ndim != 1:
        return None
    if [*module.children(), *module.buffers()]:
        return None
    weight, *rows = torch.randn(3, len(params["weight"]), generator=torch.Generator().manual_seed(0))
    x = torch.stack([rows[0] * eps**0.5, 100 * (rows[1] + 1)])[None]  # where eps shows, and where a mean would
    with suppress(Exception):
        output = functional_call(module, {"weight": weight}, x)
        for offset in (0.0, 1.0):
            if torch.allclose(output, functional.rms_norm(x, weight.shape, weight + offset, eps), 1e-5, 1e-6):
                return eps, offset
    return None


def _norm(module: Any, eps: float, offset: float, x: "Tensor | Residual") -> Any:
    if isinstance(x, Residual):
        return _add_and_norm(module, eps, offset, x)
    weight = module.weight
    if weight.dtype != torch.float32 or x.shape[-1:] != weight.shape:
        return None
    kernel = fast(NORM, Shapes.of(x, x.shape[-1]))
    return kernel and kernel(x, weight + offset if offset else weight, eps)


def _add_and_norm(module: Any, eps: float, offset: float, x: "Residual") -> Any:
    weight = module.weight
    usual = weight.dtype == x.base.dtype == torch.float32 and x.base.shape[-1:] == weight.shape
    usual &= x.branch is None or x.branch.shape == x.base.shape
    kernel = fast(ADD_NORM, Shapes.of(x.base, len(weight))) if usual else None
    if kernel is None:
        return module.forward(x.tensor())
    # Later uses take the kernel's sum, so that their gradient reaches its backward.
    output, x.base = kernel(x.base, x.branch, weight + offset if offset else weight, eps)
    x.branch = None
    return output


@attrs.define(eq=False)
class Residual:
    """The hidden states `base + branch`, whose addition is left to the norm that follows it.

    It can only be added to and given to a fused norm, so a layer that does anything else with it raises. The probe
    tries it, and leaves such a model its tensors.
    """

    base: Tensor
    branch: Tensor | None = None

    def __add__(self, branch: Tensor) -> "Residual":
        return Residual(self.tensor(), branch)

    __radd__ = __add__

    def tensor(self) -> Tensor:
        if self.branch is not None:
            self.base = self.base + self.branch
            self.branch = None
        return self.base


def deferring(layer: Callable[[tuple[Any, ...]], Any], args: tuple[Any, ...]) -> Any:
    """`layer(args)`, with a `Residual` for the hidden states, which are its first argument and first result."""
    output = layer((Residual(args[0]), *args[1:]))
    return (output[0].tensor(), *output[1:]) if isinstance(output, tuple) else output.tensor()


def fuse_gates(model: Any) -> None:
    for module in model.modules():
        if {name for name, _ in module.named_children()} == _MLP_CHILDREN and (formula := _as_gated_mlp(module)):
            _add_shortcut(module, _gated_mlp, *formula)


def _as_gated_mlp(module: Any) -> tuple[str, bool] | None:
    """The activation's name, if with stand-ins for its maps the module gives down(activation(gate(x)) up(x)).

    It also says whether `up` runs first, since adapters draw their dropout masks in the order that they run.
    """
    x, gate, up, down = torch.randn(4, 1, 16, 16, generator=Key(0).generator())
    gate, up = (x * torch.logspace(-1, 3, 16) for x in (gate, up))  # large enough for a clamp to show
    order: list[Tensor] = []

    def times(by: Tensor, x: Tensor) -> Tensor:
        order.append(by)
        return x * by

    twin = copy.copy(module)
    vars(twin).update(gate_proj=lambda x: times(gate, x), up_proj=lambda x: times(up, x), down_proj=lambda x: x @ down)
    with suppress(Exception):
        output = twin(x)
        for name, activation in ACTIVATIONS.items():
            error = (output - GATE.reference(name, x * gate, x * up) @ down).norm()
            if torch.allclose(twin.act_fn(x), activation(x), 1e-5, 1e-6) and error <= 1e-5 * output.norm():
                return name, order[0] is up
    return None


def _gated_mlp(module: Any, activation: str, up_first: bool, x: Tensor) -> Any:
    if up_first:
        up, gate = module.up_proj(x), module.gate_proj(x)
    else:
        gate, up = module.gate_proj(x), module.up_proj(x)
    kernel = choose(GATE, Shapes(x.device, gate.dtype, GateSizes(activation, gate.shape[-1])))
    return module.down_proj(module.act_fn(gate) * up if kernel is GATE.reference else kernel(activation, gate, up))


def fuse_linear_maps(model: Any, layers: Iterable[nn.Module] = ()) -> None:
    """Give every plain adapter `_LoraVariant`. In `layers`, a kernel may take over whole linear maps."""
    inside = {module for layer in layers for module in layer.modules()}
    for module in model.modules():  # an adapter comes before its base layer
        if patch.is_lora_linear(module) and not module.lora_variant and not any(module.lora_bias.values()):
            module.lora_variant.update(dict.fromkeys(module.lora_A, _LoraVariant))
            if module in inside and type(module.base_layer) is nn.Linear:
                _add_shortcut(module, _adapted_linear, *module.lora_A)
        elif module in inside and type(module) is nn.Linear:
            _add_shortcut(module, _linear)


def fuse_embeddings(model: Any) -> None:
    for module in model.modules():
        if type(module) is nn.Embedding and not (module.max_norm or module.scale_grad_by_freq or module.sparse):
            _add_shortcut(module, _embedding)


def _embedding(module: Any, tokens: Tensor) -> Tensor | None:
    applies = tokens.is_cpu and tokens.ndim and module.weight.requires_grad and torch.is_grad_enabled()
    return gradient_sums.embedding(tokens, module.weight, module.padding_idx) if applies else None


def runs_in_fp8(layers: Iterable[nn.Module]) -> bool:
    """Whether any of these layers' linear maps suits FP8."""
    maps = (module for layer in layers for module in layer.modules() if isinstance(module, nn.Linear))
    return any(fp8.suits(module.weight) for module in maps)


def _linear(module: Any, x: Tensor) -> Any:
    call = ForwardPass.current()
    kernel = _linear_kernel(call, x, adapted=False)
    return kernel and kernel(x, call.weights.matrix(module.weight), module.bias, None)


def _adapted_linear(module: Any, adapter: str, x: Tensor) -> Any:
    call = ForwardPass.current()
    kernel = _linear_kernel(call, x, adapted=True)
    if kernel is None:
        return None
    dropout = module.lora_dropout[adapter]
    mask = None
    if isinstance(dropout, nn.Dropout) and dropout.training:
        if (rows := call.row_ids(x)) is None:
            return None
        if key := call.next_key():
            mask = call.row_mask(x, dropout.p, key, rows)
    down, up = (call.weights.matrix(factor[adapter].weight) for factor in (module.lora_A, module.lora_B))
    update = Update(down, up, module.scaling[adapter], mask)
    return kernel(x, call.weights.matrix(module.base_layer.weight), module.base_layer.bias, update)


def _linear_kernel(call: ForwardPass, x: Tensor, adapted: bool) -> Function | None:
    """The fast kernel for `x`, if any. There is none where the model has left the run's precision, as a router may."""
    shapes = Shapes.of(x, adapted)
    if shapes.dtype != call.weights.dtype:
        return None
    if isinstance(call.layout, Recording):
        return call.layout.linear
    kernel = fast(LINEAR, shapes)
    return _chained if kernel is mixed_linear.linear or call.execution.precision == "fp8" else kernel


def _chained(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    """A linear map that hands its input on to the next with the same one, as from the queries' map to the keys'."""
    call = ForwardPass.current()
    if call.execution.precision == "fp8":
        weight = call.weights.in_fp8(weight)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return mixed_linear.linear(x, weight, bias, update)
    last, version, handed_on = call.chain or (None, 0, x)
    source = handed_on if last is x and version == x._version else x
    output, handed_on = mixed_linear.chained(source, weight, bias, update)
    call.chain[:] = x, x._version, handed_on
    return output


class _LoraVariant:
    """A variant, in peft's sense, that adds the update without making a scaled copy of the layer's output."""

    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        down, up = module.lora_A[active_adapter].weight, module.lora_B[active_adapter].weight
        scale = module.scaling[active_adapter]
        x = module.lora_dropout[active_adapter](x).reshape(-1, x.shape[-1])
        flat = result.reshape(-1, result.shape[-1])
        shapes = Shapes.of(x)
        if result.dtype != shapes.dtype:  # such as a router that keeps its output in fp32
            return torch.add(flat, x @ down.T @ up.T, alpha=scale).view(result.shape)
        add = LOW_RANK.reference if torch.compiler.is_compiling() else choose(LOW_RANK, shapes)
        updated: Tensor = add(flat, x, down, up, scale)
        return updated.view(result.shape)


def rotate(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `original`, a model's `apply_rotary_pos_emb`."""
    if not torch.compiler.is_compiling() and len(args) == 4 and not kwargs and _are_usual_arguments(*args):
        q, k, cos, _ = args
        sizes = RotarySizes(q.shape[1], k.shape[1], q.shape[3], cos.shape[2])
        if _is_usual_rotation(original, sizes) and (kernel := fast(ROTARY, Shapes.of(q, sizes))):
            return kernel(*args)
    return original(*args, **kwargs)


def _are_usual_arguments(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not all(isinstance(x, Tensor) for x in (q, k, cos, sin)) or cos.requires_grad or sin.requires_grad:
        return False
    return bool(q.ndim == 4 and q.shape[2:] == k.shape[2:] and cos.shape[:-1] == (len(q), q.shape[2]))


@functools.cache
def _is_usual_rotation(original: Function, sizes: RotarySizes) -> bool:
    """Whether `original` gives what the kernel does, which reads only the first half of the angles."""
    try:
        arguments = [x.detach() for x in ROTARY.example(Shapes(torch.device("cpu"), torch.float32, sizes))]
        pairs = zip(original(*arguments), ROTARY.reference(*arguments), strict=True)
        return all(torch.allclose(output, expected, 1e-5, 1e-5) for output, expected in pairs)
    except Exception:
        return False
