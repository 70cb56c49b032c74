"""Which of a row's keys the chat template makes nothing of. A template may read any key, so each is tried."""

import contextlib

from fstep.data.encode.messages import OWN_KEYS, REASONING, REASONING_KEYS, Message
from fstep.data.encode.notes import Unused
from fstep.data.encode.template import Template
from fstep.data.encode.turns import Conversation
from fstep.data.read.rows import RowError

_READ = {"role", "content", "weight", "tool_calls", *OWN_KEYS}


def note_unused(conversation: Conversation) -> None:
    chat, template = conversation.chat, conversation.template
    conversation.notes.update(Unused.of("chat_template_kwargs", k) for k in chat.options if not template.mentions(k))
    if conversation.is_bare:
        return
    for completion in chat.completions or [list(filter(None, [chat.first_words]))]:
        messages, text = chat.prompt + completion, None
        keys = {("a message", key) for message in messages for key in _own_keys(message, template)}
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        keys |= {("a tool call", key) for call in calls for key in call.keys() - {"type", "function"}}
        for holder, key in keys:
            with contextlib.suppress(RowError):  # the template cannot do without it
                if template.mentions(key) or key in REASONING_KEYS:  # transformers may rename the latter
                    text = text or conversation.render(messages)
                    if conversation.render([_without(message, holder, key) for message in messages]) != text:
                        continue
                conversation.notes.add(Unused.of(holder, key))


def _own_keys(message: Message, template: Template) -> set[str]:
    """A template that writes reasoning may drop that of earlier turns by design."""
    return message.keys() - _READ - set(REASONING_KEYS if REASONING in message and template.reasoning_key else ())


def _without(message: Message, holder: str, key: str) -> Message:
    if holder == "a message":
        return {name: value for name, value in message.items() if name != key}
    calls = [_without(call, "a message", key) for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message
