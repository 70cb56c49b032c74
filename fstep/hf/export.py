"""All that an export holds beside its weights: the base's own files, with only what the run changed edited in them.

transformers would write them in its own version's spelling, which older versions and other tools misread.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.serialization._base import parse_size_to_int
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer

from fstep.core import rng
from fstep.core.rng import Key
from fstep.core.state import Params
from fstep.data.encode.tokenizer import tokenizer_digest
from fstep.data.processor import Processor, own_options
from fstep.errors import InputError
from fstep.hf import quantized, weights
from fstep.hf.conversions import conversions
from fstep.hf.hub import Repository
from fstep.hf.pretrained import INDEX, PROCESSOR_FILES, SINGLE, Pretrained

Table = dict[str, Any]
_TOKENIZER = re.compile(
    r"tokenizer.*|(special_tokens_map|added_tokens|tekken)\.json|vocab\.\w+|merges\.txt|[^/]*\.(model|tiktoken)"
    r"|chat_template\.\w+|additional_chat_templates/.*\.jinja"
)
# A folder of the user's may hold anything, so only what is known to belong to a model comes along.
_OTHERS = re.compile(r"\w*processor_config\.json|(licen[cs]e|notice|use_policy)[^/]*", re.IGNORECASE)
_GENERATION = "generation_config.json"


def write_tokenizer(source: Pretrained, folder: Path) -> Any:
    """With the processor's files, the licence and the model's own code. It gives the tokenizer as it was published."""
    files, own_code = source.tokenizer_files, hasattr(source.config, "auto_map")
    _copy(source.files, folder, _OTHERS.fullmatch, lambda name: own_code and re.fullmatch(r"\w+\.py", name))
    _copy(files, folder, _TOKENIZER.fullmatch)
    _write_processor(source, folder)
    published, wanted = _open(folder, source), tokenizer_digest(source.tokenizer)
    if published is None or tokenizer_digest(published) != wanted:
        if published is not None:
            _edit_tokenizer(published, source.tokenizer, folder)
        if (edited := _open(folder, source)) is None or tokenizer_digest(edited) != wanted:
            source.tokenizer.save_pretrained(folder)
    return published


def _write_processor(source: Pretrained, folder: Path) -> None:
    """The export must cut and scale pictures as the run did."""
    if (processor := Processor.of(source.tokenizer)) is None:
        return
    _copy(source.processor_files, folder, PROCESSOR_FILES.__contains__)
    if processor.options:
        own, (whole, alone) = json.loads(processor.source.image_processor.to_json_string()), PROCESSOR_FILES
        if settings := _read(folder / whole) | own_options(processor.source, processor.options):
            _write(folder / whole, settings | ({"image_processor": own} if "image_processor" in settings else {}))
        if (folder / alone).is_file():
            _write(folder / alone, own | {"processor_class": type(processor.source).__name__})


def write_generation(source: Pretrained, generation: Any, stops: Iterable[int | None], folder: Path) -> None:
    """`generation` is the model's, for a base that has no such file."""
    file = source.tokenizer_files.find(_GENERATION) or source.files.find(_GENERATION)
    settings = json.loads(file.read_bytes() if file else generation.to_json_string())
    known = settings.get("eos_token_id")
    known = known if isinstance(known, list) else [known]
    every = [token for token in dict.fromkeys([*stops, *known]) if token is not None]
    if {*every} - {*known}:
        settings["eos_token_id"] = every[0] if len(every) == 1 else every
    _write(folder / _GENERATION, settings)


def write_config(
    source: Pretrained, before: Any, after: Any, dtype: torch.dtype | None, eos: int | None, folder: Path
) -> None:
    """`before` and `after` are the model as the base describes it and as it was trained. `eos` is a new one."""
    settings = json.loads(source.files.require("config.json", "Put it back.").read_bytes())
    parts = [
        name for name in source.config.sub_configs if getattr(source.config, name) is source.config.get_text_config()
    ]
    text = settings.setdefault(parts[0], {}) if parts else settings
    whole = text if parts and not before.config.sub_configs else settings  # a model for text has only that part
    _carry(before.config.to_dict(), after.config.to_dict(), whole)
    for table in _tables(settings):
        table.pop("quantization_config", None)
        table |= {
            key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if dtype and table.get(key)
        }
        if eos is not None and (table is text or ("eos_token_id" in table and table is settings)):
            table["eos_token_id"] = eos
    if hasattr(after, "score") and source.config.num_labels != 1:
        settings |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    if hasattr(after, "score"):
        settings["architectures"] = [type(after).__name__]
    _write(folder / "config.json", settings)


def _carry(before: Table, after: Table, to: Table) -> None:
    """What loading and training may change. The others differ only by how each model was built."""
    for key, value in after.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict) and value != before[key]:
            changes: Table = {}
            _carry(before[key], value, changes)
            to |= {key: (to.get(key) or {}) | changes} if changes else {}
        elif value != before.get(key) and ("vocab" in key or key in ("tie_word_embeddings", "pad_token_id")):
            to[key] = value


def _tables(settings: Table) -> list[Table]:
    return [settings, *(t for key, part in settings.items() if key.endswith("_config") and part for t in _inner(part))]


def _inner(part: object) -> list[Table]:
    return _tables(part) if isinstance(part, dict) else []


def _edit_tokenizer(published: Any, trained: Any, folder: Path) -> None:
    """Both are saved, and what differs is carried over to the published files in `folder`."""
    with tempfile.TemporaryDirectory() as old, tempfile.TemporaryDirectory() as new:
        published.save_pretrained(old), trained.save_pretrained(new)
        if published.chat_template != trained.chat_template:
            shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
            (folder / "chat_template.json").unlink(missing_ok=True)
        for file in (file for file in Path(new).rglob("*") if file.is_file()):
            name = file.relative_to(new)
            same = Path(old, name).is_file() and Path(old, name).read_bytes() == file.read_bytes()
            template = file.suffix == ".jinja" and published.chat_template != trained.chat_template
            if template or not (same or name.name == "tokenizer_config.json"):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / name)
    added = {
        n: token for n, token in trained.added_tokens_decoder.items() if token != published.added_tokens_decoder.get(n)
    }
    eos = {"eos_token": trained.eos_token} if trained.eos_token != published.eos_token else {}
    settings = _read(folder / "tokenizer_config.json") | eos
    if "added_tokens_decoder" in settings:
        settings["added_tokens_decoder"] |= {str(n): token.__getstate__() for n, token in added.items()}
    if published.chat_template != trained.chat_template:
        settings.pop("chat_template", None)
    _write(folder / "tokenizer_config.json", settings)
    ids = {token.content: n for n, token in added.items()}
    for legacy, changes in (("special_tokens_map.json", eos), ("added_tokens.json", ids)):
        if changes and (folder / legacy).is_file():
            _write(folder / legacy, _read(folder / legacy) | changes)


def _open(folder: Path, source: Pretrained) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, config=source.config, trust_remote_code=source.trust)
    except Exception:  # it may have files that are not known here, and is then saved by its own class
        return None


def _copy(files: Repository, folder: Path, *wanted: Any) -> None:
    for name in files.names():
        if any(matches(name) for matches in wanted) and ".." not in name.split("/") and (file := files.find(name)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)


def _read(path: Path) -> Table:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _write(path: Path, table: Table) -> None:
    path.write_text(json.dumps(table, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


# Rounding trained weights to 16 bits.
#
# An update is often far smaller than the step between two 16-bit values, so rounding to the nearest gives back the
# weight
# that training started from. Rounding up or down at random, in proportion to the distances, keeps it on average.


_COLUMNS, _ROWS = 4096, 64  # a chunk of this size stays in the cache
_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def rounded(name: str, trained: Tensor, dtype: torch.dtype, key: rng.Key | None, start: Tensor | None = None) -> Tensor:
    """With no `key`, to the nearest. So are the values that still equal those of `start`."""
    nearest = trained.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if dtype.itemsize >= trained.itemsize and dtype in (trained.dtype, torch.float32):
        return nearest
    before = None if start is None or start.shape != trained.shape else start.flatten()
    exact, flat, size = trained.flatten(), nearest.view(-1), _ROWS * _COLUMNS
    for at in range(0, len(flat), size):
        x, near = exact[at : at + size].float(), flat[at : at + size]
        if (lost := near.isinf() & x.isfinite()).any():
            raise InputError(
                f"The weight {name} holds {x[lost].abs().max():.3g}, which overflows {_NAMES[dtype]}. Export with the "
                f"dtype {'bf16 or fp32' if dtype == torch.float16 else 'fp32'}."
            )
        error = x - near if before is None else (x - near) * (x != before[at : at + size])
        if key and error.any():
            far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(error.to(dtype)))
            bits = rng.random_bits(key.fold(name), torch.arange(_ROWS) + at // _COLUMNS, torch.arange(_COLUMNS))
            uniform = (bits.flatten()[: len(x)] & 0xFFFFFF) / 2**24
            near.copy_(torch.where(uniform < error / (far.float() - near), far, near))
    return nearest


# The params that a user's objective added, such as a head, in a file beside the exported model.


FILE = "own_params.safetensors"


def own_params_write(params: Params, folder: Path) -> None:
    """As they trained, without rounding. Call it once the model's own files are there."""
    if not params:
        return
    tensors = {name: param.detach().cpu().contiguous().clone() for name, param in params.items()}
    save_file(tensors, folder / FILE, metadata={"format": "pt"})
    if (single := folder / SINGLE).exists():  # without an index, vLLM takes every safetensors file for the model's
        with safe_open(single, "pt") as stored:
            index = {"metadata": {}, "weight_map": dict.fromkeys(stored.keys(), SINGLE)}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def read(source: Pretrained) -> dict[str, Tensor]:
    """Those that lie beside the source's adapter, or else beside its model."""
    files = source.adapter_files or source.files
    with files.reading():
        return load_file(file) if (file := files.find(FILE)) else {}


# A whole model's safetensors files: the base's own tensors, under their own names, with the trained ones replaced.


def replaced(
    source: Pretrained, hollow: Any, trained: Mapping[str, Tensor], dtype: torch.dtype | None, key: Key | None
) -> Iterator[tuple[str, Tensor]]:
    """`trained` has weights by their place in `hollow`, where tied ones are one object. The rest are the base's.

    Without a `dtype` each tensor has its own. A 16-bit one leaves those that the base keeps wider than its usual one.
    """
    stored, usual, written = dict(weights.stored_weights(source, hollow)), weights.usual_dtype(source), set[int]()

    def target(weight: Tensor) -> torch.dtype:
        if dtype is None or not weight.is_floating_point():
            return weight.dtype
        return dtype if weight.dtype == usual or dtype == torch.float32 else weight.dtype

    for conversion in conversions(hollow, stored):
        own = {name: quantized.restored(stored.pop(name), usual) for name in conversion.keys}
        new = conversion.reverse(own, trained) if conversion.place in trained else {}
        written.update(id(trained[place]) for place in conversion.places(own) if place in trained)
        for name, weight in own.items():
            yield name, rounded(name, new.get(name, weight).cpu(), target(weight), key, weight)
    for name, other in stored.items():
        # A language model's head has no place in the reward model that was made of it.
        if not (hasattr(hollow, "score") and "lm_head" in name.split(".")):
            yield name, rounded(name, dense := quantized.restored(other, usual), target(dense), None)
    for place, weight in trained.items():  # such as a new head, or one that an adapter has untied
        if id(weight) not in written:
            written.add(id(weight))
            yield place, rounded(place, weight.cpu(), dtype or usual, key)


def write(tensors: Iterator[tuple[str, Tensor]], folder: Path, shard_size: str) -> None:
    """One shard is held at a time."""
    limit, shards, held, total = parse_size_to_int(shard_size), list[list[str]](), dict[str, Tensor](), 0
    size = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            flush()
            size = 0
        held[name], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
    flush()
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for number, file in enumerate(files if len(shards) > 1 else [SINGLE]):
        (folder / f"{number}.part").rename(folder / file)
    if len(shards) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
