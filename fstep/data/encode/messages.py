"""What a row comes to, whatever its form: strings, a conversation, segments or token ids, and the notes on it.

A conversation's messages are the role and content dicts that chat templates take. A note that is a plain string is
only a remark in the summary.
"""

from typing import Any, Self

from msgspec import Struct

from fstep.data.pictures import Picture
from fstep.data.read.json_rows import parse_json
from fstep.data.read.rows import check_depth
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
