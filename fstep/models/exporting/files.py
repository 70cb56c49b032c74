"""All that an export holds beside its weights: the base's own files, with only what the run changed edited in them.

transformers would write them in its own version's spelling, which older versions and other tools misread.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from fstep.data.encode.tokenizer import tokenizer_digest
from fstep.data.pictures.processor import Processor, own_options
from fstep.models.loading.hub import Repository
from fstep.models.loading.pretrained import PROCESSOR_FILES, Pretrained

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
    whole = text if parts and not before.config.sub_configs else settings  # conventions 1 loaded only the text class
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
