"""Finding a model's files, and reading all but its weights."""

import copy
import functools
import hashlib
import inspect
import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto import modeling_auto

from fstep.data.cache import file_digest
from fstep.data.processor import Processor
from fstep.errors import InputError
from fstep.hf.config import ModelConfig, check_name, check_revision
from fstep.hf.hub import UNPINNED, Pins, Repository, label, open_repository

# The checkpoints that fstep can train and the class that loads each, judged by their config alone.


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


_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@attrs.frozen(eq=False)
class Pretrained:
    base: str
    """The hub name or folder of the full weights."""
    adapter: str | None
    """That of a peft adapter on top of them."""
    config: Any
    tokenizer: Any
    key: str
    """The config key that named it, for messages."""
    new_tokens: tuple[int, ...] = ()
    """The ids that the tokenizer gained."""
    trained_tokens: tuple[int, ...] = ()
    """The ids whose rows train beside adapters."""
    scores: bool = False
    """Whether it has a trained reward head."""
    dtype: torch.dtype | None = None
    """The dtype that the model was published in, where these files are a wider copy."""
    trust: bool = False
    """Whether code that comes with the model may run. Only `open_pretrained` sets it, so a stored config cannot."""
    token_rows: Mapping[str, int] | None = None
    """As in `Pins`."""
    commits: Mapping[str, str] = attrs.field(factory=dict)
    """As in `Pins`: those that it was opened with, and its own."""
    repositories: Mapping[str, Repository] = attrs.field(factory=dict)
    """By name, the base's and the adapter's."""
    train_vision: str | None = None
    """As in the config."""

    @property
    def pins(self) -> Pins:
        """What opens this model again as it is, and the run's other models with it."""
        return Pins(self.commits, self.token_rows)

    @property
    def files(self) -> Repository:
        """The base's."""
        return self._repository(self.base)

    @property
    def adapter_files(self) -> Repository | None:
        return self._repository(self.adapter) if self.adapter else None

    @property
    def tokenizer_files(self) -> Repository:
        """The adapter's, if it has a tokenizer of its own, and else the base's."""
        own = self.adapter_files
        return own if own and own.find("tokenizer_config.json") else self.files

    @property
    def processor_files(self) -> Repository:
        """Likewise."""
        own = self._repository(self.adapter) if self.adapter else None
        return own if own and any(map(own.find, PROCESSOR_FILES)) else self.files

    @property
    def adapter_folder(self) -> Path:
        """Where the adapter's config and weights lie on this machine."""
        found = self.adapter_files.find(_ADAPTER_WEIGHTS) if self.adapter_files else None
        if found is None:
            raise InputError(f"{self.key}: {self.adapter} no longer has its {_ADAPTER_WEIGHTS}. Put it back.")
        return found.parent

    def _repository(self, name: str) -> Repository:
        return self.repositories.get(name) or Repository(name, self.key)

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def weight_files(self) -> list[Path]:
        """The base's safetensors files, downloaded if need be."""
        return self._weight_files

    def dtypes(self) -> list[torch.dtype]:
        """The float types of the stored weights, the commonest first."""
        return self._dtypes

    @functools.cached_property
    def _weight_files(self) -> list[Path]:
        with self.files.reading():
            if single := self.files.find(SINGLE):
                return [single]
            if index := self.files.find(INDEX):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                for path in map(PurePosixPath, names):  # transformers would unpickle a file of another ending
                    if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
                        raise InputError(
                            f"{self.key}: {index} names {str(path)!r}, which is not a safetensors file inside its "
                            "folder. Get the model again from a source that you trust."
                        )
                return [self.files.require(name, "Its index lists that file. Get the model again.") for name in names]
        raise self.files.lacks(
            "safetensors weights",
            "fstep unpickles nothing. If you trust its files, load it with transformers and write it again with "
            "save_pretrained.",
        )

    @functools.cached_property
    def _dtypes(self) -> list[torch.dtype]:
        sizes: Counter[torch.dtype] = Counter()
        for file in self.weight_files():
            with Repository(str(file), self.key).reading(), safe_open(file, "pt") as tensors:
                for part in map(tensors.get_slice, tensors.keys()):
                    if part.get_dtype() in _DTYPES:
                        sizes[_DTYPES[part.get_dtype()]] += math.prod(part.get_shape())
        return [dtype for dtype, _ in sizes.most_common()] or [torch.float32]

    def fingerprint(self) -> str:
        """A hash of the weights and configs, wherever they lie."""
        files = [self.files.find("config.json"), *self.weight_files()]
        if self.trust:  # its own code is part of the model
            modules = {str(name).rpartition(".")[0] for name in getattr(self.config, "auto_map", {}).values()}
            files += [self.files.find(f"{module}.py") for module in sorted(modules) if module.isidentifier()]
        digest = hashlib.sha256()
        if self.adapter:
            listed = self.adapter_folder / _ADAPTER_CONFIG
            files.append(self.adapter_folder / _ADAPTER_WEIGHTS)
            # peft writes sets in no fixed order.
            settings = {
                k: sorted(v, key=str) if isinstance(v, list) else v for k, v in json.loads(listed.read_bytes()).items()
            }
            digest.update(json.dumps(settings | {"base_model_name_or_path": None}, sort_keys=True).encode())
        for file in filter(None, files):
            digest.update(bytes.fromhex(file_digest(file)))
        return digest.hexdigest()


def open_pretrained(
    name: str, key: str = "model.name", *, trust: bool = False, revision: str | None = None, pins: Pins = UNPINNED
) -> Pretrained:
    """`trust` lets the model's own code run. It must come from the user's command, never from a run's stored config.

    `pins` are those of the run that the model is for, if it has begun.
    """
    check_revision(name, revision)
    files, pins = _pinned(_resolved(name, key), key, revision, pins)
    with files.reading():
        if adapter := files.find(_ADAPTER_CONFIG):
            return _with_processor(_open_adapter(files, json.loads(adapter.read_bytes()), trust, pins))
        return _with_processor(_open_model(files, trust, pins))


def _with_processor(source: Pretrained, options: Mapping[str, Any] = {}, template: Any = None) -> Pretrained:
    """If the model takes pictures, its tokenizer is given its processor."""
    if is_multimodal(source.config) and getattr(source.config, "image_token_id", None) is not None:
        files = source.processor_files
        loading = {**files.options, "trust_remote_code": source.trust}
        digests = functools.partial(_processor_digests, files)
        refusal = why_no_pictures(source.config)
        Processor(files.name, loading, digests, options, template, refusal).give_to(source.tokenizer)
    elif options:
        raise InputError(f"model.processor is for pictures, and {source.base} takes none. Remove it.")
    return source


def _processor_digests(files: Repository) -> list[str]:
    return [file_digest(file) if file else "" for file in map(files.find, (*PROCESSOR_FILES, "chat_template.json"))]


def _pinned(name: str, key: str, revision: str | None, pins: Pins) -> tuple[Repository, Pins]:
    """The files at the commit that `pins` has for them, and `pins` with that commit."""
    files = open_repository(name, key, pins.commits.get(label(name, revision), revision))
    own = {label(name, revision): files.commit} if files.commit else {}
    return files, attrs.evolve(pins, commits={**pins.commits, **own})


def _resolved(name: str, key: str) -> str:
    """A hub name as it is, and a folder by its whole path. A run stands for its export."""
    check_name(name, key)
    if (folder := Path(name).expanduser()).is_dir():
        if (folder / "run.json").is_file():
            with Repository(name, key).reading():
                finished = json.loads((folder / "run.json").read_bytes())["exported"] and (folder / "export").is_dir()
            if not finished:
                raise InputError(
                    f"{key}: the run {name} is not finished. Run it again, or give one of its checkpoints."
                )
            folder /= "export"
        name = str(folder.resolve())
    return name


def _open_model(files: Repository, trust: bool, pins: Pins) -> Pretrained:
    files.require("config.json", "Give a transformers model, an adapter or a run.")
    config = AutoConfig.from_pretrained(files.name, trust_remote_code=trust, **files.options)
    check_config(config, files.name, files.key, trust)
    source = described(files, config, _tokenizer(files, trust), trust)
    return attrs.evolve(source, token_rows=pins.token_rows, commits=pins.commits)


def _tokenizer(files: Repository, trust: bool) -> Any:
    return AutoTokenizer.from_pretrained(files.name, trust_remote_code=trust, **files.options)


def described(files: Repository, config: Any, tokenizer: Any, trust: bool) -> Pretrained:
    """It takes over `config`."""
    config._attn_implementation = config._experts_implementation = None  # they can name kernels to fetch and run
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers builds an empty one where files are missing
        raise files.lacks("tokenizer", "Save one there with tokenizer.save_pretrained.")
    scores = any(kind.endswith("SequenceClassification") for kind in config.architectures or ())
    scores, places = scores and config.num_labels == 1, {files.name: files}
    return Pretrained(files.name, None, config, tokenizer, files.key, scores=scores, trust=trust, repositories=places)


def _open_adapter(files: Repository, settings: dict[str, Any], trust: bool, pins: Pins) -> Pretrained:
    name, key = files.name, files.key
    if settings.get("peft_type") != "LORA" or not files.find(_ADAPTER_WEIGHTS):
        if files.refusal and settings.get("peft_type") == "LORA":
            raise files.lacks(_ADAPTER_WEIGHTS, "")
        raise InputError(f"{key}: {name} is not a LoRA adapter in safetensors. Merge it into its base with peft first.")
    if settings.get("megatron_config"):  # peft would import whatever module its megatron_core names
        raise InputError(f"{key}: {name} is an adapter for Megatron. Give one for a transformers model.")
    of_base = f"{key} (the base of the adapter {name})"
    base = _resolved(settings.get("base_model_name_or_path") or "", of_base)
    beneath, pins = _pinned(base, of_base, settings.get("revision"), pins)
    with beneath.reading():
        if beneath.find(_ADAPTER_CONFIG):
            raise InputError(f"{of_base}: {base} is an adapter too. Merge it, and name the result as the base.")
        source = _open_model(beneath, trust, pins)
    source = attrs.evolve(source, repositories={base: beneath, name: files})
    if files.find("tokenizer_config.json"):
        tokenizer = _tokenizer(files, trust)
        added = tuple(range(len(source.tokenizer), len(tokenizer)))
        source = attrs.evolve(source, tokenizer=tokenizer, new_tokens=added)
    return attrs.evolve(source, adapter=name, key=key, scores=settings.get("task_type") == "SEQ_CLS")


def customize(source: Pretrained, config: ModelConfig) -> Pretrained:
    """The source with the config's tokens, chat template and options for pictures."""
    source = attrs.evolve(source, train_vision=config.train_vision) if config.train_vision else source
    if not (config.add_tokens or config.eos_token or config.chat_template or config.processor):
        return source
    tokenizer = copy.deepcopy(source.tokenizer)
    tokenizer.add_tokens(list(config.add_tokens))
    if config.eos_token:
        tokenizer.add_special_tokens({"eos_token": config.eos_token})
    if config.chat_template:
        tokenizer.chat_template, pins = _chat_template(config.chat_template, source.pins)
        source = attrs.evolve(source, commits=pins.commits)
    added = range(len(source.tokenizer), len(tokenizer))
    trained = sorted({*added, *tokenizer.convert_tokens_to_ids(list(config.add_tokens))})
    source = attrs.evolve(
        source, tokenizer=tokenizer, new_tokens=(*source.new_tokens, *added), trained_tokens=tuple(trained)
    )
    return _with_processor(source, config.processor, config.chat_template and tokenizer.chat_template)


def _chat_template(given: str, pins: Pins) -> tuple[Any, Pins]:
    key = "model.chat_template"
    if "{{" in given or "{%" in given:
        return given, pins
    with Repository(given, key).reading():
        if Path(given).is_file() or given.endswith((".jinja", ".j2", ".txt")):
            return Path(given).read_text(encoding="utf-8-sig"), pins
    check_name(given, key)
    files, pins = _pinned(str(Path(given).expanduser()), key, None, pins)
    with files.reading():
        if template := _tokenizer(files, trust=False).chat_template:
            return template, pins
    raise files.lacks("chat template either", "Give a Jinja file, or an instruction-tuned model.")
