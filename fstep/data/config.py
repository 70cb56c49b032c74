"""The `[data]` section of a config. It imports nothing heavy, so that a mistake in it is reported at once."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from fstep.data.read.folders import find_files, format_of, hub_name
from fstep.data.read.rows import Reading
from fstep.errors import InputError, suggest
from fstep.settings import Name, using_path
from fstep.user_code import locate

COLUMNS = {
    "text": ("text",),
    "prompt": ("prompt", "question", "instruction", "input", "query", "problem"),
    "completion": ("completion", "answer", "response", "output", "solution", "target"),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "history": ("history",),
    "chosen": ("chosen", "preferred_output"),
    "rejected": ("rejected", "non_preferred_output"),
    "label": ("label", "kto_tag"),
    "input_ids": ("input_ids",),
    "labels": ("labels",),
    "loss_mask": ("loss_mask", "completion_mask", "assistant_masks"),
    "attention_mask": ("attention_mask",),
}
"""The roles that a row's fields can have, which are the keys of `data.columns`, and the usual names of each."""
SHUFFLE_BUFFER = 10_000
_TABLES = ("csv", "tsv")
_READING_KEYS = {
    "separator": _TABLES,
    "header_line": _TABLES,
    "quotes": _TABLES,
    "encoding": (*_TABLES, "json", "text"),
}
"""The keys that say how to read a file, and the formats that each is for."""

Kind = Literal["sequence", "pair", "labelled", "prompt"]
"""What the examples of a set are.

sequence: token sequences with targets; usually one, several where a conversation must be split by turn.
pair: two sequences with one prompt, chosen then rejected.
labelled: one sequence, with a bool in `fields["label"]`.
prompt: one sequence with no targets, ready for generation.
"""
Truncation = Literal["left", "right", "drop", "split"]
Separator = Annotated[str, Meta(min_length=1)]
LineNumber = Annotated[int, Meta(ge=0, le=10**6)]

MostRows = Annotated[int, Meta(ge=1, le=10**9)]


class Corpus(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One entry of `data.path`, written as a table. Its arguments are described under each field.

    Example:
        >>> fstep.data.Corpus(path="chats.jsonl", weight=3).weight
        3
    """

    path: Name
    """A file, a folder or a glob, here or at a URL; a saved `datasets` set; or the name of a set on the hub."""
    weight: Annotated[float, Meta(gt=0, le=sys.float_info.max)] | None = None
    """Its share of an epoch, relative to the others. Where any corpus has a weight, the rest have 1."""
    name: Name | None = None
    """What metrics call it. Default: the last part of its path."""
    split: Name | None = None
    """The split of a hub or saved set (default: train), or the one to pick from a folder's files."""
    files: Annotated[list[Name], Meta(min_length=1)] | None = None
    """The ends of the paths of the files to read, of those in a folder or a glob. Default: all that are data."""
    subset: Name | None = None
    """The configuration of a hub set."""
    max_rows: MostRows | None = None
    """Replaces `data.max_rows` for this corpus."""
    columns: dict[str, str] | None = None
    """Replaces `data.columns` for this corpus."""
    function: Name | None = None
    """Replaces `data.function` for this corpus."""
    separator: Separator | None = None
    """Replaces `data.separator` for this corpus."""
    header_line: LineNumber | None = None
    """Replaces `data.header_line` for this corpus."""
    quotes: bool | None = None
    """Replaces `data.quotes` for this corpus."""
    encoding: Name | None = None
    """Replaces `data.encoding` for this corpus."""
    picture_root: Name | None = None
    """Replaces `data.picture_root` for this corpus."""


class DataConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where the rows are, and how they become examples. Its arguments are described under each field.

    Example:
        >>> fstep.data.DataConfig(path="menus.csv", columns={"prompt": "dish", "completion": "blurb"}).targets
        'assistant'
    """

    path: Name | Corpus | Annotated[list[Name | Corpus], Meta(min_length=1)]
    """One corpus or a list of them, each a path or a table."""
    columns: dict[str, str] = {}
    """The fields to read where their names are not the usual ones, such as `{ prompt = "mr" }`."""
    function: Name | None = None
    """A "file.py:function" that turns each row into a row, a list of rows, or None to leave it out."""
    max_rows: MostRows | None = None
    """Read only the first so many rows of each corpus of `data.path`. Default: all."""
    max_length: Annotated[int, Meta(ge=2)] | None = None
    """The most tokens in one sequence. Default: the model's context."""
    truncation: Truncation | None = None
    """What happens to a longer row. Default: `split` for plain text, `left` for the rest."""
    targets: Literal["assistant", "last", "all"] = "assistant"
    """What carries loss: every assistant turn or completion, only the last turn, or every token."""
    shuffle: bool = True
    """Whether each epoch has its own seeded order. False is file order."""
    chat: bool = False
    """Whether prompt and completion strings become a user and an assistant turn, and go through the chat template."""
    template_options: dict[str, Any] = {}
    """Variables for the chat template, such as `{ enable_thinking = false }`."""
    tool_format: Literal["auto", "template"] = "auto"
    """For tools that the chat template does not write: `auto` writes them as text, `template` refuses the row."""
    bad_rows: Literal["error", "drop"] = "error"
    """Whether a row that cannot be read stops the run, or is dropped and counted."""
    separator: Separator | None = None
    """The character between the cells of a CSV or TSV file. Default: found among comma, tab, semicolon and bar."""
    header_line: LineNumber | None = None
    """The line that holds a CSV or TSV file's header, from 1, or 0 for none. Default: found."""
    quotes: bool | None = None
    """Whether quotes enclose the cells of a CSV or TSV file, or are ordinary text. Default: they enclose cells."""
    encoding: Name | None = None
    """The encoding of the files, such as cp1252. Default: UTF-8, or UTF-16 where the first bytes show it."""
    picture_root: Name | None = None
    """The folder that pictures' paths start from. Default: the data file's, or the working folder if there is none."""
    stream: bool = False
    """Read and tokenize the rows as training goes, in place of storing them first. It needs `train.steps`."""
    shuffle_buffer: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    """The rows that a stream shuffles at a time. Default: 10,000."""

    def __post_init__(self) -> None:
        if self.stream and (self.max_rows or any(corpus.max_rows for corpus in corpora(self))):
            raise InputError("max_rows is not for a stream, which train.steps limits. Remove it, or data.stream.")
        if self.shuffle_buffer and not (self.stream and self.shuffle):
            raise InputError("data.shuffle_buffer is only for a shuffled stream, with data.stream = true. Remove it.")

    def with_defaults(self) -> "DataConfig":
        """Fill in the keys whose default follows from other keys."""
        if self.stream and self.shuffle:
            return replace(self, shuffle_buffer=self.shuffle_buffer or SHUFFLE_BUFFER)
        return self


def is_paths(source: object) -> bool:
    """Whether it is a path or a table, or a list of those, rather than rows."""
    entries = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(entry, str | os.PathLike | Corpus) for entry in entries)


def corpora(config: DataConfig) -> list[Corpus]:
    """Every entry of `config.path`, as a table."""
    entries = config.path if isinstance(config.path, list) else [config.path]
    return [Corpus(path=entry) if isinstance(entry, str) else entry for entry in entries]


def stored(config: DataConfig) -> DataConfig:
    """The same config, for rows that are stored and not streamed."""
    return replace(config, stream=False, shuffle_buffer=None)


def reading_of(config: DataConfig, corpus: Corpus) -> Reading:
    """How to read a corpus's files. Its own keys replace the config's."""
    options = {name: getattr(config if getattr(corpus, name) is None else corpus, name) for name in _READING_KEYS}
    if options["separator"] in ("\\t", "tab"):  # as a shell, or single quotes in TOML, leave it
        options["separator"] = "\t"
    return Reading(**options)


def picture_root_of(config: DataConfig, corpus: Corpus, key: str) -> Path | None:
    """The folder that a corpus's pictures' paths start from, if one is given. It must exist."""
    written = corpus.picture_root or config.picture_root
    if written is None:
        return None
    owner = f"{key}.picture_root" if corpus.picture_root else "data.picture_root"
    with using_path(written, owner):
        root = Path(written).expanduser().absolute()
        if not root.is_dir():
            raise InputError(f"{owner}: there is no folder {root}. Give the one that paths start from.")
    return root


def check_paths(config: DataConfig, key: str = "data.path") -> None:
    """Refuse missing local files, unknown columns and keys that nothing would use, without reading any data."""
    all_formats: set[str | None] = set()
    for corpus in corpora(config):
        with using_path(corpus.path, key):
            files = [] if hub_name(corpus.path) else find_files(corpus.path, key)
        formats = {format_of(file) for file, _ in files}
        all_formats |= formats
        _check_reading(reading_of(config, corpus))
        check_used(corpus, formats, key)
        picture_root_of(config, corpus, key)
        check_columns(config.columns if corpus.columns is None else corpus.columns)
        if function := corpus.function or config.function:
            locate(function, "data.function")
    check_used(config, all_formats, key)


def check_columns(columns: dict[str, str]) -> None:
    for role, name in columns.items():
        if role not in COLUMNS:
            hint = f'Write it the other way round: {name} = "{role}".' if name in COLUMNS else suggest(role, COLUMNS)
            raise InputError(f"data.columns.{role} is not a column. {hint}")
        if (first := next(other for other in columns if columns[other] == name)) != role:
            raise InputError(f"data.columns.{first} and {role} both name the field {name}. Give each its own.")


def _check_reading(reading: Reading) -> None:
    if reading.separator and (len(reading.separator) > 1 or reading.separator in '"\r\n\0'):
        advice = 'Give one character, such as ";", or tab.'
        raise InputError(f"data.separator cannot be {reading.separator!r:.80}. {advice}")
    try:
        io.TextIOWrapper(io.BytesIO(), reading.encoding or "utf-8")
    except (LookupError, ValueError):
        advice = "Give Python's name for it, such as cp1252 or shift_jis."
        raise InputError(f"data.encoding cannot be {reading.encoding!r:.80}. {advice}") from None


def check_used(settings: DataConfig | Corpus, formats: set[str | None], key: str) -> None:
    """Refuse a key, such as `separator`, that is for none of the files' `formats`."""
    shared = isinstance(settings, DataConfig)
    if shared and key != "data.path":  # the held-out rows share these keys, and may be of another format
        return
    for name, wanted in _READING_KEYS.items():
        if getattr(settings, name) is not None and formats.isdisjoint(wanted):
            owner = f"data.{name}" if shared else f"{key}: the `{name}` of {settings.path}"
            raise InputError(f"{owner} is only for local files of the formats {', '.join(wanted)}. Remove it.")
