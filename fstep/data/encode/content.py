"""What a row comes to, whatever its form: strings, a conversation, segments or token ids, and the notes on it.

A conversation's messages are the role and content dicts that chat templates take. A note that is a plain string is
only a remark in the summary. The functions decode values as tables hold them: blanks for nulls, arrays for lists, and
lists and objects as JSON or Python text.
"""

import ast
import re
from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct

from fstep.data.pictures import Picture
from fstep.data.read.json_rows import parse_json
from fstep.data.read.rows import RowError, check_depth, check_text
from fstep.errors import brief

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
PIECES = "fstep.pieces"
"""The reasoning and the text as lists of (text, weight), where they have several weights."""
REASONING = "fstep.reasoning"
"""Marks a `reasoning_content` to be put where the template takes it. True where it came as part of the content."""
RESPONSE = "fstep.response"
"""Marks a tool message that came from `tool_responses`. True where its content was not text."""
INTERNAL_KEYS = (PIECES, REASONING, RESPONSE)
_MOST_ENCODINGS = 4
_TOKEN = re.compile(
    r"""(?P<numpy>array\(|,\s*dtype=[\w'<]+)"""
    r"""|(?P<value>b?'[^'\\]*(?:\\.[^'\\]*)*'|b?"[^"\\]*(?:\\.[^"\\]*)*"|[\w.+-]+|[\]})])"""
    r"""(?P<gap>\s+(?=[^\s,:\]})]))?"""
)


class Strings(Struct):
    prompt: str | None
    """None for plain text."""
    completions: tuple[str, ...]


class Chat(Struct):
    prompt: list[Message]
    """The messages that are never trained, and that a pair shares."""
    completions: tuple[list[Message], ...]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = {}
    first_words: Message | None = None
    """The start of the answer to a prompt, which the model is to continue."""
    pictures: list[Picture] = []
    """By the numbers that mark them in the messages."""


class Segments(Struct):
    """Texts that are joined with nothing added, and the weight of each."""

    texts: list[str]
    weights: list[float]


class Ids(Struct):
    ids: list[int]
    weights: list[float] | None


Content = Strings | Chat | Segments | Ids


class Caution(str):
    """A note that warns: the row probably does not train as its author meant."""


class Unused(str):
    """A note that names something inside a row that nothing reads."""

    key = ""

    @classmethod
    def of(cls, holder: str, key: object) -> Self:
        name = brief(key).strip("'")
        unused = cls(f"{name} in {holder}")
        unused.key = name
        return unused


def is_trained(message: Message) -> bool:
    """Whether any of an assistant message has a weight."""
    return bool(message.get("weight", 1)) or PIECES in message


def structured(value: Any, name: str) -> Any:
    """Parse a value that is JSON text, as tables and some data sets store a list or an object."""
    if isinstance(value, str):
        value = parse_json(value, name) if value.strip() else None
        if isinstance(value, (dict, list)):
            check_depth(value)
    return value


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
