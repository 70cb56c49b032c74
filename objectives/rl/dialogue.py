"""Episodes of several turns: the model's, and the results or the replies between them, in the model's chat template.

Where the template only adds to its text, the next context is the last one, the sampled tokens as they are, and the
tokens of what it adds. Where it rewrites an earlier turn, the context is the new text, as it would be at inference.

Writing all messages for every turn would cost the square of an episode's length. So a long episode writes only its
prompt and its last turns, and compares that with the whole text each time that its length has doubled.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fstep.data.config import DataConfig
from fstep.data.encode.content import REASONING, Chat, Message, structured
from fstep.data.encode.template import GIVE_ONE, Template
from fstep.data.encode.tokenizer import Tokenizer
from fstep.data.encode.turns import Conversation
from fstep.data.example import Example
from fstep.data.read.rows import RowError
from fstep.errors import InputError
from fstep.models.sampler import Reply
from fstep.objectives.rl import call_formats
from fstep.objectives.rl.answers import Answers, joined
from fstep.objectives.rl.call_formats import Call, Definitions
from fstep.objectives.rl.episode import Turn

# Strings that no text has.
_BREAK = "Zq7Break"
_RESULT = "Zq7Result"
# A question, a tool and a call of it, which show how a template writes calls.
_ASK: Message = {"role": "user", "content": "Zq7Ask"}
_ANSWER: Message = {"role": "assistant", "content": "Zq7Answer"}
_TYPES = {"city": {"type": "string", "description": "A city."}, "days": {"type": "integer", "description": "Days."}}
_TOOL = {"name": "forecast", "description": "A forecast.", "parameters": {"type": "object", "properties": _TYPES}}
_CALL = Call("forecast", {"city": "Oslo", "days": 3})
_LONG_EPISODE = 8  # turns


class Gain(NamedTuple):
    """The context of an episode's next turn, as a `Turn` has it."""

    tokens: list[int]
    continues: bool


class _Addition(NamedTuple):
    """What a turn and its results add to the template's text."""

    text: str
    after_reply: str
    """Its part after the token that ends the model's turn."""


class Dialogue:
    """An episode under way. `context` is what its next turn is sampled from, and `messages` is what rewards read."""

    def __init__(self, template: "ToolTemplate", example: Example, observation: str | None, limit: float) -> None:
        """A prompt that is longer than `limit` tokens loses its oldest exchanges, as the rows do."""
        self.prompt: list[Message] = list(example.fields["prompt"])
        self.messages: list[Message] = []
        self._failures: list[bool] = []
        """For each call that has run, whether it failed."""
        self._template = template
        self._example = example
        self._turns: list[Turn] = []
        self._calls = 0
        self._finished = False
        self._written = ""
        self._added: list[int] | None = None
        """The context's tokens after the last reply, if all before them are the last context and that reply."""
        self._starts: list[int] = []
        """Where each turn's message is in the history."""
        self._last_turns_suffice = False
        self._history = list(self.prompt)
        """The prompt and the messages as the template is given them."""
        if observation:
            last = max((i for i, message in enumerate(self.prompt) if message["role"] != "assistant"), default=0)
            for messages, text in (self.prompt, observation), (self._history, template.shielded(observation)):
                messages[last] = {**messages[last], "content": messages[last]["content"] + text}
        while True:
            try:
                self._text = template.conversation(example, self._history).prompt().text
            except RowError as error:
                raise InputError(f"{example.origin} cannot be used with tools: {error}.") from None
            self.context = template.encode(self._text)
            questions = [i for i, message in enumerate(self._history) if message["role"] == "user"]
            if len(self.context) <= limit or len(questions) < 2:
                break
            del self._history[questions[0] : questions[1]]

    @property
    def gain(self) -> Gain:
        return Gain(self.context, False) if self._added is None else Gain(self._added, True)

    @property
    def conversation(self) -> list[Message]:
        return joined(self.prompt, self.messages)

    def hear(self, reply: Reply) -> list[Call]:
        """Add the model's turn, and give its calls. A turn that was cut off makes none."""
        template = self._template
        reasoning, text = template.answers.parts(self._history, self.context, reply)
        may_call = reply.finished and template.tools
        before, calls = template.parse(text + template.closing, template.tools) if may_call else (text, [])
        message = template.answers.message(reasoning, before if calls else text)
        if calls:
            message["content"] = message["content"].rstrip()
            message["tool_calls"] = [tool_call(call, number) for number, call in enumerate(calls, self._calls)]
            self._calls += len(calls)
        self._written = template.answers.written(self._history, self.context, reply)
        if self._history[-1]["role"] == "assistant":  # the words that it was given are now part of its message
            self._history.pop()
        self.messages.append(message)
        self._starts.append(len(self._history))
        self._history.append(template.shielded(message))
        self._turns.append(Turn(self.gain.tokens, reply.ids, reply.logprobs, self.gain.continues))
        self._finished = reply.finished and not calls
        return calls

    def judge(self, reward: float | None, done: bool, failures: Sequence[bool]) -> None:
        """Note what came of the last turn: its reward, whether it ended the episode, and which of its calls failed."""
        self._turns[-1] = self._turns[-1]._replace(reward=reward)
        self._finished = done
        self._failures += failures

    def tell(self, reply: Reply, words: Sequence[str]) -> bool:
        """Add the user's messages that follow a turn with no call. Returns False if the template cannot write it."""
        messages = [{"role": "user", "content": text} for text in words]
        self.messages += messages
        shielded = self._template.shielded(messages)
        try:
            self._write(self._history[-1], reply, shielded)
        except RowError:
            return False
        self._history += shielded
        return True

    def answer(self, reply: Reply, results: Sequence[str]) -> bool:
        """Add the results of the last turn's calls. Returns False if the template cannot write that turn."""
        template = self._template
        turn = self._history[-1]
        messages = [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
            for call, result in zip(self.messages[-1]["tool_calls"], results, strict=True)
        ]
        self.messages += messages
        shielded = template.shielded(messages)
        bare = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
        for written in turn, bare:  # some templates take no text beside a call
            self._history[-1] = written
            try:
                self._write(turn, reply, shielded)
            except RowError:
                continue
            self._history += shielded
            return True
        return False

    def fields(self) -> dict[str, Any]:
        """Those of its `Episode` that do not follow from the window."""
        return {
            "prompt": self.prompt,
            "completion": self.messages or [{"role": "assistant", "content": ""}],
            "turns": self._turns,
            "finished": self._finished,
            "written": self._written,
            "calls": len(self._failures),
            "failed_calls": sum(self._failures),
        }

    def _write(self, turn: Message, reply: Reply, results: list[Message]) -> None:
        """Have the template write the last turn and its results, and make the next context of that."""
        count = len(self._turns)
        is_check = count >= _LONG_EPISODE and count.bit_count() == 1
        may_shorten = self._last_turns_suffice or count == _LONG_EPISODE
        addition = self._addition_to_last_turns(turn, reply, results) if may_shorten else None
        if addition and not is_check:
            self._text += addition.text
        else:
            text, of_whole = self._addition(self._history, self._text, turn, reply, results)
            self._last_turns_suffice = addition is not None and addition == of_whole
            self._text = text
            addition = of_whole
        if addition:
            self._added = self._template.encode(addition.after_reply, continuing=True)
            self.context = [*self.context, *reply.ids, *self._added]
        else:
            self._added = None
            self.context = self._template.encode(self._text)

    def _addition_to_last_turns(self, turn: Message, reply: Reply, results: list[Message]) -> _Addition | None:
        """What the template adds where it is given only the prompt and the last two turns."""
        history = self._history[: self._starts[0]] + self._history[self._starts[-2] :]
        return self._addition(history, self._render(history[:-1]), turn, reply, results)[1]

    def _addition(
        self, history: list[Message], before: str, turn: Message, reply: Reply, results: list[Message]
    ) -> tuple[str, _Addition | None]:
        """The text of `history` and the results, and what it adds to `before`, unless it rewrites that or the reply."""
        closing = self._template.closing if "tool_calls" in turn else self._template.ending
        text = self._render(history + results)
        marked = self._render(history + [message | {"content": _RESULT} for message in results])
        end = marked.rfind(closing, len(before), marked.find(_RESULT, len(before)))
        kept = self._template.answers.keeps_reasoning(text[len(before) : end], turn, reply)
        if closing and end >= 0 and text.startswith(before) and kept:
            return text, _Addition(text[len(before) :], text[end + len(closing) :])
        return text, None

    def _render(self, messages: list[Message]) -> str:
        conversation = self._template.conversation(self._example, messages)
        return conversation.render(conversation.chat.prompt, prompt=True)


class ToolTemplate:
    """A chat template, with the format of its calls. That is found by having it write one, and reading it back."""

    def __init__(self, tokenizer: Any, tools: Definitions, data: DataConfig, has_replies: bool = False) -> None:
        """With `has_replies`, a user's message may follow a turn of the model."""
        self.tokenizer = Tokenizer(tokenizer)
        self.answers = Answers(tokenizer)
        self.tools = tools
        self._data = data
        if not tokenizer.chat_template:
            raise InputError(f"Tools and environments need a chat template, and the model has none: {GIVE_ONE}.")
        self.template = Template(self.tokenizer, data.template_options)
        self.closing = ""
        """The token that ends a turn with calls."""
        self.ending = ""
        """The token that ends one without."""
        try:
            if tools:
                self.closing, self.parse = self._find_format(tokenizer)
            if has_replies:
                text, start, end = self._conversation([_ASK], tools, {}).turn([_ASK, _ANSWER], 1)
                self.ending = self._last_token(text[start:end])
            self.shortest_prompt = len(self.encode(self._conversation([_ASK], tools, {}).prompt().text))
        except RowError as error:
            key = "tools" if tools else "environment"
            raise InputError(f"objective.{key} cannot be used with this model: {error}.") from None
        self.stops = (self.closing,) if tools else ()
        markers = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        markers |= {token for token in self.tokenizer.added if token in self.template.for_tools.text}
        any_marker = "|".join(re.escape(marker) for marker in (_BREAK, *markers) if len(marker) > 1)
        self._marker = re.compile(f"(?=(?:{any_marker}))(.)", re.DOTALL)

    def _find_format(self, tokenizer: Any) -> tuple[str, call_formats.Parse]:
        probe = [{"type": "function", "function": _TOOL}]
        calling = {"role": "assistant", "content": "", "tool_calls": [tool_call(_CALL, 0)]}
        text, start, end = self._conversation([_ASK], probe, {}).turn([_ASK, calling], 1)
        written = text[start:end]
        closing = self._last_token(written)
        context = self.tokenizer.ids([text[:start]])[0]
        reply = Reply(self.tokenizer.ids([written], continuing=True)[0], finished=True)
        body = self.answers.parts([_ASK], context, reply)[1] + closing
        parse = next((parse for parse in call_formats.parsers(tokenizer) if parse(body, probe)[1] == [_CALL]), None)
        if not (parse and closing):
            remedy = "give the tokenizer a response_template" if closing else "make its end a special token"
            raise InputError(
                f"objective.tools: fstep cannot read a call as this chat template writes it, {written!r:.200}. "
                f"Either {remedy}, or {GIVE_ONE}."
            )
        return closing, parse

    def _last_token(self, text: str) -> str:
        return max((token for token in self.tokenizer.added if text.endswith(token)), key=len, default="")

    def conversation(self, example: Example, prompt: list[Message]) -> Conversation:
        column = self._data.columns.get("chat_template_kwargs", "chat_template_kwargs")
        return self._conversation(prompt, self.tools, structured(example.fields.get(column), column) or {})

    def _conversation(self, prompt: list[Message], tools: Definitions, options: dict[str, Any]) -> Conversation:
        prompt = [message | {REASONING: False} if "reasoning_content" in message else message for message in prompt]
        prefill = prompt[-1] if prompt[-1]["role"] == "assistant" else None
        chat = Chat(prompt[:-1] if prefill else prompt, (), tools, options, prefill)
        return Conversation(self.template, chat, self._data.tool_format == "auto", set())

    def shielded(self, value: Any) -> Any:
        """Put a break inside whatever spells a special token, so that `encode` leaves it as text."""
        if isinstance(value, str):
            return self._marker.sub(rf"\1{_BREAK}", value)
        if isinstance(value, dict):
            return {self.shielded(key): self.shielded(item) for key, item in value.items()}
        return [self.shielded(item) for item in value] if isinstance(value, list) else value

    def encode(self, text: str, continuing: bool = False) -> list[int]:
        first, *rest = text.split(_BREAK)
        pieces = self.tokenizer.ids([first], continuing) + self.tokenizer.ids(rest, continuing=True)
        return [token for piece in pieces for token in piece]

    def cut(self, result: str, limit: int) -> str:
        """A tool's result or a reply, as at most `limit` tokens and a line that says so."""
        head = result[: 64 * limit].encode(errors="replace").decode()  # a lone surrogate is no text
        ids = self.encode(self.shielded(head), continuing=True)
        if len(ids) <= limit and len(head) == len(result):
            return head
        return f"{self.answers.decode(ids[:limit])}\n[cut after {limit} tokens]"


def tool_call(call: Call, number: int) -> dict[str, Any]:
    """A call as a message holds it. Mistral's templates want an id of nine characters."""
    return {"id": f"call{number:05d}", "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
