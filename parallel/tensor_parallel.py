"""The tensor-parallel plan: the model's own, checked against its real modules."""

from collections import defaultdict
from fnmatch import fnmatchcase
from typing import Any

import attrs
from torch import nn

from fstep.errors import InputError
from fstep.hf import meta_model

KEY = "execution.tensor_parallel"
_COLUMNS, _ROWS, _COPIED = "colwise", "rowwise", "replicated_with_grad_allreduce"


@attrs.frozen
class Plan:
    """All by place in the model. A block is split by its inner features: the heads, or an MLP's hidden units."""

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
    declared: dict[str, dict[str, str]] = defaultdict(dict)  # block -> pattern within it -> style
    for pattern, style in (getattr(config, "base_model_tp_plan", None) or {}).items():
        _, star, rest = pattern.partition(".*.")
        if star:
            block, _, within = rest.partition(".")
            declared[block][within] = style
    plan, whole = Plan(), {}
    for name, rules in declared.items():
        found = {f"{place}.{name}": getattr(layer, name, None) for place, layer in meta_model.layers(model).items()}
        blocks = {place: block for place, block in found.items() if block is not None}
        if any(hasattr(block, "experts") for block in blocks.values()):
            whole[name] = "it holds experts"
            continue
        if unknown := set(rules.values()) - {_COLUMNS, _ROWS, _COPIED}:
            whole[name] = f"the model's plan for it is {min(unknown)}"
            continue
        for pattern in rules:
            if not any(fnmatchcase(child, pattern) for b in blocks.values() for child, _ in b.named_modules()):
                raise InputError(
                    f"{KEY}: the model's plan has a rule for {name}.{pattern}, which matches no module. "
                    "Use shard = true in place of tensor parallelism."
                )
        for place, block in blocks.items():
            styles = _styles(place, block, rules)
            if reason := _indivisible(block, styles, ranks):
                whole[name] = reason
            else:
                _add(plan, place, block, styles, ranks)
    plan.notes.extend(f"{name} is replicated, not split: {reason}" for name, reason in whole.items())
    if not plan.blocks:
        why = "; ".join(f"{name}: {reason}" for name, reason in whole.items()) or "it declares no plan"
        raise InputError(
            f"{KEY}: no block of this {config.model_type} model splits {ranks} ways ({why}). Use shard = true."
        )
    return plan


def _linear(module: Any) -> Any:
    """The linear map that `module` is, or that peft wrapped in it."""
    module = getattr(module, "base_layer", None) or getattr(module, "original_module", None) or module
    return module if isinstance(module, nn.Linear) else None


def _styles(place: str, block: nn.Module, rules: dict[str, str]) -> dict[str, str]:
    """The style of each linear map in the block."""
    styles: dict[str, str] = {}
    for name, module in block.named_modules():
        if _linear(module) and not name.startswith(tuple(f"{outer}." for outer in styles)):
            styles[name] = next((style for pattern, style in rules.items() if fnmatchcase(name, pattern)), "")
    if missing := [name for name, style in styles.items() if not style] or sorted(
        {_COLUMNS, _ROWS} - {*styles.values()}
    ):
        raise InputError(
            f"{KEY}: the model's plan would split only half of {place}: it has no rule for {missing[0]}. Use "
            "shard = true in place of tensor parallelism."
        )
    return styles


def _indivisible(block: Any, styles: dict[str, str], ranks: int) -> str | None:
    width = getattr(block, "head_dim", None) or getattr(block, "head_size", 1)
    sizes = {_linear(block.get_submodule(n)).out_features // width for n, style in styles.items() if style == _COLUMNS}
    if not any(size % ranks for size in sizes):
        return None
    if width == 1:
        return f"its {max(sizes)} hidden units do not divide by {ranks}"
    return f"its {max(sizes)} heads and {min(sizes)} key-value heads do not both divide by {ranks}"


def _add(plan: Plan, place: str, block: nn.Module, styles: dict[str, str], ranks: int) -> None:
    plan.blocks.append(place)
    plan.rows.extend(f"{place}.{name}" for name, style in styles.items() if style == _ROWS)
    for name, _ in block.named_parameters(remove_duplicate=False):
        style = next((style for owner, style in styles.items() if name.startswith(f"{owner}.")), _COPIED)
        bias = name.endswith(".bias")
        if "lora_magnitude_vector" in name:
            raise InputError(f"{KEY}: DoRA needs the norm of whole rows. Use shard = true in its place, or plain LoRA.")
        if style == _COLUMNS and ".lora_A." not in name:
            plan.dims[f"{place}.{name}"] = 0
        elif style == _ROWS and ".lora_B." not in name and not bias:
            plan.dims[f"{place}.{name}"] = 1
        else:
            plan.copies[f"{place}.{name}"] = 1 / ranks if style == _ROWS and bias else 1.0
