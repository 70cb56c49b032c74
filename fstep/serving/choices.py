"""One answer to a prompt, as its tokens come: where it ends, and what of it can be sent so far."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from fstep.chat.answers import TAIL
from fstep.chat.template import tool_call
from fstep.core.rng import Key
from fstep.data.encode.content import Message
from fstep.data.encode.tokenizer import shared_length
from fstep.serving.prompts import Prompt, Prompter
from fstep.serving.protocol import ApiError, Request

_LONGEST_OPENING = 48  # characters, of a call or a header. A stream holds back so many where one may come.


class Draw(NamedTuple):
    token: int
    logprob: float
    alternatives: Sequence[tuple[int, float]] = ()
    """The likeliest tokens, with their log-probabilities."""


class Delta(NamedTuple):
    """What a choice has gained. Outside a stream there is one, which has all of it."""

    choice: int
    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    draws: list[Draw]
    finish_reason: str | None


@attrs.define(eq=False)
class Call:
    """A request under way. Any thread may `send` its client a delta or an error."""

    request: Request
    send: Callable[[Delta | ApiError], None]
    prompts: Sequence[Prompt] = ()
    cached_tokens: int = 0
    is_abandoned: bool = False
    """Whether the client has hung up."""


class Choice:
    """Answer number `index` of a request, of up to `limit` tokens. `key` names its tool calls."""

    def __init__(self, prompter: Prompter, request: Request, prompt: Prompt, index: int, limit: int, key: Key) -> None:
        self.prompt = prompt
        self.limit = limit
        self.key = key
        self.draws: list[Draw] = []
        self.finish_reason: str | None = None
        self.is_cut = False
        """Whether its message lacks some of what its tokens say."""
        self._prompter = prompter
        self._request = request
        self._index = index
        # Alone, the continuation of a text would lose its first space to SentencePiece.
        self._ids = prompt.ids[-TAIL:] if prompt.messages is None else []
        self._decoded = 0, len(self._ids)
        """The start and the end of the last stretch of `_ids` that was decoded."""
        self._text = ""
        self._content_sent = ""
        self._reasoning_sent = ""
        self._draws_sent = 0

    @property
    def has_stop_token(self) -> bool:
        return bool(self.draws) and self.draws[-1].token in self.prompt.stop

    @property
    def written(self) -> str:
        """Its text with the reasoning and its tags."""
        if self.prompt.messages is None:
            return self._text
        return self._prompter.answers.reopened(self.prompt.ids, self._text, self.has_stop_token)

    def add(self, draw: Draw) -> None:
        """Take the next token, and end the answer if it is the last."""
        self.draws.append(draw)
        if not self.has_stop_token:
            self._ids.append(draw.token)
        is_last = self.has_stop_token or len(self.draws) == self.limit
        if is_last or self._request.stream or self._request.stops:
            self._read(is_last)
        if is_last and not self.finish_reason:
            self.finish_reason = "stop" if self.has_stop_token else "length"

    def add_all(self, draws: Sequence[Draw]) -> None:
        """Take all of its draws at once. Those after a stop string are dropped."""
        self.limit = len(draws)
        self.finish_reason = None if draws else "length"
        for draw in draws:
            if not self.finish_reason:
                self.add(draw)

    def message(self) -> Message:
        """The finished answer. A call that cannot be read stays in its text."""
        answers = self._prompter.answers
        if self.prompt.messages is None:
            return {"role": "assistant", "content": answers.plain(self._text)}
        reasoning, text = answers.split(self.written)
        if not (self.prompt.tools and self.finish_reason == "stop"):
            return answers.message(reasoning, text)
        template = self._prompter.template
        before, calls = template.parse(text + template.closing, self.prompt.tools)
        if not calls or any(call.problem for call in calls):
            return answers.message(reasoning, text)
        if len(calls) > 1 and not getattr(self._request, "parallel_tool_calls", True):
            calls = calls[:1]
            self.is_cut = True
        ids = [f"{self.key.fold('call', number).seed % 16**9:09x}" for number in range(len(calls))]
        tool_calls = [tool_call(call, 0) | {"id": id} for call, id in zip(calls, ids, strict=True)]
        return answers.message(reasoning, before.rstrip()) | {"tool_calls": tool_calls}

    def delta(self) -> Delta | None:
        """What has not been sent yet, if it is time to send it."""
        if not (self.finish_reason or self._request.stream):
            return None
        message = self.message() if self.finish_reason else self._settled()
        content = _beyond(self._content_sent, message["content"])
        reasoning = _beyond(self._reasoning_sent, message.get("reasoning_content", ""))
        calls = message.get("tool_calls", [])
        if not (content or reasoning or self.finish_reason):
            return None
        draws = self.draws[self._draws_sent :]
        self._draws_sent = len(self.draws)
        self._content_sent += content
        self._reasoning_sent += reasoning
        return Delta(self._index, content, reasoning, calls, draws, "tool_calls" if calls else self.finish_reason)

    def _read(self, is_last: bool) -> None:
        """Decode the new tokens, unless they end within a character, and look for a stop string."""
        start, end = self._decoded
        decode = self._prompter.answers.decode
        known, whole = decode(self._ids[start:end]), decode(self._ids[start:])
        if not is_last and (len(whole) <= len(known) or whole.endswith("\ufffd")):
            return
        self._decoded = end, len(self._ids)
        searched = len(self._text)
        self._text += whole[len(known) :]
        starts = {self._text.find(stop, max(0, searched - len(stop))) for stop in self._request.stops} - {-1}
        if starts:
            self._text = self._text[: min(starts)]
            self.finish_reason = "stop"
            self.is_cut = True

    def _settled(self) -> Message:
        """As much of the message as no later token can change."""
        answers = self._prompter.answers
        text = _before_any_start(self.written, self._request.stops)
        if self.prompt.messages is None:
            return {"content": answers.plain(text)}
        if answers.marks:
            text = _before_any_start(text, answers.marks).rstrip()
        reasoning, text = answers.split(text)
        if self.prompt.tools or answers.has_headers:
            before = self._prompter.template.parse(text, self.prompt.tools)[0] if self.prompt.tools else text
            sure = answers.message("", before)["content"][:-_LONGEST_OPENING].rstrip()
            return {"content": sure, "reasoning_content": reasoning}
        return answers.message(reasoning, text)


def _before_any_start(text: str, strings: Sequence[str]) -> str:
    """`text` without an end that may be the start of one of `strings`."""
    lengths = (n for string in strings for n in range(1, len(string)) if text.endswith(string[:n]))
    return text[: len(text) - max(lengths, default=0)]


def _beyond(sent: str, text: str) -> str:
    """The rest of `text`. It may since have lost the white space that was sent first."""
    return text[len(sent) :] if text.startswith(sent) else text[shared_length(sent.lstrip(), text) :]
