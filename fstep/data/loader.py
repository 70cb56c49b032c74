"""`load`: from a config, paths or rows to a dataset."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec
from msgspec.structs import asdict, replace

from fstep.conventions import CONVENTIONS
from fstep.data.config import Corpus, DataConfig, Kind, Truncation, check_paths, corpora, is_paths
from fstep.data.encode.tokenizer import tokenizer_digest
from fstep.data.read.columns import KINDS
from fstep.data.read.sources import Input, from_path, from_rows
from fstep.data.roles import check_columns
from fstep.data.store.cache import cached
from fstep.data.store.dataset import Dataset, StoredCorpus
from fstep.data.store.prepare import prepare
from fstep.data.store.records import Store
from fstep.validation.errors import InputError, suggest

_ROWS = "rows"


class DataKeywords(TypedDict, total=False):
    columns: dict[str, str]
    function: str | None
    max_length: int | None
    truncation: Truncation | None
    targets: Literal["assistant", "last", "all"]
    shuffle: bool
    chat: bool
    template_options: dict[str, Any]
    tool_format: Literal["auto", "template"]
    bad_rows: Literal["error", "drop"]


def load(
    source: Any,
    tokenizer: Any,
    *,
    kinds: Sequence[Kind] = KINDS,
    context_length: int | None = None,
    key: str = "data.path",
    **options: Unpack[DataKeywords],
) -> Dataset:
    """Tokenize rows, or find them in the cache.

    Args:
        source: A `DataConfig`, a path, a list of paths and `Corpus` tables, a sequence of rows, or a `datasets` set.
        tokenizer: A transformers tokenizer.
        kinds: The kinds of example that the objective takes: "sequence", "pair", "labelled" or "prompt".
        context_length: The model's, which is the default of `max_length`.
        key: What messages call the source.
        **options: The other fields of `DataConfig`.

    Example:
        >>> tokenizer = fstep.testing.tiny_model()[0].tokenizer
        >>> rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(10)]
        >>> fstep.data.load(rows, tokenizer, max_length=64)
        <Dataset of 10 sequence examples from rows>
    """
    return load_by(CONVENTIONS, source, tokenizer, kinds, context_length, key, options)


def load_by(
    conventions: int,
    source: Any,
    tokenizer: Any,
    kinds: Sequence[Kind],
    context_length: int | None,
    key: str,
    options: Mapping[str, Any],
) -> Dataset:
    """`load`, by the rules that a run began with."""
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"kinds: {kind!r} is not a kind of example. {suggest(kind, KINDS)}")
    config, inputs = resolve(source, context_length, key, options, conventions)
    settings = tokenizer_digest(tokenizer), replace(config, path=_ROWS, columns={}, function=None, shuffle=True)
    parts: list[StoredCorpus] = []
    for corpus in inputs:
        build = partial(prepare, corpus=corpus, source=tokenizer, config=config, kinds=kinds, key=key)
        store = cached((corpus.identity(), settings, sorted(kinds)), build, Store.open)
        parts.append(StoredCorpus(corpus.name, [source.name for source in corpus.sources], store, sum(map(len, parts))))
        kinds = (store.manifest.kind,)
    weighted = any(corpus.weight for corpus in inputs)
    return Dataset(
        parts, [corpus.weight or 1.0 for corpus in inputs] if weighted else (), config.max_length, conventions
    )


def resolve(
    source: Any, context_length: int | None, key: str, options: Mapping[str, Any], conventions: int = CONVENTIONS
) -> tuple[DataConfig, list[Input]]:
    """The checked config, with its `max_length` filled in, and the corpora that it names."""
    rows = None
    if isinstance(source, DataConfig):
        fields = asdict(source)
    elif is_paths(source):
        fields = {"path": source}
    elif isinstance(source, Dataset):
        raise InputError(f"{key}: this Dataset is tokenized already. Give the rows or the paths that it was made from.")
    elif isinstance(source, Iterator) or (hasattr(source, "__len__") and not isinstance(source, Mapping)):
        fields, rows = {"path": _ROWS}, list(source) if isinstance(source, Iterator) else source
    else:
        raise InputError(f"{key}: a {type(source).__name__} is not a path or a sequence of rows. Of splits, pick one.")
    config = _checked({**fields, **options})
    if config.max_length and context_length and config.max_length > context_length:
        raise InputError(
            f"data.max_length is {config.max_length:,}, but the model's context is {context_length:,} tokens. "
            "Lower it, or remove it to use the whole context."
        )
    config = replace(config, max_length=config.max_length or context_length)
    if rows is not None:
        check_columns(config.columns)
        return config, [
            Input(_ROWS, [from_rows(rows, "the given", conventions)], config.columns, config.function, conventions)
        ]
    check_paths(config, key)
    inputs = []
    for corpus, name in zip(corpora(config), _names(corpora(config), key), strict=True):
        columns = config.columns if corpus.columns is None else corpus.columns
        function = corpus.function or config.function
        inputs.append(
            Input(name, from_path(corpus, columns, key, conventions), columns, function, conventions, corpus.weight)
        )
    return config, inputs


def _checked(fields: dict[str, Any]) -> DataConfig:
    for name in fields:
        if name not in DataConfig.__struct_fields__:
            raise InputError(f"data.{name} is not a key. {suggest(name, DataConfig.__struct_fields__)}")
    try:
        # Through plain values, since building a Struct checks nothing.
        return msgspec.convert(msgspec.to_builtins(fields, enc_hook=os.fspath), DataConfig)
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(str(error).replace("$", "data")) from None


def _names(tables: list[Corpus], key: str) -> list[str]:
    given = [corpus.name for corpus in tables if corpus.name]
    if len(set(given)) < len(given):
        raise InputError(f"{key}: two corpora are named {max(given, key=given.count)}. Give each its own name.")
    names: list[str] = []
    for corpus in tables:
        stems = (re.split(r"[*?\[]|\.(?=\D)", part)[0].rstrip("-_") for part in reversed(Path(corpus.path).parts))
        name = stem = corpus.name or next(filter(None, stems), "data")
        number = 1
        while not corpus.name and name in (*given, *names):
            number += 1
            name = f"{stem}-{number}"
        names.append(name)
    return names
