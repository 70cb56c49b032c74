"""A transformers model that a program has already loaded: checking it, comparing it with files, and saving it.

Nothing here changes the model or its tokenizer.
"""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from fstep.data.encode.tokenizer import tokenizer_digest
from fstep.errors import InputError
from fstep.hf import hub, meta_model
from fstep.hf.pretrained import Pretrained, check_config, open_pretrained

# These say how a model was stored or is called, not what it computes.
_INCIDENTAL = {"_name_or_path", "_commit_hash", "_from_model_config", "transformers_version", "architectures"}
_INCIDENTAL |= {"dtype", "use_cache", "output_attentions", "output_hidden_states"}
_LIBRARIES = ("transformers.", "accelerate.")


def check(model: Any, trust: bool) -> list[str]:
    """Refuse a model that its config and weights do not describe, and give the names of its frozen weights."""
    kind = type(model).__name__
    if hasattr(model, "peft_config"):
        raise InputError(
            "model holds a peft adapter. Pass the base model and add a lora section, or save the adapter with "
            "save_pretrained and give its folder as model.name."
        )
    if not isinstance(model, PreTrainedModel):
        raise InputError(
            f"model is a {kind}. Pass a transformers model, as from_pretrained returns it and with no wrapper "
            "around it, or give its name as model.name."
        )
    check_config(model.config, f"this {kind}", "model", trust)
    if model.get_output_embeddings() is None and not hasattr(model, "score"):
        raise InputError(f"model is a {kind}, which has no head to train. Load it with AutoModelForCausalLM.")
    for name, weight in model.named_parameters():
        if weight.is_meta or type(weight.data) is not torch.Tensor:
            raise InputError(f"model does not hold all of its weight {name}. Load it whole, or give model.name.")
    packages = ("transformers.", "transformers_modules.") if trust else ("transformers.",)
    if not type(model).__module__.startswith(packages):
        raise InputError(
            f"model is a {kind} of your own, and a run builds its model again from the config and the weights. Use "
            "transformers' class, or a model that comes with its code and model.trust_remote_code = true."
        )
    with meta_model.BUILDING, torch.device("meta"):
        blank = type(model)(copy.deepcopy(model.config))
    expected, actual = _structure(blank), _structure(model)
    if altered := [name for name in actual | expected if expected.get(name) != actual.get(name)]:
        raise InputError(
            f"model has a replaced, resized or hooked part, {altered[0] or kind}, that its config does not describe. A "
            "run builds its model again from the config and the weights, and would lose it. Pass the model without it."
        )
    trainable = {name for name, weight in blank.named_parameters() if weight.requires_grad}
    return [name for name, weight in model.named_parameters() if name in trainable and not weight.requires_grad]


def _structure(model: nn.Module) -> dict[str, object]:
    """Each module's class and whether a user has hooked it, and each weight's shape."""

    def is_hooked(module: nn.Module) -> bool:
        state = vars(module)
        hooks = [*state["_forward_pre_hooks"].values(), *state["_forward_hooks"].values(), state.get("forward")]
        return not all(str(getattr(hook, "func", hook).__module__).startswith(_LIBRARIES) for hook in hooks if hook)

    shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}
    return {**{name: (type(module), is_hooked(module)) for name, module in model.named_modules()}, **shapes}


def stored_form(tokenizer: Any, trust: bool) -> Any:
    """The tokenizer as it is after saving and loading, which is how a resume and the export will have it."""
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"tokenizer is a {type(tokenizer).__name__}. Pass one that AutoTokenizer loaded.")
    with tempfile.TemporaryDirectory(prefix="fstep-tokenizer-") as folder:
        try:
            tokenizer.save_pretrained(folder)
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        except Exception as error:  # whatever its own class runs into
            cause = hub.first_line(error)
            raise InputError(f"tokenizer cannot be saved and loaded again, as an export needs. ({cause})") from error


def same_tokenizer(stored: Any, source: Pretrained) -> bool:
    """Whether the source has this tokenizer, which is from `stored_form`."""
    wanted = tokenizer_digest(stored)
    return wanted in (tokenizer_digest(source.tokenizer), tokenizer_digest(stored_form(source.tokenizer, source.trust)))


def is_stored_in(name: str, model: Any, tokenizer: Any, trust: bool) -> bool:
    """Whether the files of `name` hold this very model and tokenizer. No weights are downloaded to find out."""
    try:
        source = open_pretrained(name, trust=trust)
        if source.adapter or not same_tokenizer(tokenizer, source):
            return False
        options = dict(source.files.options, use_safetensors=True, local_files_only=True, output_loading_info=True)
        with meta_model.BUILDING:
            stored, report = type(model).from_pretrained(source.base, config=source.config, dtype="auto", **options)
    except (InputError, OSError, RuntimeError):
        return False
    if report["missing_keys"] or _settings(stored) != _settings(model):
        return False
    in_memory, in_files = model.state_dict(), stored.state_dict()
    return in_memory.keys() == in_files.keys() and all(
        tensor.shape == in_files[name].shape and bool((tensor.cpu() == in_files[name]).all())
        for name, tensor in in_memory.items()
    )


def _settings(model: Any) -> object:
    def essential(table: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in table.items() if key not in _INCIDENTAL}

    configs = filter(None, (model.config, getattr(model, "generation_config", None)))
    return [json.loads(config.to_json_string(use_diff=False), object_hook=essential) for config in configs]


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    # save_pretrained writes to the config, so it gets a copy that shares the weights.
    twin = meta_model.clone(model, [*model.parameters(), *model.buffers()])
    if generation := getattr(twin, "generation_config", None):
        twin.generation_config = type(generation)()  # transformers refuses to save many that it loads
    twin.save_pretrained(folder)
    if generation:
        generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def tokenizer_of(model: Any, trust: bool) -> Any:
    """Open the tokenizer that lies where the model was loaded from."""
    try:
        return AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=trust)
    except Exception:  # it raises many kinds
        raise InputError("model was not loaded from a place that has a tokenizer. Pass tokenizer= too.") from None
