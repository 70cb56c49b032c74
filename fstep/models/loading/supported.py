"""The checkpoints that fstep can train and the class that loads each, judged by their config alone."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from fstep.validation.errors import InputError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
BNB = "bitsandbytes 4-bit"
CAUSAL, CLASSIFIER = "AutoModelForCausalLM", "AutoModelForSequenceClassification"
_TEXT = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_WRAPPERS = {
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForMultimodalLM": modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,  # some that take sound
}


def is_multimodal(config: Any) -> bool:
    """Whether it describes a language model with towers for pictures or sound."""
    return _wrapper(config) is not None


def auto_class(config: Any, trust: bool) -> str:
    """The name of transformers' Auto class that gives the language model which `config` names."""
    own_code = getattr(config, "auto_map", ()) if trust else ()
    if own := next((kind for kind in (CAUSAL, *_WRAPPERS) if kind in own_code), None):
        return own
    text_class, named = _TEXT.get(config.model_type), config.architectures
    if text_class and (not named or text_class in named):
        return CAUSAL
    return _wrapper(config) or CAUSAL


def _wrapper(config: Any) -> str | None:
    if getattr(config, "is_encoder_decoder", False) or not getattr(config, "sub_configs", None):
        return None
    return next((kind for kind, families in _WRAPPERS.items() if config.model_type in families), None)


def cross_attends(config: Any) -> bool:
    """Whether its language model reads a tower's output in layers of its own, as Mllama's and Idefics' do."""
    text = config.get_text_config()
    return any(getattr(text, name, None) for name in ("cross_attention_layers", "cross_layer_interval"))


def why_no_pictures(config: Any) -> str:
    """Empty if a picture reaches the language model as the embeddings of some tokens, which is what fstep follows."""
    if not is_multimodal(config):
        return "it is a model of text alone"
    if cross_attends(config):
        return "it reads them by cross-attention, which fstep does not support"
    if getattr(config, "image_token_id", None) is None:
        return "its config names no token that stands for one"
    return ""


def _why_not_causal(config: Any, trust: bool) -> str:
    """transformers lists models of other kinds among its multimodal ones. Empty if this is not one of them."""
    if getattr(config, "is_encoder_decoder", False) and config.model_type not in _TEXT:
        return "is an encoder-decoder model"
    if not (named := _WRAPPERS.get(auto_class(config, trust), {}).get(config.model_type)):
        return ""
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        return "is a classifier of pictures"
    takes = inspect.signature(getattr(transformers, named).forward).parameters
    needed = [name for name, p in takes.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if needed := [name for name in needed if name not in ("self", "input_ids")]:
        return f"cannot run on tokens alone: it needs {needed[0]}"
    if "decoder_input_ids" in takes:
        return "is an encoder-decoder model"
    return "" if "labels" in takes else "has no forward pass that predicts the next token"


def quantization(config: Any) -> Mapping[str, Any] | None:
    """The settings of a checkpoint that was published quantized."""
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return found.to_dict() if hasattr(found, "to_dict") else found or None  # type: ignore[union-attr]


def method(settings: Mapping[str, Any]) -> str:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return BNB if settings.get("load_in_4bit") else "bitsandbytes 8-bit"
    named = settings.get("quant_method") or ("MLX's format" if "group_size" in settings else "a format without a name")
    return str(getattr(named, "value", named))


def check_config(config: Any, name: str, key: str, trust: bool) -> None:
    own_code = trust and any(kind.startswith("AutoModelFor") for kind in getattr(config, "auto_map", ()))
    if not own_code and (why := _why_not_causal(config, trust)):
        raise InputError(f"{key}: {name} ({config.model_type}) {why}. Give a causal language model.")
    if not (config.model_type in _TEXT or is_multimodal(config) or own_code):
        raise InputError(f"{key}: {name} is a {config.model_type} model. Give a causal language model.")
    # PaliGemma does so only over its prompt, which the probe cannot see.
    if is_multimodal(config) and getattr(config.get_text_config(), "use_bidirectional_attention", None) is True:
        raise InputError(f"{key}: {name} attends both ways within its text. Give a causal language model.")
    if config.model_type == "reformer":
        raise InputError(f"{key}: a Reformer's backward pass ignores the weights that it is given. Use another model.")
    if (settings := quantization(config)) and (kind := method(settings)) not in (BNB, "mxfp4", "fp8"):
        raise InputError(
            f"{key}: {name} is quantized in {kind}, and fstep reads only {BNB}, MXFP4 and block-scaled FP8. Give its "
            '16-bit original, and model.quantize = "nf4".'
        )
    if (file := getattr(config, "transformers_weights", None)) not in (None, SINGLE, INDEX):
        raise InputError(
            f"{key}: the config.json of {name} sends transformers to {file!r} for its weights, and fstep reads only "
            f"{SINGLE} or its index. If you trust that file, load the model with transformers and save it again."
        )
