"""A tiny vision-language checkpoint of any family with its processor, rows with pictures, and a plain loop on them."""

import copy
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tiny_configs import VOCABULARY, tiny_config
from transformers.models.auto import feature_extraction_auto, image_processing_auto, modeling_auto, processing_auto

from fstep.data.pictures.processor import open_processor, without_videos
from sweeps import published

FAMILIES = sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_NAMES = "image video audio boi eoi boa eoa vision_start vision_end start_image end_image context_image".split()  # noqa: SIM905
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Table = dict[str, Any]


def _sizes(family: str) -> tuple[Table, Table, Table]:
    """What the config, the image processor and the processor need, to fit each other and to stay small."""
    square, edges = {"height": 16, "width": 16}, {"size": {"shortest_edge": 16**2, "longest_edge": 40**2}}
    vision: Table = {"image_size": 16, "patch_size": 4}
    match family:
        case "idefics3" | "smolvlm":
            tiles = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
            return {"vision_config": vision}, tiles, {"image_seq_len": 4}
        case "llava" | "vipllava":
            crop = {"size": {"shortest_edge": 16}, "crop_size": square}
            own = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
            return {"vision_config": vision}, crop, own
        case "gemma3":
            return {"vision_config": vision, "mm_tokens_per_image": 4}, {"size": square}, {"image_seq_length": 4}
        case "gemma4":
            text = {"use_bidirectional_attention": "vision"}
            tower = published.changes(family)["vision_config"] | {"position_embedding_size": 128, "patch_size": 4}
            return {"text_config": text, "vision_config": tower}, {"patch_size": 4, "max_soft_tokens": 70}, {}
        case "qwen2_5_vl":
            tower = {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
            return {"vision_config": tower}, {"patch_size": 4, **edges}, {}
        case "qwen2_vl" | "qwen3_5" | "qwen3_5_moe" | "qwen3_vl" | "qwen3_vl_moe":
            tower = {"patch_size": 4} | ({"deepstack_visual_indexes": [0]} if "3_vl" in family else {})
            return {"vision_config": tower}, {"patch_size": 4, **edges}, {}
    return {}, {}, {}


def save(
    family: str, folder: str | Path, reward: bool = False, sizes: tuple[Table, Table, Table] | None = None
) -> None:
    changes, for_images, for_processor = sizes or _sizes(family)
    known = published.changes(family)
    changes = known | {k: known.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}
    config = tiny_config(family, **changes)
    processor = _processor(family, for_images, for_processor)
    tokenizer, text = processor.tokenizer, config.get_text_config()
    for name in (name for name in vars(text) if re.fullmatch("vocab_size(_per_layer_input)?", name)):
        setattr(text, name, len(tokenizer))
    text.max_position_embeddings = 16384
    for name in _NAMES:
        own = getattr(processor, f"{name}_token", None) if family != "gemma3" else None
        if hasattr(config, f"{name}_token_id"):
            token = own if isinstance(own, str) else f"<{name}>"
            setattr(config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    config.num_labels = 1 if reward else config.num_labels
    kind = transformers.AutoModelForSequenceClassification if reward else transformers.AutoModelForImageTextToText
    model = kind.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.is_floating_point():  # gates that start at zero would hide what they gate
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    marker = processor.image_token
    tokenizer.chat_template = _TEMPLATE.replace("PICTURE", f"<vision_start>{marker}<vision_end>")
    tokenizer.save_pretrained(folder)
    vars(processor).pop("video_processor", None)
    Path(folder, "processor_config.json").write_text(json.dumps(processor.to_dict(), default=dict))


def _processor(family: str, for_images: Table, own: Table) -> Any:
    """It is made twice: the first shows which tokens it writes."""
    kind = without_videos(getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[family]))
    tokenizer = _tokenizer()
    parts = {"tokenizer": tokenizer}
    for name in set(kind.get_attributes()) - {"tokenizer"}:
        if name == "image_processor":
            backends = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[family]
            parts[name] = getattr(transformers, backends.get("pil") or backends["torchvision"])(**for_images)
        elif name == "video_processor":
            parts[name] = {}
        else:
            parts[name] = getattr(transformers, feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES[family])()
    taken = inspect.signature(kind).parameters
    settings = {name: value for name, value in own.items() if name in taken}
    written = [value for value in vars(kind(**parts, **settings)).values() if isinstance(value, str)]
    tokenizer.add_tokens([t for value in written for t in re.findall(r"<[^<>]+>|\[\w+\]", value)], special_tokens=True)
    return kind(**parts, **settings)


def _tokenizer() -> Any:
    """Its tokens for pictures lie above the ids that a tiny config gives its own."""
    bytewise = published.tokenizer()
    backend = copy.deepcopy(bytewise.backend_tokenizer)
    backend.add_tokens([f"<unused{number}>" for number in range(len(bytewise), VOCABULARY)])
    named = {f"{name}_token": f"<{name}>" for name in _NAMES}
    usual = {"pad_token": bytewise.pad_token, "eos_token": bytewise.eos_token}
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

    def inputs(self, messages: list[Table], images: list[Any], prompt: bool = False) -> Any:
        text = self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        shown = {"images": [images]} if images else {}
        text = text if prompt else text.rstrip("\n")
        return self.processor(text=[text], **shown, add_special_tokens=False, return_tensors="pt")

    def logprobs(self, row: Table, side: str) -> torch.Tensor:
        """Those of the answer's tokens."""
        inputs = self.inputs(row["prompt"] + row[side], row["images"])
        ids, start = inputs["input_ids"][0], self.inputs(row["prompt"], row["images"], True)["input_ids"].shape[1]
        logits = self.model(**inputs, use_cache=False).logits[0, start - 1 : -1]
        found: torch.Tensor = logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]
        return found

    def sft(self) -> torch.Tensor:
        return -torch.cat([self.logprobs(row, "chosen") for row in pairs()]).mean()

    def margins(self) -> torch.Tensor:
        return torch.stack([self.logprobs(r, "chosen").sum() - self.logprobs(r, "rejected").sum() for r in pairs()])

    def errors(self, loss: torch.Tensor, grads: Table) -> Iterator[tuple[str, float]]:
        """How far each of `grads` is from that of `loss`, relative to its norm."""
        weights = [self.model.get_parameter(name) for name in grads]
        expected = torch.autograd.grad(loss, weights, materialize_grads=True)
        floor = 0.01 * max(grad.norm() for grad in expected)
        for (name, found), wanted in zip(grads.items(), expected, strict=True):
            yield name, float((found - wanted).norm() / max(wanted.norm(), floor))
