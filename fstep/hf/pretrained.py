"""Opening a model by its name: finding its files, and reading all but its weights.

Its config alone says whether fstep can train it, and which of transformers' classes loads it.
"""

import copy
import functools
import hashlib
import inspect
import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import torch
import transformers
from safetensors import safe_open

from fstep.data.cache import file_digest
from fstep.data.processor import Processor
from fstep.errors import InputError
from fstep.hf import internals, overrides
from fstep.hf.config import HELD, ModelConfig, check_name, check_revision
from fstep.hf.hub import UNPINNED, Pins, Repository, open_repository
from fstep.storage import owned

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
BNB = "bitsandbytes 4-bit"
CAUSAL = "AutoModelForCausalLM"
_WRAPPERS = {
    "AutoModelForImageTextToText": "IMAGE_TEXT_TO_TEXT",
    "AutoModelForMultimodalLM": "MULTIMODAL_LM",
    "AutoModelForSeq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",  # some that take sound
}
"""The Auto classes of multimodal models, each with the task under which transformers lists its families."""
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@attrs.frozen(eq=False)
class Pretrained:
    """A model that has been opened: its config, its tokenizer, and where its weights are."""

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
    """The dtype that the model was published in, where these files are a copy with more bits."""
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
    published_config: Any = attrs.Factory(lambda self: self.config, takes_self=True)
    """The base's own, without the overrides."""
    overrides: tuple[Mapping[str, Any], ...] = ()
    """Each `model.config` that is in `config`: those that the adapter trained with, and then the run's."""
    edited_settings: dict[str, Any] | None = None
    """The base's config.json with them, if there are any."""

    @property
    def pins(self) -> Pins:
        """What opens this model again as it is, and the run's other models with it."""
        return Pins(self.commits, self.token_rows)

    @property
    def width(self) -> int:
        """The hidden size, or 0 if the config has none."""
        return getattr(self.config.get_text_config(), "hidden_size", None) or 0

    @property
    def context_length(self) -> int | None:
        return overrides.context_length(self.config.get_text_config())

    def settings(self) -> dict[str, Any]:
        """A copy of the base's config.json, with the overrides."""
        if self.edited_settings:
            return copy.deepcopy(self.edited_settings)
        file = self.files.find("config.json")  # a model that a program has loaded may have none
        return dict(json.loads(file.read_bytes() if file else self.config.to_json_string(use_diff=False)))

    @property
    def files(self) -> Repository:
        """The base's."""
        return self._repository(self.base)

    @property
    def adapter_files(self) -> Repository | None:
        return self._repository(self.adapter) if self.adapter else None

    def files_with(self, *names: str) -> Repository:
        """The adapter's files if it has any of these, and else the base's."""
        adapter = self.adapter_files
        return adapter if adapter and any(map(adapter.find, names)) else self.files

    @property
    def adapter_folder(self) -> Path:
        """Where the adapter's config and weights lie on this machine."""
        file = self.adapter_files.find(ADAPTER_WEIGHTS) if self.adapter_files else None
        if file is None:
            raise InputError(f"{self.key}: {self.adapter} no longer has its {ADAPTER_WEIGHTS}. Put it back.")
        return file.parent

    def _repository(self, name: str) -> Repository:
        return self.repositories.get(name) or Repository(name, self.key)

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
        if self.overrides:
            digest.update(json.dumps(self.settings(), sort_keys=True).encode())
        if self.adapter:
            files.append(self.adapter_folder / ADAPTER_WEIGHTS)
            settings = json.loads((self.adapter_folder / ADAPTER_CONFIG).read_bytes())
            # peft writes sets in no fixed order.
            settings |= {key: sorted(value, key=str) for key, value in settings.items() if isinstance(value, list)}
            digest.update(json.dumps(settings | {"base_model_name_or_path": None}, sort_keys=True).encode())
        for file in filter(None, files):
            digest.update(bytes.fromhex(file_digest(file)))
        return digest.hexdigest()


def open_pretrained(
    name: str,
    key: str = "model.name",
    *,
    trust: bool = False,
    revision: str | None = None,
    pins: Pins = UNPINNED,
    base: str | None = None,
) -> Pretrained:
    """Open a model, an adapter or a finished run. `pins` are those of the run that it is for, if that has begun.

    `trust` lets the model's own code run. It must come from the user's command, never from a run's stored config.
    `base` replaces the base that an adapter names.
    """
    check_revision(name, revision)
    files, pins = _open_pinned(_resolve_name(name, key), key, revision, pins)
    with files.reading():
        if adapter := files.find(ADAPTER_CONFIG):
            settings = json.loads(adapter.read_bytes())
            if base:
                settings |= {"base_model_name_or_path": base, "revision": None}
            return _with_processor(_open_adapter(files, settings, trust, pins))
        return _with_processor(_open_model(files, trust, pins))


def _resolve_name(name: str, key: str) -> str:
    """A hub name as it is, and a folder by its whole path. A run stands for its export."""
    check_name(name, key)
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return name
    if (folder / "run.json").is_file():
        with Repository(name, key).reading():
            finished = json.loads((folder / "run.json").read_bytes())["exported"] and (folder / "export").is_dir()
        if not finished:
            raise InputError(f"{key}: the run {name} is not finished. Run it again, or give one of its checkpoints.")
        folder /= "export"
    return str(folder.resolve())


def _open_pinned(name: str, key: str, revision: str | None, pins: Pins) -> tuple[Repository, Pins]:
    """The files at the commit that `pins` has for them, and `pins` with that commit."""
    label = f"{name}@{revision or 'main'}"
    files = open_repository(name, key, pins.commits.get(label, revision))
    commit = {label: files.commit} if files.commit else {}
    return files, attrs.evolve(pins, commits={**pins.commits, **commit})


def _open_model(files: Repository, trust: bool, pins: Pins) -> Pretrained:
    files.require("config.json", "Give a transformers model, an adapter or a run.")
    config = transformers.AutoConfig.from_pretrained(files.name, trust_remote_code=trust, **files.options)
    check_config(config, files.name, files.key, trust)
    source = described(files, config, _tokenizer(files, trust), trust)
    return attrs.evolve(source, token_rows=pins.token_rows, commits=pins.commits)


def _tokenizer(files: Repository, trust: bool) -> Any:
    return transformers.AutoTokenizer.from_pretrained(files.name, trust_remote_code=trust, **files.options)


def described(files: Repository, config: Any, tokenizer: Any, trust: bool) -> Pretrained:
    """The model in `files`, whose config and tokenizer have been read. It changes `config`."""
    _forget_kernels(config)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers builds an empty one where files are missing
        raise files.lacks("tokenizer", "Save one there with tokenizer.save_pretrained.")
    classifies = any(kind.endswith("SequenceClassification") for kind in config.architectures or ())
    source = Pretrained(files.name, None, config, tokenizer, files.key, trust=trust, repositories={files.name: files})
    return attrs.evolve(source, scores=classifies and config.num_labels == 1)


def _forget_kernels(config: Any) -> None:
    config._attn_implementation = config._experts_implementation = None  # they can name kernels to fetch and run


def _overridden(source: Pretrained, changes: Mapping[str, Any], key: str) -> Pretrained:
    """The source with these overrides of its config."""
    if not changes or source.overrides[-1:] == (changes,):
        return source
    config, settings = overrides.apply(source.config, source.settings(), changes, key)
    check_config(config, source.base, key, source.trust)
    _forget_kernels(config)
    return attrs.evolve(source, config=config, overrides=(*source.overrides, changes), edited_settings=settings)


def _open_adapter(files: Repository, settings: dict[str, Any], trust: bool, pins: Pins) -> Pretrained:
    name, key = files.name, files.key
    if settings.get("peft_type") != "LORA" or not files.find(ADAPTER_WEIGHTS):
        if files.refusal and settings.get("peft_type") == "LORA":
            raise files.lacks(ADAPTER_WEIGHTS, "")
        raise InputError(f"{key}: {name} is not a LoRA adapter in safetensors. Merge it into its base with peft first.")
    if settings.get("megatron_config"):  # peft would import whatever module its megatron_core names
        raise InputError(f"{key}: {name} is an adapter for Megatron. Give one for a transformers model.")
    if not settings.get("base_model_name_or_path"):
        raise InputError(
            f"{key}: the adapter {name} names no base. Set base_model_name_or_path in its {ADAPTER_CONFIG}, or for "
            "fstep export give --base."
        )
    base_key = f"{key} (the base of the adapter {name})"
    base = _resolve_name(_base_of(files, settings["base_model_name_or_path"]), base_key)
    base_files, pins = _open_pinned(base, base_key, settings.get("revision"), pins)
    with base_files.reading():
        if base_files.find(ADAPTER_CONFIG):
            raise InputError(f"{base_key}: {base} is an adapter too. Merge it, and name the result as the base.")
        source = _open_model(base_files, trust, pins)
    source = attrs.evolve(source, repositories={base: base_files, name: files})
    for changes in description(files).get("config", ()):
        source = _overridden(source, changes, f"{key}: in the {owned.LIST} of {name}, config")
    if files.find("tokenizer_config.json"):
        tokenizer = _tokenizer(files, trust)
        added = tuple(range(len(source.tokenizer), len(tokenizer)))
        source = attrs.evolve(source, tokenizer=tokenizer, new_tokens=added)
    return attrs.evolve(source, adapter=name, key=key, scores=settings.get("task_type") == "SEQ_CLS")


def _base_of(adapter: Repository, named: str) -> str:
    """The base that an adapter names. It may have moved with the adapter: in its run, or in a folder above both."""
    path = Path(named)
    beside = Path(adapter.name).parent / path.name
    is_held = re.fullmatch(HELD, beside.name) and (beside.parent / "run.json").is_file()
    if is_held and (beside / "config.json").is_file():
        return str(beside)
    if not path.is_absolute() or path.exists():
        return named
    ends = [path.relative_to(parent) for parent in path.parents]
    for place in (folder / end for folder in Path(adapter.name).parents for end in ends):
        with suppress(Exception):  # whatever else lies there is not the base
            recorded = description(adapter)["base"]["fingerprint"]
            if place.is_dir() and _open_model(Repository(str(place), ""), False, UNPINNED).fingerprint() == recorded:
                return str(place)
    return named


def description(files: Repository) -> dict[str, Any]:
    """What an export of fstep's says of itself. It is empty for any other model, and where the file is damaged."""
    file = files.find(owned.LIST)
    with suppress(OSError, ValueError, TypeError):  # `owned.description` takes no link, which a cached file is
        return dict(json.loads(file.read_bytes())) if file else {}
    return {}


def _with_processor(source: Pretrained, options: Mapping[str, Any] = {}, template: Any = None) -> Pretrained:
    """If the model takes pictures, give its tokenizer its processor."""
    if is_multimodal(source.config) and getattr(source.config, "image_token_id", None) is not None:
        files = source.files_with(*PROCESSOR_FILES)
        loading = {**files.options, "trust_remote_code": source.trust}
        digests = functools.partial(_processor_digests, files)
        refusal = why_no_pictures(source.config)
        Processor(files.name, loading, digests, options, template, refusal).give_to(source.tokenizer)
    elif options:
        raise InputError(f"model.processor is for pictures, and {source.base} takes none. Remove it.")
    return source


def _processor_digests(files: Repository) -> list[str]:
    return [file_digest(file) if file else "" for file in map(files.find, (*PROCESSOR_FILES, "chat_template.json"))]


def customize(source: Pretrained, config: ModelConfig) -> Pretrained:
    """The source with the config's overrides, tokens, chat template and options for pictures."""
    source = _overridden(source, config.config, "model.config")
    if config.train_vision:
        source = attrs.evolve(source, train_vision=config.train_vision)
    if not (config.add_tokens or config.eos_token or config.chat_template or config.processor):
        return source
    tokenizer = copy.deepcopy(source.tokenizer)
    known = tokenizer.get_added_vocab()  # to add one of these again would make it an ordinary token
    tokenizer.add_tokens([token for token in config.add_tokens if token not in known])
    if config.eos_token:
        tokenizer.add_special_tokens({"eos_token": config.eos_token})
    if config.chat_template:
        tokenizer.chat_template, pins = _chat_template(config.chat_template, source.pins)
        source = attrs.evolve(source, commits=pins.commits)
    added = range(len(source.tokenizer), len(tokenizer))
    trained = tuple(sorted({*added, *tokenizer.convert_tokens_to_ids(list(config.add_tokens))}))
    source = attrs.evolve(source, tokenizer=tokenizer, new_tokens=(*source.new_tokens, *added), trained_tokens=trained)
    return _with_processor(source, config.processor, config.chat_template and tokenizer.chat_template)


def _chat_template(given: str, pins: Pins) -> tuple[Any, Pins]:
    key = "model.chat_template"
    if "{{" in given or "{%" in given:
        return given, pins
    with Repository(given, key).reading():
        if Path(given).is_file() or given.endswith((".jinja", ".j2", ".txt")):
            return Path(given).read_text(encoding="utf-8-sig"), pins
    if re.fullmatch(r"[\w.-]+", given) and not Path(given).is_dir():  # as other trainers name their own templates
        raise InputError(
            f"{key}: there is no file or folder {given}, and fstep knows no template by name. Leave the key out for "
            "the model's own template, or give a Jinja file, or a model that has the template, such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct for ChatML."
        )
    check_name(given, key)
    files, pins = _open_pinned(str(Path(given).expanduser()), key, None, pins)
    with files.reading():
        if template := _tokenizer(files, trust=False).chat_template:
            return template, pins
    raise files.lacks("chat template either", "Give a Jinja file, or an instruction-tuned model.")


def check_config(config: Any, name: str, key: str, trust: bool) -> None:
    """Refuse a checkpoint that fstep cannot train."""
    own_code = trust and any(kind.startswith("AutoModelFor") for kind in getattr(config, "auto_map", ()))
    if not own_code and (why := _why_not_causal(config, trust)):
        raise InputError(f"{key}: {name} ({config.model_type}) {why}. Give a causal language model.")
    if not (_class_name(config, "CAUSAL_LM") or is_multimodal(config) or own_code):
        raise InputError(f"{key}: {name} is a {config.model_type} model. Give a causal language model.")
    # PaliGemma does so only over its prompt, which the probe cannot see.
    if is_multimodal(config) and getattr(config.get_text_config(), "use_bidirectional_attention", None) is True:
        raise InputError(f"{key}: {name} attends both ways within its text. Give a causal language model.")
    if config.model_type == "reformer":
        raise InputError(f"{key}: a Reformer's backward pass ignores the weights that it is given. Use another model.")
    settings = quantization(config)
    if settings and method(settings) not in (BNB, "mxfp4", "fp8"):
        raise InputError(
            f"{key}: {name} is quantized in {method(settings)}, and fstep reads only {BNB}, MXFP4 and block-scaled "
            'FP8. Give its 16-bit original, and model.quantize = "nf4".'
        )
    if (file := getattr(config, "transformers_weights", None)) not in (None, SINGLE, INDEX):
        raise InputError(
            f"{key}: the config.json of {name} sends transformers to {file!r} for its weights, and fstep reads only "
            f"{SINGLE} or its index. If you trust that file, load the model with transformers and save it again."
        )


def _why_not_causal(config: Any, trust: bool) -> str:
    """transformers lists models of other kinds among its multimodal ones. Empty if this is not one of them."""
    if getattr(config, "is_encoder_decoder", False) and not _class_name(config, "CAUSAL_LM"):
        return "is an encoder-decoder model"
    if _is_encoder(config):
        return "is an encoder, whose predictions depend on the tokens that follow"
    task = _WRAPPERS.get(auto_class(config, trust))
    class_name = task and _class_name(config, task)
    if not class_name:
        return ""
    if _class_name(config, "IMAGE_CLASSIFICATION"):
        return "is a classifier of pictures"
    arguments = inspect.signature(getattr(transformers, class_name).forward).parameters
    for name, argument in arguments.items():
        is_required = argument.default is argument.empty and argument.kind is argument.POSITIONAL_OR_KEYWORD
        if is_required and name not in ("self", "input_ids"):
            return f"cannot run on tokens alone: it needs {name}"
    if "decoder_input_ids" in arguments:
        return "is an encoder-decoder model"
    return "" if "labels" in arguments else "has no forward pass that predicts the next token"


def _is_encoder(config: Any) -> bool:
    """Whether it is of a family like BERT's, which is causal only if its config says so."""
    is_causal = getattr(config, "is_decoder", None) or getattr(config, "causal", None)
    return bool(_class_name(config, "MASKED_LM")) and not (is_causal or getattr(config, "is_encoder_decoder", False))


def auto_class(config: Any, trust: bool) -> str:
    """The name of transformers' Auto class that gives the language model which `config` names."""
    for kind in (CAUSAL, *_WRAPPERS):
        if trust and kind in getattr(config, "auto_map", ()):
            return kind
    text_class = _class_name(config, "CAUSAL_LM")
    if text_class and (not config.architectures or text_class in config.architectures):
        return CAUSAL
    return _wrapper(config) or CAUSAL


def is_multimodal(config: Any) -> bool:
    """Whether it describes a language model with towers for pictures or sound."""
    return _wrapper(config) is not None


def _wrapper(config: Any) -> str | None:
    if getattr(config, "is_encoder_decoder", False) or not getattr(config, "sub_configs", None):
        return None
    return next((kind for kind, task in _WRAPPERS.items() if _class_name(config, task)), None)


def _class_name(config: Any, task: str) -> Any:
    """The name of the family's class for `task`, or None. The public table is second, since it imports the class."""
    if names := internals.optional(f"transformers.models.auto.modeling_auto:MODEL_FOR_{task}_MAPPING_NAMES"):
        return names.get(config.model_type)
    model_class = getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(config), None)
    return getattr(model_class, "__name__", model_class)


def why_no_pictures(config: Any) -> str:
    """Empty if a picture reaches the language model as the embeddings of some tokens, which is what fstep follows."""
    if not is_multimodal(config):
        return "it is a model of text alone"
    text = config.get_text_config()
    if any(getattr(text, name, None) for name in ("cross_attention_layers", "cross_layer_interval")):  # Mllama, Idefics
        return "it reads them by cross-attention, which fstep does not support"
    if getattr(config, "image_token_id", None) is None:
        return "its config names no token that stands for one"
    return ""


def quantization(config: Any) -> Mapping[str, Any] | None:
    """The settings of a checkpoint that was published quantized."""
    settings: Any = getattr(config, "quantization_config", None)
    settings = settings or getattr(config.get_text_config(), "quantization_config", None)
    return settings.to_dict() if hasattr(settings, "to_dict") else settings or None


def method(settings: Mapping[str, Any]) -> str:
    """The name of the format that those settings describe."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return BNB if settings.get("load_in_4bit") else "bitsandbytes 8-bit"
    name = settings.get("quant_method") or ("MLX's format" if "group_size" in settings else "a format without a name")
    return str(getattr(name, "value", name))
