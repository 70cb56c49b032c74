"""Rows as Python values, from what Arrow holds: Parquet and Arrow files, and `datasets` sets."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fstep.data.read.json_rows import parse_json
from fstep.data.read.rows import RowError

# A row from Arrow, as it was before Arrow held it.
#
# Arrow gives every object of a column the keys of all the others, as nulls, and keeps a JSON column as text.


_TOOL_FIELDS = {"tools", "functions", "tool_calls", "function_call"}

Restore = Callable[[Any, bool], Any]
"""Takes a value, and whether it lies where a null would be trained."""


def restorer(schema: Any, decoded: bool) -> Callable[[Any], Any]:
    """The function for each row. It may raise RowError.

    Args:
        schema: The rows' Arrow schema, or None where it is not known.
        decoded: Whether JSON columns are values already, as `datasets` gives them.
    """
    if schema is None:
        return lambda row: _untyped(row, False)
    restore = _for_fields(schema, decoded)
    return lambda row: restore(row, False) if isinstance(row, dict) else row


def _is_message(value: dict[str, Any]) -> bool:
    return ("role" in value or "from" in value) and ("content" in value or "value" in value)


def _untyped(value: Any, strip: bool) -> Any:
    if isinstance(value, dict):
        strip = strip or _is_message(value)
        kept = ((key, item) for key, item in value.items() if item is not None or not strip)
        return {key: _untyped(item, strip or key in _TOOL_FIELDS) for key, item in kept}
    if isinstance(value, list) and value and isinstance(value[0], (dict, list)):
        return [_untyped(item, strip) for item in value]
    return value


def _for_fields(fields: Any, decoded: bool, is_row: bool = True) -> Restore:
    inner = {field.name: restore for field in fields if (restore := _for_type(field.type, decoded))}

    def restore_fields(value: Any, strip: bool) -> Any:
        if not isinstance(value, dict):  # a null, or a picture that `datasets` has opened
            return value
        strip = strip or (not is_row and _is_message(value))
        return {
            key: inner[key](item, strip or key in _TOOL_FIELDS) if key in inner and item is not None else item
            for key, item in value.items()
            if item is not None or not strip
        }

    return restore_fields


def _for_type(kind: Any, decoded: bool) -> Restore | None:
    """None where a value needs nothing done. A null inside JSON was meant, and stays."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return None if decoded else lambda text, _: parse_json(text, "a JSON column")
    if types.is_struct(kind):
        return _for_fields(kind, decoded, is_row=False)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    if is_list and (restore := _for_type(kind.value_type, decoded)):
        return lambda items, strip: [item if item is None else restore(item, strip) for item in items]
    return None


BATCH_ROWS = 256
_UNCONVERTIBLE = (OverflowError, LookupError, ValueError)


def parquet_values(stream: Any, skip: int) -> Iterator[Any]:
    """The rows but the first `skip`, whose whole row groups are not read. One that cannot be read is a RowError."""
    from pyarrow import parquet

    file, first = parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False), 0
    while first < file.num_row_groups and skip >= (rows := file.metadata.row_group(first).num_rows):
        first, skip = first + 1, skip - rows
    batches = (b for group in range(first, file.num_row_groups) for b in file.iter_batches(BATCH_ROWS, [group]))
    return _values(batches, skip)


def arrow_values(stream: Any, skip: int) -> Iterator[Any]:
    """The same for Arrow's own two formats: a file, which Feather is too, and a stream, which `datasets` writes."""
    from pyarrow import ipc

    if not stream.peek(6).startswith(b"ARROW1"):
        return _values(ipc.open_stream(stream), skip)
    file = ipc.open_file(stream)
    return _values(map(file.get_batch, range(file.num_record_batches)), skip)


def dataset_values(rows: Any, skip: int) -> Iterator[Any]:
    """The same for a `datasets` set."""
    rest = _with_picture_files(rows.select(range(skip, len(rows))) if skip else rows)
    restore = restorer(rows.features.arrow_schema, decoded=True)
    return _restored(_converted(rest.__iter__, rest.__getitem__, len(rest)), restore)


def iterable_values(rows: Any) -> Iterator[Any]:
    """All those of an `IterableDataset`."""
    restore = restorer(rows.features.arrow_schema if rows.features else None, decoded=True)
    return _restored(rows, restore)


def _with_picture_files(rows: Any) -> Any:
    """A set whose image columns give each file as it is stored. Decoding would raise for a damaged one."""

    def undecoded(feature: Any) -> Any:
        if not isinstance(feature, dict):
            return list(map(undecoded, feature)) if isinstance(feature, list) else feature
        if feature.get("_type") == "Image":
            return feature | {"decode": False}
        return {name: undecoded(inner) for name, inner in feature.items()}

    if (features := undecoded(rows.features.to_dict())) != rows.features.to_dict():
        rows = rows.with_format(None)  # a copy
        rows.info.features = rows.features.from_dict(features)
    return rows


def _values(batches: Iterable[Any], skip: int) -> Iterator[Any]:
    for batch in batches:
        restore = restorer(batch.schema, decoded=False)
        for start in range(skip, len(batch), BATCH_ROWS):
            yield from _restored(_batch_rows(batch.slice(start, BATCH_ROWS)), restore)
        skip = max(skip - len(batch), 0)


def _restored(rows: Iterable[Any], restore: Callable[[Any], Any]) -> Iterator[Any]:
    for row in rows:
        try:
            yield restore(row)
        except RowError as error:
            yield error


def _batch_rows(batch: Any) -> Iterator[Any]:
    return _converted(batch.to_pylist, lambda index: batch.slice(index, 1).to_pylist()[0], len(batch))


def _converted(every: Callable[[], Iterable[Any]], one: Callable[[int], Any], count: int) -> Iterator[Any]:
    """Arrow can hold what Python cannot, such as the year 10000. From such a row on, they are converted one by one."""
    done = 0
    with contextlib.suppress(*_UNCONVERTIBLE):
        for row in every():
            yield row
            done += 1
    for index in range(done, count):
        try:
            yield one(index)
        except _UNCONVERTIBLE as error:
            yield RowError("a field has no value in Python", f"{error!r:.100}; remove or convert its column")
