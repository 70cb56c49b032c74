"""A conversation of any spelling as OpenAI's messages, each with text, one weight, and its calls."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from fstep.data.encode import messages as plain
from fstep.data.encode.messages import PIECES, REASONING, REASONING_KEYS, RESPONSE, Message
from fstep.data.encode.notes import Caution, Unused
from fstep.data.encode.spellings.cells import decoded, decoded_if_possible
from fstep.data.encode.spellings.media import refuse_media
from fstep.data.encode.spellings.parts import (
    Part,
    are_parts,
    filled,
    pop_first,
    read_calls,
    read_parts,
    read_result,
)
from fstep.data.encode.spellings.weights import DETAILS, pop_weight, weighted_ranges
from fstep.data.read.rows import MAX_MESSAGES, RowError
from fstep.validation.quoting import brief

ROLES = {**plain.ROLES, "tool_call": "assistant", "tool_response": "tool", "ai": "assistant"}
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
        return plain.read_messages(items, name)  # which refuses it
    if all(map(plain.is_bare, items)):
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
    if (role := ROLES.get(spelling)) is None:
        raise plain.unknown_role(speaker, where)
    if role != "assistant":
        for key in plain.WEIGHT_KEYS:
            plain.read_weight(keys.get(key, 0), role, where)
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
        body = [Part("text", plain.read_content(content, role, where))]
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
                yield plain.read_message({**shared, **part.value, "role": "tool"}, said.where)
        else:
            yield plain.read_message(_message(said, run, notes), said.where)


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
