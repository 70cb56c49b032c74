"""A row from Arrow, as it was before Arrow held it.

Arrow gives every object of a column the keys of all the others, as nulls, and keeps a JSON column as text.
"""

from collections.abc import Callable
from typing import Any

from fstep.data.read.json_rows import parse_json

_TOOL_FIELDS = {"tools", "functions", "tool_calls", "function_call"}

Restore = Callable[[Any, bool], Any]
"""Takes a value, and whether it lies where a null would be trained."""


def restorer(schema: Any, conventions: int, decoded: bool) -> Callable[[Any], Any]:
    """The function for each row. It may raise RowError.

    Args:
        schema: The rows' Arrow schema, or None where it is not known.
        conventions: The run's.
        decoded: Whether JSON columns are values already, as `datasets` gives them.
    """
    if conventions == 1:
        return lambda row: _untyped(row, False, False)
    if schema is None:
        return lambda row: _untyped(row, False, True)
    restore = _for_fields(schema, decoded)
    return lambda row: restore(row, False) if isinstance(row, dict) else row


def _is_message(value: dict[str, Any]) -> bool:
    return ("role" in value or "from" in value) and ("content" in value or "value" in value)


def _untyped(value: Any, strip: bool, in_messages: bool) -> Any:
    if isinstance(value, dict):
        strip = strip or (in_messages and _is_message(value))
        kept = ((key, item) for key, item in value.items() if item is not None or not strip)
        return {key: _untyped(item, strip or key in _TOOL_FIELDS, in_messages) for key, item in kept}
    if isinstance(value, list) and value and isinstance(value[0], (dict, list)):
        return [_untyped(item, strip, in_messages) for item in value]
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
