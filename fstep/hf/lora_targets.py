"""From `lora.targets` to the matrices that get an adapter, and from those to the names that peft matches."""

import functools
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fstep.core.autograd import leaves_under
from fstep.errors import InputError, suggest
from fstep.hf import internals, meta_model, vision
from fstep.hf.config import LoraConfig
from fstep.hf.meta_model import LINEAR, PEFT_PREFIX, inside

_FUSED = (("gate_proj", "up_proj"), ("w1", "w3"))
"""What checkpoints and other trainers call the halves of gate_up_proj."""
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses their out_proj, whose weight a fused kernel reads directly."""
_NO_DORA = "is a stack of experts, where peft has no DoRA"
_RENAME_KEYS = "peft.utils.transformers_weight_conversion:convert_peft_adapter_state_dict_for_transformers"
_TRACE_LENGTHS = (8, 256)  # some layers compress blocks of tokens, and use their maps only once a block is full
_MATMULS = {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"}


class Targets(NamedTuple):
    """The modules and the stacks of experts that an adapter lies on."""

    names: set[str]
    """Their whole names."""
    ends: tuple[str, ...]
    """A value of `lora.targets` that chooses just these."""


def choose(model: Any, lora: LoraConfig) -> Targets:
    """Find what `lora` adapts. `model` needs no weights."""
    modules = [name for name, module in model.named_modules() if isinstance(module, LINEAR | nn.Embedding)]
    stacks = expert_stacks(model)
    obstacles = _obstacles(model, lora, modules, stacks)
    if lora.targets:
        return Targets(_named(lora.targets, modules, stacks, obstacles), lora.targets)
    head = meta_model.head_of(model)
    linear = [name for name, module in model.named_modules() if isinstance(module, LINEAR) and module is not head]
    chosen = {name for name in (*linear, *stacks) if name not in obstacles and not _is_router(model, name)}
    if not chosen:
        towers = vision.towers(model)
        why = next((f": {name} {obstacles.get(name, '')}" for name in linear if not inside(name, towers)), "")
        raise InputError(f"lora: no linear layer of this model is left to adapt{why}. Train it without [lora].")
    # An end may also match a module that has an obstacle, since such a module is passed over.
    rivals = [name for name in modules if name not in obstacles]
    aliases = [alias for name in stacks for alias in _aliases(name)]
    module_part = shortest_ends(chosen.difference(stacks), [*rivals, *aliases])
    stack_part = shortest_ends(chosen.intersection(stacks), [*rivals, *stacks], least=2)
    return Targets(chosen, (*module_part, *stack_part))


def _obstacles(model: Any, lora: LoraConfig, modules: list[str], stacks: list[str]) -> dict[str, str]:
    """For each module or stack that can take no adapter, the reason."""
    whole = trained_whole(model, lora)
    reached = _reached_by_text(model, modules, stacks)
    towers = vision.towers(model)
    garbled = _garbled_by_peft(model, modules, stacks)
    obstacles = {}
    for name in (*modules, *stacks):
        if inside(name, towers):
            obstacles[name] = "lies on a tower, which text does not reach and only model.train_vision trains"
        elif inside(name, whole):
            obstacles[name] = "is in lora.train, and trains whole"
        elif name not in reached:
            obstacles[name] = "is not called as a linear map on the way from text to the output"
        elif name.endswith(".out_proj") and model.config.model_type in _MAMBAS:
            obstacles[name] = "is the output of a Mamba layer, where peft refuses an adapter"
        elif name in garbled:
            obstacles[name] = "has a name that peft garbles on loading, so the exported adapter would lose it"
        elif lora.dora and name in stacks:
            obstacles[name] = _NO_DORA
    return obstacles


def _named(ends: Collection[str], modules: list[str], stacks: list[str], obstacles: dict[str, str]) -> set[str]:
    """The modules and stacks that these ends match. Each end must match one that can take an adapter."""
    chosen = set()
    for end in ends:
        matched = [name for name in modules if ends_with(name, end)]
        matched += [name for name in stacks if any(ends_with(alias, end) for alias in _aliases(name))]
        if not matched:
            known = {label(name, stacks) for name in (*modules, *stacks) if name not in obstacles}
            raise InputError(f"lora.targets: {end!r} matches no module. {_offer(end, known)}")
        usable = [name for name in matched if name not in obstacles]
        without_dora = [name for name in matched if obstacles.get(name) == _NO_DORA]
        if without_dora or not usable:
            name = (without_dora or matched)[0]
            raise InputError(f"lora.targets: {end!r} names {name}, which {obstacles[name]}. Leave it out.")
        chosen.update(usable)
    for stack in sorted(chosen.intersection(stacks)):
        named = {alias.rpartition(".")[2] for alias in _aliases(stack) if any(ends_with(alias, end) for end in ends)}
        for pair in _FUSED:
            if len(named) == 1 and named < set(pair) and stack.endswith(".gate_up_proj"):
                raise InputError(
                    f"lora.targets: the experts hold {' and '.join(pair)} as one matrix, {stack}. Name both, or "
                    f"gate_up_proj. To leave the experts out, put the name of the module around {min(named)} before it."
                )
    return chosen


def trained_whole(model: Any, lora: LoraConfig) -> list[str]:
    """The modules that `lora.train` names, off the towers."""
    towers = vision.towers(model)
    names = [name for name, module in model.named_modules() if name and meta_model.has_weights(module)]
    names = [name for name in names if not inside(name, towers)]
    for end in lora.train or ():
        if not any(ends_with(name, end) for name in names):
            raise InputError(f"lora.train: {end!r} matches no module. {_offer(end, map(label, names))}")
    return [name for name in names if any(ends_with(name, end) for end in lora.train or ())]


def _offer(end: str, known: Iterable[str]) -> str:
    names = sorted({name for name in known if not name[-1].isdigit()})
    hint = suggest(end, names)
    return hint if hint.startswith("Choose") else f"{hint} The names are: {', '.join(names)}."


def expert_stacks(model: Any) -> list[str]:
    """The names of the weights of three dimensions that hold a matrix for each expert."""
    return [
        name
        for owner, module in model.named_modules()
        if meta_model.holds_experts(module)
        for name, weight in module.named_parameters(owner, recurse=False)
        if weight.ndim == 3
    ]


def _aliases(stack: str) -> list[str]:
    """A stack's own name, its module's, and those that its matrices had before transformers stacked them."""
    owner, _, name = stack.rpartition(".")
    earlier = {"gate_up_proj": [half for pair in _FUSED for half in pair], "down_proj": ["w2"]}.get(name, [])
    return [stack, owner, *(f"{owner}.{part}" for part in earlier)]


def _is_router(model: Any, name: str) -> bool:
    """Whether this layer is a router. Routers get no adapter by default, as most families have no linear ones."""
    parts = name.split(".")
    if "gate" in parts:
        return hasattr(model.get_submodule(".".join(parts[: parts.index("gate")])), "experts")
    return "router" in parts


def _garbled_by_peft(model: Any, modules: Collection[str], stacks: Collection[str]) -> set[str]:
    """The names that peft would change on loading an adapter.

    peft passes an adapter's keys through the renamings for old checkpoints, and a few match the new names too.
    """
    if (rename := internals.optional(_RENAME_KEYS)) is None:
        return set()
    keys = {name: f"{PEFT_PREFIX}{name}.lora_A.weight" for name in modules}
    keys |= {name: f"{PEFT_PREFIX}{name.rpartition('.')[0]}.lora_A.weight" for name in stacks}
    kept = rename(model, peft.LoraConfig(), dict.fromkeys(keys.values(), torch.zeros(1, 1)))
    return {name for name, key in keys.items() if key not in kept}


def _reached_by_text(model: Any, modules: Collection[str], stacks: Collection[str]) -> set[str]:
    """Those of the modules and stacks that shape the output for text. An adapter on any other would get no gradient.

    The model's own forward runs on weights that are all one zero, with its matmuls skipped, and its graph is read. That
    needs no real weights, and finds what no list of names could keep up with: towers, cross-attention, indexers that
    only choose, and layers that read a linear map's weight without calling it.
    """
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    reached: set[str] = set()
    for length in _TRACE_LENGTHS:
        try:
            called, used = _trace(model, modules, stacks, min(length, limit) if limit > 0 else length)
        except Exception:  # whatever a model's own code makes of such weights
            return reached or {*modules, *stacks}
        reached |= used & {*called, *stacks}
        if called <= reached:
            break
    kinds = set(map(_without_expert_index, reached))  # a router of zeros always picks the same experts
    return {name for name in (*modules, *stacks) if _without_expert_index(name) in kinds}


def _without_expert_index(name: str) -> str:
    return re.sub(r"(experts\.\w*?)\d+", r"\1", name)


@torch.inference_mode(False)
@torch.enable_grad()
def _trace(model: Any, modules: Collection[str], stacks: Collection[str], length: int) -> tuple[set[str], set[str]]:
    """The modules that were called as peft can wrap them, and the names whose weights the logits depend on."""
    twin = meta_model.clone(model, [*model.parameters(), *model.buffers()]).eval()
    names: dict[int, str] = {}
    for name, parameter in [*twin.named_parameters(), *twin.named_parameters(remove_duplicate=False)]:
        if twin.get_parameter(name) is parameter:  # a module may have several names
            zero = nn.Parameter(torch.zeros(()).expand(parameter.shape))
            meta_model.assign(twin, name, zero)
            names[id(zero)] = name if name in stacks else name.removesuffix(".weight")
    called: set[str] = set()

    def note(name: str, module: Any, inputs: tuple[Tensor, ...], output: object) -> None:
        if not isinstance(output, Tensor) or not output.requires_grad:
            return
        if not isinstance(module, nn.Linear) or output.shape == (*inputs[0].shape[:-1], module.out_features):
            called.add(name)

    for name in modules:
        twin.get_submodule(name).register_forward_hook(functools.partial(note, name))
    forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor)  # backward never runs
    with _SkippingMatmuls(), forgetting:  # type: ignore[no-untyped-call]
        logits = twin(input_ids=torch.full((1, length), 5), use_cache=False).logits
    return called, {names.get(id(leaf), "") for leaf in leaves_under([logits])}


class _SkippingMatmuls(TorchDispatchMode):
    """Gives zeros for every matmul. Autograd has recorded the operation by the time that it gets here."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() in _MATMULS:
            return args[-2].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        if func.name() in ("aten::_grouped_mm", "transformers::grouped_mm_fallback"):
            return args[0].new_zeros(*args[0].shape[:-1], args[1].shape[-1])
        return func(*args, **(kwargs or {}))


def for_peft(model: Any, lora: LoraConfig, targets: Targets, train_vision: str | None) -> dict[str, Any]:
    """The fields of a peft config that match `targets` and `lora.train` in `model`, and nothing else."""
    adapted, whole = vision.for_adapter(model, vision.trained_parts(model, train_vision))
    chosen = targets.names.union(adapted)
    stacks = chosen.intersection(expert_stacks(model))
    return {
        "target_modules": module_ends(model, chosen - stacks),
        "target_parameters": shortest_ends(stacks, dict(model.named_parameters()), least=2) or None,
        "modules_to_save": shortest_ends(trained_whole(model, lora) + whole, dict(model.named_modules())) or None,
    }


def module_ends(model: Any, chosen: Collection[str]) -> list[str]:
    """The ends by which peft matches just these modules. It takes a bare name such as down_proj for the experts too."""
    aliases = [alias for name in expert_stacks(model) for alias in _aliases(name)]
    return shortest_ends(chosen, [*dict(model.named_modules()), *aliases])


def shortest_ends(chosen: Collection[str], names: Iterable[str], least: int = 1) -> list[str]:
    """For each of `chosen`, the fewest last parts that no other of `names` ends with."""
    taken = {end for name in set(names).difference(chosen) for end in _ends(name)}
    free = ([end for end in _ends(name)[least - 1 :] if end not in taken and not end[0].isdigit()] for name in chosen)
    return sorted({ends[0] if ends else name for name, ends in zip(chosen, free, strict=True)})


def _ends(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def ends_with(name: str, end: str) -> bool:
    return name == end or name.endswith(f".{end}")


def label(name: str, stacks: Collection[str] = ()) -> str:
    """What a user calls a module or a stack, in every layer."""
    parts = name.removesuffix(".weight").split(".")
    return ".".join(parts[-2:]) if parts[-1].isdigit() or name in stacks else parts[-1]
