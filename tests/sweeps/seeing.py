"""A tiny vision-language checkpoint of any family with its processor, rows with pictures, and a plain loop on them."""

import copy
import inspect
import json
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers import AddedToken
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    modeling_auto,
    processing_auto,
    video_processing_auto,
)
from transformers.utils import is_torchvision_available

from fstep.data.processor import open_processor, without_videos
from tests.sweeps import picture_sizes, published
from tests.sweeps.picture_sizes import Sizes, Table
from tests.sweeps.tiny_configs import VOCABULARY, tiny_config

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
    "qwen2_5_omni_thinker": "qwen2_5_omni",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
}
_MARKERS = {"hunyuan_vl": "<image_start><image><image_end>", "fuyu": ""}
"""What the chat template writes for a picture, where the processor insists on its own form."""
_TOKEN = r"<[|/]?[\w:]+\|?>|\[\w+\]|\|[A-Z]+\|"


def save(family: str, folder: str | Path, reward: bool = False, sizes: Sizes | None = None) -> None:
    changes, for_images, for_processor = sizes or picture_sizes.sizes(family)
    known = published.changes(family)
    changes = known | {k: known.get(k, {}) | v if isinstance(v, dict) else v for k, v in changes.items()}
    config = tiny_config(family, **changes)
    processor = _processor(family, _fitting(config) | for_images, for_processor)
    tokenizer, text = processor.tokenizer, config.get_text_config()
    token = getattr(processor, "image_placeholder_token", None) or getattr(processor, "image_token", "<image>")
    marker = _MARKERS.get(family, f"<vision_start>{token}<vision_end>")
    for name in vars(text):
        if re.fullmatch("vocab_size(_per_layer_input)?", name):
            setattr(text, name, len(tokenizer))
        elif re.search("dropout|pdrop|jitter", name) and isinstance(getattr(text, name), float):
            setattr(text, name, 0.0)
    text.max_position_embeddings = 16384
    _name_tokens(family, config, processor, marker)
    torch.manual_seed(0)
    config.num_labels = 1 if reward else config.num_labels
    kind = transformers.AutoModelForSequenceClassification if reward else transformers.AutoModelForImageTextToText
    model = kind.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():  # gates that start at zero would hide what they gate
            parameter.data += 0.1 * torch.randn_like(parameter)
        if family.startswith(("gemma4", "gemma3n")) and name.endswith("q_norm.weight"):
            parameter.data *= 8**-0.5  # their scores are unscaled, and would magnify rounding
    model.save_pretrained(folder)
    tokenizer.chat_template = _TEMPLATE.replace("PICTURE", marker)
    tokenizer.save_pretrained(folder)
    if vars(processor).get("video_processor") == {}:
        del processor.video_processor
    Path(folder, "processor_config.json").write_text(json.dumps(processor.to_dict(), default=dict))


def _name_tokens(family: str, config: Any, processor: Any, marker: str) -> None:
    """Give the config the ids of the processor's tokens. The one that takes features is a picture's commonest."""
    tokenizer = processor.tokenizer
    for name in {*_NAMES, *(name.removesuffix("_token") for name in vars(processor) if name.endswith("_token"))}:
        if hasattr(config, f"{name}_token_id"):
            own = getattr(processor, f"{name}_token", None) or f"<{name}>"
            setattr(config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(str(own)))
    if hasattr(processor, "image_token"):
        ids = Counter(_inputs(processor, marker, [picture(0, 64, 64)])["input_ids"][0].tolist())
        repeated = (token for token, count in ids.most_common() if token >= VOCABULARY and count > 1)
        config.image_token_id = next(repeated, config.image_token_id)
    for name, value in picture_sizes.ids(family, tokenizer.convert_tokens_to_ids).items():
        part, _, name = name.rpartition(".")
        setattr(getattr(config, part) if part else config, name, value)


def _fitting(config: Any) -> Table:
    """The image processor's options that must agree with the tower."""
    tower = vars(getattr(config, "vision_config", None) or config)
    side, names = tower.get("image_size"), {"spatial_merge_size": "merge_size"}
    agreed = {names.get(n, n): tower.get(n) for n in ("patch_size", "temporal_patch_size", "spatial_merge_size")}
    squares = {name: {"height": side, "width": side} for name in ("size", "crop_size")} if type(side) is int else {}
    return {name: value for name, value in agreed.items() if type(value) is int} | squares | {"max_patches": 2}


def _processor(family: str, for_images: Table, own: Table) -> Any:
    """Its source names the tokens that it asks for, and most that it writes. It is made once to learn the rest."""
    family = _PROCESSOR_OF.get(family, family)
    stock = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[family])
    kind, source = without_videos(stock), Path(inspect.getfile(stock)).read_text(encoding="utf-8")
    parts = {name: _part(family, name, for_images) for name in set(kind.get_attributes()) - {"tokenizer"}}
    settings = {name: value for name, value in own.items() if name in inspect.signature(kind).parameters}
    asked = re.findall(r"tokenizer(?:\.|, \")(?!convert|add_|[be]os_|pad_|unk_|sep_)(\w+)_token(?:_id)?\b", source)
    if family == "fuyu":
        return kind(**parts, tokenizer=_sentencepiece(["|SPEAKER|", "|NEWLINE|", "<s>", "<0x04>"]))
    named = {f"{name}_token": f"<{name}>" for name in (*_NAMES, *asked)}
    written = re.findall(f"[\"'}}]({_TOKEN})", source)
    first = kind(**parts, tokenizer=_tokenizer(named, written), **settings)
    for name, value in (vars(stock) | vars(first)).items():
        if name.lower().endswith("_token") and isinstance(value, str | AddedToken) and str(value).strip():
            written.append(str(value))
            if name in named and str(value) not in named.values():
                named[name] = str(value)
    return kind(**parts, tokenizer=_tokenizer(named, written), **settings)


def _part(family: str, name: str, for_images: Table) -> Any:
    if name == "video_processor":
        classes = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES if is_torchvision_available() else {}
        if not (named := classes.get(family)) or family == "ernie4_5_vl_moe":  # which needs a font to be saved
            return {}
        return getattr(transformers, named["torchvision"] if isinstance(named, dict) else named)()
    if name != "image_processor":
        extractors = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
        return getattr(transformers, extractors.get(family) or extractors["whisper"])()  # it hears nothing here
    backends = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[family]
    wanted = "torchvision" if is_torchvision_available() else "pil"
    kind = getattr(transformers, backends.get(wanted) or next(iter(backends.values())))
    usual = {name: value for name, value in vars(kind).items() if value is not None} | kind().to_dict()
    # A size of another kind than the default's is one that only the family's own entry in `sizes` may give.
    fits = {
        k: v for k, v in for_images.items() if k in usual and not ("height" in str(v) and "longest" in str(usual[k]))
    }
    return kind(**fits)


def _tokenizer(named: dict[str, str], written: list[str]) -> Any:
    """Its tokens for pictures lie above the ids that a tiny config gives its own."""
    bytewise = published.tokenizer()
    backend = copy.deepcopy(bytewise.backend_tokenizer)
    backend.add_tokens([f"<unused{number}>" for number in range(len(bytewise), VOCABULARY)])
    usual = {"pad_token": bytewise.pad_token, "eos_token": bytewise.eos_token, "bos_token": "<|im_start|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **usual)
    tokenizer.add_tokens(written, special_tokens=True)
    return tokenizer


def _sentencepiece(pieces: list[str]) -> Any:
    """As in Fuyu's, `pieces` are ordinary ones, and a text gets a leading token that its processor cuts off."""
    plain = [*string.printable, "▁", *(f"<unused{number}>" for number in range(VOCABULARY))][:VOCABULARY]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in (*plain, *pieces)], 0))
    backend.normalizer, backend.decoder = tokenizers.normalizers.Prepend("▁"), tokenizers.decoders.Metaspace()
    usual = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **usual)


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


def _inputs(processor: Any, text: str, images: list[Any]) -> Any:
    """The pictures are in a list for each text, as `apply_chat_template` passes them. GOT-OCR2 takes one bare."""
    options: Table = {"add_special_tokens": False, "return_tensors": "pt"}
    if type(processor).__name__ == "Cosmos3EdgeProcessor":
        options["return_mm_token_type_ids"] = True
    if type(processor).__name__ == "GotOcr2Processor":
        return processor(images, [text], **options) if images else processor.tokenizer([text], **options)
    return processor(text=[text], **({"images": [images]} if images else {}), **options)


class Peer:
    """A plain loop, on the model and the processor as transformers loads them."""

    def __init__(self, folder: str | Path) -> None:
        self.model, self.processor = published.load(folder), open_processor(str(folder))
        self.processor.chat_template = self.processor.chat_template or self.processor.tokenizer.chat_template

    def inputs(self, messages: list[Table], images: list[Any], prompt: bool = False) -> Any:
        text = self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)
        found = _inputs(self.processor, text, images)
        return {name: x.float() if getattr(x, "dtype", None) == torch.bfloat16 else x for name, x in found.items()}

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
