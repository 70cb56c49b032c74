"""An adapter's files. With its base they give the model that trained, so they also hold what loading changed."""

import copy
import json
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
import peft
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors.torch import save_file
from torch import Tensor

from fstep.models import meta_model
from fstep.models.loading.pretrained import Pretrained
from fstep.models.loading.supported import CAUSAL
from fstep.models.loading.weights import auto_class
from fstep.storage import owned
from fstep.validation.errors import InputError

PREFIX = "base_model.model."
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
