"""Messages as the role and content dicts that chat templates take. `spellings/` brings other shapes to these."""

import json
from collections.abc import Mapping
from typing import Any, Self

from msgspec import Struct

from fstep.data.pictures import Picture
from fstep.data.read.json_rows import parse_json
from fstep.data.read.rows import MAX_MESSAGES, RowError, check_depth
from fstep.errors import brief

Message = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
WEIGHT_KEYS = ("weight", "train", "loss")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

# Keys that `spellings/` adds for the encoder.
PIECES = "fstep.pieces"
"""The reasoning and the text as lists of (text, weight), where they have several weights."""
REASONING = "fstep.reasoning"
"""Marks a `reasoning_content` to be put where the template takes it. True where it came as part of the content."""
RESPONSE = "fstep.response"
"""Marks a tool message that came from `tool_responses`. True where its content was not text."""
OWN_KEYS = (PIECES, REASONING, RESPONSE)


def structured(value: Any, name: str) -> Any:
    """A list or an object, which tables and some sets store as JSON text."""
    if isinstance(value, str):
        value = parse_json(value, name) if value.strip() else None
        if isinstance(value, (dict, list)):
            check_depth(value)
    return value.tolist() if hasattr(value, "tolist") else value


def read_messages(value: Any, name: str) -> list[Message]:
    value = structured(value, name)
    value = [value] if isinstance(value, dict) else value
    if not isinstance(value, (list, tuple)) or not value:
        raise RowError(f"{name} is not a list of messages", f"it is {brief(value)}")
    if len(value) > MAX_MESSAGES:
        raise RowError(f"{name} is over the limit of {MAX_MESSAGES:,} messages", "cut it into several rows")
    return [
        dict(item) if is_bare(item) else read_message(item, f"message {number} of {name}")
        for number, item in enumerate(value, 1)
    ]


def is_bare(item: Any) -> bool:
    """Most messages need nothing done."""
    has_text = type(item) is dict and len(item) == 2 and type(item.get("content")) is str
    return has_text and item.get("role") in ("user", "assistant", "system")


def is_trained(message: Message) -> bool:
    """Whether any of an assistant message has a weight."""
    return bool(message.get("weight", 1)) or PIECES in message


def unknown_role(speaker: Any, where: str) -> RowError:
    return RowError("a message has no known role", f"{where} has {brief(speaker)}; use system, user, assistant or tool")


def read_message(item: Any, where: str) -> Message:
    if not isinstance(item, Mapping):
        raise RowError("a message is not an object", f"{where} is {brief(item)}")
    message = {key: value for key, value in item.items() if value is not None}
    speaker = message.pop("role" if "role" in message else "from", None)
    spelling = speaker.strip().lower() if isinstance(speaker, str) else ""
    if spelling not in ROLES:
        raise unknown_role(speaker, where)
    role = ROLES[spelling]
    content = message.pop("content" if "content" in message else "value", None)
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spelling == "function_call" and not calls:
        calls, content = content, None
    if calls := structured(calls, "tool_calls"):
        if role != "assistant":
            raise RowError("only the assistant can call tools", f"{where} is from {role}")
        message["tool_calls"] = [_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise RowError("a message has no content", where)
    for key in WEIGHT_KEYS:
        if key in message:
            message["weight"] = read_weight(message.pop(key), role, where)
    return {"role": role, "content": read_content(content, role, where), **message}


def read_content(content: Any, role: str, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if all(isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
        if role != "tool":
            types = brief([part["type"] for part in content])
            raise RowError("a message holds more than text", f"{where} has parts of the types {types}")
    if role == "tool":
        try:
            return json.dumps(content, ensure_ascii=False)
        except TypeError as error:
            raise RowError("a tool's result is not JSON", f"{where}: {error}") from None
    raise RowError("a message's content is not text", f"{where} has {brief(content)}")


def read_weight(weight: Any, role: str, where: str) -> float:
    if not isinstance(weight, (int, float)) or not 0 <= weight <= 1e30:
        raise RowError("a message's weight is not a finite number from 0 up", f"{where} has {brief(weight)}")
    if weight and role != "assistant":
        advice = 'set data.targets = "all" to train the other roles'
        raise RowError("only assistant messages take a weight above 0", f"{where} is from {role}; {advice}")
    return float(weight)


def _call(call: Any, where: str) -> dict[str, Any]:
    """A call in OpenAI's shape, with its arguments as an object however they were stored."""
    call = structured(call, "a tool call")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("a tool call has no name", f"{where} has {brief(call)}")
    arguments = structured(function.get("arguments", function.get("parameters")), "a tool call's arguments")
    if not isinstance(arguments, dict | None):
        raise RowError("a tool call's arguments are not an object", f"{where} has {brief(arguments)}")
    rest = {key: value for key, value in call.items() if key == "id" or function is not call}
    return {**rest, "type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Tool definitions in OpenAI's shape."""
    value = structured(value, "tools")
    tools = [structured(tool, "a tool") for tool in value] if isinstance(value, (list, tuple)) else [value]
    if not value:
        return None
    if not all(isinstance(tool, dict) for tool in tools):
        raise RowError("tools is not a list of JSON schemas", f"it is {brief(value)}")
    return [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool} for tool in tools
    ]


# What the summary says of a row that is trained. A plain string among a row's notes is a note.


class Caution(str):
    """A warning: the row probably does not train as its author meant."""


class Unused(str):
    """Names something inside a row that nothing reads."""

    key = ""

    @classmethod
    def of(cls, holder: str, key: object) -> Self:
        name = brief(key).strip("'")
        unused = cls(f"{name} in {holder}")
        unused.key = name
        return unused


# What a row comes to, whatever its form: strings, a conversation, segments or token ids.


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
