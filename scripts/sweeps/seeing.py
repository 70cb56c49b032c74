"""A tiny vision-language checkpoint of any family with its processor, rows with pictures, and a plain loop on them."""

import copy
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tiny_configs import VOCABULARY, tiny_config
from transformers import AddedToken
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    modeling_auto,
    processing_auto,
    video_processing_auto,
)
from transformers.utils import is_torchvision_available

from fstep.data.pictures.processor import open_processor, without_videos
from sweeps import published

FAMILIES = sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_NAMES = "image video audio boi eoi boa eoa vision_start vision_end start_image end_image context_image".split()  # noqa: SIM905
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PROCESSOR_OF = {
    "qwen3_vl_moe": "qwen3_vl",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm46v",
    "glmga": "glm46v",
    "fast_vlm": "llava",
    "cosmos3_omni": "qwen3_vl",
}
_PLACEHOLDERS = {
    ("gemma3", "image"): "",
    **dict.fromkeys([("aya_vision", "image"), ("llama4", "image")], "img_patch_token"),
}
"""The processor's name for the token that takes features, where that is not the one that the template writes."""
Table = dict[str, Any]
Sizes = tuple[Table, Table, Table]


def _sizes(family: str) -> Sizes:
    """What the config, the image processor and the processor need, to fit each other and to stay small."""
    square, edges = {"height": 16, "width": 16}, {"size": {"shortest_edge": 16**2, "longest_edge": 40**2}}
    vision: Table = {"image_size": 16, "patch_size": 4}
    own: Table
    tower: Table
    match family:
        case "idefics3" | "smolvlm":
            tiles = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
            return {"vision_config": vision}, tiles, {"image_seq_len": 4}
        case "llava_next" | "llava_next_video" | "llava_onevision":
            grid = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}
            own = {"patch_size": 4, "num_additional_image_tokens": 1, "num_image_tokens": 16}
            own["vision_feature_select_strategy"] = "full" if family == "llava_onevision" else "default"
            size = square if family == "llava_onevision" else {"shortest_edge": 16}
            return {"vision_config": vision, **grid}, {"size": size, "crop_size": square, **grid}, own
        case "internvl" | "qianfan_ocr":
            tower = {"image_size": [16, 16], "patch_size": [4, 4]}
            return {"vision_config": tower}, {"size": square}, {"image_seq_length": 4}
        case "aya_vision" | "cohere2_vision":
            tokens = {"patch_size": 2 if family == "cohere2_vision" else 4, "img_size": 16, "downsample_factor": 2}
            return {"vision_config": vision}, {"size": square}, tokens
        case "deepseek_vl":
            return {"vision_config": vision}, {"size": square}, {"num_image_tokens": 16}
        case "mistral3" | "mistral_large4" | "lighton_ocr":
            return (
                {"vision_config": {"patch_size": 14}},
                {"size": {"longest_edge": 56}},
                {"patch_size": 14, "spatial_merge_size": 2},
            )
        case "llama4":
            tower = {"image_size": 16, "patch_size": 4, "vision_output_dim": 32, "intermediate_size": 128}
            return {"vision_config": tower}, {"size": square}, {"patch_size": 4}
        case "idefics2":
            return {"vision_config": vision}, {"size": {"longest_edge": 16, "shortest_edge": 8}}, {}
        case "llava" | "vipllava" | "video_llava":
            crop = {"size": {"shortest_edge": 16}, "crop_size": square}
            own = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
            layers = {"vision_feature_layers": [-2, -1]} if family == "vipllava" else {}
            return {"vision_config": vision, **layers}, crop, own
        case "gemma3":
            return {"vision_config": vision, "mm_tokens_per_image": 4}, {"size": square}, {"image_seq_length": 4}
        case "gemma4":
            text = {"use_bidirectional_attention": "vision"}
            tower = published.changes(family)["vision_config"] | {"position_embedding_size": 128, "patch_size": 4}
            return {"text_config": text, "vision_config": tower}, {"patch_size": 4, "max_soft_tokens": 70}, {}
        case "qwen2_5_vl" | "exaone4_5" | "hyperclovax_vision_v2":
            tower = {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
            return {"vision_config": tower}, {"patch_size": 4, **edges}, {}
        case "qwen2_vl" | "qwen3_5" | "qwen3_5_moe" | "qwen3_vl" | "qwen3_vl_moe":
            tower = {"patch_size": 4} | ({"deepstack_visual_indexes": [0]} if "3_vl" in family else {})
            return {"vision_config": tower}, {"patch_size": 4, **edges}, {}
    return {}, {}, {}


def save(family: str, folder: str | Path, reward: bool = False, sizes: Sizes | None = None) -> None:
    changes, for_images, for_processor = sizes or _sizes(family)
    known = published.changes(family)
    changes = known | {k: known.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}
    config = tiny_config(family, **changes)
    processor = _processor(family, _fitting(config) | for_images, for_processor)
    tokenizer, text = processor.tokenizer, config.get_text_config()
    for name in (name for name in vars(text) if re.fullmatch("vocab_size(_per_layer_input)?", name)):
        setattr(text, name, len(tokenizer))
    text.max_position_embeddings = 16384
    for name in (name for name in _NAMES if hasattr(config, f"{name}_token_id")):
        own = getattr(processor, _PLACEHOLDERS.get((family, name), f"{name}_token"), None)
        setattr(config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(str(own or f"<{name}>")))
    torch.manual_seed(0)
    config.num_labels = 1 if reward else config.num_labels
    kind = transformers.AutoModelForSequenceClassification if reward else transformers.AutoModelForImageTextToText
    model = kind.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():  # gates that start at zero would hide what they gate
            parameter.data += 0.1 * torch.randn_like(parameter)
        if family == "gemma4" and name.endswith("q_norm.weight"):  # its scores are unscaled, and would magnify rounding
            parameter.data *= 8**-0.5
    model.save_pretrained(folder)
    marker = getattr(processor, "image_token", "<image>")
    tokenizer.chat_template = _TEMPLATE.replace("PICTURE", f"<vision_start>{marker}<vision_end>")
    tokenizer.save_pretrained(folder)
    if vars(processor).get("video_processor") == {}:
        del processor.video_processor
    Path(folder, "processor_config.json").write_text(json.dumps(processor.to_dict(), default=dict))


def _fitting(config: Any) -> Table:
    """The image processor's options that must agree with the tower."""
    tower = vars(getattr(config, "vision_config", None) or config)
    side, names = tower.get("image_size"), {"spatial_merge_size": "merge_size"}
    agreed = {names.get(n, n): tower.get(n) for n in ("patch_size", "temporal_patch_size", "spatial_merge_size")}
    squares = {name: {"height": side, "width": side} for name in ("size", "crop_size")} if type(side) is int else {}
    return {name: value for name, value in agreed.items() if type(value) is int} | squares | {"max_patches": 2}


def _processor(family: str, for_images: Table, own: Table) -> Any:
    """It is made several times, to learn which tokens it asks for and which it writes."""
    family = _PROCESSOR_OF.get(family, family)
    kind = without_videos(getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[family]))
    parts = {name: _part(family, name, for_images) for name in set(kind.get_attributes()) - {"tokenizer"}}
    settings = {name: value for name, value in own.items() if name in inspect.signature(kind).parameters}
    names = list(_NAMES)
    while True:
        try:
            processor = kind(**parts, tokenizer=(tokenizer := _tokenizer(names)), **settings)
            break
        except (AttributeError, ValueError) as error:
            if not (asked := re.search(r"attribute '?(\w+)_token", str(error))) or asked[1] in names:
                raise
            names.append(asked[1])
    written = [str(value) for value in vars(processor).values() if isinstance(value, str | AddedToken)]
    tokenizer.add_tokens([t for value in written for t in re.findall(r"<[^<>]+>|\[\w+\]", value)], special_tokens=True)
    return kind(**parts, tokenizer=tokenizer, **settings)


def _part(family: str, name: str, for_images: Table) -> Any:
    if name == "video_processor":
        classes = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES if is_torchvision_available() else {}
        named = classes.get(family)
        return getattr(transformers, named["torchvision"] if isinstance(named, dict) else named)() if named else {}
    if name != "image_processor":
        return getattr(transformers, feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES[family])()
    backends = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[family]
    kind = getattr(transformers, backends.get("pil") or backends["torchvision"])
    usual = kind().to_dict()
    # A size of another kind than the default's is one that only the family's own entry in `_sizes` may give.
    fits = {
        k: v for k, v in for_images.items() if k in usual and not ("height" in str(v) and "longest" in str(usual[k]))
    }
    return kind(**fits)


def _tokenizer(names: list[str]) -> Any:
    """Its tokens for pictures lie above the ids that a tiny config gives its own."""
    bytewise = published.tokenizer()
    backend = copy.deepcopy(bytewise.backend_tokenizer)
    backend.add_tokens([f"<unused{number}>" for number in range(len(bytewise), VOCABULARY)])
    named = {f"{name}_token": f"<{name}>" for name in names}
    usual = {"pad_token": bytewise.pad_token, "eos_token": bytewise.eos_token, "bos_token": "<|im_start|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **usual)


def picture(seed: int, width: int = 32, height: int = 24) -> Any:
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def _asked(text: str) -> list[Table]:
    pieces = re.split("(@)", text)
    parts = [{"type": "image"} if piece == "@" else {"type": "text", "text": piece} for piece in pieces if piece]
    return [{"role": "user", "content": parts}]


def pairs() -> list[Table]:
    """The same words with different pictures, one picture with different words, two pictures, and none."""
    first, second, tall = picture(0), picture(1), picture(2, 20, 44)
    asked = [
        ("@What is it?", [first]),
        ("@What is it?", [second]),
        ("@Where is it?", [first]),
        ("Is @ like @?", [tall, first]),
        ("Say a word.", []),
    ]
    return [
        {
            "prompt": _asked(text),
            "images": images,
            "chosen": [{"role": "assistant", "content": "A cat." + "!" * number}],
            "rejected": [{"role": "assistant", "content": "A coat, I think."}],
        }
        for number, (text, images) in enumerate(asked)
    ]


def chats() -> list[Table]:
    return [{"messages": row["prompt"] + row["chosen"], "images": row["images"]} for row in pairs()]


class Peer:
    """A plain loop, on the model and the processor as transformers loads them."""

    def __init__(self, folder: str | Path) -> None:
        self.model, self.processor = published.load(folder), open_processor(str(folder))
        self.processor.chat_template = self.processor.chat_template or self.processor.tokenizer.chat_template

    def inputs(self, messages: list[Table], images: list[Any], prompt: bool = False) -> Any:
        text = self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        shown = {"images": [images]} if images else {}
        return self.processor(text=[text], **shown, add_special_tokens=False, return_tensors="pt")

    def logprobs(self, row: Table, side: str) -> torch.Tensor:
        """Those of the answer's tokens, which the template's last line break follows."""
        inputs = self.inputs(row["prompt"] + row[side], row["images"])
        ids, start = inputs["input_ids"][0], self.inputs(row["prompt"], row["images"], True)["input_ids"].shape[1]
        logits = self.model(**inputs, use_cache=False).logits[0, start - 1 : -2]
        found: torch.Tensor = logits.log_softmax(-1).gather(1, ids[start:-1, None])[:, 0]
        return found

    def sft(self, most: int = 2) -> torch.Tensor:
        """Of the rows with at most so many pictures."""
        return -torch.cat([self.logprobs(row, "chosen") for row in pairs() if len(row["images"]) <= most]).mean()

    def margins(self) -> torch.Tensor:
        return torch.stack([self.logprobs(r, "chosen").sum() - self.logprobs(r, "rejected").sum() for r in pairs()])

    def errors(self, loss: torch.Tensor, grads: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
        """How far each of `grads` is from that of `loss`, relative to its norm."""
        weights = [self.model.get_parameter(name) for name in grads]
        expected = torch.autograd.grad(loss, weights, materialize_grads=True)
        floor = 0.01 * max(grad.norm() for grad in expected)
        for (name, found), wanted in zip(grads.items(), expected, strict=True):
            yield name, float((found - wanted).norm() / max(wanted.norm(), floor))
