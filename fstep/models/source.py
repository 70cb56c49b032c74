"""Finding a model's files, and reading all but its weights."""

import copy
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import cached_file

from fstep.errors import InputError
from fstep.models.config import ModelConfig, check_name

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@attrs.frozen(eq=False)
class Source:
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

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def weight_files(self) -> list[Path]:
        """The base's safetensors files, downloaded if need be."""
        with _reading(self.base, self.key):
            if single := _find(self.base, "model.safetensors"):
                return [single]
            if index := _find(self.base, "model.safetensors.index.json"):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                return [Path(cached_file(self.base, name)) for name in names]
        raise InputError(
            f"{self.key}: {self.base} has no safetensors weights, and fstep unpickles nothing. If you trust its files, "
            "load it with transformers and write it again with save_pretrained."
        )

    def dtypes(self) -> list[torch.dtype]:
        """The float types of the stored weights, the commonest first."""
        sizes: Counter[torch.dtype] = Counter()
        for file in self.weight_files():
            with _reading(str(file), self.key), safe_open(file, "pt") as tensors:
                for part in map(tensors.get_slice, tensors.keys()):
                    if part.get_dtype() in _DTYPES:
                        sizes[_DTYPES[part.get_dtype()]] += math.prod(part.get_shape())
        return [dtype for dtype, _ in sizes.most_common()] or [torch.float32]

    def fingerprint(self) -> str:
        """A hash of the weights and configs, wherever they lie."""
        files = [_find(self.base, "config.json"), *self.weight_files()]
        digest = hashlib.sha256()
        if self.adapter and (described := _find(self.adapter, "adapter_config.json")):
            files.append(_find(self.adapter, "adapter_model.safetensors"))
            # peft writes sets in no fixed order.
            settings = {
                k: sorted(v, key=str) if isinstance(v, list) else v
                for k, v in json.loads(described.read_bytes()).items()
            }
            digest.update(json.dumps(settings | {"base_model_name_or_path": None}, sort_keys=True).encode())
        for file in filter(None, files):
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()


def open_source(name: str, key: str = "model.name") -> Source:
    check_name(name, key)
    if (folder := Path(name).expanduser()).is_dir():
        if (folder / "run.json").is_file():
            with _reading(name, key):
                finished = json.loads((folder / "run.json").read_bytes())["exported"] and (folder / "export").is_dir()
            if not finished:
                raise InputError(
                    f"{key}: the run {name} is not finished. Run it again, or give one of its checkpoints."
                )
            folder /= "export"
        name = str(folder.resolve())
    with _reading(name, key):
        if adapter := _find(name, "adapter_config.json"):
            return _open_adapter(name, json.loads(adapter.read_bytes()), key)
        if not _find(name, "config.json"):
            raise InputError(f"{key}: {name} has no config.json. Give a transformers model, an adapter or a run.")
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            raise InputError(f"{key}: {name} is a {config.model_type} model. Give a causal language model.")
        if getattr(config, "quantization_config", None):
            raise InputError(
                f'{key}: {name} is already quantized. Give its 16-bit original, and model.quantize = "nf4".'
            )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers builds an empty one where files are missing
        raise InputError(f"{key}: {name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    scores = any(kind.endswith("SequenceClassification") for kind in config.architectures or ())
    return Source(name, None, config, tokenizer, key, scores=scores and config.num_labels == 1)


def _open_adapter(name: str, settings: dict[str, Any], key: str) -> Source:
    if settings.get("peft_type") != "LORA" or not _find(name, "adapter_model.safetensors"):
        raise InputError(f"{key}: {name} is not a LoRA adapter in safetensors. Merge it into its base with peft first.")
    source = open_source(settings.get("base_model_name_or_path") or "", f"{key} (the base of the adapter {name})")
    if _find(name, "tokenizer_config.json"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        added = tuple(range(len(source.tokenizer), len(tokenizer)))
        source = attrs.evolve(source, tokenizer=tokenizer, new_tokens=added)
    return attrs.evolve(source, adapter=name, key=key, scores=settings.get("task_type") == "SEQ_CLS")


def customize(source: Source, config: ModelConfig) -> Source:
    """The source with the config's tokens and chat template."""
    if not (config.add_tokens or config.eos_token or config.chat_template):
        return source
    tokenizer = copy.deepcopy(source.tokenizer)
    tokenizer.add_tokens(list(config.add_tokens))
    if config.eos_token:
        tokenizer.add_special_tokens({"eos_token": config.eos_token})
    if config.chat_template:
        tokenizer.chat_template = _chat_template(config.chat_template)
    added = range(len(source.tokenizer), len(tokenizer))
    trained = sorted({*added, *tokenizer.convert_tokens_to_ids(list(config.add_tokens))})
    return attrs.evolve(
        source, tokenizer=tokenizer, new_tokens=(*source.new_tokens, *added), trained_tokens=tuple(trained)
    )


def _chat_template(given: str) -> Any:
    key = "model.chat_template"
    if "{{" in given or "{%" in given:
        return given
    with _reading(given, key):
        if Path(given).is_file() or given.endswith((".jinja", ".j2", ".txt")):
            return Path(given).read_text(encoding="utf-8-sig")
        check_name(given, key)
        if template := AutoTokenizer.from_pretrained(given, trust_remote_code=False).chat_template:
            return template
    raise InputError(f"{key}: {given} has no chat template either. Give a Jinja file, or an instruction-tuned model.")


def _find(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    found = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


@contextmanager
def _reading(name: str, key: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        cause = str(error).strip().partition("\n")[0]
        advice = "Check its files" if Path(name).exists() else "Check the name, your connection and your hub login"
        raise InputError(f"{key}: cannot read {name}. {advice}. ({cause})") from error
