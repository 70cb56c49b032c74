"""A model's weights on a mesh: cut into pieces on loading, and brought together a layer at a time.

Tensor parallelism follows the model's own plan, which is checked against its real modules.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from fstep.core.ordered import whole_leaf
from fstep.core.rank_group import RankGroup
from fstep.core.ranks import Sharding
from fstep.errors import InputError
from fstep.hf import meta_model
from fstep.kernels.rounding import rounded
from fstep.models.forward_pass import ForwardPass
from fstep.models.weights import Placement
from fstep.parallel.collectives import Gathering, all_gather_rows, enter, gather, leave
from fstep.parallel.exact import with_gradients
from fstep.parallel.mesh import Mesh

_KEY = "execution.tensor_parallel"
_COLUMNS, _ROWS, _COPIED = "colwise", "rowwise", "replicated_with_grad_allreduce"


class MeshPlacement(Placement):
    def __init__(self, mesh: Mesh, model: Any) -> None:
        self._mesh = self.ranks = mesh
        self._plan = _make_plan(model, mesh.tensor_size) if mesh.tensor_size > 1 else _Plan()
        self.sharded = mesh.shard
        self.splits_blocks = bool(self._plan.blocks)
        self.notes = tuple(self._plan.notes)
        if mesh.context_size > 1:
            all_gather = functools.partial(all_gather_rows, mesh.context_group)
            self.context = RankGroup(mesh.context_rank, mesh.context_size, all_gather)

    def piece(self, name: str, weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
        tensor_dim = self._plan.dims.get(name)
        # Shard along the axis that tensor parallelism leaves alone.
        data_dim = next((dim for dim in range(weight.ndim) if dim != tensor_dim), None) if self.sharded else None
        sharding = Sharding(tuple(weight.shape), data_dim, tensor_dim)
        return self._mesh.join(super().piece(name, weight[self._mesh.region(sharding)], device, dtype), sharding)

    def start(
        self, weights: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]
    ) -> Callable[[], dict[str, Tensor]]:
        # All is by a weight's identity, so that tied weights travel once.
        pieces, cuts = {}, {}
        for name, weight in weights.items():
            pieces[id(weight)], (shape, data_dim, tensor_dim) = self._mesh.split(weight)
            if tensor_dim != self._plan.dims.get(name):
                raise ValueError(f"{name} is not split as this model is. Load a state with mesh=mesh, like=params.")
            if data_dim is not None:
                cuts[id(weight)] = data_dim, shape[data_dim]
        # A weight that is also used in another way, as a tied embedding is, travels as it is held.
        uncast = {id(weight) for name, weight in weights.items() if name not in dtypes or name in self._plan.copies}
        casts = {id(weights[name]): dtypes[name] for name in dtypes if id(weights[name]) not in uncast}
        leaves = self._exact_leaves(weights.values(), casts)
        wait = None
        if cuts:
            sent = [rounded(pieces[key], casts.get(key, pieces[key].dtype)) for key in cuts]
            gathering = Gathering(sent, list(cuts.values()), self._mesh.shard_group)
            wait = gathering.wait if leaves else gather(gathering, [pieces[key] for key in cuts])

        def finish() -> dict[str, Tensor]:
            wholes = dict(zip(cuts, wait(), strict=True)) if wait else {}
            values = [wholes.get(key, pieces[key]) for key in leaves]
            wholes.update(zip(leaves, with_gradients(values, list(leaves.values())), strict=True))
            tensors = {name: wholes.get(id(weight), pieces[id(weight)]) for name, weight in weights.items()}
            factors = {name: self._plan.copies[name] for name in tensors if name in self._plan.copies}
            if trained := [name for name in factors if tensors[name].requires_grad]:
                entered = enter(self._mesh.tensor_group, *(tensors[name] for name in trained))
                tensors |= zip(trained, entered, strict=True)
            return tensors | {name: tensors[name] * factor for name, factor in factors.items() if factor != 1}

        return finish

    def _exact_leaves(self, weights: Iterable[Tensor], rounded_ahead: Container[int]) -> dict[int, Tensor]:
        """In an exact run, where each weight's gradient goes, by the weight's identity.

        A gathered weight's uses add up before they reach its leaf. So those of one that is not sharded must too: by
        this way, or by way of its copy in 16 bits.
        """
        if not (self._mesh.exact and torch.is_grad_enabled()):
            return {}
        trained = [weight for weight in weights if weight.requires_grad]
        if not self.sharded:
            return {id(weight): weight for weight in trained if id(weight) not in rounded_ahead}
        leaves = {id(weight): leaf for weight in trained if (leaf := whole_leaf(weight)) is not None}
        return leaves if leaves.keys() == set(map(id, trained)) else {}  # outside a step, a param has no such leaf

    def wrap_blocks(self, model: Any) -> None:
        for names, wrapper in ((self._plan.blocks, _block), (self._plan.rows, _rows)):
            for module in map(model.get_submodule, names):
                # A method, since the compiler would trace a partial again for each layer.
                module.mesh = self._mesh
                module.unsplit_forward = module.forward
                module.forward = MethodType(wrapper, module)

    def runs(self, own: int) -> int:
        return self._mesh.all_reduce_max(own) if self.sharded else own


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
    return enter(module.mesh.tensor_group, x)[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _leave(module: Any, x: Tensor) -> Tensor:
    return leave(module.mesh.tensor_group, x)


@attrs.frozen
class _Plan:
    """What tensor parallelism splits, by name. A block is split by its inner features: heads, or an MLP's units."""

    blocks: list[str] = attrs.field(factory=list)
    rows: list[str] = attrs.field(factory=list)
    """The linear maps that take the inner features."""
    dims: dict[str, int] = attrs.field(factory=dict)
    """The dimension along which each weight is split."""
    copies: dict[str, float] = attrs.field(factory=dict)
    """The weights that stay whole inside a block, with a factor: a bias that every rank adds must count once."""
    notes: list[str] = attrs.field(factory=list)


def _make_plan(model: Any, ranks: int) -> _Plan:
    config = model.config.get_text_config()
    declared: dict[str, dict[str, str]] = defaultdict(dict)  # kind of block -> pattern within it -> style
    for pattern, style in (getattr(config, "base_model_tp_plan", None) or {}).items():
        _, star, rest = pattern.partition(".*.")
        if star:
            kind, _, within = rest.partition(".")
            declared[kind][within] = style

    plan = _Plan()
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


def _add_block(plan: _Plan, prefix: str, block: nn.Module, styles: dict[str, str], ranks: int) -> None:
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
