"""From `lora.targets` to the matrices that get an adapter, and from those to the names that peft matches."""

import functools
import json
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import peft
import torch
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fstep.errors import InputError, suggest
from fstep.hf import meta_model, vision
from fstep.hf.config import LoraConfig
from fstep.hf.meta_model import LINEAR
from fstep.hf.pretrained import Pretrained
from fstep.hf.vision import towers

# Which of a model's matrices text reaches. An adapter on any other would get no gradient.
#
# The model's own forward runs on weights that are all one zero, with its matmuls skipped, and its graph is read. That
# needs no real weights, and finds what no list of names could keep up with: towers, cross-attention, indexers that only
# choose, and layers that read a linear map's weight without calling it.


_LENGTHS = (8, 256)  # some layers compress blocks of tokens, and use their maps only once a block is full
_MATMULS = {"aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm"}


def reached(model: Any, modules: Collection[str], stacks: Collection[str]) -> set[str]:
    """Those of the linear maps and embeddings in `modules`, and of the weights in `stacks`, that shape the output."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    found: set[str] = set()
    for length in _LENGTHS:
        try:
            called, used = _trace(model, modules, stacks, min(length, limit) if limit > 0 else length)
        except Exception:  # whatever a model's own code makes of such weights
            return found or {*modules, *stacks}
        found |= used & {*called, *stacks}
        if called <= found:
            break
    kinds = set(map(_any_expert, found))  # a router of zeros always picks the same experts
    return {name for name in (*modules, *stacks) if _any_expert(name) in kinds}


def _any_expert(name: str) -> str:
    return re.sub(r"(experts\.\w*?)\d+", r"\1", name)


@torch.inference_mode(False)
@torch.enable_grad()
def _trace(model: Any, modules: Collection[str], stacks: Collection[str], length: int) -> tuple[set[str], set[str]]:
    """The modules that were called as peft can wrap them, and the names whose weights the logits depend on."""
    twin = meta_model.clone(model, [*model.parameters(), *model.buffers()]).eval()
    names: dict[int, str] = {}
    for place, parameter in list(twin.named_parameters()) + list(twin.named_parameters(remove_duplicate=False)):
        if twin.get_parameter(place) is parameter:  # a module may lie in several places
            zero = nn.Parameter(torch.zeros(()).expand(parameter.shape))
            meta_model.assign(twin, place, zero)
            names[id(zero)] = place if place in stacks else place.removesuffix(".weight")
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
    seen, waiting = set(), [logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return called, {names.get(id(node.variable), "") for node in seen if hasattr(node, "variable")}


class _SkippingMatmuls(TorchDispatchMode):
    """Autograd has recorded the operation by the time that it gets here."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.name() in _MATMULS:
            return args[-2].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
        if func.name() in ("aten::_grouped_mm", "transformers::grouped_mm_fallback"):
            return args[0].new_zeros(*args[0].shape[:-1], args[1].shape[-1])
        return func(*args, **(kwargs or {}))


# The tables that have a row for each token, and the rows of them that train beside an adapter.


def tables(model: Any) -> list[str]:
    """The names of the embedding, and of the head if it gives logits."""
    both = model.get_input_embeddings(), model.get_output_embeddings()
    return [name for table in both for name, module in model.named_modules() if module is table]


def new_rows(model: Any, source: Pretrained) -> dict[str, set[int]]:
    """For each table, the rows that are not as the base's files have them. `model` has grown, and has no adapter."""
    text = source.config.get_text_config()
    found = {
        name: {*source.new_tokens, *range(getattr(text, "vocab_size", 2**62), len(model.get_submodule(name).weight))}
        for name in tables(model)
    }
    for name, module in model.named_modules():
        if name.endswith(".embed_tokens_per_layer"):  # Gemma 3n and 4 have a second embedding
            within = (token for token in source.new_tokens if token < len(module.weight))
            found[name] = {*within, *range(text.vocab_size_per_layer_input, len(module.weight))}
    return found if source.new_tokens else {name: set() for name in found}


def trained_rows(model: Any, source: Pretrained, lora: LoraConfig) -> dict[str, list[int]] | None:
    """peft's `trainable_token_indices`. It leaves out a head that is tied, and the tables that train whole."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    found = {}
    for name, new in new_rows(model, source).items():
        table = model.get_submodule(name)
        tied = table is head and head.weight is embedding.weight
        # The config's own tokens come first, where the run has fixed how many rows train.
        ids = [*source.trained_tokens, *sorted(new.difference(source.trained_tokens))]
        ids = [token for token in ids if token < len(table.weight)]
        if source.token_rows is not None:
            ids = ids[: source.token_rows.get(name.rpartition(".")[2], 0)]
        ids.sort()
        if ids and not tied and not name.endswith(lora.train or ()):
            found[name] = ids
        if ids and not name.endswith(lora.train or ()) and not _is_plain(model, name):
            raise InputError(
                f"model.add_tokens: peft cannot train single rows of this model's {name}. To train it whole, set "
                f"lora.train = {json.dumps(tables(model))}."
            )
    return found or None


def _is_plain(model: Any, name: str) -> bool:
    """peft finds a table by the end of its name, and replaces its forward with a lookup, a scale or a product."""
    table, alike = (
        model.get_submodule(name),
        (other for other, _ in model.named_modules() if other.endswith(f".{name}")),
    )
    usual = type(table).forward in (nn.Linear.forward, nn.Embedding.forward) or hasattr(table, "embed_scale")
    return usual and not any(alike)


def check_tie(hollow: Any, source: Pretrained, lora: LoraConfig) -> None:
    whole = {name: name.endswith(lora.train or ()) for name in tables(hollow)}
    if source.trained_tokens and getattr(hollow.config, "tie_word_embeddings", False) and len({*whole.values()}) > 1:
        raise InputError(f"lora.train: with new tokens, list both or neither of the tied {' and '.join(whole)}.")


PREFIX = "base_model.model."
_FUSED = (("gate_proj", "up_proj"), ("w1", "w3"))
"""What checkpoints and other trainers call the halves of gate_up_proj."""
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses their out_proj, whose weight a fused kernel reads directly."""


class Targets(NamedTuple):
    """The modules and the stacks of experts that an adapter lies on."""

    names: set[str]
    """Their whole names."""
    ends: tuple[str, ...]
    """A value of `lora.targets` that chooses just these."""


def choose(model: Any, lora: LoraConfig) -> Targets:
    """Find what `lora` adapts. `model` needs no weights."""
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
    if lora.targets:
        return Targets(chosen, lora.targets)
    # An end may also match a module that has an obstacle, since such a module is passed over.
    rivals = [name for name in modules if not obstacle(name)]
    aliases = [alias for name in stacks for alias in _aliases(name)]
    module_part = shortest_ends(chosen.difference(stacks), [*rivals, *aliases])
    stack_part = shortest_ends(chosen.intersection(stacks), [*rivals, *stacks], 2)
    return Targets(chosen, (*module_part, *stack_part))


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


def for_peft(model: Any, lora: LoraConfig, targets: Targets, train_vision: str | None = None) -> dict[str, Any]:
    """The fields of a peft config that match `targets` and `lora.train` in `model`, and nothing else."""
    adapted, whole = vision.for_adapter(model, vision.trained_parts(model, train_vision))
    chosen, stacks = targets.names.union(adapted), expert_stacks(model)
    return {
        "target_modules": module_ends(model, chosen.difference(stacks)),
        "target_parameters": shortest_ends(chosen.intersection(stacks), dict(model.named_parameters()), 2) or None,
        "modules_to_save": shortest_ends(trained_whole(model, lora) + whole, dict(model.named_modules())) or None,
    }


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
