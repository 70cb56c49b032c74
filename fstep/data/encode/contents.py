"""What a row comes to, whatever its form: strings, a conversation, segments or token ids."""

from typing import Any

from msgspec import Struct

from fstep.data.encode.messages import Message
from fstep.data.pictures.picture import Picture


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
