"""How a run's rows were put to its model. It is stored, so that using the result needs no data or code."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from fstep.data.encode.tokenizer import shared_length
from fstep.data.encode.tool_template import upgraded
from fstep.data.store.dataset import Dataset
from fstep.run.folder import RunFolder
from fstep.storage import owned
from fstep.validation.errors import InputError, check_format

FORMAT = 1
_FILE = "prompting.json"


class Prompting(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT
    chat: bool | None = None
    """Whether the rows went through the chat template, where that is known."""
    chat_template: str | dict[str, str] | None = None
    stop_tokens: list[int] = []
    """The terminators that were trained."""


def of(train: Dataset, tokenizer: Any, options: dict[str, Any]) -> Prompting:
    starts = list(itertools.accumulate(train.sizes, initial=0))
    firsts = [train[start].sequences[0].ids.tolist() for start, end in itertools.pairwise(starts) if end > start]
    header = _header(tokenizer, options)
    chat = bool(header) and any(header in "".join(tokenizer.decode(ids).split()) for ids in firsts)
    return Prompting(chat=chat, chat_template=tokenizer.chat_template, stop_tokens=sorted(train.terminators))


def write(prompting: Prompting, folder: RunFolder) -> None:
    """It follows from the recipe, which only a run with no work in it may change."""
    past = folder.past()
    if past and past.config["data"].get("stream") and (folder.path / _FILE).is_file():
        return  # it may have been extended

    def is_ours(_: bytes) -> bool:
        with suppress(InputError):
            return not past or read(folder) == prompting
        return False

    owned.replace_file(folder.path / _FILE, _formatted(prompting), is_ours)


def extend(folder: RunFolder, stop_tokens: Sequence[int], chat_template: str | None) -> None:
    """Add what a stream's later rows have trained."""
    held = read(folder)
    stops, template = sorted({*held.stop_tokens, *stop_tokens}), chat_template or held.chat_template
    if (wanted := msgspec.structs.replace(held, stop_tokens=stops, chat_template=template)) != held:
        owned.replace_file(folder.path / _FILE, _formatted(wanted), lambda _: True)


def _formatted(prompting: Prompting) -> bytes:
    return msgspec.json.format(msgspec.json.encode(prompting)) + b"\n"


def read(folder: RunFolder) -> Prompting:
    if not (path := folder.path / _FILE).is_file():
        return Prompting()
    try:
        check_format(msgspec.json.decode(path.read_bytes()), FORMAT, path)
        stored = msgspec.json.decode(path.read_bytes(), type=Prompting)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or remove it to use the model's own.") from None
    if isinstance(stored.chat_template, str):
        return msgspec.structs.replace(stored, chat_template=upgraded(stored.chat_template))
    return stored


def _header(tokenizer: Any, options: dict[str, Any]) -> str:
    """What the template writes between a question and its answer, without white space."""
    turns = [{"role": "user", "content": "Zq7Ask"}, {"role": "assistant", "content": "Zq7Reply"}]
    try:
        texts = [
            tokenizer.apply_chat_template(turns[:n], tokenize=False, add_generation_prompt=n == 1, **options)
            for n in (1, 2)
        ]
    except Exception:  # there is no template, or one that these rows did not use: a template can fail in any way
        return ""
    prompt, whole = (text.rpartition("Zq7Ask")[2] for text in texts)
    return "".join(prompt[: shared_length(prompt, whole)].split())
