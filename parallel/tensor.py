"""Tensor parallelism. It follows the model's own plan, which is checked against its real modules."""

from collections import defaultdict
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from fstep.errors import InputError
from fstep.hf import meta_model
from fstep.models.forward_pass import ForwardPass
from fstep.parallel.collectives import enter, leave
from fstep.parallel.mesh import Mesh

_KEY = "execution.tensor_parallel"
_COLUMNS, _ROWS, _COPIED = "colwise", "rowwise", "replicated_with_grad_allreduce"


def wrap_blocks(model: Any, plan: "Plan", mesh: Mesh) -> None:
    """Add the collectives around the blocks that are split."""
    for names, wrapper in ((plan.blocks, _block), (plan.rows, _rows)):
        for module in map(model.get_submodule, names):
            # A method, since the compiler would trace a partial again for each layer.
            module.mesh = mesh
            module.unsplit_forward = module.forward
            module.forward = MethodType(wrapper, module)


def _block(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a split block, with one all-reduce in forward, as it is left, and one in backward, as it is entered."""
    if not torch.compiler.is_compiling() and ForwardPass.current().weights.whole:
        return module.unsplit_forward(*args, **kwargs)
    if "hidden_states" in kwargs:
        kwargs["hidden_states"] = _enter(module, kwargs["hidden_states"])
    else:
        args = (_enter(module, args[0]), *args[1:])
    output = _as_part(module, "head_part", args, kwargs)
    return (_leave(module, output[0]), *output[1:]) if isinstance(output, tuple) else _leave(module, output)


def _rows(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _as_part(module, "feature_part", args, kwargs)


def _as_part(module: Any, part: str, args: Any, kwargs: Any) -> Any:
    """Tell dropout which `part` this rank runs. A compiled layer has no dropout, and would be traced for each pass."""
    if torch.compiler.is_compiling() or (call := ForwardPass.current()).weights.whole:
        return module.unsplit_forward(*args, **kwargs)
    with attrs.evolve(call, **{part: module.mesh.tensor_rank}).entered():
        return module.unsplit_forward(*args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter(module: Any, x: Tensor) -> Tensor:
    return enter(module.mesh.group_along("tensor"), x)[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(module: Any, x: Tensor) -> Tensor:
    return leave(module.mesh.group_along("tensor"), x)


@attrs.frozen
class Plan:
    """What tensor parallelism splits, by name. A block is split by its inner features: heads, or an MLP's units."""

    blocks: list[str] = attrs.field(factory=list)
    rows: list[str] = attrs.field(factory=list)
    """The linear maps that take the inner features."""
    dims: dict[str, int] = attrs.field(factory=dict)
    """The dimension along which each weight is split."""
    copies: dict[str, float] = attrs.field(factory=dict)
    """The weights that stay whole inside a block, with a factor: a bias that every rank adds must count once."""
    notes: list[str] = attrs.field(factory=list)


def make_plan(model: Any, ranks: int) -> Plan:
    config = model.config.get_text_config()
    declared: dict[str, dict[str, str]] = defaultdict(dict)  # kind of block -> pattern within it -> style
    for pattern, style in (getattr(config, "base_model_tp_plan", None) or {}).items():
        _, star, rest = pattern.partition(".*.")
        if star:
            kind, _, within = rest.partition(".")
            declared[kind][within] = style

    plan = Plan()
    unsplit = {}  # kind of block -> why
    for kind, rules in declared.items():
        blocks = {f"{prefix}.{kind}": getattr(layer, kind, None) for prefix, layer in meta_model.layers(model).items()}
        present = {name: block for name, block in blocks.items() if block is not None}
        if any(hasattr(block, "experts") for block in present.values()):
            unsplit[kind] = "it holds experts"
            continue
        if unknown := set(rules.values()) - {_COLUMNS, _ROWS, _COPIED}:
            unsplit[kind] = f"the model's plan for it is {min(unknown)}"
            continue
        for pattern in rules:
            if not any(fnmatchcase(child, pattern) for block in present.values() for child, _ in block.named_modules()):
                raise InputError(
                    f"{_KEY}: the model's plan has a rule for {kind}.{pattern}, which matches no module. "
                    "Use shard = true in place of tensor parallelism."
                )
        for name, block in present.items():
            styles = _styles(name, block, rules)
            if reason := _why_indivisible(block, styles, ranks):
                unsplit[kind] = reason
            else:
                _add_block(plan, name, block, styles, ranks)
    plan.notes.extend(f"{kind} is replicated, not split: {reason}" for kind, reason in unsplit.items())
    if not plan.blocks:
        why = "; ".join(f"{kind}: {reason}" for kind, reason in unsplit.items()) or "it declares no plan"
        raise InputError(
            f"{_KEY}: no block of this {config.model_type} model splits {ranks} ways ({why}). Use shard = true."
        )
    return plan


def _styles(prefix: str, block: nn.Module, rules: dict[str, str]) -> dict[str, str]:
    """The style of each linear map in the block."""
    styles: dict[str, str] = {}
    for name, module in block.named_modules():
        if _linear(module) and not name.startswith(tuple(f"{outer}." for outer in styles)):
            styles[name] = next((style for pattern, style in rules.items() if fnmatchcase(name, pattern)), "")
    missing = [name for name, style in styles.items() if not style] or sorted({_COLUMNS, _ROWS} - {*styles.values()})
    if missing:
        raise InputError(
            f"{_KEY}: the model's plan would split only half of {prefix}: it has no rule for {missing[0]}. Use "
            "shard = true in place of tensor parallelism."
        )
    return styles


def _why_indivisible(block: Any, styles: dict[str, str], ranks: int) -> str | None:
    width = getattr(block, "head_dim", None) or getattr(block, "head_size", 1)
    sizes = {_linear(block.get_submodule(n)).out_features // width for n, style in styles.items() if style == _COLUMNS}
    if not any(size % ranks for size in sizes):
        return None
    if width == 1:
        return f"its {max(sizes)} hidden units do not divide by {ranks}"
    return f"its {max(sizes)} heads and {min(sizes)} key-value heads do not both divide by {ranks}"


def _add_block(plan: Plan, prefix: str, block: nn.Module, styles: dict[str, str], ranks: int) -> None:
    plan.blocks.append(prefix)
    plan.rows.extend(f"{prefix}.{name}" for name, style in styles.items() if style == _ROWS)
    for name, _ in block.named_parameters(remove_duplicate=False):
        style = next((style for owner, style in styles.items() if name.startswith(f"{owner}.")), _COPIED)
        bias = name.endswith(".bias")
        if "lora_magnitude_vector" in name:
            raise InputError(
                f"{_KEY}: DoRA needs the norm of whole rows. Use shard = true in its place, or plain LoRA."
            )
        if style == _COLUMNS and ".lora_A." not in name:
            plan.dims[f"{prefix}.{name}"] = 0
        elif style == _ROWS and ".lora_B." not in name and not bias:
            plan.dims[f"{prefix}.{name}"] = 1
        else:
            plan.copies[f"{prefix}.{name}"] = 1 / ranks if style == _ROWS and bias else 1.0


def _linear(module: Any) -> Any:
    """The linear map that `module` is, or that peft wrapped in it."""
    module = getattr(module, "base_layer", None) or getattr(module, "original_module", None) or module
    return module if isinstance(module, nn.Linear) else None
