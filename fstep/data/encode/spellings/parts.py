"""What a message holds, in order: text, reasoning, tool calls and their results."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from fstep.data.encode.notes import Unused
from fstep.data.encode.spellings.cells import decoded
from fstep.data.encode.spellings.weights import pop_weight
from fstep.data.read.rows import RowError
from fstep.validation.quoting import brief

PartKind = Literal["text", "reasoning", "call", "result"]

TYPES: dict[PartKind, tuple[str, ...]] = {
    "text": ("text", "input_text", "output_text", "refusal"),
    "reasoning": ("reasoning", "thinking", "reasoning_text", "summary_text"),
    "call": ("tool_call", "tool_use", "function_call"),
    "result": ("tool_result", "tool_response", "function_call_output"),
}
TEXT_KEYS = ("text", "value", "content", "thinking", "reasoning", "refusal", "summary")
RESULT_KEYS = ("content", "response", "output", "result", "value", "text")
NO_MEDIA = (
    "fstep takes no videos or sounds, and pictures only for a vision-language model, in an images field or in content "
    "parts; leave such rows out, or change them with data.function"
)

_KINDS = {name: kind for kind, names in TYPES.items() for name in names}
_MEDIA = ("image", "video", "audio")
_ID_KEYS = ("id", "call_id", "tool_call_id", "tool_use_id")


class Part(NamedTuple):
    kind: PartKind
    value: Any
    """Text, a call in OpenAI's shape, or the keys of a tool message."""
    weight: float | None = None


def filled(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def pop_first(keys: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((keys.pop(name) for name in names if name in keys), None)


def are_parts(content: Any, of_tool: bool) -> bool:
    """A tool's result may be any JSON, so its list is one of parts only where every item is clearly one."""
    if not isinstance(content, (list, tuple)):
        return False
    if not of_tool:
        return all(isinstance(part, (str, Mapping)) for part in content)
    return bool(content) and all(isinstance(part, Mapping) and _is_clearly_part(part) for part in content)


def _is_clearly_part(part: Mapping[str, Any]) -> bool:
    name = _type_of(part)
    has_text = isinstance(part.get("text"), str) or (
        name == "text" and any(type(part.get(k)) is str for k in TEXT_KEYS)
    )
    return bool(name) and (has_text or _KINDS.get(name) == "result" or _is_media(name))


def _type_of(part: Mapping[str, Any]) -> str:
    return str(part.get("type") or "").lower().replace("-", "_")


def _is_media(name: str) -> bool:
    return name.removeprefix("input_").removeprefix("output_").removesuffix("_url") in _MEDIA


def read_parts(content: Any, where: str, notes: set[str], default: PartKind = "text") -> list[Part]:
    """`content` is text or a list of parts. Its text is of the kind `default`."""
    if isinstance(content, str):
        return [Part(default, content)]
    content = content.tolist() if hasattr(content, "tolist") else content
    content = [content] if isinstance(content, Mapping) and "type" in content else content
    if not are_parts(content, of_tool=False):
        raise RowError("a message's content is not text", f"{where} has {brief(content)}")
    return [part for item in content for part in _read_part(item, where, notes, default)]


def _read_part(item: Any, where: str, notes: set[str], default: PartKind) -> list[Part]:
    if isinstance(item, str):
        return [Part(default, item)]
    keys, name = filled(item), _type_of(item)
    keys.pop("type", None)
    weight, kind = pop_weight(keys, where), _KINDS.get(name)
    if kind == "call":
        body = pop_first(keys, ("value", "content", "text", "tool_call"))
        calls = read_calls(keys if body is None else body, where, notes)
        parts, keys = [call._replace(weight=weight) for call in calls], {} if body is None else keys
    elif kind == "result":
        parts, keys = [read_result(keys, where, notes)], {}
    elif name == "redacted_thinking":
        notes.add(Unused("a content part of the type redacted_thinking"))
        return []
    elif (kind or (not _is_media(name) and "text" in keys)) and (text := pop_first(keys, TEXT_KEYS)) is not None:
        if name and not kind:
            notes.add(Unused(f"a content part's type {brief(name)}, which is read as text"))
        inner = read_parts(text, where, notes, "reasoning" if kind == "reasoning" else default)
        parts = [part if part.weight is not None else part._replace(weight=weight) for part in inner]
    elif kind:
        raise RowError(f"a content part of the type {name} has no text", f"{where} has {brief(item)}")
    else:
        raise RowError("a message holds more than text", f"{where} has a part of the type {brief(name)}; {NO_MEDIA}")
    notes.update(Unused.of("a content part", key) for key in keys)
    return parts


def read_calls(value: Any, where: str, notes: set[str]) -> list[Part]:
    calls = decoded(value, "tool_calls") or []
    return [_read_call(call, where, notes) for call in (calls if isinstance(calls, (list, tuple)) else [calls])]


def _read_call(call: Any, where: str, notes: set[str]) -> Part:
    if not isinstance(call := decoded(call, "a tool call"), Mapping):
        return Part("call", call)  # refused with the message
    keys = filled(call)
    weight = pop_weight(keys, where)
    if nested := "function" in keys:
        if not isinstance(inner := decoded(keys.pop("function"), "a tool call"), Mapping):
            return Part("call", call)
        function = filled(inner)
    else:
        function, keys = keys, {}
        function.pop("type", None)
        if (number := pop_first(function, _ID_KEYS)) is not None:
            keys["id"] = number
    name = function.pop("name", None)
    arguments = decoded(pop_first(function, ("arguments", "parameters", "input", "args")), "a tool call's arguments")
    notes.update(Unused.of("a tool call's function" if nested else "a tool call", key) for key in function)
    return Part("call", {**keys, "function": {"name": name, "arguments": arguments}} if name else call, weight)


def read_result(result: Any, where: str, notes: set[str]) -> Part:
    keys = filled(result) if isinstance(result, Mapping) else {}
    if (content := pop_first(keys, RESULT_KEYS)) is None and not any(key in keys for key in (*_ID_KEYS, "name")):
        raise RowError("a tool's result has no content", f"{where} has {brief(result)}")
    if (number := pop_first(keys, _ID_KEYS)) is not None:
        keys["tool_call_id"] = number
    keys.pop("type", None)
    if are_parts(content, of_tool=True):
        content = "".join(part.value for part in read_parts(content, where, notes) if part.kind == "text")
    return Part("result", {**keys, "content": "" if content is None else content})
