"""A conversation with pictures. Its messages mark where each lies, and its text has the processor's tokens there."""

import re
from collections.abc import Sequence
from typing import Any

from fstep.data.encode.contents import Chat
from fstep.data.encode.messages import Message
from fstep.data.encode.template import Template
from fstep.data.encode.tokenizer import Encoded
from fstep.data.encode.turns import Conversation
from fstep.data.pictures.picture import Picture
from fstep.data.pictures.processor import Processor
from fstep.data.read.rows import RowError

MISCOUNTED = "the counts of markers and pictures differ"
MARK = re.compile("\ufdd0(\\d+)\ufdd1")
"""A picture's number, between two code points that Unicode keeps out of text."""


def mark(number: int) -> str:
    return f"\ufdd0{number}\ufdd1"


class PictureConversation(Conversation):
    def __init__(
        self, template: Template, chat: Chat, tools_as_text: bool, notes: set[str], processor: Processor
    ) -> None:
        super().__init__(template, chat, tools_as_text, notes)
        self._processor = processor

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        text = super().render([message | {"content": _parts(message["content"])} for message in messages], prompt)
        token, shown = self._processor.token, _shown(messages, self.chat.pictures)
        if len(shown) > 1 and len(self._processor.sample.media) == 1:
            why = "its processor treats several in another way than one, and fstep cannot follow it"
            raise RowError("this model takes one picture a row here", why)
        if (count := text.count(token)) != len(shown):
            advice = "take that token out of the row's text" if count > len(shown) else "put them in a user's turn"
            detail = f"the chat template writes {token} {count} time(s) for {len(shown)} picture(s); {advice}"
            raise RowError(MISCOUNTED, detail)
        return self._processor.expanded(text, shown)


def place(chat: Chat, sequences: list[Encoded], processor: Processor) -> None:
    """Give each sequence the pictures that lie in it. Their tokens are never targets."""
    sides = chat.completions if len(chat.completions) > 1 else (chat.completions or ([],)) * len(sequences)
    for sequence, completion in zip(sequences, sides, strict=False):
        sequence.media = processor.locate(sequence.ids, _shown(chat.prompt + completion, chat.pictures))
        trained = sequence.spans
        sequence.spans = trained + [
            (start, end, 0.0) for start, end, _ in sequence.media if any(a < end and start < b for a, b, _ in trained)
        ]


def _shown(messages: list[Message], pictures: Sequence[Picture]) -> list[Picture]:
    return [pictures[int(number)] for message in messages for number in MARK.findall(message["content"])]


def _parts(content: str) -> str | list[dict[str, Any]]:
    if len(pieces := MARK.split(content)) == 1:
        return content
    return [{"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in enumerate(pieces) if text]
