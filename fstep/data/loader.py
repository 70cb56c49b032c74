"""`load`: from a config, paths or rows to a dataset."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec
from attrs import evolve
from msgspec.structs import asdict, replace

from fstep.data.cache import cached, digest_of, pinned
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
    picture_root_of,
    reading_of,
    stored,
)
from fstep.data.dataset import Dataset, StoredCorpus
from fstep.data.encode.template import with_date
from fstep.data.encode.tokenizer import tokenizer_digest
from fstep.data.pictures import PictureRoot
from fstep.data.prepare import NothingLeft, Preparer, prepare, rows_of
from fstep.data.processor import Processor
from fstep.data.read.columns import KINDS, plain
from fstep.data.read.shards import RawCorpus, all_rows, first_rows, from_path, from_rows, is_datasets
from fstep.data.read.stores import local_copy
from fstep.data.records import Store
from fstep.data.row_function import call_on_all
from fstep.errors import InputError, suggest
from fstep.settings import is_url, shown
from fstep.user_code import source_digest

FIRST_ROWS = (1_000, 10_000, 100_000)
"""How many rows of a stream are checked before it trains. They are part of a stored run's fingerprint."""
_ROWS = "rows"
_STREAMED = "a stream: these figures are of its first rows, and the rest are read as training goes"
_PINNED = "these are the rows that data.function returned when the run began; a new run calls it again"


class DataKeywords(TypedDict, total=False):
    columns: dict[str, str]
    function: str | None
    max_rows: int | None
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
    picture_root: str | os.PathLike[str] | None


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
    config, inputs = resolve(source, context_length, key, options)
    return dataset_of(config, inputs, tokenizer, kinds, key)


def resolve(
    source: Any, context_length: int | None, key: str, options: Mapping[str, Any], output: Path | None = None
) -> tuple[DataConfig, list[RawCorpus]]:
    """Check the config, fill in its `max_length`, and open its corpora. The run's folder, `output`, is never data."""
    rows = None
    if isinstance(source, DataConfig):
        fields = asdict(source)
    elif is_paths(source):
        fields = {"path": source}
    else:
        fields = {"path": _ROWS}
        rows = _checked_rows(source, key, streamed=bool(options.get("stream")))
    config = _checked_config({**fields, **options})
    if config.max_length and context_length and config.max_length > context_length:
        raise InputError(
            f"data.max_length is {config.max_length:,}, but the model's context is {context_length:,} tokens. "
            "Lower it, or remove it to use the whole context."
        )
    config = replace(config, max_length=config.max_length or context_length)
    if rows is None:
        config = _downloaded(config)
        check_paths(config, key)
    else:
        check_columns(config.columns)
        check_used(config, set(), key)

    inputs = []
    for corpus, name in zip(corpora(config), _corpus_names(corpora(config), key), strict=True):
        columns = config.columns if corpus.columns is None else corpus.columns
        function = corpus.function or config.function
        if rows is None:
            known = {*itertools.chain(*COLUMNS.values()), *map(plain, columns.values())}
            reading = reading_of(config, corpus)._replace(known=known, is_mapped=bool(columns or function))
            shards, notes = from_path(corpus, reading, key, config.stream, output)
        else:
            shards = from_rows(rows, "the given")
            notes = []
        if most := corpus.max_rows or config.max_rows:
            sources = first_rows(shards, most, of_stream=False)
            notes = [*notes, f"no more than its first {most:,} rows are read, as max_rows says"]
        else:
            sources = first_rows(shards, FIRST_ROWS[0]) if config.stream else list(map(all_rows, shards))
        picture_root = PictureRoot(picture_root_of(config, corpus, key), Path.cwd())
        inputs.append(RawCorpus(name, shards, sources, columns, function, corpus.weight, notes, picture_root))
    return config, inputs


def _downloaded(config: DataConfig) -> DataConfig:
    """The config with a local copy in place of each URL."""
    if not any(is_url(corpus.path) for corpus in corpora(config)):
        return config
    tables = (replace(each, path=local_copy(each.path)) if is_url(each.path) else each for each in corpora(config))
    return replace(config, path=list(tables))


def dataset_of(
    config: DataConfig,
    inputs: list[RawCorpus],
    tokenizer: Any,
    kinds: Sequence[Kind],
    key: str,
    run_id: str | None = None,
) -> Dataset:
    """Tokenize the corpora that `resolve` opened, or find them in the cache. The first one settles the kind.

    A row function may read anything, so it is called each time, and the cache is keyed by what it returns. Only calls
    with one `run_id` share its answers: a run's ranks and resumes need the same rows, even from a service.
    """
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"kinds: {kind!r} is not a kind of example. {suggest(kind, KINDS)}")
    config = with_date(config, tokenizer)
    tokenizer_hash = tokenizer_digest(tokenizer)
    settings = tokenizer_hash, replace(stored(config), path=_ROWS, columns={}, function=None, shuffle=True)
    processor = Processor.of(tokenizer)
    processor_hash = processor.identity if processor else None
    parts: list[StoredCorpus] = []

    def store(corpus: RawCorpus) -> StoredCorpus:
        names = [source.name for source in corpus.sources]
        open_entry = partial(Store.open, sources=names, picture_root=corpus.picture_root)
        reading = corpus.columns, settings, processor_hash, sorted(kinds), str(corpus.picture_root.given)
        digests = [source.digest for source in corpus.sources]
        new_preparer = partial(Preparer, corpus, tokenizer, config, kinds)
        build = partial(prepare, corpus, config, key)

        def of_rows(folder: Path) -> None:
            preparer = new_preparer()
            with corpus.unchanged():
                build(preparer, lambda progress: preparer.rewritten(rows_of(corpus, progress)), folder)

        def of_function() -> Store:
            with call_on_all(corpus, new_preparer, stop_at_error=config.bad_rows == "error") as returned:
                return cached((returned.digest, reading), partial(build, returned.preparer, returned.read), open_entry)

        is_pinned = False
        if not corpus.function:
            entry = cached((digests, reading), of_rows, open_entry)
        elif run_id and not config.stream:  # a stream calls the function as it now is
            code = corpus.function.rpartition(":")[2], source_digest(corpus.function, "data.function")
            entry, is_pinned = pinned((run_id, digests, code, reading), of_function, open_entry)
        else:
            entry = of_function()
        notes = [*corpus.notes, _PINNED] if is_pinned else corpus.notes
        return StoredCorpus(
            corpus.name, names, entry, first_id=sum(map(len, parts)), notes=notes, picture_root=corpus.picture_root
        )

    for corpus in inputs:
        parts.append(_store_first_rows(corpus, store) if config.stream else store(corpus))
        kinds = (parts[-1].store.manifest.kind,)
    weights = [corpus.weight or 1.0 for corpus in inputs] if any(corpus.weight for corpus in inputs) else ()
    # A stream's rows are left out of its origin, since its position checks those that it has read.
    origins = [corpus.identity()[1:] if config.stream else corpus.identity() for corpus in inputs]
    return Dataset(parts, weights, config.max_length, digest_of((origins, tokenizer_hash)))


def _store_first_rows(corpus: RawCorpus, store: Callable[[RawCorpus], StoredCorpus]) -> StoredCorpus:
    """Store a stream's first rows. A filter may keep none of them, so more are tried before the stream is given up."""
    counts = list(FIRST_ROWS[1:])
    while True:
        try:
            return store(evolve(corpus, notes=[*corpus.notes, _STREAMED]))
        except NothingLeft as error:
            if not counts:
                raise InputError(f"{error}\nOnly these first rows of the stream were read.") from None
            longer = first_rows(corpus.shards, counts.pop(0))
            if longer == corpus.sources:
                raise
            corpus = evolve(corpus, sources=longer)


def _checked_rows(source: Any, key: str, streamed: bool) -> Any:
    if isinstance(source, Dataset):
        raise InputError(f"{key}: this Dataset is tokenized already. Give the rows or the paths that it was made from.")
    is_iterable_set = is_datasets(source, "IterableDataset")
    if is_iterable_set and not streamed:
        raise InputError(f"{key}: an IterableDataset is only for training with data.stream = true. Or pass list(rows).")
    if isinstance(source, Iterator) and streamed:
        raise InputError(
            f"{key}: a stream is read again at its end and on a resume, and a {type(source).__name__} cannot be. "
            "Give its function to datasets.IterableDataset.from_generator, and pass that."
        )
    if hasattr(source, "iloc"):
        raise InputError(f'{key}: a DataFrame is no sequence of rows. Pass df.to_dict("records").')
    if isinstance(source, Iterator):
        return list(source)
    if not is_iterable_set and (not hasattr(source, "__len__") or isinstance(source, Mapping)):
        raise InputError(f"{key}: a {type(source).__name__} is not a path or a sequence of rows. Of splits, pick one.")
    return source


def _checked_config(fields: dict[str, Any]) -> DataConfig:
    for name in fields:
        if name not in DataConfig.__struct_fields__:
            raise InputError(f"data.{name} is not a key. {suggest(name, DataConfig.__struct_fields__)}")
    try:
        # Through plain values, since building a Struct checks nothing.
        return msgspec.convert(msgspec.to_builtins(fields, enc_hook=os.fspath), DataConfig)
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(str(error).replace("$", "data")) from None


def _corpus_names(tables: list[Corpus], key: str) -> list[str]:
    """Each corpus's given name, or else the stem of its path, with a number if that is taken."""
    given = [corpus.name for corpus in tables if corpus.name]
    if len(set(given)) < len(given):
        raise InputError(f"{key}: two corpora are named {max(given, key=given.count)}. Give each its own name.")
    names: list[str] = []
    for corpus in tables:
        parts = Path(shown(corpus.path)).parts
        stems = (re.split(r"[*?\[]|\.(?=\D)", part)[0].rstrip("-_") for part in reversed(parts))
        name = stem = corpus.name or next(filter(None, stems), "data")
        number = 1
        while not corpus.name and name in (*given, *names):
            number += 1
            name = f"{stem}-{number}"
        names.append(name)
    return names
