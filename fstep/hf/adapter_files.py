"""Going on from an adapter in peft's files, whichever class of its base it was made on."""

import copy
import json
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors.torch import save_file
from torch import Tensor

from fstep.errors import InputError
from fstep.hf import lora_targets as targets
from fstep.hf import meta_model
from fstep.hf.config import LoraConfig
from fstep.hf.lora_targets import PREFIX
from fstep.hf.pretrained import CAUSAL, Pretrained
from fstep.hf.vision import towers
from fstep.hf.weights import auto_class
from fstep.storage import owned

_ANEW = "To start a new adapter, train from a merged export (export.merge = true)."


def inject(model: Any, config: Any) -> Any:
    """`model` with a fresh adapter."""
    config.base_model_name_or_path, listed = None, copy.copy(config.target_modules)
    adapted = peft.get_peft_model(model, config)
    if isinstance(listed, set) and len(listed) >= 20:  # peft shortens a long list, to names that can also mean experts
        config.target_modules = listed
    return adapted


def load(model: Any, source: Pretrained, config: Any, weights: dict[str, Tensor]) -> Any:
    """`model` with the source's adapter, as `read` gave it."""
    new_head = config.task_type == "SEQ_CLS" and not source.scores
    _fit_vocabulary(model, weights)
    try:
        adapted = inject(model, config)
        if new_head:
            own = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            weights |= {name: weight for name, weight in own.items() if ".score." in name}
        for name, parameter in adapted.named_parameters():  # loading rounds to the dtype that is there
            wider = weights.get(name, parameter).dtype != parameter.dtype
            if parameter.requires_grad or wider:
                parameter.data = parameter.data.float()
        report = peft.set_peft_model_state_dict(adapted, weights)
    except KeyError as error:
        raise _misfit(source, f"has no weight {error.args[0]}") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise _misfit(source, f"does not fit {source.base}", f" ({' '.join(str(error).split())[:300]})") from error
    trained = {name for name, parameter in adapted.named_parameters() if parameter.requires_grad}
    missed = {name: name.replace(".default", "") for name in trained & {*report.missing_keys} if ".lora_" in name}
    if absent := {*missed.values()} - weights.keys():
        raise _misfit(source, f"has no weight {min(absent)}")
    # peft's renaming of old keys garbles some new ones.
    adapted.load_state_dict({name: weights[key] for name, key in missed.items()}, strict=False)
    if len(report.unexpected_keys) > len(missed) and not new_head:
        raise _misfit(source, f"has a weight that the model has no place for, {min(report.unexpected_keys)}")
    return adapted


def read(model: Any, source: Pretrained, reward: bool) -> tuple[Any, dict[str, Tensor]]:
    """The adapter's config and weights, under the names that `model` has."""
    config = peft.LoraConfig.from_pretrained(str(source.adapter_folder))
    # The first switches on at given tokens of a padded row, and the second adds layers that share weights.
    for field in ("alora_invocation_tokens", "layer_replication"):
        if getattr(config, field, None):
            raise InputError(f"{source.key}: {source.adapter} has {field}, which fstep cannot train. Give plain LoRA.")
    if config.task_type == "SEQ_CLS" and not reward:
        raise InputError(f"{source.key}: {source.adapter} is a reward model's adapter. Give a language model's.")
    try:
        weights = peft.load_peft_weights(str(source.adapter_folder), device="cpu")
    except Exception as error:  # safetensors has an error class of its own
        raise InputError(f"{source.key}: cannot read the weights of the adapter {source.adapter}. ({error})") from error
    config.lora_dropout, config.inference_mode = 0.0, False
    weights = _moved(model, config, weights)
    if reward:
        config.task_type = "SEQ_CLS"
        if isinstance(rows := config.trainable_token_indices, dict):  # a language model's head is not here
            names = dict(model.named_modules())
            config.trainable_token_indices = {
                end: ids for end, ids in rows.items() if any(targets.ends_with(name, end) for name in names)
            }
    return config, weights


def hollow_adapter(hollow: Any, source: Pretrained, reward: bool) -> Any:
    """A copy of `hollow`, a model without weights, with the shape of the source's adapter."""
    config, _ = read(hollow, source, reward)
    config.init_lora_weights = True  # the others read the base's weights
    try:
        with torch.device("meta"):
            return inject(meta_model.clone(hollow), config)
    except (ValueError, TypeError) as error:
        raise _misfit(source, f"does not fit {source.base}", f" ({error})") from error


def check(source: Pretrained, lora: LoraConfig, hollow: Any) -> None:
    """The settings that `lora` gives must be the adapter's own."""
    saved = peft.LoraConfig.from_pretrained(str(source.adapter_folder))
    theirs = {"rank": saved.r, "alpha": saved.lora_alpha, "dora": saved.use_dora, "rslora": saved.use_rslora}
    differing = [name for name, value in theirs.items() if getattr(lora, name) not in (None, value)]
    modules = [saved.target_modules] if isinstance(saved.target_modules, str) else saved.target_modules or ()
    theirs["targets"] = sorted([*modules, *(saved.target_parameters or ())])
    theirs["train"] = sorted(saved.modules_to_save or ())
    for name in ("targets", "train"):
        given = getattr(lora, name)
        if given is not None and sorted(given) != theirs[name] and not _same_places(source, lora, hollow, name):
            differing.append(name)
            theirs[name] = sorted({end.rpartition(".")[2] for end in theirs[name]})
    if differing:
        name = differing[0]
        raise InputError(
            f"lora.{name}: model.name is an adapter with {name} = {theirs[name]}, which goes on training. Leave "
            f"lora.{name} out. {_ANEW}"
        )
    rows = saved.trainable_token_indices or []
    if not set(source.trained_tokens) <= set(next(iter(rows.values())) if isinstance(rows, dict) else rows):
        raise InputError(f"model.add_tokens: model.name is an adapter that has no rows for these tokens. {_ANEW}")


def adapted_places(model: Any) -> dict[str, Any]:
    """Each of peft's layers in `model`, by the name that its module or its stack has without them."""
    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            found[unwrapped(f"{name}.{layer.parameter_name}" if isinstance(layer, ParamWrapper) else name)] = layer
    return found


def unwrapped(name: str) -> str:
    return re.sub(r"\.(base_layer|original_module|token_adapter)\b", "", name)


def _same_places(source: Pretrained, lora: LoraConfig, hollow: Any, field: str) -> bool:
    """Whether the field names what the adapter has, in other words."""
    model = meta_model.inner(hollow_adapter(hollow, source, hasattr(hollow, "score")))
    if field == "targets":
        ours, theirs = targets.choose(hollow, lora).names, set(adapted_places(model))
    else:
        ours = set(targets.trained_whole(hollow, lora)) - {"score"}
        theirs = {name for name, part in model.named_modules() if "modules_to_save" in dict(part.named_children())}
        theirs -= {"score"}
    on_towers = towers(hollow)
    return ours == {name for name in theirs if not targets.inside(name, on_towers)}


def _moved(model: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A multimodal class holds its language model further down than the class for text alone. It updates `config`."""
    names = dict(model.named_modules())
    home = next((name for name, module in names.items() if module is model.get_decoder()), "")
    owners = {unwrapped(key.removeprefix(PREFIX).partition(".lora_")[0]) for key in weights if ".lora_" in key}

    def move(name: str) -> str:
        return f"{home}.{name.removeprefix('model.')}" if name.startswith("model.") else name

    if not home or owners <= names.keys() or not {*map(move, owners)} <= names.keys():
        return weights
    linear = {name for name in map(move, owners) if isinstance(names[name], meta_model.LINEAR | torch.nn.Embedding)}
    config.target_modules = set(targets.module_ends(model, linear))
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    config.target_parameters = config.target_parameters and [*map(move, config.target_parameters)]
    for field in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(table := getattr(config, field), dict):
            setattr(config, field, {move(name): value for name, value in table.items()})
    if ends := config.modules_to_save:
        whole = [name for name in names if any(targets.ends_with(name, move(end)) for end in ends)]
        config.modules_to_save = targets.shortest_ends(_off_towers(model, whole), names)
    return {PREFIX + move(key.removeprefix(PREFIX)): weight for key, weight in weights.items()}


def _off_towers(model: Any, names: Collection[str]) -> list[str]:
    on_towers = towers(model)
    return [name for name in names if not targets.inside(name, on_towers)]


def _fit_vocabulary(model: Any, weights: dict[str, Tensor]) -> None:
    """peft stores the embedding and the head of a model that was resized, often down from a padded vocabulary."""
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    rows = {f"{PREFIX}{name}.weight" for name, module in model.named_modules() if module in tables}
    sizes = {len(weight) for key, weight in weights.items() if unwrapped(key) in rows}
    if len(sizes) == 1 and sizes != {len(tables[0].weight)}:
        model.resize_token_embeddings(min(sizes), mean_resizing=False)


def _misfit(source: Pretrained, fault: str, cause: str = "") -> InputError:
    return InputError(
        f"{source.key}: the adapter {source.adapter} {fault}. It was made for another model, or its keys were "
        f"renamed.{cause}"
    )


# An adapter's files. With its base they give the model that trained, so they also hold what loading changed.


_OWN = (".lora_", ".modules_to_save.", ".trainable_tokens_")


def is_own(name: str) -> bool:
    """Whether peft added this weight to the model."""
    return any(part in name for part in _OWN)


def note_changes(adapted: Any, rewritten: Mapping[Any, Collection[int]], loaded: Collection[str]) -> None:
    """Remember which of the base's weights differ from its files.

    `rewritten` has the new rows of each weight of a table, and `loaded` has the keys of a stored adapter.
    """
    model = meta_model.inner(adapted)
    layers = [layer for layer in model.modules() if isinstance(layer, TrainableTokensLayer)]
    covered = {layer.get_base_layer().weight: set(layer.token_indices["default"]) for layer in layers}
    for module in set(model.modules()) - {layer.get_base_layer() for layer in layers}:
        for weight in module.parameters(recurse=False):  # a tied head that peft missed reads the base's own rows
            covered.pop(weight, None)
    changed = {
        weight
        for place, weight in model.named_parameters(remove_duplicate=False)
        if not is_own(place) and ".original_module." not in place
        if PREFIX + place in loaded or set(rewritten.get(weight, ())) - covered.get(weight, set())
    }
    adapted.changed_weights = frozenset(name for name, weight in model.named_parameters() if weight in changed)


def held(adapted: Any) -> set[str]:
    """The names of the weights that `save` reads, whether or not they train."""
    weights = meta_model.inner(adapted).named_parameters()
    return {name for name, weight in weights if is_own(name) or weight.requires_grad or name in adapted.changed_weights}


def save(adapted: Any, folder: Path, source: Pretrained, stored: Callable[[str, Tensor], Tensor]) -> None:
    """Write peft's two files, and say in fstep.json which base they belong to. `stored` rounds a copy of a weight."""
    model, config, state = meta_model.inner(adapted), copy.copy(adapted.peft_config["default"]), adapted.state_dict()
    weights = peft.get_peft_model_state_dict(adapted, state, save_embedding_layers=False)
    weights |= {PREFIX + name: state[PREFIX + name] for name in adapted.changed_weights}
    tensors = {key: stored(key, weight.detach()) for key, weight in weights.items()}
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    vars(config).update({field: sorted(value) for field, value in vars(config).items() if isinstance(value, set)})
    config.base_model_name_or_path, config.revision, config.inference_mode = source.base, source.files.commit, True
    if config.task_type == "CAUSAL_LM" and auto_class(source, False) != CAUSAL:
        config.task_type = None  # or peft would load the base as its text class, where these keys fit nothing
    named = {"base_model_class": type(model).__name__, "parent_library": type(model).__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else named)
    base = {"name": source.base, "commit": source.files.commit, "fingerprint": _fingerprint(source)}
    owned.describe(folder, base=base)


def check_base(source: Pretrained) -> None:
    """A base may have been swapped on purpose, as for a quantized copy, so this only warns."""
    try:
        mark = source.repositories[str(source.adapter)].find(owned.LIST)
        recorded = mark and json.loads(mark.read_bytes())["base"]["fingerprint"]
    except (OSError, ValueError, LookupError, TypeError):  # not every adapter has one
        return
    if recorded and _fingerprint(source) not in (recorded, None):
        warnings.warn(
            f"{source.base} has changed since the adapter {source.adapter} was trained on it, so the two no longer "
            "give the model that was trained. If that is not meant, put the earlier base back.",
            stacklevel=2,
        )


def _fingerprint(source: Pretrained) -> str | None:
    """Of the base alone. An adapter is still worth writing when its base's files are gone."""
    try:
        return attrs.evolve(source, adapter=None, trust=False).fingerprint()
    except InputError:
        return None
