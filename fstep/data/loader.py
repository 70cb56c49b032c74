"""`load`: from a config, paths or rows to a dataset."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec
from attrs import evolve
from msgspec.structs import asdict, replace

from fstep.data.cache import cached, digest_of
from fstep.data.config import (
    COLUMNS,
    Corpus,
    DataConfig,
    Kind,
    Truncation,
    check_columns,
    check_paths,
    check_used,
    corpora,
    is_paths,
    reading_of,
    stored,
)
from fstep.data.dataset import Dataset, StoredCorpus
from fstep.data.encode.tokenizer import tokenizer_digest
from fstep.data.prepare import NothingLeft, prepare
from fstep.data.processor import Processor
from fstep.data.read.columns import KINDS, plain
from fstep.data.read.shards import Input, first_rows, from_path, from_rows, is_iterable_set, whole
from fstep.data.records import Store
from fstep.errors import InputError, suggest

FIRST_ROWS = (1_000, 10_000, 100_000)
"""How many rows of a stream are checked before it trains. They are part of a stored run's fingerprint."""
_ROWS = "rows"
_STREAMED = "a stream: these figures are of its first rows, and the rest are read as training goes"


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
    separator: str | None
    header_line: int | None
    quotes: bool | None
    encoding: str | None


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
        tokenizer: A transformers tokenizer. For rows with pictures, `model.tokenizer`, which knows the processor.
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
    if dict(options).get("stream", isinstance(source, DataConfig) and source.stream):
        raise InputError("data.stream is for a run, and `load` stores every row. Leave it out, or use fstep.train.")
    return dataset_of(*resolve(source, context_length, key, options), tokenizer, kinds, key)


def dataset_of(config: DataConfig, inputs: Sequence[Input], tokenizer: Any, kinds: Sequence[Kind], key: str) -> Dataset:
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"kinds: {kind!r} is not a kind of example. {suggest(kind, KINDS)}")
    settings = tokenizer_digest(tokenizer), replace(stored(config), path=_ROWS, columns={}, function=None, shuffle=True)
    seeing = processor.identity if (processor := Processor.of(tokenizer)) else None
    parts: list[StoredCorpus] = []

    def part(corpus: Input) -> StoredCorpus:
        build = partial(prepare, corpus=corpus, source=tokenizer, config=config, kinds=kinds, key=key)
        names = [source.name for source in corpus.sources]
        store = cached((corpus.identity(), settings, seeing, sorted(kinds)), build, partial(Store.open, sources=names))
        return StoredCorpus(corpus.name, names, store, sum(map(len, parts)), notes=corpus.notes)

    for corpus in inputs:
        parts.append(_first_usable(corpus, part) if config.stream else part(corpus))
        kinds = (parts[-1].store.manifest.kind,)
    weights = [corpus.weight or 1.0 for corpus in inputs] if any(corpus.weight for corpus in inputs) else ()
    return Dataset(parts, weights, config.max_length, _origin(config, inputs, settings[0]))


def _origin(config: DataConfig, inputs: Sequence[Input], tokenizer: str) -> str:
    """Hash what the user gave: the rows as they lie, their function and the tokenizer.

    A stream's rows are left out, since its position checks those that it has read.
    """
    corpora = [corpus.identity()[1:] if config.stream else corpus.identity() for corpus in inputs]
    return digest_of((corpora, tokenizer))


def _first_usable(corpus: Input, part: Callable[[Input], StoredCorpus]) -> StoredCorpus:
    """A filter may keep none of a stream's first rows, so more are tried before the stream is given up."""
    counts = iter(FIRST_ROWS[1:])
    while True:
        try:
            return part(evolve(corpus, notes=[*corpus.notes, _STREAMED]))
        except NothingLeft as error:
            if (count := next(counts, None)) is None:
                raise InputError(f"{error}\nOnly these first rows of the stream were read.") from None
            if (longer := first_rows(corpus.shards, count)) == corpus.sources:
                raise
            corpus = evolve(corpus, sources=longer)


def resolve(
    source: Any,
    context_length: int | None,
    key: str,
    options: Mapping[str, Any],
    output: Path | None = None,
) -> tuple[DataConfig, list[Input]]:
    """The checked config, with its `max_length` filled in, and the corpora that it names. `output` is never data."""
    rows = None
    if isinstance(source, DataConfig):
        fields = asdict(source)
    elif is_paths(source):
        fields = {"path": source}
    else:
        fields, rows = {"path": _ROWS}, _rows(source, key, bool(options.get("stream")))
    config = _checked({**fields, **options})
    if config.max_length and context_length and config.max_length > context_length:
        raise InputError(
            f"data.max_length is {config.max_length:,}, but the model's context is {context_length:,} tokens. "
            "Lower it, or remove it to use the whole context."
        )
    config = replace(config, max_length=config.max_length or context_length)

    def corpus_of(corpus: Corpus, name: str) -> Input:
        columns = config.columns if corpus.columns is None else corpus.columns
        known = {name for names in COLUMNS.values() for name in names} | set(map(plain, columns.values()))
        reading = reading_of(config, corpus)._replace(known=known)
        if rows is None:
            shards, notes = from_path(corpus, reading, key, config.stream, output)
        else:
            shards, notes = from_rows(rows, "the given"), []
        sources = first_rows(shards, FIRST_ROWS[0]) if config.stream else list(map(whole, shards))
        function = corpus.function or config.function
        return Input(name, sources, columns, function, corpus.weight, notes, shards)

    if rows is None:
        check_paths(config, key)
    else:
        check_columns(config.columns)
        check_used(config, set(), key)
    return config, list(map(corpus_of, corpora(config), _names(corpora(config), key)))


def _rows(source: Any, key: str, streamed: bool) -> Any:
    if isinstance(source, Dataset):
        raise InputError(f"{key}: this Dataset is tokenized already. Give the rows or the paths that it was made from.")
    if is_iterable_set(source) and not streamed:
        raise InputError(f"{key}: an IterableDataset is only for training with data.stream = true. Or pass list(rows).")
    if isinstance(source, Iterator) and streamed:
        raise InputError(
            f"{key}: a stream is read again at its end and on a resume, and a {type(source).__name__} cannot be. "
            "Give its function to datasets.IterableDataset.from_generator, and pass that."
        )
    if isinstance(source, Iterator):
        return list(source)
    if not is_iterable_set(source) and (not hasattr(source, "__len__") or isinstance(source, Mapping)):
        raise InputError(f"{key}: a {type(source).__name__} is not a path or a sequence of rows. Of splits, pick one.")
    return source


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
