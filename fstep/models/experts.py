"""The experts of a mixture as one operation: send each token to its experts, compute, and add up their outputs.

It stands in for the modules that follow transformers' interface for experts, with whole or quantized weights, with or
without LoRA. `fstep.parallel.experts` is the same operation where the experts lie on several ranks.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor, nn
from torch.nn import functional

from fstep.core import threads
from fstep.hf import experts as stacked
from fstep.hf import meta_model
from fstep.kernels.grouped import Update, grouped_linear
from fstep.models.forward_pass import ForwardPass
from fstep.models.replay import Recording

Compute = Callable[[Tensor, Tensor, Mapping[str, Tensor]], Tensor]
"""Each row's output from its expert. It takes the rows, their experts in rising order, and dropout's masks."""
_AGREES: dict[object, bool] = {}


class Routed(NamedTuple):
    """Tokens, with what their router has decided."""

    x: Tensor
    choices: Tensor
    """[tokens, k]: each one's experts."""
    shares: Tensor
    """[tokens, k]: the weights of their outputs."""
    masks: Mapping[str, Tensor]
    """By stack, the factors of an adapter's dropout, a row a token."""


@attrs.frozen(eq=False)
class Bank:
    """The weights of a layer's experts, by the name of their stack."""

    module: Any
    size: int
    """How many experts the layer has, on all ranks together."""
    stacks: Mapping[str, Tensor]
    biases: Mapping[str, Tensor]
    factors: Mapping[str, tuple[Tensor, Tensor]]
    """An adapter's. Every rank has all experts' factors, since peft interleaves them in one matrix."""
    dtype: torch.dtype

    @classmethod
    def of(cls, module: Any, size: int, adapters: Mapping[str, stacked.ExpertLora], dtype: torch.dtype) -> "Bank":
        stacks = {name: getattr(module, name) for name in stacked.stack_names(module)}
        biases = {name: getattr(module, f"{name}_bias") for name in stacks if module.has_bias}
        factors = {name: adapters[name].factors() for name in stacks if name in adapters}  # the order keys dropout
        return cls(module, size, stacks, biases, factors, dtype)

    def holding(self, own: slice) -> "Bank":
        """This bank with the factors of its `own` experts alone."""
        return attrs.evolve(self, factors={name: (down[own], up[own]) for name, (down, up) in self.factors.items()})

    def __call__(self, rows: Tensor, ids: Tensor, masks: Mapping[str, Tensor]) -> Tensor:
        """The bank as a `Compute`. `ids` count from its first expert."""
        counts = ids.new_zeros(len(self.stacks["down_proj"])).scatter_add_(0, ids, torch.ones_like(ids))

        def project(name: str, rows: Tensor) -> Tensor:
            weight = self.stacks[name] if self.module.is_transposed else self.stacks[name].mT
            update = Update(*self.factors[name], masks.get(name)) if name in self.factors else None
            rows = grouped_linear(rows.to(self.dtype), counts, weight, update)
            return rows + self.biases[name].index_select(0, ids).to(self.dtype) if self.biases else rows

        up, down = self.stacks
        return project(down, self._activated(project(up, rows)))

    def _activated(self, rows: Tensor) -> Tensor:
        activation = self.module._apply_gate if self.module.has_gate else self.module.act_fn  # noqa: SLF001
        count = len(rows)
        # A CPU rounds the elements after its last whole vector otherwise, and which those are would follow the ranks.
        if threads.are_fixed() and rows.is_cpu and rows.shape[1] % (2 * threads.VECTOR):
            rows = functional.pad(rows, (0, 0, 0, -count % threads.VECTOR))
        activated: Tensor = activation(rows)
        return activated if len(activated) == count else activated[:count]

    def normed(self, outputs: Tensor, ids: Tensor) -> Tensor:
        """The outputs after the norm that a few families put on each. `ids` count from the layer's first expert."""
        if getattr(self.module, "has_post_expert_norm", False):
            outputs = self.module._apply_post_expert_norm(outputs, ids)  # noqa: SLF001
        return outputs


def mixed(bank: Bank, routed: Routed, compute: Compute | None = None) -> Tensor:
    """The sum of the experts that each token has chosen, weighted by its shares. By default `bank` computes them."""
    x, choices, shares, masks = routed
    ids, order = choices.flatten().sort(stable=True)
    tokens = order // choices.shape[1]
    rows = x.index_select(0, tokens).to(bank.dtype)
    outputs = bank.normed((compute or bank)(rows, ids, {name: mask[tokens] for name, mask in masks.items()}), ids)
    by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, choices.shape)
    return torch.sum(by_token * shares[..., None], 1)


def take_over(model: nn.Module, always: bool) -> None:
    """Put the operation in place of the experts' own forward: `always`, or else only where they have an adapter."""
    for name, outer in stacked.sites(model).items():
        module, adapters = stacked.unwrapped(outer)
        if not (always or adapters) or not meta_model.follows_interface(module):
            continue
        if why := obstacle(outer):
            warnings.warn(f"{name.rpartition('.')[2]}: {why}. Its own code runs, which is slower.", stacklevel=1)
            continue
        outer.expert_count = len(module.down_proj)
        outer.forward = MethodType(_forward, outer)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _forward(outer: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    module, adapters = stacked.unwrapped(outer)
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    bank = Bank.of(module, outer.expert_count, adapters, dtype)
    masks = {name: adapters[name].mask(x, len(x), down.shape[2]) for name, (down, _) in bank.factors.items()}
    dropout = {name: mask.to(dtype) for name, mask in masks.items() if mask is not None}
    call = ForwardPass.current()
    mix = call.weights.dispatch or mixed

    def run(x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        return mix(bank, Routed(x, choices, shares, dropout)).to(x.dtype)

    with torch.autocast(device, enabled=False):
        return (
            call.layout.anew(run, x, choices, shares) if isinstance(call.layout, Recording) else run(x, choices, shares)
        )


def divisible(model: nn.Module) -> int:
    """The most ranks that can share each layer's experts evenly. It is 0 unless the operation serves them all."""
    sites = stacked.sites(model).values()
    return 0 if any(map(obstacle, sites)) else math.gcd(*(len(stacked.unwrapped(site)[0].down_proj) for site in sites))


def obstacle(outer: Any) -> str:
    """Why the operation cannot stand in for these experts, or an empty string. No weight of theirs is read."""
    module, adapters = stacked.unwrapped(outer)
    kind = type(module).__name__
    if not meta_model.follows_interface(module):
        return f"{kind} does not follow transformers' interface for experts"
    if others := adapters.keys() - stacked.stack_names(module):
        return f"{kind} has an adapter on its {min(others)}"
    key = type(module), repr(module), tuple(weight.shape for weight in module.parameters())
    if key not in _AGREES:
        _AGREES[key] = _agrees(module)
    return "" if _AGREES[key] else f"fstep's code for experts does not match {kind}"


@torch.no_grad()
def _agrees(module: Any) -> bool:
    """Whether the operation gives what the forward that the class wrote gives, on two random experts."""
    generator = torch.Generator().manual_seed(0)
    twin = meta_model.clone(module, [module.config, *module.parameters()])
    own = stacked.weight_names(module)
    for name, weight in module.named_parameters():
        shape = (2, *weight.shape[1:]) if name in own else weight.shape
        values = torch.rand(shape, generator=generator, device="cpu").sub_(0.5).mul_(4 * weight.shape[-1] ** -0.5)
        meta_model.assign(twin, name, nn.Parameter(values))
    twin.num_experts = 2
    first = getattr(twin, stacked.stack_names(twin)[0])
    x = torch.randn(3, first.shape[1 if twin.is_transposed else 2], generator=generator, device="cpu")
    choices = torch.tensor([[0, 1], [1, 0], [0, 1]], device="cpu")
    shares = torch.rand(3, 2, generator=generator, device="cpu")
    try:
        expected = inspect.unwrap(type(twin).forward)(twin.cpu(), x, choices, shares)
        found = mixed(Bank.of(twin, 2, {}, torch.float32), Routed(x, choices, shares, {}))
    except (AttributeError, IndexError, RuntimeError, TypeError):
        return False
    return bool((found - expected).norm() <= 1e-3 * expected.norm())
