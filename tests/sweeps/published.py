"""A tiny checkpoint of any family or multimodal wrapper, saved as its makers publish one."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

import fstep
from fstep.data import Example, Tokens
from fstep.testing import tiny_model
from tests.sweeps.forking import NotBuiltError
from tests.sweeps.tiny_configs import VOCABULARY, tiny_config

_TEXT = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_MULTIMODAL = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
_FOR_SOUND = {
    family: name
    for family, name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.items()
    if "audio_config" in CONFIG_MAPPING[family].sub_configs
}
_CLASSES = {**_TEXT, **_FOR_SOUND, **_MULTIMODAL}
WRAPPERS = sorted(family for family in {*_MULTIMODAL, *_FOR_SOUND} if CONFIG_MAPPING[family].sub_configs)
OPTIONS: dict[str, Any] = {"device": "cpu", "dropout": False, "router_balance": 0.0}
EVERY = sorted({*_TEXT, *WRAPPERS})


def _rope(*sections: int, **more: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"text_config": {"rope_parameters": rope, **more}}


def _part(family: str, **changes: Any) -> dict[str, Any]:
    return dict(tiny_config(family, **changes).to_dict())


def changes(family: str) -> dict[str, Any]:
    """What `tiny_config` cannot know, and the towers that a default config leaves out."""
    match family:
        case "qwen2_vl" | "qwen2_5_vl" | "qwen2_5_omni_thinker" | "paddleocr_vl":
            return _rope(2, 1, 1)
        case "glm4v" | "glm46v" | "glmga" | "glm_ocr" | "hunyuan_vl":
            return _rope(2, 1, 1)
        case "glm4v_moe":
            return _rope(1, 1, 0)
        case "ernie4_5_vl_moe":
            return _rope(1, 1, 2, moe_intermediate_size=[16, 8])
        case "gemma4":
            return {"vision_config": _part("gemma4_vision"), "audio_config": _part("gemma4_audio")}
        case "gemma4_unified":
            return {"vision_config": _part("gemma4_unified_vision")}
        case "chameleon":
            return {"vocabulary_map": {"<image>": VOCABULARY - 1}}
        case "emu3":
            return {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|visual token 000000|>": VOCABULARY - 2}}
        case "deepseek_ocr2":
            return {"text_config": {"mlp_layer_types": ["dense", "sparse"] * 2}}
        case "fun_asr_nano":
            return {"adaptor_config": {"intermediate_size": 8}}
        case "glm5_next":
            return {"text_config": {"index_kpool": 4}}
        case "granite4_vision":
            return {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]}
        case "granite_speech" | "granite_speech_plus":
            return {"encoder_config": {"hidden_dim": 32}}
        case "janus":
            return {"vision_config": {"projection_dim": 32}, "vq_config": {"projection_dim": 32, "num_embeddings": 64}}
        case "molmo2" | "molmo3":
            return {"adapter_config": {"vision_feature_layer": [-1]}}
        case "muse_spark":
            return {"audio_config": {"hidden_sizes": [32] * 4}}
        case "nemotron_h_omni":
            return {"vision_config": {"video_temporal_patch_size": 2}}
        case "apertus1p5":
            return {
                "audio_config": {"codebook_dim": 32, "codebook_size": 8},
                "vision_config": {"codebook_size": 8},
                "image_token_offset": VOCABULARY - 16,
                "audio_token_offset": VOCABULARY - 8,
            }
        case "vibevoice_asr":
            return {f"{kind}_tokenizer_encoder_config": {"num_filters": 1} for kind in ("acoustic", "semantic")}
    return {}


@functools.cache
def tokenizer() -> Any:
    return tiny_model()[0].tokenizer


def save(family: str, folder: str | Path, dtype: torch.dtype = torch.bfloat16, **more: Any) -> None:
    """With the whole class, under the names of its first release, and with the tensors that it keeps in fp32."""
    torch.manual_seed(0)
    config = tiny_config(family, **changes(family) | more)
    if family in WRAPPERS:
        model = getattr(transformers, _CLASSES[family])(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    for parameter in model.parameters():
        if parameter.is_floating_point():  # gates that start at zero would hide what they gate
            parameter.data += 0.1 * torch.randn_like(parameter)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(part in name for part in wide):
            tensor.data = tensor.data.to(dtype)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def named_class(folder: str | Path) -> Any:
    """The class that the checkpoint's config names, which is what a server loads."""
    return getattr(transformers, json.loads(Path(folder, "config.json").read_bytes())["architectures"][0])


def load(folder: str | Path) -> Any:
    """In fp32, by the class that its config names. Every tensor must be one that the class has, and none missing."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = named_class(folder).from_pretrained(folder, **options)
    for kind in ("missing", "unexpected"):
        if report[f"{kind}_keys"]:
            raise ValueError(f"{kind} tensor {min(report[f'{kind}_keys'])}")
    return model


def build(family: str, folder: str, **more: Any) -> Any:
    """Save the checkpoint, and give it as transformers loads it."""
    try:
        save(family, folder, **more)
        if not loss(peer := load(folder)).isfinite():
            raise ValueError("its loss is not finite")
    except Exception as error:
        raise NotBuiltError(repr(error)) from error
    return peer


def _rows(new: int | None) -> list[list[int]]:
    """They share a prefix, and use no id that stands for a picture or a sound. `new` is put into both."""
    generator = torch.Generator().manual_seed(0)
    stem, first, second = (torch.randint(4, 200, (length,), generator=generator).tolist() for length in (9, 21, 6))
    return [stem + ([] if new is None else [new]) + rest for rest in (first, second)]


def loss(peer: Any, new: int | None = None) -> torch.Tensor:
    """By a plain loop."""
    rows = [torch.tensor(ids) for ids in _rows(new)]
    logits = torch.cat([peer(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in rows])
    return torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in rows]))


def gradient(model: Any, params: Any, new: int | None = None, **options: Any) -> Any:
    """Of that loss, by fstep."""
    examples = [Example((Tokens(ids, [1] * len(ids)),), id=number) for number, ids in enumerate(_rows(new))]
    state = fstep.init(params, fstep.optim.SGD(lr=0.1), **options)
    return fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(examples))


def difference(found: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> str:
    """The first gradient that is off. One that is zero but for rounding is measured against the typical one."""
    floor = 0.01 * torch.stack([grad.norm() for grad in expected.values()]).mean()
    for name, grad in expected.items():
        if not (error := (found[name] - grad).norm() / max(grad.norm(), floor)) <= 1e-3:
            return f"the gradient of {name} is off by {error:.1e}"
    return ""
