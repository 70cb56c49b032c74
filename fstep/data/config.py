"""The `[data]` section of a config. It imports nothing heavy, so that a mistake in it is reported at once."""

import os
import sys
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from fstep.data.read.paths import find_files, hub_name
from fstep.data.roles import check_columns
from fstep.validation.settings import Name, using_path
from fstep.validation.user_code import locate

Kind = Literal["sequence", "pair", "labelled", "prompt"]
"""What the examples of a set are.

sequence: token sequences with targets; usually one, several where a conversation must be split by turn.
pair: two sequences with one prompt, chosen then rejected.
labelled: one sequence, with a bool in `fields["label"]`.
prompt: one sequence with no targets, ready for generation.
"""
Truncation = Literal["left", "right", "drop", "split"]


class Corpus(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One entry of `data.path`, written as a table. Its arguments are described under each field.

    Example:
        >>> fstep.data.Corpus(path="chats.jsonl", weight=3).weight
        3
    """

    path: Name
    """A file, a folder, a glob, a saved `datasets` set, or the name of a set on the hub."""
    weight: Annotated[float, Meta(gt=0, le=sys.float_info.max)] | None = None
    """Its share of an epoch, relative to the others. Where any corpus has a weight, the rest have 1."""
    name: Name | None = None
    """What metrics call it. Default: the last part of its path."""
    split: Name | None = None
    """The split of a hub or saved set. Default: train."""
    subset: Name | None = None
    """The configuration of a hub set."""
    columns: dict[str, str] | None = None
    """Replaces `data.columns` for this corpus."""
    function: Name | None = None
    """Replaces `data.function` for this corpus."""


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


def is_paths(source: object) -> bool:
    """Whether it is a path or a table, or a list of those, rather than rows."""
    entries = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(entry, str | os.PathLike | Corpus) for entry in entries)


def corpora(config: DataConfig) -> list[Corpus]:
    """Every entry of `config.path`, as a table."""
    entries = config.path if isinstance(config.path, list) else [config.path]
    return [Corpus(path=entry) if isinstance(entry, str) else entry for entry in entries]


def check_paths(config: DataConfig, key: str = "data.path") -> None:
    """Refuse missing local files and unknown columns, without reading any data."""
    for corpus in corpora(config):
        with using_path(corpus.path, key):
            if hub_name(corpus.path) is None:
                find_files(corpus.path, key)
        check_columns(config.columns if corpus.columns is None else corpus.columns)
        if function := corpus.function or config.function:
            locate(function, "data.function")
