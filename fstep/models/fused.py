"""Giving a module a faster forward, which may decline any call."""

import copy
import functools
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import attrs
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from fstep.core.rng import Key
from fstep.kernels import fp8, mixed_linear
from fstep.kernels.choice import Function, Shapes, choose, fast
from fstep.kernels.elementwise import ACTIVATIONS, ADD_NORM, GATE, NORM, ROTARY, GateSizes, RotarySizes
from fstep.kernels.linear import LINEAR, LOW_RANK, Matrix, Update
from fstep.models import dropout
from fstep.models.forward_pass import ForwardPass

Shortcut = Callable[..., Any]
"""`shortcut(module, *settings, x)`. Where it returns None, the module's own forward runs."""


def give(module: nn.Module, shortcut: Shortcut, *settings: object) -> None:
    module.__class__ = _with_shortcut(cast(Any, type(module)), shortcut, settings)


@functools.cache
def _with_shortcut(original: Any, shortcut: Shortcut, settings: tuple[object, ...]) -> type[nn.Module]:
    """A class, so that compiled layers share their code. The compiler gets the module's own, and fuses that."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        usual = len(args) == 1 and not kwargs and not torch.compiler.is_compiling()
        output = shortcut(self, *settings, args[0]) if usual else None
        return original.forward(self, *args, **kwargs) if output is None else output

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (original, shortcut, settings), self.__getstate__()

    return type(original.__name__, (original,), {"forward": forward, "__reduce__": reduce})


def _blank(original: Any, shortcut: Shortcut, settings: tuple[object, ...]) -> nn.Module:
    """For pickle, which cannot find a class that was made at run time."""
    return object.__new__(_with_shortcut(original, shortcut, settings))


# Putting off a layer's residual additions, so that each is made by the norm that follows it.
#
# The layer's own code runs, with a `Residual` for its hidden states. That can only be added to and given to a fused
# norm,
# so a layer that does anything else with it raises. The probe tries it, and leaves such a model its tensors.


@attrs.define(eq=False)
class Residual:
    """The hidden states `base + branch`."""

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

    def normalized(self, add_norm: Callable[..., tuple[Tensor, Tensor]], weight: Tensor, eps: float) -> Tensor:
        """The norm's output. Later uses take the kernel's sum, so that their gradient reaches its backward."""
        output, self.base = add_norm(self.base, self.branch, weight, eps)
        self.branch = None
        return output


def deferring(layer: Callable[[tuple[Any, ...]], Any], args: tuple[Any, ...]) -> Any:
    """`layer(args)`, whose first argument and first result are the hidden states."""
    output = layer((Residual(args[0]), *args[1:]))
    return (output[0].tensor(), *output[1:]) if isinstance(output, tuple) else output.tensor()


# A fused rotation of queries and keys, for a model whose own is seen to be the usual one.


def rotate(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of `own`, transformers' `apply_rotary_pos_emb`."""
    if not torch.compiler.is_compiling() and len(args) == 4 and not kwargs and _usual_call(*args):
        q, k, cos, _ = args
        sizes = RotarySizes(q.shape[1], k.shape[1], q.shape[3], cos.shape[2])
        if _is_usual(own, sizes) and (kernel := fast(ROTARY, Shapes.of(q, sizes))):
            return kernel(*args)
    return own(*args, **kwargs)


def _usual_call(q: Any, k: Any, cos: Any, sin: Any) -> bool:
    if not all(isinstance(x, Tensor) for x in (q, k, cos, sin)):
        return False
    fixed = not (cos.requires_grad or sin.requires_grad)
    return fixed and q.ndim == 4 and q.shape[2:] == k.shape[2:] and cos.shape[:-1] == (len(q), q.shape[2])


@functools.cache
def _is_usual(own: Callable[..., Any], sizes: RotarySizes) -> bool:
    """The kernel reads only the first half of the angles, so the model's must do no more with the second."""
    try:
        arguments = [x.detach() for x in ROTARY.example(Shapes(torch.device("cpu"), torch.float32, sizes))]
        pairs = zip(own(*arguments), ROTARY.reference(*arguments), strict=True)
        return all(torch.allclose(found, wanted, 1e-5, 1e-5) for found, wanted in pairs)
    except Exception:
        return False


# Finding a model's gated MLPs, and fusing their gates. A module is fused only if it is seen to compute the same.


_MAPS = ("gate_proj", "up_proj", "down_proj")


def gates_install(model: Any) -> None:
    for module in model.modules():
        if {name for name, _ in module.named_children()} == {*_MAPS, "act_fn"} and (found := _activation(module)):
            give(module, _gated, *found)


def _activation(module: Any) -> tuple[str, bool] | None:
    """Its name, if the module is seen to give down(activation(gate(x)) up(x)), with stand-ins for the three maps.

    It also says whether `up` runs first, since adapters draw their dropout masks in the order that they run.
    """
    twin, generator = copy.copy(module), Key(0).generator()
    x, gate, up, down = torch.randn(4, 1, 16, 16, generator=generator)
    gate, up = (x * torch.logspace(-1, 3, 16) for x in (gate, up))  # large enough for a clamp to show
    order: list[Tensor] = []

    def scaled(by: Tensor, x: Tensor) -> Tensor:
        order.append(by)
        return x * by

    vars(twin).update(gate_proj=partial(scaled, gate), up_proj=partial(scaled, up), down_proj=lambda x: x @ down)
    try:
        found = twin(x)
        wanted = {name: GATE.reference(name, x * gate, x * up) @ down for name in ACTIVATIONS}
        plain = {name for name, own in ACTIVATIONS.items() if torch.allclose(twin.act_fn(x), own(x), 1e-5, 1e-6)}
        same = (name for name in plain if (found - wanted[name]).norm() <= 1e-5 * found.norm())
        return next(((name, order[0] is up) for name in same), None)
    except Exception:
        return None


def _gated(module: Any, activation: str, up_first: bool, x: Tensor) -> Any:
    if up_first:
        up, gate = module.up_proj(x), module.gate_proj(x)
    else:
        gate, up = module.gate_proj(x), module.up_proj(x)
    kernel = choose(GATE, Shapes(x.device, gate.dtype, GateSizes(activation, gate.shape[-1])))
    return module.down_proj(module.act_fn(gate) * up if kernel is GATE.reference else kernel(activation, gate, up))


# Faster linear layers, with or without an adapter. No scaled copy of a layer's output is made for LoRA's update.


def linear_install(model: Any, layers: Iterable[nn.Module] = ()) -> None:
    """Every plain adapter gets a variant, in peft's sense. In `layers`, a kernel may take over whole linear maps."""
    lora = sys.modules.get("peft.tuners.lora")  # it takes seconds to import, and without it there is no adapter
    inside = {module for layer in layers for module in layer.modules()}
    for module in model.modules():  # an adapter comes before its base layer
        if lora and type(module) is lora.Linear and not module.lora_variant and not any(module.lora_bias.values()):
            module.lora_variant.update(dict.fromkeys(module.lora_A, _Variant))
            if module in inside and type(module.base_layer) is nn.Linear:
                give(module, _adapted, *module.lora_A)
        elif module in inside and type(module) is nn.Linear:
            give(module, _plain)


def _kernel(x: Tensor, adapted: bool) -> Function | None:
    """None where the model has left the run's precision, as a router may."""
    shapes, call = Shapes.of(x, adapted), ForwardPass.current()
    if shapes.dtype != call.weights.dtype:
        return None
    kernel = fast(LINEAR, shapes)
    return _chained if kernel is mixed_linear.linear or call.execution.precision == "fp8" else kernel


def _chained(x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
    """Maps that read one input in turn, as those of the queries, keys and values do, hand it on to each other."""
    call = ForwardPass.current()
    if call.execution.precision == "fp8":
        weight = call.weights.in_fp8(weight)
    if not (torch.is_grad_enabled() and x.requires_grad):
        return mixed_linear.linear(x, weight, bias, update)
    last, version, handed_on = call.chain or (None, 0, x)
    given = handed_on if last is x and version == x._version else x
    output, handed_on = mixed_linear.chained(given, weight, bias, update)
    call.chain[:] = x, x._version, handed_on
    return output


def runs_in_fp8(layers: Iterable[nn.Module]) -> bool:
    """Whether any of these layers' linear maps would."""
    maps = (module for layer in layers for module in layer.modules() if isinstance(module, nn.Linear))
    return any(fp8.suits(module.weight) for module in maps)


def _plain(module: Any, x: Tensor) -> Any:
    kernel = _kernel(x, False)
    return kernel and kernel(x, ForwardPass.current().weights.matrix(module.weight), module.bias, None)


def _adapted(module: Any, name: str, x: Tensor) -> Any:
    if not (kernel := _kernel(x, True)):
        return None
    call, base, drop, mask = ForwardPass.current(), module.base_layer, module.lora_dropout[name], None
    if isinstance(drop, nn.Dropout) and drop.training:
        if (rows := dropout.token_rows(call, x)) is None:
            return None
        mask = dropout.token_mask(call, x, drop.p, key, rows) if (key := call.next_key()) else None
    down, up = (call.weights.matrix(factor[name].weight) for factor in (module.lora_A, module.lora_B))
    return kernel(x, call.weights.matrix(base.weight), base.bias, Update(down, up, module.scaling[name], mask))


class _Variant:
    @staticmethod
    def forward(module: Any, active_adapter: str, x: Tensor, result: Tensor, **_: Any) -> Tensor:
        down, up = module.lora_A[active_adapter].weight, module.lora_B[active_adapter].weight
        x, scale = module.lora_dropout[active_adapter](x).reshape(-1, x.shape[-1]), module.scaling[active_adapter]
        flat, shapes = result.reshape(-1, result.shape[-1]), Shapes.of(x)
        if result.dtype != shapes.dtype:  # such as a router that keeps its output in fp32
            return torch.add(flat, x @ down.T @ up.T, alpha=scale).view(result.shape)
        add = LOW_RANK.reference if torch.compiler.is_compiling() else choose(LOW_RANK, shapes)
        updated: Tensor = add(flat, x, down, up, scale)
        return updated.view(result.shape)


# Finding a model's RMS norms, and fusing them. A module is fused only if it is seen to compute the same.


def install(model: Any) -> None:
    for module in model.modules():
        if formula := _as_rms_norm(module):
            give(module, _fused, *formula)


def _as_rms_norm(module: nn.Module) -> tuple[float, float] | None:
    """(eps, offset), if the module is seen to give (weight + offset) x / sqrt(mean(x^2) + eps)."""
    eps, held = getattr(module, "variance_epsilon", getattr(module, "eps", None)), dict(module.named_parameters())
    if not isinstance(eps, float) or eps <= 0 or [*held] != ["weight"] or held["weight"].ndim != 1:
        return None
    if [*module.children(), *module.buffers()]:
        return None
    weight, *rows = torch.randn(3, len(held["weight"]), generator=torch.Generator().manual_seed(0))
    x = torch.stack([rows[0] * eps**0.5, 100 * (rows[1] + 1)])[None]  # where eps shows, and where a mean would
    try:
        found = functional_call(module, {"weight": weight}, x)
        wanted = {offset: functional.rms_norm(x, weight.shape, weight + offset, eps) for offset in (0.0, 1.0)}
        return next(((eps, offset) for offset, y in wanted.items() if torch.allclose(found, y, 1e-5, 1e-6)), None)
    except Exception:
        return None


def _fused(module: Any, eps: float, offset: float, x: Tensor | Residual) -> Any:
    """Any call unlike the one that was seen is declined."""
    if isinstance(x, Residual):
        return _after_addition(module, eps, offset, x)
    weight, shapes = module.weight, Shapes.of(x, x.shape[-1])
    if weight.dtype != torch.float32 or x.shape[-1:] != weight.shape:
        return None
    # No kernel takes bf16 on a CPU, where the stream between the layers is worth fusing all the same.
    kernel = fast(NORM, shapes) or (choose(NORM, shapes._replace(dtype=x.dtype)) if x.dtype == weight.dtype else None)
    return kernel and kernel(x, weight + offset if offset else weight, eps)


def _after_addition(module: Any, eps: float, offset: float, x: Residual) -> Any:
    weight, base = module.weight, x.base
    usual = weight.dtype == base.dtype == torch.float32 and base.shape[-1:] == weight.shape
    usual &= x.branch is None or x.branch.shape == base.shape
    if usual and (kernel := fast(ADD_NORM, Shapes.of(base, len(weight)))):
        return x.normalized(kernel, weight + offset if offset else weight, eps)
    return module.forward(x.tensor())
