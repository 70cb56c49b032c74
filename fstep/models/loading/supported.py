"""The checkpoints that fstep can train, judged by their config alone."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fstep.validation.errors import InputError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def check_config(config: Any, name: str, key: str, trust: bool) -> None:
    own_code = trust and any(kind.startswith("AutoModelFor") for kind in getattr(config, "auto_map", ()))
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not own_code:
        raise InputError(f"{key}: {name} is a {config.model_type} model. Give a causal language model.")
    if config.model_type == "reformer":
        raise InputError(f"{key}: a Reformer's backward pass ignores the weights that it is given. Use another model.")
    if getattr(config, "quantization_config", None):
        raise InputError(f'{key}: {name} is already quantized. Give its 16-bit original, and model.quantize = "nf4".')
    if (file := getattr(config, "transformers_weights", None)) not in (None, SINGLE, INDEX):
        raise InputError(
            f"{key}: the config.json of {name} sends transformers to {file!r} for its weights, and fstep reads only "
            f"{SINGLE} or its index. If you trust that file, load the model with transformers and save it again."
        )
