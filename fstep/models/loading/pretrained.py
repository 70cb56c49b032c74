"""Finding a model's files, and reading all but its weights."""

import copy
import functools
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import attrs
import torch
from safetensors import safe_open
from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from fstep.data.store.cache import file_digest
from fstep.models.config import ModelConfig, check_name
from fstep.models.loading.supported import INDEX, SINGLE, check_config
from fstep.validation.errors import InputError

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
CONVENTIONS = 2
"""Under 1, a multimodal checkpoint is whatever AutoModelForCausalLM makes of it, the default adapter lies on every
linear layer and on no expert, and 4-bit storage also takes every weight that has three dimensions."""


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
    conventions: int = CONVENTIONS
    """The rules that turn these files into a model. A stopped run resumes under those that it began with."""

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
        with _reading(self.base, self.key):
            if single := _find(self.base, SINGLE):
                return [single]
            if index := _find(self.base, INDEX):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                for path in map(PurePosixPath, names):  # transformers would unpickle a file of another ending
                    if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
                        raise InputError(
                            f"{self.key}: {index} names {str(path)!r}, which is not a safetensors file inside its "
                            "folder. Get the model again from a source that you trust."
                        )
                return [Path(cached_file(self.base, name)) for name in names]
        raise InputError(
            f"{self.key}: {self.base} has no safetensors weights, and fstep unpickles nothing. If you trust its files, "
            "load it with transformers and write it again with save_pretrained."
        )

    @functools.cached_property
    def _dtypes(self) -> list[torch.dtype]:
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
        if self.trust:  # its own code is part of the model
            modules = {str(name).rpartition(".")[0] for name in getattr(self.config, "auto_map", {}).values()}
            files += [_find(self.base, f"{module}.py") for module in sorted(modules) if module.isidentifier()]
        digest = hashlib.sha256()
        if self.adapter and (listed := _find(self.adapter, "adapter_config.json")):
            files.append(_find(self.adapter, "adapter_model.safetensors"))
            # peft writes sets in no fixed order.
            settings = {
                k: sorted(v, key=str) if isinstance(v, list) else v for k, v in json.loads(listed.read_bytes()).items()
            }
            digest.update(json.dumps(settings | {"base_model_name_or_path": None}, sort_keys=True).encode())
        for file in filter(None, files):
            digest.update(bytes.fromhex(file_digest(file)))
        return digest.hexdigest()


def open_pretrained(name: str, key: str = "model.name", *, trust: bool = False) -> Pretrained:
    """`trust` lets the model's own code run. It must come from the user's command, never from a run's stored config."""
    name = _resolved(name, key)
    with _reading(name, key):
        if adapter := _find(name, "adapter_config.json"):
            return _open_adapter(name, json.loads(adapter.read_bytes()), key, trust)
        return _open_model(name, key, trust)


def _resolved(name: str, key: str) -> str:
    """A hub name as it is, and a folder by its whole path. A run stands for its export."""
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
    return name


def _open_model(name: str, key: str, trust: bool) -> Pretrained:
    if not _find(name, "config.json"):
        raise InputError(f"{key}: {name} has no config.json. Give a transformers model, an adapter or a run.")
    config = AutoConfig.from_pretrained(name, trust_remote_code=trust)
    check_config(config, name, key, trust)
    return described(name, config, AutoTokenizer.from_pretrained(name, trust_remote_code=trust), key, trust)


def described(name: str, config: Any, tokenizer: Any, key: str, trust: bool) -> Pretrained:
    """It takes over `config`."""
    config._attn_implementation = config._experts_implementation = None  # they can name kernels to fetch and run
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers builds an empty one where files are missing
        raise InputError(f"{key}: {name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    scores = any(kind.endswith("SequenceClassification") for kind in config.architectures or ())
    return Pretrained(name, None, config, tokenizer, key, scores=scores and config.num_labels == 1, trust=trust)


def _open_adapter(name: str, settings: dict[str, Any], key: str, trust: bool) -> Pretrained:
    if settings.get("peft_type") != "LORA" or not _find(name, "adapter_model.safetensors"):
        raise InputError(f"{key}: {name} is not a LoRA adapter in safetensors. Merge it into its base with peft first.")
    if settings.get("megatron_config"):  # peft would import whatever module its megatron_core names
        raise InputError(f"{key}: {name} is an adapter for Megatron. Give one for a transformers model.")
    of_base = f"{key} (the base of the adapter {name})"
    base = _resolved(settings.get("base_model_name_or_path") or "", of_base)
    with _reading(base, of_base):
        if _find(base, "adapter_config.json"):
            raise InputError(f"{of_base}: {base} is an adapter too. Merge it, and name the result as the base.")
        source = _open_model(base, of_base, trust)
    if _find(name, "tokenizer_config.json"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
        added = tuple(range(len(source.tokenizer), len(tokenizer)))
        source = attrs.evolve(source, tokenizer=tokenizer, new_tokens=added)
    return attrs.evolve(source, adapter=name, key=key, scores=settings.get("task_type") == "SEQ_CLS")


def customize(source: Pretrained, config: ModelConfig) -> Pretrained:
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
    except Exception as error:  # a file of the wrong shape raises whatever the code that reads it runs into
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{key}: {name} needs Python code that comes with it, and none of that has been run. If you have read "
                "the code and trust it, set model.trust_remote_code=true; export and generate take --trust-remote-code."
            ) from None
        cause = str(error).strip().partition("\n")[0]
        advice = "Check its files" if Path(name).exists() else "Check the name, your connection and your hub login"
        raise InputError(f"{key}: cannot read {name}. {advice}. ({cause})") from error
