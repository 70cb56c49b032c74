"""The rules for data that all five trainers share: a set's path and fields, the targets, long rows and packing."""

import re
from pathlib import Path
from typing import Any

from fstep.convert.draft import Draft
from fstep.data.encode.spellings import ROLES
from fstep.data.read.folders import format_of
from fstep.errors import InputError

Corpus = dict[str, Any]
_LOADERS = ("json", "csv", "parquet", "arrow", "text")
"""What `datasets.load_dataset` takes in place of a name, to read `data_files`."""


def hub_or_local(path: str) -> str:
    """Mark a hub set that has no owner, such as imdb, which fstep would take for a folder."""
    return f"hf:{path}" if re.fullmatch(r"[\w-]+", path) and not Path(path).exists() else path


def is_local(path: str) -> bool:
    is_hub_name = re.fullmatch(r"hf:.*|\w[\w.-]*/[\w.-]+", path) and not format_of(Path(path))
    return not is_hub_name or Path(path).exists()


def loaded(draft: Draft, path: str, subset: str, split: str, files: str) -> list[Corpus]:
    """Return the corpora that `datasets.load_dataset` would read. The arguments name the keys that hold its own."""
    name = draft.need(path, str)
    paths = [hub_or_local(name)]
    if names := draft.words(files):
        if name in _LOADERS:
            paths = names
        elif is_local(paths[0]):
            paths = [str(Path(name, file)) for file in names]
        else:
            draft.to_do(files, "fstep reads all of a hub set's split. Download those files, and name them in data.path")
    options = {"subset": draft.get(subset, str), "split": draft.get(split, str)}
    if is_local(paths[0]):
        options = _local_split(draft, split, paths[0])
    return [{"path": path, **options} for path in paths]


def _local_split(draft: Draft, split: str, path: str) -> dict[str, Any]:
    """Return the keys that choose a split of local files. Only the hub's sets take a slice, such as train[:10%]."""
    name, _, part = (draft.get(split, str) or "train").partition("[")
    first_rows = re.fullmatch(r"0?:([0-9]{1,9})\]", part)
    if part and not first_rows:
        draft.to_do(split, f"all of {path} is read. Cut it with max_rows, or hold rows out with eval.fraction")
    is_file = format_of(Path(path)) is not None
    has_splits = name != "train" or any(Path(path).glob("*train*")) or any(Path(path).glob("*/*train*"))
    return {"split": name if has_splits and not is_file else None, "max_rows": first_rows and int(first_rows[1])}


def columns(fields: dict[str, str | None]) -> dict[str, str]:
    """Keep the columns that need saying: those whose field is not called as the column is."""
    return {column: field for column, field in fields.items() if field and field != column}


def reads_messages(role_key: str | None, content_key: str | None, roles: dict[str, str]) -> bool:
    """Whether fstep reads messages with these keys as they are. `roles` has the role that each speaker stands for."""
    has_usual_keys = role_key in (None, "role", "from") and content_key in (None, "content", "value")
    return has_usual_keys and all(ROLES.get(speaker) == role for speaker, role in roles.items())


def put(draft: Draft, key: str, corpora: list[Corpus], names: str) -> None:
    """Set `data.path` or `eval.path`, in its shortest form."""
    if not corpora and key == "data.path":
        raise InputError(f"it names no data in {names.split()[0] if names else 'its keys'}. Add it.")
    tables = [{name: value for name, value in corpus.items() if value or name == "path"} for corpus in corpora]
    entries = [table["path"] if len(table) == 1 else table for table in tables]
    draft.put(key, entries[0] if len(entries) == 1 else entries or None, names)


def rows(draft: Draft, targets: str, truncation: str, target_names: str, truncation_names: str = "") -> None:
    """Set what carries loss, and what happens to a long row, as far as the objective allows."""
    kind = draft.ours["objective.kind"]
    if kind == "sft" or (kind == "distill" and targets != "all"):
        draft.put("data.targets", targets, target_names)
    elif targets == "all":
        draft.differs(target_names, f"{kind} trains only the answers here, and not the prompts")
    else:
        draft.leave(target_names, f"{kind} trains only the answers")
    if truncation == "split" and kind != "sft":
        draft.differs(truncation_names, f"{kind} cannot split a long row, so it keeps the end")
        truncation = "left"
    draft.put("data.truncation", truncation, truncation_names)


def packs(draft: Draft, names: str) -> None:
    """Say that their batch counted packs. How many examples fill one depends on the data, so it cannot be converted."""
    size = draft.ours["train.batch_size"]
    length = draft.ours.get("data.max_length")
    tokens = f"{size * length:,} tokens" if length else f"{size} times the model's context"
    draft.differs(
        names,
        f"the batch was {size} packs, up to {tokens}, and train.batch_size counts examples. For steps as large, set "
        "it to those tokens over the rows' mean length, which fstep preview shows",
    )


def thinking(draft: Draft) -> None:
    """Pass `enable_thinking` on to the chat template."""
    if (thinks := draft.get("enable_thinking", bool)) is not None:
        draft.put("data.template_options", {"enable_thinking": thinks}, "enable_thinking")


def own_template(draft: Draft, names: str) -> None:
    """Say that the model's chat template takes the place of the one that these keys name."""
    draft.differs(
        names,
        "conversations go through the model's own chat template, so the tokens around a turn may differ. If the model "
        "has none, set model.chat_template",
    )
