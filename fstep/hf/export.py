"""The files of an export. They are the base's own, with only what the run changed replaced or edited in them.

transformers would write them in its own version's spelling, which older versions and other tools misread.
"""

import functools
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer, GenerationConfig

from fstep.core.rng import Key, rounded_at_random, rounding_draws
from fstep.core.state import Params
from fstep.data.encode.tokenizer import tokenizer_digest
from fstep.data.processor import Processor, own_options
from fstep.errors import InputError
from fstep.hf import deferred, internals, overrides, quantized, weights
from fstep.hf.conversion import Conversion, conversion_rules, conversions
from fstep.hf.deferred import Deferred
from fstep.hf.hub import Repository
from fstep.hf.pretrained import INDEX, PROCESSOR_FILES, SINGLE, Pretrained
from fstep.storage.tensors import safetensors_bytes

Table = dict[str, Any]
FILE = "own_params.safetensors"
"""The params that a user's objective added, such as a head."""
_GENERATION = "generation_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER = re.compile(
    r"tokenizer.*|(special_tokens_map|added_tokens|tekken)\.json|vocab\.\w+|merges\.txt|[^/]*\.(model|tiktoken)"
    r"|chat_template\.\w+|additional_chat_templates/.*\.jinja"
)
# A folder of the user's may hold anything, so only what is known to belong to a model comes along.
_OTHERS = re.compile(r"\w*processor_config\.json|(licen[cs]e|notice|use_policy)[^/]*", re.IGNORECASE)
_NOTED_PATHS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_CHUNK = 2**18  # weights are rounded in chunks of this size, which stay in the cache


def check_whole() -> None:
    """Refuse installed libraries that lack what the export of a whole model needs. A run asks before it trains."""
    conversion_rules()
    _size_parser()


def _size_parser() -> Any:
    return internals.required("huggingface_hub.serialization._base:parse_size_to_int", "Exporting a whole model")


def replaced(
    source: Pretrained, meta: Any, trained: Mapping[str, Tensor], dtype: torch.dtype | None, key: Key | None
) -> dict[str, Tensor]:
    """The base's tensors under their own keys, with the trained ones replaced. Read them in their order.

    `trained` has weights by their names in `meta`, and tied ones are one object. Without a `dtype` each tensor keeps
    its own. A 16-bit one leaves alone those that the base does not store in its usual dtype.
    """
    usual = weights.usual_dtype(source)
    stored = {
        name: weight if isinstance(weight, Tensor) else weight.defer(usual)
        for name, weight in weights.stored_weights(source, meta).items()
    }
    tensors: dict[str, Tensor] = {}
    written: set[int] = set()

    def target(weight: Tensor) -> torch.dtype:
        if dtype is None or not weight.is_floating_point():
            return weight.dtype
        return dtype if weight.dtype == usual or dtype == torch.float32 else weight.dtype

    for conversion in conversions(meta, stored):
        own = {name: trained[name] for name in conversion.on_meta(stored) if name in trained}
        written.update(map(id, own.values()))
        new = _reversed(conversion, own) if conversion.name in trained else {}
        for name in conversion.keys:
            old = stored.pop(name)
            tensors[name] = _defer_rounding(name, new.get(name, old), target(old), key, old)
    for name, unused in stored.items():
        # A language model's head has no place in the reward model that was made of it.
        if not (hasattr(meta, "score") and "lm_head" in name.split(".")):
            tensors[name] = _defer_rounding(name, unused, target(unused), None)
    for name, weight in trained.items():  # such as a new head, or one that an adapter has untied
        if id(weight) not in written:
            written.add(id(weight))
            tensors[name] = _defer_rounding(name, weight, dtype or usual, key)
    return tensors


def _reversed(conversion: Conversion, trained: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """`conversion.reverse`, put off until a result is read. The others are then held, each until it is read too."""
    if conversion.converter is None:
        return conversion.reverse(trained)
    unread: dict[str, Tensor] = {}

    def read(key: str, rows: slice) -> Tensor:
        if key not in unread:
            unread.update(conversion.reverse({name: _on_host(weight) for name, weight in trained.items()}))
        return deferred.rows_of(unread.pop(key), rows)

    results = conversion.reverse({name: quantized.on_meta(weight) for name, weight in trained.items()})
    return {key: Deferred(like.shape, like.dtype, functools.partial(read, key)) for key, like in results.items()}


def _defer_rounding(
    name: str, trained: Tensor, dtype: torch.dtype, key: Key | None, start: Tensor | None = None
) -> Deferred:
    def read(rows: slice) -> Tensor:
        result = rounded(name, _on_host(trained), dtype, key, start)
        return deferred.rows_of(result, rows)

    return Deferred(trained.shape, dtype, read)


def _on_host(weight: Tensor) -> Tensor:
    return deferred.values(weight).cpu()


def rounded(name: str, trained: Tensor, dtype: torch.dtype, key: Key | None, start: Tensor | None = None) -> Tensor:
    """Round a copy of a weight to `dtype`, up or down at random in proportion to the distances.

    An update is often far smaller than the step between two 16-bit values, so rounding to the nearest would undo it.
    With no `key` it does round to the nearest, as it does the values that still equal those of `start`.
    """
    result = trained.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype.itemsize >= trained.itemsize and dtype in (trained.dtype, torch.float32):
        return result
    before = None if start is None or start.shape != trained.shape else start.flatten()
    flat = trained.flatten()
    # A value that equals its start in bf16 has no error, so it needs no comparison.
    by_bits = dtype == torch.bfloat16 and (before is None or before.dtype == dtype)
    for offset in range(0, len(flat), _CHUNK):
        chunk = slice(offset, offset + _CHUNK)
        exact = flat[chunk].float()
        near = result.view(-1)[chunk]
        if key and by_bits and _within(exact, torch.finfo(dtype).max):
            _round_by_bits(exact, near, rounding_draws(near, key.fold(name), offset))
            continue
        if (overflows := near.isinf() & exact.isfinite()).any():
            small, large = ("fp16", "bf16 or fp32") if dtype == torch.float16 else ("bf16", "fp32")
            raise InputError(
                f"The weight {name} holds {exact[overflows].abs().max():.3g}, which overflows {small}. Export with the "
                f"dtype {large}."
            )
        error = exact - near if before is None else (exact - near) * (exact != before[chunk])
        if key and error.any():
            near.copy_(rounded_at_random(near, error, key.fold(name), offset))
    return result


def _within(values: Tensor, limit: float) -> bool:
    low, high = values.aminmax()
    return -limit <= float(low) and float(high) <= limit


def _round_by_bits(exact: Tensor, near: Tensor, draws: Tensor) -> None:
    """Do to `near` what `rounded_at_random` does, in integers, which is several times as fast. It uses up `draws`.

    A bf16 is the upper half of an fp32, so their bits differ by the error in units of 2**-16 of a step.
    """
    error = exact.view(torch.int32) - near.float().view(torch.int32)
    draws >>= 8
    # A shift by 31 leaves -1 where a number is negative, and else 0.
    outward = (draws - error).bitwise_right_shift_(31)
    inward = draws.add_(error).bitwise_right_shift_(31)
    near.view(torch.int16).add_(inward.sub_(outward).short())


def write_weights(tensors: dict[str, Tensor], folder: Path, shard_size: str) -> None:
    """Write a whole model's safetensors files. It empties `tensors`, so that the base's files do not stay mapped."""
    limit = _size_parser()(shard_size)
    shards: list[list[str]] = [[]]
    size = total = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += tensor.nbytes
        total += tensor.nbytes
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    for file, names in zip(files if len(shards) > 1 else [SINGLE], shards, strict=True):
        shard = {name: tensors.pop(name) for name in names}
        with (folder / file).open("wb") as stream:
            stream.writelines(safetensors_bytes(shard, deferred.values, {"format": "pt"}))
    if len(shards) > 1:
        file_of = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": dict(sorted(file_of.items()))})


def write_own_params(params: Params, folder: Path) -> None:
    """Write the objective's params as they trained, without rounding. Call it once the model's own files are there."""
    if not params:
        return
    tensors = {name: param.detach().cpu().contiguous().clone() for name, param in params.items()}
    save_file(tensors, folder / FILE, metadata={"format": "pt"})
    if (folder / SINGLE).exists():  # without an index, vLLM takes every safetensors file for the model's
        with safe_open(folder / SINGLE, "pt") as stored:
            _write_json(folder / INDEX, {"metadata": {}, "weight_map": dict.fromkeys(stored.keys(), SINGLE)})


def read(source: Pretrained) -> dict[str, Tensor]:
    """Read an objective's params from beside the source's adapter, or else beside its model."""
    files = source.adapter_files or source.files
    with files.reading():
        return load_file(file) if (file := files.find(FILE)) else {}


def write_config(
    source: Pretrained, before: Any, after: Any, dtype: torch.dtype | None, new_eos: int | None, folder: Path
) -> None:
    """Write config.json. `before` and `after` are the model as the base describes it and as it was trained."""
    config = source.config
    source.files.require("config.json", "Put it back.")
    settings = source.settings()
    text_key = overrides.text_key(config)
    text = overrides.part_of(settings, config, text_key)
    edited = settings if before.config.sub_configs else text  # a model for text has only that part
    _carry_changes(before.config.to_dict(), after.config.to_dict(), edited)
    if text_key and text is settings:
        settings |= settings.pop(text_key, None) or {}
    for table in _nested_configs(settings):
        table.pop("quantization_config", None)
        for key in ("dtype", "torch_dtype"):
            if dtype and table.get(key):
                table[key] = str(dtype).removeprefix("torch.")
        if new_eos is not None and (table is text or ("eos_token_id" in table and table is settings)):
            table["eos_token_id"] = new_eos
    if hasattr(after, "score"):
        if config.num_labels != 1:
            settings |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        settings["architectures"] = [type(after).__name__]
    _write_json(folder / "config.json", settings)


def _carry_changes(before: Table, after: Table, edited: Table) -> None:
    """Copy the settings that loading and training may change. The others differ only by how each model was built."""
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict) and value != before[key]:
            changes: Table = {}
            _carry_changes(before[key], value, changes)
            if changes:
                edited[key] = (edited.get(key) or {}) | changes
        elif value != before.get(key) and ("vocab" in key or key in ("tie_word_embeddings", "pad_token_id")):
            edited[key] = value


def _nested_configs(settings: Table) -> list[Table]:
    parts = [part for key, part in settings.items() if key.endswith("_config") and part and isinstance(part, dict)]
    return [settings, *(table for part in parts for table in _nested_configs(part))]


def write_generation(source: Pretrained, default: Any, stops: Iterable[int | None], folder: Path) -> list[int]:
    """Write the generation config with these stop tokens too. Returns all of them, if they are not the base's.

    `default` is the model's, for a base without the file.
    """
    settings = _read_generation(source.files_with(_GENERATION)) or json.loads(default.to_json_string())
    known = _stop_ids(settings)
    tokens = [token for token in dict.fromkeys([*stops, *known]) if token is not None]
    if {*tokens} - {*known}:
        settings["eos_token_id"] = tokens[0] if len(tokens) == 1 else tokens
    _write_json(folder / _GENERATION, settings)
    of_base = _read_generation(source.files) or GenerationConfig.from_model_config(source.config).to_dict()
    return [] if {*tokens} == {*_stop_ids(of_base)} else tokens


def adopt_stop_ids(model: Any, source: Pretrained) -> None:
    """Make `model` stop where the source's adapter was trained to. peft reads only the base's generation config."""
    if source.adapter_files and (ids := _stop_ids(_read_generation(source.adapter_files))):
        model.generation_config.eos_token_id = ids


def _read_generation(files: Repository) -> Table:
    with files.reading():
        return _read_json(file) if (file := files.find(_GENERATION)) else {}


def _stop_ids(generation: Table) -> list[int]:
    ids = generation.get("eos_token_id")
    return [token for token in (ids if isinstance(ids, list) else [ids]) if token is not None]


def write_tokenizer(source: Pretrained, folder: Path) -> Any:
    """Write the tokenizer, the processor, the licence and the model's own code. Returns the tokenizer as published."""
    own_code = hasattr(source.config, "auto_map")
    _copy(source.files, folder, lambda name: _OTHERS.fullmatch(name) or (own_code and re.fullmatch(r"\w+\.py", name)))
    _copy(source.files_with(_TOKENIZER_CONFIG), folder, _TOKENIZER.fullmatch)
    _write_processor(source, folder)
    wanted = tokenizer_digest(source.tokenizer)
    published = written = _open_tokenizer(folder, source)
    if published is not None:
        if tokenizer_digest(published) == wanted:
            return published
        _edit_tokenizer(published, source.tokenizer, folder)
        written = _open_tokenizer(folder, source)
    if written is None or tokenizer_digest(written) != wanted:
        source.tokenizer.save_pretrained(folder)
    return published


def _open_tokenizer(folder: Path, source: Pretrained) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, config=source.config, trust_remote_code=source.trust)
    except Exception:  # it may have files that are not known here, and is then saved by its own class
        return None


def _edit_tokenizer(published: Any, trained: Any, folder: Path) -> None:
    """Save both tokenizers, and carry what differs over to the published files in `folder`."""
    new_template = published.chat_template != trained.chat_template
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        published.save_pretrained(old)
        trained.save_pretrained(new)
        if new_template:
            shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
            (folder / "chat_template.json").unlink(missing_ok=True)
        for file in filter(Path.is_file, Path(new).rglob("*")):
            name = file.relative_to(new)
            same = Path(old, name).is_file() and Path(old, name).read_bytes() == file.read_bytes()
            if (new_template and file.suffix == ".jinja") or not (same or name.name == _TOKENIZER_CONFIG):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / name)
    known = published.added_tokens_decoder
    added = {index: token for index, token in trained.added_tokens_decoder.items() if token != known.get(index)}
    eos = {"eos_token": trained.eos_token} if trained.eos_token != published.eos_token else {}
    settings = _read_json(folder / _TOKENIZER_CONFIG) | eos
    if "added_tokens_decoder" in settings:
        settings["added_tokens_decoder"] |= {str(index): token.__getstate__() for index, token in added.items()}
    if new_template:
        settings.pop("chat_template", None)
    _write_json(folder / _TOKENIZER_CONFIG, settings)
    ids = {token.content: index for index, token in added.items()}
    # Some tokenizers repeat these settings in two more files, which must agree.
    for filename, changes in (("special_tokens_map.json", eos), ("added_tokens.json", ids)):
        if changes and (folder / filename).is_file():
            _write_json(folder / filename, _read_json(folder / filename) | changes)


def _write_processor(source: Pretrained, folder: Path) -> None:
    """Write the processor's files with the run's options, so that the export cuts and scales pictures as it did."""
    if (processor := Processor.of(source.tokenizer)) is None:
        return
    _copy(source.files_with(*PROCESSOR_FILES), folder, PROCESSOR_FILES.__contains__)
    if not processor.options:
        return
    processor_file, image_file = (folder / name for name in PROCESSOR_FILES)
    image_settings = json.loads(processor.source.image_processor.to_json_string())
    settings = _read_json(processor_file) | own_options(processor.source, processor.options)
    if "image_processor" in settings:
        settings["image_processor"] = image_settings
    if settings:
        _write_json(processor_file, settings)
    if image_file.is_file():
        _write_json(image_file, image_settings | {"processor_class": type(processor.source).__name__})


def drop_paths(folder: Path) -> None:
    """Remove from an export's configs the paths that transformers noted in its base's, and does not read."""
    for file in (folder / "config.json", folder / _TOKENIZER_CONFIG):
        settings = _read_json(file)
        noted = [(table, key) for table in _nested_configs(settings) for key in _NOTED_PATHS if table.get(key)]
        if paths := [(table, key) for table, key in noted if not _HUB_ID.fullmatch(str(table[key]))]:
            for table, key in paths:
                del table[key]
            _write_json(file, settings)


def _copy(files: Repository, folder: Path, is_wanted: Callable[[str], object]) -> None:
    for name in files.names():
        if is_wanted(name) and ".." not in name.split("/") and (file := files.find(name)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)


def _read_json(path: Path) -> Table:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _write_json(path: Path, table: Table) -> None:
    path.write_text(json.dumps(table, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
