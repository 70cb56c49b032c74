"""A chat template as a conversation that goes on needs it: its calls, the ends of its turns, and what a turn adds."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from fstep.chat import call_formats
from fstep.chat.answers import Answers
from fstep.chat.call_formats import Call, Definitions
from fstep.data.config import DataConfig
from fstep.data.encode.content import REASONING, Chat, Message, structured
from fstep.data.encode.template import GIVE_ONE, Template
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import Conversation
from fstep.data.example import Example
from fstep.data.read.rows import RowError
from fstep.errors import InputError
from fstep.models.sampler import Reply

LONGEST_TOKEN = 64
"""The most characters that a token is taken to have, where a text is too long to be tokenized whole."""
# Strings that no text has.
_BREAK = "Zq7Break"
_RESULT = "Zq7Result"
# A question, a tool and a call of it, which show how a template writes calls.
_ASK: Message = {"role": "user", "content": "Zq7Ask"}
_ANSWER: Message = {"role": "assistant", "content": "Zq7Answer"}
_TYPES = {"city": {"type": "string", "description": "A city."}, "days": {"type": "integer", "description": "Days."}}
_TOOL = {"name": "forecast", "description": "A forecast.", "parameters": {"type": "object", "properties": _TYPES}}
_CALL = Call("forecast", {"city": "Oslo", "days": 3})


class Addition(NamedTuple):
    """What a turn and its results add to the template's text."""

    text: str
    after_reply: str
    """Its part after the model's tokens."""


class ToolTemplate:
    """A chat template, with the format of its calls. That is found by having it write one, and reading it back."""

    def __init__(self, tokenizer: Any, tools: Definitions, data: DataConfig, has_replies: bool = False) -> None:
        """Refuse a template that cannot write `tools` or, with `has_replies`, a user's reply to the model."""
        self.tokenizer = Tokenizer(tokenizer)
        self.answers = Answers(tokenizer)
        self.tools = tools
        self._data = data
        if not tokenizer.chat_template:
            raise InputError(f"Tools and environments need a chat template, and the model has none: {GIVE_ONE}.")
        self.template = Template(self.tokenizer, data.template_options)
        try:
            self.stops = (self.closing,) if tools else ()
            if has_replies:
                self.ending  # noqa: B018 - it refuses a template that cannot write a reply
            self.shortest_prompt = len(self.encode(self.written([_ASK], tools, {}).prompt().text))
        except RowError as error:
            key = "tools" if tools else "environment"
            raise InputError(f"objective.{key} cannot be used with this model: {error}.") from None
        specials = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        markers = {token for token in self.tokenizer.added if token in self.template.for_tools.text}
        self._special = _starts_of(specials)
        self._marker = _starts_of(specials | markers)

    @cached_property
    def ending(self) -> str:
        """The token that ends a turn without calls."""
        text, start, end = self.written([_ASK], self.tools, {}).turn([_ASK, _ANSWER], 1)
        return self._last_token(text[start:end])

    @property
    def closing(self) -> str:
        """The token that ends a turn with calls."""
        return self._format[0]

    @property
    def parse(self) -> call_formats.Parse:
        return self._format[1]

    @cached_property
    def _format(self) -> tuple[str, call_formats.Parse]:
        probe = [{"type": "function", "function": _TOOL}]
        calling = {"role": "assistant", "content": "", "tool_calls": [tool_call(_CALL, 0)]}
        text, start, end = self.written([_ASK], probe, {}).turn([_ASK, calling], 1)
        written = text[start:end]
        closing = self._last_token(written)
        context = self.tokenizer.ids([text[:start]])[0]
        reply = Reply(self.tokenizer.ids([written], continuing=True)[0], finished=True)
        body = self.answers.parts([_ASK], context, reply)[1] + closing
        parsers = call_formats.parsers(self.tokenizer.source)
        parse = next((parse for parse in parsers if parse(body, probe)[1] == [_CALL]), None)
        if not (parse and closing):
            remedy = "give the tokenizer a response_template" if closing else "make its end a special token"
            raise RowError(
                f"fstep cannot read a call as its chat template writes it, {written!r:.200}. "
                f"Either {remedy}, or {GIVE_ONE}"
            )
        return closing, parse

    def keep_for_export(self) -> None:
        """Give the tokenizer the template that writes tools as text, if this one needs it, as its export will."""
        if (dialect := self.template.for_tools).as_text:
            self.tokenizer.source.chat_template = dialect.text

    def _last_token(self, text: str) -> str:
        return max((token for token in self.tokenizer.added if text.endswith(token)), key=len, default="")

    def conversation(self, example: Example, prompt: list[Message]) -> Conversation:
        column = self._data.columns.get("chat_template_kwargs", "chat_template_kwargs")
        options = structured(example.fields.get(column), column) or {}
        return self.written(prompt, self.tools, options, continues=prompt[-1]["role"] == "assistant")

    def written(
        self, messages: list[Message], tools: Definitions, options: dict[str, Any], continues: bool = False
    ) -> Conversation:
        """The messages under this template. If the model `continues` the last one, that holds its first words."""
        marked = [message | {REASONING: False} if "reasoning_content" in message else message for message in messages]
        chat = Chat(marked[:-1], (), tools, options, marked[-1]) if continues else Chat(marked, (), tools, options)
        return Conversation(self.template, chat, self._data.tool_format == "auto", set())

    def addition(
        self, render: Callable[[list[Message]], str], before: str, turn: Message, reply: Reply, results: list[Message]
    ) -> tuple[str, Addition | None]:
        """The text after a turn and its results, and what it adds to `before`, unless it rewrites that or the reply.

        `render` writes the conversation through that turn, and then the messages that it is given.
        """
        closing = self.closing if "tool_calls" in turn else self.ending
        text = render(results)
        marked = render([message | {"content": _RESULT} for message in results])
        end = marked.rfind(closing, len(before), marked.find(_RESULT, len(before)))
        kept = self.answers.keeps_reasoning(text[len(before) : end], turn, reply)
        if closing and end >= 0 and text.startswith(before) and kept:
            return text, Addition(text[len(before) :], text[end + len(closing) if reply.finished else end :])
        return text, None

    def shielded(self, value: Any, only_specials: bool = False) -> Any:
        """Put a break inside whatever spells a special token or a template's tag, so that `encode` leaves it text."""
        if isinstance(value, str):
            return (self._special if only_specials else self._marker).sub(rf"\1{_BREAK}", value)
        if isinstance(value, dict):
            return {
                self.shielded(key, only_specials): self.shielded(item, only_specials) for key, item in value.items()
            }
        return [self.shielded(item, only_specials) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, continuing: bool = False) -> list[int]:
        first, *rest = text.split(_BREAK)
        pieces = self.tokenizer.ids([first], continuing) + self.tokenizer.ids(rest, continuing=True)
        return [token for piece in pieces for token in piece]

    def cut(self, result: str, limit: int) -> str:
        """A tool's result or a reply, as at most `limit` tokens and a line that says so."""
        head = result[: LONGEST_TOKEN * limit].encode(errors="replace").decode()  # a lone surrogate is no text
        ids = self.encode(self.shielded(head), continuing=True)
        if len(ids) <= limit and len(head) == len(result):
            return head
        return f"{self.answers.decode(ids[:limit])}\n[cut after {limit} tokens]"


def _starts_of(markers: set[str]) -> re.Pattern[str]:
    any_marker = "|".join(re.escape(marker) for marker in (_BREAK, *markers) if len(marker) > 1)
    return re.compile(f"(?=(?:{any_marker}))(.)", re.DOTALL)


def tool_call(call: Call, number: int) -> dict[str, Any]:
    """A call as a message holds it. Mistral's templates want an id of nine characters."""
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
