"""Rows as Python values, from what Arrow holds: Parquet files and `datasets` sets."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fstep.data.read.rows import RowError

_TOOL_FIELDS = {"tools", "functions", "tool_calls", "function_call"}
_UNCONVERTIBLE = (OverflowError, LookupError, ValueError)


def batch_rows(batch: Any, conventions: int) -> Iterator[Any]:
    """Those of a pyarrow record batch or table. One that cannot be read is a RowError."""
    rows = _converted(batch.to_pylist, lambda index: batch.slice(index, 1).to_pylist()[0], len(batch))
    return (_unpadded(row, False) for row in rows)


def dataset_rows(rows: Any, conventions: int) -> Iterator[Any]:
    """Those of a `datasets` set."""
    return (_unpadded(row, False) for row in _converted(rows.__iter__, rows.__getitem__, len(rows)))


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


def _unpadded(value: Any, in_tool: bool) -> Any:
    """Arrow gives every tool the keys of all the others, as nulls. They are taken out, or they would be trained."""
    if isinstance(value, dict):
        return {
            key: _unpadded(item, in_tool or key in _TOOL_FIELDS)
            for key, item in value.items()
            if item is not None or not in_tool
        }
    if isinstance(value, list) and value and isinstance(value[0], (dict, list)):
        return [_unpadded(item, in_tool) for item in value]
    return value
