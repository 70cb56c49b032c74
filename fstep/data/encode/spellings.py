"""The fields of a row, in other trainers' spellings and as tables hold them."""

import ast
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from fstep.data.encode import messages as standard
from fstep.data.encode.messages import (
    PIECES,
    REASONING,
    REASONING_KEYS,
    RESPONSE,
    ROLES,
    Caution,
    Chat,
    Content,
    Message,
    Segments,
    Strings,
    Unused,
    structured,
)
from fstep.data.read.columns import plain
from fstep.data.read.rows import MAX_MESSAGES, RowError, check_text
from fstep.errors import brief

# Lists and objects that a table holds as text: JSON, or what pandas writes for a list or an array.


_MOST_ENCODINGS = 3
_TOKEN = re.compile(
    r"""(?P<numpy>array\(|,\s*dtype=[\w'<]+)"""
    r"""|(?P<value>b?'[^'\\]*(?:\\.[^'\\]*)*'|b?"[^"\\]*(?:\\.[^"\\]*)*"|[\w.+-]+|[\]})])"""
    r"""(?P<gap>\s+(?=[^\s,:\]})]))?"""
)
_ROLE = re.compile(rf"""["'](?:role|from)\\*["']\s*:\s*\\*["'](?:{"|".join(ROLES)})\\*["']""", re.IGNORECASE)
_BODY = re.compile(r"""["'](?:content|value|tool_calls)\\*["']\s*:""")
_OPENING = re.compile(r"""\s*(?:\[\s*["']?)?\{\s*\\*["'](?:role|from|content|value|messages|tool_calls)\\*["']\s*:""")


def is_blank(value: Any) -> bool:
    """Whether it is what a CSV file or pandas has in place of a null."""
    return value == "" if isinstance(value, str) else isinstance(value, float) and value != value


def decoded(value: Any, name: str) -> Any:
    """A list or an object, however often it was encoded as text."""
    for _ in range(_MOST_ENCODINGS):
        if not isinstance(value, str):
            break
        try:
            value = structured(value, name)
        except RowError:
            if (value := _literal(value)) is None:
                raise
    return None if is_blank(value) else value.tolist() if hasattr(value, "tolist") else value


def decoded_if_possible(value: Any) -> Any:
    """The same, for a field that may be mere text."""
    if isinstance(value, str) and not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return decoded(value, "a field")
    except RowError:
        return value


def text_or_messages(value: Any, name: str) -> Any:
    """Text stays text, JSON too, unless it holds messages."""
    if not isinstance(value, str):
        return decoded(value, name)
    if not (value.lstrip().startswith(("[", "{")) and _ROLE.search(value) and _BODY.search(value)):
        return value
    found = decoded_if_possible(value)
    if found is value:  # a cell that was cut short is an error, and text that goes on after the messages is text
        return decoded(value, name) if _OPENING.match(value) and _is_unfinished(value) else value
    items = found.get("messages", [found]) if isinstance(found, dict) else found
    return found if isinstance(items, list) and items and all(map(_is_message, items)) else value


def _is_message(item: Any) -> bool:
    item = decoded_if_possible(item)
    return isinstance(item, dict) and ("role" in item or "from" in item)


def _is_unfinished(text: str) -> bool:
    """Whether the first bracket stays open to the end, or to the last character."""
    depth = 0
    for found in re.finditer(rf"{_TOKEN.pattern}|[\[{{]", text):
        depth += (found[0] in "[{") - (found["value"] in ("]", "}"))
        if not depth:
            return not text[found.end() :].strip()
    return True


def _literal(text: str) -> Any:
    """Python's spelling of a list or a dict, or None. numpy's has no commas, and wraps inner lists in `array()`."""

    def mended(found: re.Match[str]) -> str:
        if found["numpy"]:
            return "(" * (found["numpy"] == "array(")
        return found["value"] + "," * bool(found["gap"])

    try:
        value = ast.literal_eval(_TOKEN.sub(mended, check_text(text).strip()))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, (list, dict)) else None


# The keys by which a message, or a part of one, says how much of it trains.


WEIGHTS = ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "train", "training", "trainable")
"""Each is a number or a bool. 0 and false make the text context."""
MASKED = "masked"
DETAILS = ("train_detail", "training_detail")

_WEIGHT_WORD = re.compile(r"mask|weight|loss(?!y|l)|\b(un|no)?train|supervis|\b(learn|ignored?|skip|excluded?)\b")


def pop_weight(keys: dict[str, Any], where: str) -> float | None:
    """Take out every spelling. One that says 0 decides."""
    found = {key: keys.pop(key) for key in (*WEIGHTS, MASKED) if key in keys}
    for key, value in found.items():
        if key == MASKED and not (isinstance(value, (int, float)) and value in (0, 1)):
            raise RowError("a message's masked is not true or false", f"{where} has {brief(value)}")
        if not isinstance(value, (int, float)) or not 0 <= value <= 1e30:
            raise RowError(f"a message's {key} is not a finite number from 0 up", f"{where} has {brief(value)}")
    weights = {float(not value if key == MASKED else value) for key, value in found.items()}
    if 0 in weights:
        return 0.0
    if len(scales := weights - {1}) > 1:
        raise RowError("a message has two different weights", f"{where} has {brief(found)}; keep one")
    return next(iter(scales or weights), None)


def weighted_ranges(text: str, details: Any, where: str) -> list[tuple[str, float]]:
    """Axolotl's ranges of characters, whose ends are inclusive. What no range covers is context."""
    pieces, done = [], 0
    details = decoded_if_possible(details)
    if not isinstance(details, list) or not all(_is_range(detail) for detail in details):
        raise RowError(
            "train_detail is not a list of begin_offset, end_offset and train", f"{where} has {brief(details)}"
        )
    for detail in sorted(details, key=lambda detail: detail["begin_offset"]):
        start, end = detail["begin_offset"], detail["end_offset"] + 1
        if not done <= start < min(end, len(text)):
            raise RowError("train_detail's ranges overlap, or lie outside the text", f"{where} has {brief(detail)}")
        weight = pop_weight({key: value for key, value in detail.items() if value is not None}, where)
        pieces += [(text[done:start], 0.0), (text[start:end], 1.0 if weight is None else weight)]
        done = end
    return [(piece, weight) for piece, weight in [*pieces, (text[done:], 0.0)] if piece]


def _is_range(detail: Any) -> bool:
    return isinstance(detail, dict) and all(type(detail.get(key)) is int for key in ("begin_offset", "end_offset"))


@functools.lru_cache(1000)
def looks_like_weight(key: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", key).lower()
    return words != "attention mask" and bool(_WEIGHT_WORD.search(words))


# What a message holds, in order: text, reasoning, tool calls and their results.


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


# Pictures, videos and sounds beside a row's text. The text must not train without them.


_NAME = re.compile(r"(rejected_)?(image|img|video|audio)(_url|_path|_file)?s?|pixel_values|input_features")
_FILE = re.compile(
    r"^data:(image|video|audio)/|\.(jpe?g|png|gif|webp|bmp|tiff?|mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)($|\?)",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile("<(image|video|audio)>")


@functools.lru_cache(1000)
def _is_media_name(name: object) -> bool:
    return bool(_NAME.fullmatch(plain(name)))


def refuse_media(keys: Mapping[str, Any], where: str, whole: Mapping[str, Any], document: bool = False) -> None:
    """`keys` are some of `whole`, a row or a message. An `image` may be a mere name, such as a container's.

    A `document` is plain text. It asks nothing about a link beside it, such as that of an article's photo.
    """
    for name in filter(_is_media_name, keys):
        value = decoded_if_possible(keys[name])
        texts = (item if isinstance(item, str) else repr(item) for item in whole.values())
        if document and all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
            found = bool(value) and any(map(_PLACEHOLDER.search, texts))
        elif isinstance(value, str):
            found = bool(value) and bool(_FILE.search(value) or any(map(_PLACEHOLDER.search, texts)))
        elif isinstance(value, (list, tuple, dict)):
            found = any(item is not None for item in (value.values() if isinstance(value, dict) else value))
        else:
            found = not isinstance(value, (int, float, type(None)))
        if found:
            raise RowError("the row has pictures, videos or sounds", f"{where} has the field {brief(name)}; {NO_MEDIA}")


# A conversation of any spelling as OpenAI's messages, each with text, one weight, and its calls.


MESSAGES_ROLES = {**standard.ROLES, "tool_call": "assistant", "tool_response": "tool", "ai": "assistant"}
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))


class _Said(Struct):
    """One message of the file, or several that make one turn."""

    where: str
    role: str
    parts: list[Part]
    weight: float | None
    others: dict[str, Any]
    goes_on: bool = False
    """Whether an assistant message after it belongs to the same turn."""
    inline_reasoning: bool = False


def respelt_messages(value: Any, name: str, notes: set[str]) -> list[Message]:
    items = decoded(value, name)
    items = [items] if isinstance(items, Mapping) else items
    if not isinstance(items, (list, tuple)) or not 0 < len(items) <= MAX_MESSAGES:
        return standard.read_messages(items, name)  # which refuses it
    if all(map(standard.is_bare, items)):
        return list(items)
    turns: list[_Said] = []
    for number, item in enumerate(items, 1):
        for keys in _keys_of(item, where := f"message {number} of {name}"):
            is_call, scaled = keys.get("role") == "tool_call", "loss_scale" in keys
            said = _said(keys, where, notes)
            last = turns[-1] if turns and turns[-1].role == said.role == "assistant" else None
            if last and (is_call or last.goes_on or (scaled and last.weight is not None)):
                said.parts, said.others = last.parts + said.parts, last.others | said.others
                said.inline_reasoning |= last.inline_reasoning
                turns.pop()
            turns.append(said)
    return [message for said in turns for message in _messages(said, notes)]


def _keys_of(item: Any, where: str) -> list[dict[str, Any]]:
    """The message's keys. ms-swift and XTuner write a whole exchange as one object."""
    if not isinstance(item := decoded_if_possible(item), Mapping):
        raise RowError("a message is not an object", f"{where} is {brief(item)}")
    keys = filled(item)
    if "role" not in keys and "from" not in keys:
        for question, answer in _EXCHANGES:
            if question in keys and answer in keys:
                system = [{"role": "system", "content": text}] if (text := keys.pop("system", None)) else []
                asked = {"role": "user", "content": keys.pop(question)}
                return [*system, asked, {"role": "assistant", "content": keys.pop(answer), **keys}]
    return [keys]


def _said(keys: dict[str, Any], where: str, notes: set[str]) -> _Said:
    refuse_media(keys, where, keys)
    speaker = pop_first(keys, ("role", "from"))
    spelling = speaker.strip().lower() if isinstance(speaker, str) else ""
    if (role := MESSAGES_ROLES.get(spelling)) is None:
        raise standard.unknown_role(speaker, where)
    if role != "assistant":
        for key in standard.WEIGHT_KEYS:
            standard.read_weight(keys.get(key, 0), role, where)
    weight = pop_weight(keys, where)
    content = pop_first(keys, ("content", "value", "refusal"))
    content = content.tolist() if hasattr(content, "tolist") else content
    calls = [call for key in ("tool_calls", "function_call") for call in read_calls(keys.pop(key, None), where, notes)]
    if spelling in ("function_call", "tool_call") and not calls:
        calls, content = _calls_in(content, where, notes), None
    responses = decoded(keys.pop("tool_responses", None), "tool_responses") or []
    results = [_response(one, where, notes) for one in (responses if isinstance(responses, list) else [responses])]
    reasoning = _reasoning(keys, where, notes) if role == "assistant" else []
    if content is None and not (calls or results or reasoning):
        raise RowError("a message has no content", where)
    if role == "tool" and content is not None and not are_parts(content, of_tool=True):
        body = [Part("text", standard.read_content(content, role, where))]
    else:
        body = [] if content is None else read_parts(content, where, notes)
    if details := pop_first(keys, DETAILS):
        text = "".join(part.value for part in body if part.kind == "text")
        ranges = [Part("text", *piece) for piece in weighted_ranges(text, details, where)]
        body = ranges + [part for part in body if part.kind != "text"]
    # Gemma 4 writes a message's text after the results that it holds.
    parts = [*reasoning, *calls, *results, *body] if results else [*reasoning, *body, *calls]
    if weight is not None:
        parts = [part._replace(weight=weight * (1 if part.weight is None else part.weight)) for part in parts]
    inline = any(part.kind == "reasoning" for part in body)
    return _Said(where, role, parts, weight, keys, keys.pop("eot", True) is False, inline)


def _calls_in(content: Any, where: str, notes: set[str]) -> list[Part]:
    typed = are_parts(content, of_tool=False) and all(isinstance(c, Mapping) and "value" in c for c in content)
    return read_calls([part["value"] for part in content] if typed else content, where, notes)


def _response(response: Any, where: str, notes: set[str]) -> Part:
    result = read_result(decoded(response, "tool_responses"), where, notes)
    result.value[RESPONSE] = not isinstance(result.value["content"], str)
    return result


def _reasoning(keys: dict[str, Any], where: str, notes: set[str]) -> list[Part]:
    """Servers often give the same text under two keys. Any other value is left for the template."""
    texts = {key: keys[key] for key in REASONING_KEYS if isinstance(keys.get(key), (str, list)) and keys[key]}
    first: Any = next(iter(texts.values()), [])
    for key, text in texts.items():
        if text != first:
            notes.add(Unused.of("a message", key))
        del keys[key]
    return read_parts(first, where, notes, "reasoning")


def _messages(said: _Said, notes: set[str]) -> Iterator[Message]:
    """A tool's result is a message of its own, so it parts the turn that holds it."""
    if any(part.kind == "result" for part in said.parts):
        said.parts = [part for part in said.parts if part.value != ""]
    runs = [list(run) for _, run in itertools.groupby(said.parts, lambda part: part.kind == "result")]
    for run in runs or [[]]:
        if run and run[0].kind == "result":
            shared = said.others if len(runs) == 1 else {}
            for part in run:
                pop_weight(part.value, said.where)
                yield standard.read_message({**shared, **part.value, "role": "tool"}, said.where)
        else:
            yield standard.read_message(_message(said, run, notes), said.where)


def _message(said: _Said, parts: list[Part], notes: set[str]) -> Message:
    reasoning, text, calls = ([p for p in parts if p.kind == kind] for kind in ("reasoning", "text", "call"))
    message = {**said.others, "role": said.role, "content": "".join(part.value for part in text)}
    if calls:
        message["tool_calls"] = [call.value for call in calls]
    if said.role != "assistant":
        if reasoning:
            raise RowError("only the assistant has reasoning", f"{said.where} is from {said.role}")
        if any(part.weight for part in parts):
            notes.add(Caution(f'a {said.role} message is marked to be trained, which only data.targets = "all" does'))
        return message | ({"weight": 0} if any(part.weight == 0 for part in parts) else {})
    if thought := "".join(part.value for part in reasoning):
        message |= {REASONING_KEYS[0]: thought, REASONING: said.inline_reasoning}
    if len({_weight(call) for call in calls}) > 1:
        raise RowError("the tool calls of one turn have different weights", f"{said.where}; give them one")
    # The turn's own weight is that of all that is not a piece of text: its calls, its markers and its terminator.
    weights = {_weight(part) for part in parts if part.value != ""}
    weight = _weight(calls[0]) if calls else weights.pop() if len(weights) == 1 else _weight(said)
    if weights - {weight}:
        message[PIECES] = [[(part.value, _weight(part)) for part in group] for group in (reasoning, text)]
    return message if weight == 1 and said.weight is None else {**message, "weight": weight}


def _weight(holder: Part | _Said) -> float:
    return 1.0 if holder.weight is None else holder.weight


def respelt_tools(value: Any) -> Any:
    """A schema, or a part of one, may be stored as text, so that a table need not find one type for all."""
    tools = decoded(value, "tools")
    return [_tool(tool) for tool in tools] if isinstance(tools, (list, tuple)) else tools and _tool(tools)


def _tool(tool: Any) -> Any:
    if not isinstance(tool := decoded(tool, "a tool"), Mapping):
        return tool
    if tool.get("function") is not None:
        return {**tool, "function": _function(decoded(tool["function"], "a tool"))}
    return _function(tool)


def _function(function: Any) -> Any:
    if not isinstance(function, Mapping):
        return function
    names = {"input_schema": "parameters"} if "parameters" not in function else {}
    keys = {names.get(key, key): value for key, value in function.items()}
    return keys | ({"parameters": decoded_if_possible(keys["parameters"])} if "parameters" in keys else {})


PAIRS = (
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
    ("response", "rejected_response"),
)
"""Other names of a chosen and a rejected field."""
CONTINUE_KEYS = ("prefix", "partial")
ANSWER_LEFT_OUT = (
    "the assistant's last turn is taken for the answer and left out; in a field named prompt, it is continued"
)

_TEXTS = ("text", "instruction", "input", "system")
_TURNS = ("prompt", "completion", "chosen", "rejected")
_CHAT_FIELDS = ("system", "system_prompt", "tools", "functions", "history")


def implied_columns(names: Collection[str], pairs: bool, has_form: bool) -> dict[str, str]:
    """What `data.columns` would say for another trainer's names. `has_form` is whether the usual names fit."""
    own = {plain(name): name for name in names}
    if (pairs or not has_form) and not {"chosen", "rejected"} <= own.keys():
        for chosen, rejected in PAIRS:
            if chosen in own and rejected in own:
                return {"chosen": own[chosen], "rejected": own[rejected]}
    return {"text": own["segments"]} if "segments" in own and not has_form else {}


def respelt_values(values: dict[str, Any], keys: Mapping[str, str], notes: set[str]) -> dict[str, Any]:
    """Each role's value. `keys` has the row's own name for each."""
    values = {role: _respelt(role, value, keys[role], notes) for role, value in values.items()}
    chosen, rejected = values.get("chosen"), values.get("rejected")
    if isinstance(chosen, list) and chosen[0]["role"] != "assistant" and plain(keys["rejected"]) == "rejected_response":
        asked = max((index + 1 for index, message in enumerate(chosen) if message["role"] == "user"), default=0)
        reply = rejected if isinstance(rejected, list) else [{"role": "assistant", "content": rejected}]
        values["rejected"] = chosen[:asked] + reply
    return values


def _respelt(role: str, value: Any, name: str, notes: set[str]) -> Any:
    if role == "messages":
        return respelt_messages(value, name, notes)
    if role in _TURNS:
        if not isinstance(found := text_or_messages(value, name), (list, tuple, dict)):
            return value
        if role != "prompt" or not isinstance(found, dict) or "messages" not in found:
            return respelt_messages(found, name, notes)
        notes.update(Unused.of(name, key) for key in filled(found) if key not in ("messages", "tools"))
        return {
            "messages": respelt_messages(found["messages"], name, notes),
            "tools": respelt_tools(found.get("tools")),
        }
    if role == "text" and (plain(name) == "segments" or isinstance(value, list)):
        return _segments(decoded(value, name), name, notes) or value
    if role in _TEXTS:
        return "" if role in ("input", "system") and is_blank(value) else value
    if role == "label":
        return value
    value = respelt_tools(value) if role == "tools" else decoded(value, name)
    if role == "history" and isinstance(value, list):
        return [pair.tolist() if hasattr(pair, "tolist") else pair for pair in value]
    return filled(value) if role == "chat_template_kwargs" and isinstance(value, dict) else value


def _segments(items: Any, name: str, notes: set[str]) -> Segments | None:
    """Axolotl's form without a template."""
    if not isinstance(items, list) or not items or not all(isinstance(item, Mapping) for item in items):
        return None
    texts, weights = [], []
    for number, item in enumerate(items, 1):
        keys = {"train" if key == "label" else key: value for key, value in filled(item).items()}
        text, weight = keys.pop("text", None), pop_weight(keys, f"segment {number} of {name}")
        if not isinstance(text, str) or weight is None:
            raise RowError("a segment is not a text and a true or false label", f"segment {number} is {brief(item)}")
        notes.update(Unused.of("a segment", key) for key in keys)
        texts.append(check_text(text))
        weights.append(weight)
    return Segments(texts, weights)


def read_others(content: Content, others: Mapping[str, Any], notes: set[str]) -> list[str]:
    """Apply the fields that no column took, where they bear on a conversation. Returns the names of those used."""
    used = []
    for name, value in others.items():
        spelling = plain(name)
        if isinstance(content, Strings) and content.prompt is not None and spelling in _CHAT_FIELDS:
            if decoded_if_possible(value):
                notes.add(Caution(f"{name} is left out, since the row is strings; data.chat = true would read it"))
        elif isinstance(content, Chat) and spelling == "enable_thinking":
            if (flag := {"true": True, "false": False}.get(str(value).lower())) is not None:
                content.options = {"enable_thinking": flag, **content.options}
                used.append(name)
        elif isinstance(content, Chat) and spelling == "history" and _add_history(content, decoded_if_possible(value)):
            used.append(name)
    return used


def _add_history(chat: Chat, history: Any) -> bool:
    """ms-swift's earlier exchanges, beside a query and its response."""
    roles = [message["role"] for message in chat.prompt]
    if not isinstance(history, list) or roles not in (["user"], ["system", "user"]):
        return False
    pairs = [pair.tolist() if hasattr(pair, "tolist") else pair for pair in history]
    if not all(isinstance(pair, (list, tuple)) and list(map(type, pair)) == [str, str] for pair in pairs):
        return False
    turns = zip(itertools.cycle(("user", "assistant")), itertools.chain(*pairs))
    chat.prompt[-1:-1] = [{"role": role, "content": text} for role, text in turns]
    return True


def warn_of_weights(others: Mapping[str, Any], of_tokens: bool, notes: set[str]) -> None:
    for name, value in others.items():
        if looks_like_weight(str(name)) and _is_numeric(decoded_if_possible(value)):
            advice = "a loss_mask beside input_ids" if of_tokens else "a weight on each assistant message"
            notes.add(Caution(f"the field {brief(name)} does not mask or weigh the loss; fstep reads {advice}"))


def _is_numeric(value: Any) -> bool:
    first = value[0] if isinstance(value, (list, tuple)) and value else value
    if isinstance(first, str):  # a table's cell
        return first.lower() in ("true", "false") or first.replace(".", "", 1).isdigit()
    return isinstance(first, (int, float))


def continue_prompt(chat: Chat, values: Mapping[str, Any], notes: set[str]) -> None:
    """Put back the assistant's first words. In `messages` its last turn is the answer, unless marked as a start."""
    given = values.get("messages", values.get("prompt"))
    given = given["messages"] if isinstance(given, dict) else given
    if not isinstance(given, list) or given[-1]["role"] != "assistant":
        return
    *before, last = reversed(list(itertools.takewhile(lambda message: message["role"] == "assistant", given[::-1])))
    marked = any(last.get(key) is True for key in CONTINUE_KEYS)
    if "tool_calls" in last:
        notes.add("the prompt ends in a tool call with no result, which is left out")
    elif "messages" in values and not marked:
        notes.add(ANSWER_LEFT_OUT)
    else:
        chat.prompt += before
        chat.first_words = {key: value for key, value in last.items() if key not in CONTINUE_KEYS}


def per_token(others: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The fields of a row of token ids that have a value for each, without those of the padding."""
    count = len(values["input_ids"])
    lists = {name: decoded_if_possible(value) for name, value in others.items()}
    return {
        name: list(itertools.compress(items, values.get("attention_mask") or [1] * count))
        for name, items in lists.items()
        if isinstance(items, (list, tuple)) and len(items) == count
    }
