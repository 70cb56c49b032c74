"""Values as tables hold them: blanks for nulls, arrays for lists, and lists and objects as JSON or Python text."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from fstep.data.encode.messages import structured
from fstep.data.read.rows import RowError, check_text

_MOST_ENCODINGS = 4
_TOKEN = re.compile(
    r"""(?P<numpy>array\(|,\s*dtype=[\w'<]+)"""
    r"""|(?P<value>b?'[^'\\]*(?:\\.[^'\\]*)*'|b?"[^"\\]*(?:\\.[^"\\]*)*"|[\w.+-]+|[\]})])"""
    r"""(?P<gap>\s+(?=[^\s,:\]})]))?"""
)


def decoded(value: Any, name: str) -> Any:
    """The list or the object that a cell holds, even if it was encoded as text several times. None for a blank."""
    for _ in range(_MOST_ENCODINGS):
        if not isinstance(value, str):
            break
        try:
            value = structured(value, name)
        except RowError:
            if (value := _python_literal(value)) is None:
                raise
    return None if is_blank(value) else from_array(value)


def decoded_if_possible(value: Any) -> Any:
    """`decoded`, for a cell that may be mere text."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return decoded(value, "a field")
    except RowError:
        return value


def is_blank(value: Any) -> bool:
    """Whether it is what a CSV file or pandas has in place of a null."""
    return value == "" if isinstance(value, str) else isinstance(value, float) and value != value


def from_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def without_nulls(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def is_unfinished(text: str) -> bool:
    """Whether the first bracket stays open to the end, or to the last character."""
    depth = 0
    for token in re.finditer(rf"{_TOKEN.pattern}|[\[{{]", text):
        depth += (token[0] in "[{") - (token["value"] in ("]", "}"))
        if not depth:
            return not text[token.end() :].strip()
    return True


def _python_literal(text: str) -> Any:
    """A list or a dict from its Python text, or None. numpy prints no commas, and inner lists as `array()`."""

    def mended(token: re.Match[str]) -> str:
        if token["numpy"]:
            return "(" if token["numpy"] == "array(" else ""
        return token["value"] + ("," if token["gap"] else "")

    try:
        value = ast.literal_eval(_TOKEN.sub(mended, check_text(text).strip()))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, (list, dict)) else None
