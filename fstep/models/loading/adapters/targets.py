"""From `lora.targets` to the matrices that get an adapter, and from those to the names that peft matches."""

from collections.abc import Collection, Iterable
from typing import Any

import peft
import torch
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import nn

from fstep.models import meta_model
from fstep.models.config import LoraConfig
from fstep.models.loading import vision
from fstep.models.loading.adapters.reach import reached
from fstep.models.loading.adapters.saving import PREFIX
from fstep.models.loading.towers import towers
from fstep.models.meta_model import LINEAR
from fstep.validation.errors import InputError, suggest

_FUSED = (("gate_proj", "up_proj"), ("w1", "w3"))
"""What checkpoints and other trainers call the halves of gate_up_proj."""
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses their out_proj, whose weight a fused kernel reads directly."""


def choose(model: Any, lora: LoraConfig) -> set[str]:
    """The whole names of the modules and the stacks of experts that `lora` adapts. `model` needs no weights."""
    whole = trained_whole(model, lora)
    modules = [name for name, module in model.named_modules() if isinstance(module, LINEAR | nn.Embedding)]
    stacks = expert_stacks(model)
    live, on_towers, lost = reached(model, modules, stacks), towers(model), _lost_by_peft(model, modules, stacks)

    def obstacle(name: str) -> str:
        if inside(name, on_towers):
            return "lies on a tower, which text does not reach and only model.train_vision trains"
        if inside(name, whole):
            return "is in lora.train, and trains whole"
        if name not in live:
            return "is not called as a linear map on the way from text to the output"
        if name.endswith(".out_proj") and model.config.model_type in _MAMBAS:
            return "is the output of a Mamba layer, where peft refuses an adapter"
        if name in lost:
            return "has a name that peft garbles on loading, so the exported adapter would lose it"
        return "is a stack of experts, where peft has no DoRA" if lora.dora and name in stacks else ""

    if lora.targets:
        chosen = set()
        for end in lora.targets:
            matched = [name for name in modules if ends_with(name, end)]
            experts = [name for name in stacks if any(ends_with(alias, end) for alias in _aliases(name))]
            if not matched and not experts:
                known = {label(name, stacks) for name in (*modules, *stacks) if not obstacle(name)}
                raise InputError(f"lora.targets: {end!r} matches no module. {_offer(end, known)}")
            usable = [name for name in (*matched, *experts) if not obstacle(name)]
            if blocked := [name for name in experts if "DoRA" in obstacle(name)] or (not usable and matched + experts):
                raise InputError(
                    f"lora.targets: {end!r} names {blocked[0]}, which {obstacle(blocked[0])}. Leave it out."
                )
            chosen.update(usable)
        _check_halves(lora.targets, chosen.intersection(stacks))
    else:
        head = meta_model.head_of(model)
        linear = [n for n in modules if isinstance(part := model.get_submodule(n), LINEAR) and part is not head]
        chosen = {name for name in (*linear, *stacks) if not obstacle(name) and not _is_router(model, name)}
        if not chosen:
            why = next((f": {name} {obstacle(name)}" for name in linear if not inside(name, on_towers)), "")
            raise InputError(f"lora: no linear layer of this model is left to adapt{why}. Train it without [lora].")
    return chosen


def trained_whole(model: Any, lora: LoraConfig) -> list[str]:
    """The modules that `lora.train` names, off the towers."""
    on_towers = towers(model)
    names = [
        n for n, m in model.named_modules() if n and not inside(n, on_towers) and any(True for _ in m.parameters())
    ]
    for end in lora.train or ():
        if not any(ends_with(name, end) for name in names):
            raise InputError(f"lora.train: {end!r} matches no module. {_offer(end, map(label, names))}")
    return [name for name in names if any(ends_with(name, end) for end in lora.train or ())]


def for_peft(model: Any, lora: LoraConfig, conventions: int, train_vision: str | None = None) -> dict[str, Any]:
    """The fields of a peft config that match what `lora` chooses in `model`, and nothing else."""
    if conventions == 1:
        return {"target_modules": _first_convention(model, lora), "modules_to_save": list(lora.train or ()) or None}
    adapted, whole = vision.for_adapter(model, vision.trained_parts(model, train_vision))
    chosen, stacks = choose(model, lora).union(adapted), expert_stacks(model)
    return {
        "target_modules": module_ends(model, chosen.difference(stacks)),
        "target_parameters": shortest_ends(chosen.intersection(stacks), dict(model.named_parameters()), 2) or None,
        "modules_to_save": shortest_ends(trained_whole(model, lora) + whole, dict(model.named_modules())) or None,
    }


def _first_convention(model: Any, lora: LoraConfig) -> list[str]:
    """The names go to peft as they are, and the default is the last part of every linear layer's but the head's."""
    if lora.targets:
        return list(lora.targets)
    head = meta_model.head_of(model)
    names = [name for name, module in model.named_modules() if isinstance(module, LINEAR) and module is not head]
    ends = {name if name.rpartition(".")[2].isdigit() else name.rpartition(".")[2] for name in names}
    return sorted(ends - set(lora.train or ()))


def module_ends(model: Any, chosen: Collection[str]) -> list[str]:
    """In a list of modules, peft takes a bare name such as down_proj for the experts too."""
    aliases = [alias for name in expert_stacks(model) for alias in _aliases(name)]
    return shortest_ends(chosen, [*dict(model.named_modules()), *aliases])


def shortest_ends(chosen: Collection[str], names: Iterable[str], least: int = 1) -> list[str]:
    """For each of `chosen`, the fewest last parts that no other of `names` ends with."""
    taken = {end for name in set(names).difference(chosen) for end in _ends(name)}
    free = ([end for end in _ends(name)[least - 1 :] if end not in taken and not end[0].isdigit()] for name in chosen)
    return sorted({ends[0] if ends else name for name, ends in zip(chosen, free, strict=True)})


def label(name: str, stacks: Collection[str] = ()) -> str:
    """What a user calls it, in every layer."""
    parts = name.removesuffix(".weight").split(".")
    if parts[-1].isdigit():
        return ".".join(parts[-2:])
    return ".".join(parts[-2:]) if name in stacks else parts[-1]


def ends_with(name: str, end: str) -> bool:
    return name == end or name.endswith(f".{end}")


def inside(name: str, modules: Iterable[str]) -> bool:
    return any(name == module or name.startswith(f"{module}.") for module in modules)


def _ends(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def expert_stacks(model: Any) -> list[str]:
    """The weights of three dimensions that hold a matrix for each expert."""
    return [
        f"{owner}.{name}"
        for owner, module in model.named_modules()
        if meta_model.holds_experts(module)
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    ]


def _aliases(stack: str) -> list[str]:
    """Its own name, its module's, and those that its matrices had before transformers stacked them."""
    owner, _, name = stack.rpartition(".")
    earlier = {"gate_up_proj": [half for pair in _FUSED for half in pair], "down_proj": ["w2"]}.get(name, [])
    return [stack, owner, *(f"{owner}.{part}" for part in earlier)]


def _check_halves(wanted: Collection[str], stacks: Collection[str]) -> None:
    for stack in sorted(stacks):
        named = {alias.rpartition(".")[2] for alias in _aliases(stack) if any(ends_with(alias, e) for e in wanted)}
        for pair in _FUSED:
            if len(named) == 1 and named < set(pair) and stack.endswith(".gate_up_proj"):
                raise InputError(
                    f"lora.targets: the experts hold {' and '.join(pair)} as one matrix, {stack}. Name both, or "
                    f"gate_up_proj. To leave the experts out, put the name of the module around {min(named)} before it."
                )


def _lost_by_peft(model: Any, modules: Collection[str], stacks: Collection[str]) -> set[str]:
    """peft passes an adapter's keys through the renamings for old checkpoints, and a few match the new names too."""
    keys = {name: f"{PREFIX}{name}.lora_A.weight" for name in modules}
    keys |= {name: f"{PREFIX}{name.rpartition('.')[0]}.lora_A.weight" for name in stacks}
    weights = dict.fromkeys(keys.values(), torch.zeros(1, 1))
    kept = convert_peft_adapter_state_dict_for_transformers(model, peft.LoraConfig(), weights)
    return {name for name, key in keys.items() if key not in kept}


def _is_router(model: Any, name: str) -> bool:
    """Most families' routers are not linear layers, and the others are left alone too."""
    parts = name.split(".")
    if "gate" in parts:
        return hasattr(model.get_submodule(".".join(parts[: parts.index("gate")])), "experts")
    return "router" in parts


def _offer(end: str, known: Iterable[str]) -> str:
    names = sorted({name for name in known if not name[-1].isdigit()})
    hint = suggest(end, names)
    return hint if hint.startswith("Choose") else f"{hint} The names are: {', '.join(names)}."
