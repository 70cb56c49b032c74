"""From a config's `[optimizer]` section to the optimizers, the groups and the schedule."""

import glob
import inspect
import math
from fractions import Fraction
from typing import Any

import torch

from fstep import optim
from fstep.core.state import Params
from fstep.models import meta_model
from fstep.models.model import Model
from fstep.optim.rule import Rule
from fstep.run.config.optimizer import OptimizerConfig, OptimizerKeys
from fstep.validation import user_code
from fstep.validation.errors import InputError

_PROTOCOL = ("lr", "weight_decay", "init", "update")


def make_rule(config: OptimizerConfig, model: Model, params: Params) -> Rule:
    precision = "bf16" if model.execution.precision in ("bf16", "fp8") else "fp32"
    muon = {"adamw": _left_to_adamw(model, params), "precision": precision}
    optimizer, groups = _optimizers(config, muon)
    return Rule(optimizer, _schedule(config), groups, config.clip_norm)


def check(config: OptimizerConfig, device: torch.device) -> None:
    """Refuse a user's optimizer that cannot work, before the weights load."""
    optimizer, groups = _optimizers(config, {})
    for made in (optimizer, *(group.optimizer for group in groups)):
        if isinstance(made, optim.Torch):
            made.init(torch.zeros(1, device=device))


def _optimizers(config: OptimizerConfig, muon: dict[str, Any]) -> tuple[optim.Optimizer, tuple[optim.Group, ...]]:
    """`muon` has those of Muon's arguments that depend on the model."""
    assert config.lr is not None
    groups = []
    for group in config.groups:
        lr = config.lr if group.lr is None else group.lr
        decay = config.weight_decay if group.weight_decay is None else group.weight_decay
        own = _optimizer(group.kind, group, lr, decay, muon, "optimizer.groups") if group.kind else None
        groups.append(optim.Group(group.pattern, group.lr, group.weight_decay, optimizer=own))
    return _optimizer(config.kind, config, config.lr, config.weight_decay, muon, "optimizer"), tuple(groups)


def _optimizer(
    kind: str, keys: OptimizerKeys, lr: float, decay: float, muon: dict[str, Any], table: str
) -> optim.Optimizer:
    betas, eps = keys.betas or (0.9, 0.999), keys.eps or 1e-8
    if kind == "adamw":
        return optim.AdamW(lr, betas, eps, decay, keys.moments or "fp32")
    if kind == "sgd":
        return optim.SGD(lr, keys.momentum, decay)
    if kind == "muon":
        scale = keys.adjust_lr or "match_rms_adamw"
        return optim.Muon(lr, keys.momentum or 0.95, decay, scale, betas=betas, eps=eps, **muon)
    function = user_code.load_function(kind, f"{table}.kind")
    try:
        made = _call(function, lr, decay, keys.options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{table}.kind: {kind} fails on {table}.lr, weight_decay and options ({type(error).__name__}: {error}). "
            "Name a torch optimizer's class, or a function(lr, weight_decay, **options) that returns an fstep one."
        ) from error
    if not all(hasattr(made, member) for member in _PROTOCOL):
        raise InputError(
            f"{table}.kind: {kind} returned a {type(made).__name__}. Return fstep.optim.Torch(TheClass, lr), or an "
            f"object that has {', '.join(_PROTOCOL)}."
        )
    if (made.lr, made.weight_decay) != (lr, decay):
        raise InputError(
            f"{table}.kind: {kind} made an optimizer with lr = {made.lr:g} and weight_decay = {made.weight_decay:g}, "
            f"but the config has {lr:g} and {decay:g}. Pass both on to it, or set {table}.lr and weight_decay to match."
        )
    checked: optim.Optimizer = made
    return checked


def _call(function: Any, lr: float, decay: float, options: dict[str, Any]) -> Any:
    """One that takes `params` first, as torch's classes do, is adapted. It gets a decay if it has a use for one."""
    names = list(inspect.signature(function).parameters)
    if names[:1] == ["params"] or torch.optim.Optimizer in getattr(function, "__mro__", ()):
        made = optim.Torch(function, lr, **options)
        return made if made.weight_decay == decay else optim.Torch(function, lr, weight_decay=decay, **options)
    return function(lr=lr, **({"weight_decay": decay} if decay or "weight_decay" in names else {}), **options)


def _left_to_adamw(model: Model, params: Params) -> tuple[str, ...]:
    """Muon is for the linear maps inside the layers: not embeddings, heads, or a user's own params."""
    layers = meta_model.layers(model.capabilities.plain.template).items()
    parts = (part for prefix, layer in layers for part in layer.named_modules(prefix=prefix))
    maps = {f"{name}.weight" for name, module in parts if isinstance(module, meta_model.LINEAR)}
    return tuple(glob.escape(name) for name, param in params.items() if param.ndim == 2 and name not in maps)


def _schedule(config: OptimizerConfig) -> optim.Schedule:
    length, final = config.decay_steps or 0, config.final_lr_ratio
    warmup = config.warmup_steps or _share(config.warmup_ratio, length)
    if config.schedule == "constant" or not length:
        return optim.Constant(warmup_steps=warmup)
    if config.schedule == "wsd":
        cooldown = _share(config.cooldown_ratio or 0.2, length)
        return optim.WarmupStableDecay(length, final, warmup_steps=warmup, cooldown_steps=cooldown)
    return (optim.Cosine if config.schedule == "cosine" else optim.Linear)(length, final, warmup_steps=warmup)


def _share(ratio: float, steps: int) -> int:
    """Of the ratio as it was typed: in floats, 0.07 of 100 would round up to 8."""
    return math.ceil(Fraction(str(ratio)) * steps)
