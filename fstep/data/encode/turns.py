"""Where the assistant's turns lie in a conversation's text, for templates that do not mark them.

A turn is rendered twice: the messages before it with the generation prompt, which is what the model sees at
inference, and the messages up to and including it. What the second adds, as far as the terminator, is the target.
A turn whose text also begins a later turn's text shares that sequence. Any other gets a sequence of its own.
"""

import contextlib
import re
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from fstep.data.encode.content import (
    INTERNAL_KEYS,
    PIECES,
    REASONING,
    REASONING_KEYS,
    Caution,
    Chat,
    Message,
    Unused,
    is_trained,
)
from fstep.data.encode.template import GIVE_ONE, MARKER, REPLY, STAND_IN, THINK_BLOCKS, Template
from fstep.data.encode.tokenizer import TargetSpan, Text
from fstep.data.read.rows import RowError, check_text
from fstep.errors import brief

TOOLS_AS_TEXT = "the chat template has no form for some of the tools, so they are written as text"
EMPTY_ANSWER = Caution("an answer is empty, which teaches the model to say nothing; fill it in, or remove the row")
_EMPTY_QUESTION = Caution("a user's message is empty, so the model answers no question; fill it in, or remove the row")
_RESULT_IN_TEXT = Caution('an assistant message has <tool_response> in its text, which trains; give it the role "tool"')
_THINK = re.compile("</?think>")
_ALWAYS_READ = {"role", "content", "weight", "tool_calls", *INTERNAL_KEYS}
# Templates trim and respace a reply, so white space is passed over. A marker is one unit, so no word is found in it.
_UNIT = re.compile(rf"{MARKER.pattern}|\S")


class RenderedTurn(NamedTuple):
    text: str
    start: int
    end: int


class Conversation:
    """One row's messages under one template. `notes` gathers what the user should know about them."""

    def __init__(self, template: Template, chat: Chat, tools_as_text: bool, notes: set[str]) -> None:
        self.template = template
        self.chat = chat
        self.notes = notes
        self.dialect = template.plain
        messages = [message for part in (chat.prompt, *chat.completions) for message in part]
        self._is_bare = max(map(len, messages), default=2) == 2 and not chat.first_words
        """Whether every message is a role and a text."""
        if not self._is_bare:
            prompt, *completions = (list(map(self._with_reasoning, part)) for part in (chat.prompt, *chat.completions))
            self.chat = replace(chat, prompt=prompt, completions=tuple(completions))
        if chat.tools or any("tool_calls" in message or message["role"] == "tool" for message in messages):
            self.dialect = template.for_tools
        if any(message["role"] == "user" and not message["content"].strip() for message in messages):
            notes.add(_EMPTY_QUESTION)
        if template.dated:
            notes.add(f"the chat template writes the date, which stays {template.day}")
        if self.dialect.as_text:
            if not tools_as_text:
                advice = f'set data.tool_format = "auto", or {GIVE_ONE}'
                raise RowError("the chat template does not write tools", advice)
            notes.add(TOOLS_AS_TEXT)

    def _with_reasoning(self, message: Message) -> Message:
        """Move reasoning under the key that the template reads, or else into a think block that opens the text."""
        if REASONING not in message:
            return message
        moved = dict(message)
        thought = moved.pop(REASONING_KEYS[0])
        if key := self.template.reasoning_key:
            return moved | {key: thought}
        if not (self.template.think_block or message[REASONING]):
            return message
        opening, closing = self.template.think_block or THINK_BLOCKS[0]
        return moved | {"content": opening + thought.strip("\n") + closing + message["content"].lstrip("\n")}

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        return self.template.render(self.dialect, messages, self.chat.tools, self.chat.options, prompt)

    def prompt(self) -> Text:
        """The text from which the model generates."""
        text = self.render(self.chat.prompt, prompt=True)
        self._check_context(self.chat.prompt, text, prompt=True)
        return Text(check_text(self._continued(text, self.chat.first_words) if self.chat.first_words else text), [])

    def _continued(self, prompt: str, first: Message) -> str:
        """The prompt up to the end of the assistant's first words, which stand where a finished turn has them."""
        words = str(first["content"])
        if words.rfind("<think>") > words.rfind("</think>"):  # a template would put a closed block before an open one
            return re.sub(r"<think>\s*$", "", prompt) + words
        key = "content" if words or REASONING not in first else REASONING_KEYS[0]
        if not first[key]:
            return prompt
        last = self._with_reasoning(first | {key: first[key] + STAND_IN})
        before, stand_in, _ = self.turn([*self.chat.prompt, last], len(self.chat.prompt)).text.rpartition(STAND_IN)
        if not stand_in:
            raise RowError("the chat template leaves out the assistant's first words", GIVE_ONE)
        return before

    def trained_turns(self, messages: list[Message], last_only: bool) -> list[int]:
        """The indices of the turns that carry loss."""
        turns = [i for i in range(len(self.chat.prompt), len(messages)) if messages[i]["role"] == "assistant"]
        turns = [i for i in (turns[-1:] if last_only else turns) if is_trained(messages[i])]
        if turns and messages[-1]["role"] != "assistant":
            self.notes.add("the messages after the last assistant turn are left out")
        if turns[:1] == [0]:
            self.notes.add("an assistant turn that opens the conversation has no prompt, and is not trained")
            return turns[1:]
        return turns

    def sequences(self, messages: list[Message], turns: list[int]) -> list[Text]:
        """The fewest sequences that hold these turns, each as the model would see it."""
        texts: list[Text] = []
        for index in reversed(turns):
            message = messages[index]
            text, start, end = turn = self.turn(messages, index)
            if not texts:
                self._check_context(messages[:index], text[:start], prompt=True)
            head = text[:end]
            sequence = next((seen for seen in texts if end <= seen.spans[0][0] and seen.text.startswith(head)), None)
            if sequence is None:
                sequence = Text(check_text(text), [])
                texts.append(sequence)
            sequence.spans.insert(0, (start, end, message.get("weight", 1.0)))
            if PIECES in message:
                sequence.pieces += _piece_spans(message, turn)
            elif "<tool_response>" in message["content"]:
                self.notes.add(_RESULT_IN_TEXT)
        if len(texts) > 1:
            self.notes.add("the chat template rewrites earlier turns, so the conversation is several sequences")
        return texts[::-1]

    def everything(self, messages: list[Message]) -> Text:
        """The whole conversation as one sequence of targets."""
        if messages[-1]["role"] == "assistant" and len(messages) > 1:
            text, _, end = self.turn(messages, len(messages) - 1)
        else:
            text = self.render(messages)
            end = len(text)
        self._check_context(messages, text, prompt=False)
        whole = Text(check_text(text), [(0, end, 1.0)])
        for index, message in enumerate(messages):
            if (weight := message.get("weight", 1.0)) != 1 or PIECES in message:
                turn = self.turn(messages, index) if index and message["role"] == "assistant" else None
                if turn is None or not text.startswith(turn.text[: turn.end]):
                    raise RowError(f'data.targets = "all" cannot apply the weight of a {message["role"]} message here')
                whole.spans.append((turn.start, turn.end, weight))
                whole.pieces += _piece_spans(message, turn) if PIECES in message else []
        return whole

    def turn(self, messages: list[Message], index: int) -> RenderedTurn:
        """Render the conversation through the assistant's message at `index`, and find that turn's targets."""
        message = messages[index]
        shape = self.template.shape
        prompt = self.render(messages[:index], prompt=True)
        text = self.render(messages[: index + 1])
        start = len(prompt)
        if not text.startswith(prompt):
            text, start = self._reconcile(messages[:index], prompt, text)
        if not _holds(text, start, message["content"]):
            if "tool_calls" in message or shape.opening.strip():
                raise RowError("the chat template leaves out the assistant's text", f"message {index + 1}; {GIVE_ONE}")
            # The template drops reasoning even from the last turn. The model generates it all the same.
            content = message["content"]
            reply = content.removeprefix(shape.prefill if content.startswith(shape.prefill) else shape.prefill.rstrip())
            text = prompt + shape.opening + reply + shape.closing + shape.trailer
            start = len(prompt)
            self.notes.add(
                "the chat template would drop part of a reply, so it follows the generation prompt as written"
            )
        elif start < len(prompt) and text.startswith(prompt[:start]):
            self.notes.add(f"the generation prompt ends in {brief(prompt[start:])}, which a finished turn lacks")
        if len(message) > 2 or not message["content"].strip():
            self._check_extras(message, index, text[start:])
        if shape.closing:
            end = len(text.removesuffix(shape.trailer).rstrip())
        else:
            text = text[: max(len(text.rstrip()), start)] + self.template.stops["tool_calls" in message]
            end = len(text)
        if end <= start:
            raise RowError("the chat template leaves out an assistant turn", f"message {index + 1}; {GIVE_ONE}")
        return RenderedTurn(text, start, end)

    def _reconcile(self, context: list[Message], prompt: str, text: str) -> tuple[str, int]:
        """The text and the reply's start, where the finished turn does not continue the generation prompt."""
        start = self.template.shared(prompt, text)
        if start >= self.template.shared(prompt, self.render(context)):
            return text, start  # only the assistant's header differs
        # The reply changed how earlier messages are written. The model saw them as the generation prompt has them.
        before, stand_in, _ = self.render([*context, REPLY]).rpartition(STAND_IN)
        before = before.removesuffix(self.template.shape.opening)
        if not stand_in or not text.startswith(before):
            where = f"message {len(context) + 1}; {GIVE_ONE}"
            raise RowError("the start of an assistant turn cannot be found in the chat template's text", where)
        self.notes.add("the chat template rewrites a prompt once it is answered, so it is kept as it was asked")
        prompt = prompt.removesuffix(self.template.shape.prefill)
        return prompt + text[len(before) :], len(prompt)

    def _check_extras(self, message: Message, index: int, reply: str) -> None:
        """Refuse a reply that lacks a call of its message, and note one that is empty or lacks its reasoning."""
        names = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
        for name, count in names.items():
            if reply.count(name) < count:
                raise RowError("the chat template leaves out a tool call", f"{brief(name)} in message {index + 1}")
        if not names and not message["content"].strip():
            self.notes.add(EMPTY_ANSWER)
        if any(isinstance(message.get(key), str) and message[key].strip() not in reply for key in REASONING_KEYS):
            self.notes.add("the chat template leaves out a message's reasoning, so it is not trained")

    def _check_context(self, messages: list[Message], text: str, prompt: bool) -> None:
        """Refuse a message that the template passes over.

        A stand-in settles it where the text is not found, as it may be respelt, and the first time that a role
        comes up, as a short text may be found by chance.
        """
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                continue
            case = message["role"], not index, self.dialect is self.template.plain
            if case not in self.template.written or message["content"].strip() not in text:
                marked = [*messages[:index], {**message, "content": STAND_IN}, *messages[index + 1 :]]
                if STAND_IN not in self.render(marked, prompt):
                    where = f"message {index + 1}; change the row, or {GIVE_ONE}"
                    raise RowError(f"the chat template leaves out a {message['role']} message", where)
                self.template.written.add(case)

    def note_unused(self) -> None:
        """Note the row's keys that the template makes nothing of. A template may read any key, so each is tried."""
        chat, template = self.chat, self.template
        self.notes.update(Unused.of("chat_template_kwargs", key) for key in chat.options if not template.mentions(key))
        if self._is_bare:
            return
        for completion in chat.completions or [list(filter(None, [chat.first_words]))]:
            messages = chat.prompt + completion
            keys = {("a message", key) for message in messages for key in self._extra_keys(message)}
            calls = [call for message in messages for call in message.get("tool_calls", ())]
            keys |= {("a tool call", key) for call in calls for key in call.keys() - {"type", "function"}}
            text = None
            for holder, key in keys:
                with contextlib.suppress(RowError):  # the template cannot do without it
                    if template.mentions(key) or key in REASONING_KEYS:  # transformers may rename the latter
                        text = text or self.render(messages)
                        if self.render([_without(message, holder, key) for message in messages]) != text:
                            continue
                    self.notes.add(Unused.of(holder, key))

    def _extra_keys(self, message: Message) -> set[str]:
        """The keys that may be unused. A template that writes reasoning may drop that of earlier turns by design."""
        keys = message.keys() - _ALWAYS_READ
        return keys.difference(REASONING_KEYS) if REASONING in message and self.template.reasoning_key else keys


def _holds(text: str, start: int, content: str) -> bool:
    """Whether the reply has all of `content`. Templates may trim it, and space its reasoning in their own way."""
    if text.find(content, start) >= 0:
        return True
    for part in map(str.strip, _THINK.split(content)):
        if (start := text.find(part, start)) < 0:
            return False
        start += len(part)
    return True


def _without(message: Message, holder: str, key: str) -> Message:
    if holder == "a message":
        return {name: value for name, value in message.items() if name != key}
    calls = [_without(call, "a message", key) for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


def _piece_spans(message: Message, turn: RenderedTurn) -> list[TargetSpan]:
    """Find a reply's pieces that have their own weights. The lower weight is later, so it decides a shared token."""
    text, start, end = turn
    units = list(_UNIT.finditer(text, start, end))
    spans: list[TargetSpan] = []
    for pieces, is_reasoning in zip(message[PIECES], (True, False), strict=True):
        wanted = list(_UNIT.finditer("".join(piece for piece, _ in pieces)))
        matches = _occurrences(wanted, units)
        if not matches and wanted and text[:start].rstrip().endswith(wanted[0][0]):
            wanted = wanted[1:]  # the generation prompt has its <think>
            matches = _occurrences(wanted, units)
        if not wanted or (is_reasoning and not matches):  # reasoning that the template leaves out has its own note
            continue
        if not matches or ("tool_calls" in message and not is_reasoning and len(matches) > 1):
            reason = "the parts of a message cannot be told apart in the chat template's text"
            raise RowError(reason, "give it one weight")
        first = matches[0 if is_reasoning else -1]
        rendered, units = units[first : first + len(wanted)], units[first + len(wanted) :]
        offset = 0
        for piece, weight in pieces:
            pairs = zip(wanted, rendered, strict=True)
            if inside := [unit for source, unit in pairs if offset <= source.start() < offset + len(piece)]:
                spans.append((*_with_spaces(piece, text, inside[0].start(), inside[-1].end(), start), weight))
            offset += len(piece)
    return sorted(spans, key=lambda span: -span[2])


def _occurrences(wanted: list[re.Match[str]], units: list[re.Match[str]]) -> list[int]:
    """The first and the last index at which `wanted` occurs among `units`. No others matter."""
    needle, whole = ("".join(f"\n{unit[0]}" for unit in part) + "\n" for part in (wanted, units))
    return [whole.count("\n", 0, at) for at in sorted({whole.find(needle), whole.rfind(needle)} - {-1})]


def _with_spaces(piece: str, text: str, start: int, end: int, least: int) -> tuple[int, int]:
    """Widen a span by its piece's own white space. A last space is left, since it goes into the next word's token."""
    before = piece[: len(piece) - len(piece.lstrip())]
    after = piece[len(piece.rstrip()) :].removesuffix(" ")
    if text.endswith(before, least, start):
        start -= len(before)
    return start, end + len(after) if text.startswith(after, end) else end
