"""Lists and objects that a table holds as text: JSON, or what pandas writes for a list or an array."""

import ast
import re
from typing import Any

from fstep.data.encode.messages import ROLES, structured
from fstep.data.read.rows import RowError, check_text

_MOST_ENCODINGS = 3
_TOKEN = re.compile(
    r"""(?P<numpy>array\(|,\s*dtype=[\w'<]+)"""
    r"""|(?P<value>b?'[^'\\]*(?:\\.[^'\\]*)*'|b?"[^"\\]*(?:\\.[^"\\]*)*"|[\w.+-]+|[\]})])"""
    r"""(?P<gap>\s+(?=[^\s,:\]})]))?"""
)
_ROLE = re.compile(rf"""["'](?:role|from)\\*["']\s*:\s*\\*["'](?:{"|".join(ROLES)})\\*["']""", re.IGNORECASE)
_BODY = re.compile(r"""["'](?:content|value|tool_calls)\\*["']\s*:""")
_OPENING = re.compile(r"""\s*(?:\[\s*["']?)?\{\s*\\*["'](?:role|from|content|value|messages|tool_calls)\\*["']\s*:""")


def is_blank(value: Any) -> bool:
    """Whether it is what a CSV file or pandas has in place of a null."""
    return value == "" if isinstance(value, str) else isinstance(value, float) and value != value


def decoded(value: Any, name: str) -> Any:
    """A list or an object, however often it was encoded as text."""
    for _ in range(_MOST_ENCODINGS):
        if not isinstance(value, str):
            break
        try:
            value = structured(value, name)
        except RowError:
            if (value := _literal(value)) is None:
                raise
    return None if is_blank(value) else value.tolist() if hasattr(value, "tolist") else value


def decoded_if_possible(value: Any) -> Any:
    """The same, for a field that may be mere text."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return decoded(value, "a field")
    except RowError:
        return value


def text_or_messages(value: Any, name: str) -> Any:
    """Text stays text, JSON too, unless it holds messages."""
    if not isinstance(value, str):
        return decoded(value, name)
    if not (value.lstrip().startswith(("[", "{")) and _ROLE.search(value) and _BODY.search(value)):
        return value
    found = decoded_if_possible(value)
    if found is value:  # a cell that was cut short is an error, and text that goes on after the messages is text
        return decoded(value, name) if _OPENING.match(value) and _is_unfinished(value) else value
    items = found.get("messages", [found]) if isinstance(found, dict) else found
    return found if isinstance(items, list) and items and all(map(_is_message, items)) else value


def _is_message(item: Any) -> bool:
    item = decoded_if_possible(item)
    return isinstance(item, dict) and ("role" in item or "from" in item)


def _is_unfinished(text: str) -> bool:
    """Whether the first bracket stays open to the end, or to the last character."""
    depth = 0
    for found in re.finditer(rf"{_TOKEN.pattern}|[\[{{]", text):
        depth += (found[0] in "[{") - (found["value"] in ("]", "}"))
        if not depth:
            return not text[found.end() :].strip()
    return True


def _literal(text: str) -> Any:
    """Python's spelling of a list or a dict, or None. numpy's has no commas, and wraps inner lists in `array()`."""

    def mended(found: re.Match[str]) -> str:
        if found["numpy"]:
            return "(" * (found["numpy"] == "array(")
        return found["value"] + "," * bool(found["gap"])

    try:
        value = ast.literal_eval(_TOKEN.sub(mended, check_text(text).strip()))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, (list, dict)) else None
