"""The fields of a row, in other trainers' spellings and as tables hold them."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from fstep.data.encode.contents import Chat, Content, Segments, Strings
from fstep.data.encode.notes import Caution, Unused
from fstep.data.encode.spellings.cells import decoded, decoded_if_possible, is_blank, text_or_messages
from fstep.data.encode.spellings.messages import respelt_messages, respelt_tools
from fstep.data.encode.spellings.parts import filled
from fstep.data.encode.spellings.weights import looks_like_weight, pop_weight
from fstep.data.read.columns import plain
from fstep.data.read.rows import RowError, check_text
from fstep.validation.quoting import brief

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
