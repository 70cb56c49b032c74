"""A row of any form as the content to encode, and the fields that it carries along."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from fstep.data.config import COLUMNS, Kind
from fstep.data.encode import spellings as spelling
from fstep.data.encode.messages import (
    OWN_KEYS,
    Chat,
    Content,
    Ids,
    Message,
    Segments,
    Strings,
    Unused,
    read_messages,
    read_tools,
    structured,
)
from fstep.data.encode.spellings import is_blank, refuse_media
from fstep.data.encode.tokenizer import shared_length
from fstep.data.read.columns import RowLayout, kinds_of, layout_of, mismatch, plain
from fstep.data.read.rows import RowError, check_depth, check_text
from fstep.errors import brief

IGNORED = -100
_LABELS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


class Parsed(Struct):
    content: Content
    fields: dict[str, Any]
    form: str
    """The fields that it was read from."""
    carried: tuple[str, ...]
    """The names of its other fields, less those that are null or empty."""
    notes: set[str] = set()
    per_token: dict[str, list[Any]] = {}
    """The fields that have a value for each token."""

    def fields_of(self, kept: tuple[int, int, int]) -> dict[str, Any]:
        """The fields of what a cut has kept."""
        head, start, end = kept
        return self.fields | {name: values[:head] + values[start:end] for name, values in self.per_token.items()}


class _Reading(NamedTuple):
    """How to read the rows that have one set of fields."""

    layout: RowLayout
    form: str
    verdict: str | None
    """A field whose value false forbids this reading."""


class Forms:
    """Reads one corpus's rows. The first row that fits settles their kind."""

    def __init__(self, kinds: Sequence[Kind], columns: Mapping[str, str], chat: bool) -> None:
        self.kinds, self.columns, self.chat = list(kinds), columns, chat
        self._readings: dict[object, _Reading] = {}

    def parse(self, row: Any) -> Parsed:
        if not isinstance(row, dict):
            if not isinstance(row, Mapping):
                raise RowError("the row is not an object with named fields", f"it is {brief(row)}")
            row = dict(row)
        check_depth(row)
        layout, form, verdict = self._reading(row)
        if verdict is not None and str(row[verdict]).lower() == "false":
            advice = 'use objective.kind = "kto", or name the fields in data.columns to train on it all the same'
            raise RowError("the row is a labelled completion, and its label is false", advice)
        fields, notes = dict(row), set[str]()
        values = self._take(fields, layout.keys, notes)
        content = _content(values, layout, self.chat, notes)
        if isinstance(content, Chat) and layout.chat_keys:
            _add_setting(content, self._take(fields, layout.chat_keys, notes))
        others = {name: value for name, value in fields.items() if value is not None and not is_blank(value)}
        parsed = Parsed(content, fields, form, (), notes)
        if others or layout.kind == "prompt":
            _add_others(parsed, row, values, others, layout.kind)
        parsed.carried = tuple(map(str, others))
        if layout.kind == "labelled":
            fields["label"] = _label(values["label"])
        elif layout.kind == "prompt" and isinstance(content, Strings | Chat):
            parsed.fields = {**row, "prompt": _as_asked(content)}  # reward functions read the whole row
        return parsed

    def _take(self, fields: dict[str, Any], keys: Mapping[str, str], notes: set[str]) -> dict[str, Any]:
        values = {role: fields.pop(name) for role, name in keys.items()}
        return spelling.respelt_values(values, keys, notes)

    def _reading(self, row: dict[str, Any]) -> _Reading:
        shape = tuple([(name, value is None, is_blank(value)) for name, value in row.items()])
        if (reading := self._readings.get(shape)) is None:
            reading = self._learn_respelt(row)
            self.kinds = [reading.layout.kind]
            if len(self._readings) > 1000:  # rows whose keys are all different must not fill the memory
                self._readings.clear()
            self._readings[shape] = reading
        return reading

    def _learn(self, row: dict[str, Any], columns: Mapping[str, str]) -> _Reading:
        offered = kinds_of(row, columns)
        kinds = [kind for kind in offered if kind in self.kinds]
        if not kinds:
            raise mismatch(row, columns, self.kinds)
        labels = (name for name, value in row.items() if value is not None and plain(name) in COLUMNS["label"])
        label = next(labels, None)
        if kinds[0] == "labelled" and kinds[1:] and label and str(row[label]).strip().lower() not in _LABELS:
            del kinds[0]  # a class name, not a verdict
        layout = layout_of(row, columns, kinds[0])
        unwanted = layout.kind == "sequence" and "labelled" in offered and not columns
        return _Reading(layout, ", ".join(map(str, layout.keys.values())), label if unwanted else None)

    def _learn_respelt(self, row: dict[str, Any]) -> _Reading:
        """A table that mixes forms has empty cells for the other forms' fields. Any other empty cell is empty text."""
        nulled = {name: None if is_blank(value) else value for name, value in row.items()}
        names = [name for name, value in nulled.items() if value is not None]
        has_form = bool(set(kinds_of(names, {})) & set(self.kinds))
        columns = self.columns or spelling.implied_columns(names, "pair" in self.kinds, has_form)
        if columns and not self.columns:
            row = nulled = {name: row[name] for name in names}
        try:
            reading = self._learn(row, columns)
        except RowError:
            with contextlib.suppress(RowError):
                return self._learn(nulled, columns)
            raise
        keys = reading.layout.keys
        if any(name not in names for role, name in keys.items() if role not in ("input", "history")):
            with contextlib.suppress(RowError):
                other = self._learn(nulled, columns)
                if set(keys.values()).intersection(names) <= set(other.layout.keys.values()):
                    return other
        return reading


def _add_others(
    parsed: Parsed, row: dict[str, Any], values: dict[str, Any], others: dict[str, Any], kind: Kind
) -> None:
    """Read what the fields beside the form's own have to say, and take those that are used out of `others`."""
    content = parsed.content
    refuse_media(others, "it", row, document=isinstance(content, Strings) and content.prompt is None)
    for name in spelling.read_others(content, others, parsed.notes):
        del others[name]
    if kind != "prompt":
        spelling.warn_of_weights(others, isinstance(content, Ids), parsed.notes)
    elif isinstance(content, Chat):
        spelling.continue_prompt(content, values, parsed.notes)
    if isinstance(content, Ids):
        parsed.per_token = spelling.per_token(others, values)
        parsed.fields |= parsed.per_token


def _as_asked(content: Strings | Chat) -> str | list[Message] | None:
    if isinstance(content, Strings):
        return content.prompt
    messages = [*content.prompt, *filter(None, [content.first_words])]
    return [{key: value for key, value in message.items() if key not in OWN_KEYS} for message in messages]


def _content(values: dict[str, Any], layout: RowLayout, chat: bool, notes: set[str]) -> Content:
    keys = layout.keys
    if "input_ids" in values:
        return _ids(values)
    if "text" in values:
        text = values["text"]
        return text if isinstance(text, Segments) else Strings(None, (_text(text, keys["text"]),))
    answers = {keys[role]: values[role] for role in ("completion", "chosen", "rejected") if role in values}
    prompt, tools = values.get("prompt"), None
    if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's preference form
        prompt, tools = prompt["messages"], read_tools(prompt.get("tools"))
    if "messages" in values:
        prompt = read_messages(values["messages"], keys["messages"])
    elif "instruction" in values:
        prompt = _alpaca(values, keys)
    elif isinstance(prompt, (list, tuple, dict)):
        prompt = read_messages(prompt, keys["prompt"])
    elif prompt is not None:
        prompt = _text(prompt, keys["prompt"])
    if not isinstance(prompt, list) and not any(isinstance(a, (list, tuple, dict)) for a in answers.values()):
        texts = tuple([_text(answer, name) for name, answer in answers.items()])
        if prompt is None and chat:
            raise RowError("data.chat needs a prompt beside chosen and rejected")
        if not chat:
            return _shared_start(*texts) if prompt is None else Strings(prompt, texts)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
    found = _chat(messages, [_reply(answer, name) for name, answer in answers.items()], layout.kind, tools)
    if layout.kind == "pair" and found.prompt is not messages:
        texts = tuple(message["content"] for message in (*found.prompt, *found.completions[0]))
        if any(message["content"] not in texts for message in messages):
            notes.add(Unused(f"{next(iter(keys.values()))}, since chosen and rejected are whole conversations"))
    return found


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise RowError(f"{name} is not text", f"it is {brief(value)}; quote it, or convert it with data.function")
    return check_text(value)


def _reply(value: Any, name: str) -> list[Message]:
    if isinstance(value, (list, tuple, dict)):
        return read_messages(value, name)
    return [{"role": "assistant", "content": _text(value, name)}]


def _alpaca(values: dict[str, Any], keys: Mapping[str, str]) -> list[Message]:
    history = structured(values.get("history"), "history") or []
    if not isinstance(history, list) or not all(isinstance(old, (list, tuple)) and len(old) == 2 for old in history):
        raise RowError("history is not a list of [instruction, response] pairs", f"it is {brief(history)}")
    parts = [_text(values[role], keys[role]) for role in ("instruction", "input") if role in values]
    texts = [*(_text(text, "history") for old in history for text in old), "\n\n".join(filter(None, parts))]
    turns = zip(itertools.cycle(("user", "assistant")), texts)
    return read_messages([{"role": role, "content": text} for role, text in turns], "history")


def _shared_start(chosen: str, rejected: str) -> Strings:
    """The prompt of two whole texts: the words that both begin with."""
    shared = chosen[: shared_length(chosen, rejected)]
    ends = [len(shared)] if all(text[len(shared) :][:1].isspace() for text in (chosen, rejected)) else []
    end = max([found.start() for found in re.finditer(r"\s+", shared)] + ends, default=0) or len(shared)
    if not end:
        raise RowError("the pair has no prompt", "chosen and rejected begin differently; name one in data.columns")
    return Strings(chosen[:end], (chosen[end:], rejected[end:]))


def _chat(prompt: list[Message], replies: list[list[Message]], kind: Kind, tools: Any) -> Chat:
    if kind == "pair" and (not prompt or any(reply[0]["role"] != "assistant" for reply in replies)):
        # Each side is a whole conversation, whatever else the row has.
        chosen, rejected = replies
        last = min(len(chosen), len(rejected)) - 1
        shared = next((index for index in range(last) if chosen[index] != rejected[index]), last)
        if not shared or any(reply[shared]["role"] != "assistant" for reply in replies):
            raise RowError(
                "the pair has no shared prompt", "chosen and rejected must first differ in an assistant turn"
            )
        return Chat(chosen[:shared], (chosen[shared:], rejected[shared:]), tools)
    if replies:
        repeats = bool(prompt) and all(reply[: len(prompt)] == prompt for reply in replies)
        return Chat(prompt, tuple(reply[len(prompt) :] if repeats else reply for reply in replies), tools)
    if kind == "sequence":
        return Chat([], (prompt,), tools)
    if kind == "labelled":
        asked = max((index + 1 for index, message in enumerate(prompt) if message["role"] == "user"), default=0)
        return Chat(prompt[:asked], (prompt[asked:],), tools)
    while prompt and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    if not prompt:
        raise RowError("the row has no prompt", "all of its messages are the assistant's")
    return Chat(prompt, (), tools)


def _add_setting(chat: Chat, values: dict[str, Any]) -> None:
    chat.tools = read_tools(values.get("tools")) or chat.tools
    chat.options = structured(values.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(chat.options, dict):
        raise RowError("chat_template_kwargs is not an object", f"it is {brief(chat.options)}")
    if system := _text(values.get("system", ""), "system"):
        messages = chat.prompt or chat.completions[0]
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        elif messages[0]["content"] != system:
            raise RowError("the row has a system field and a different system message", "keep one")


def _label(value: Any) -> bool:
    if (label := _LABELS.get(str(value).strip().lower())) is None:
        raise RowError("the label is not true or false", f"it is {brief(value)}")
    return label


def _ids(values: dict[str, Any]) -> Ids:
    lists = {role: structured(value, role) for role, value in values.items()}
    for role, items in lists.items():
        allowed = {int} if role in ("input_ids", "labels") else {int, bool, float}
        if not isinstance(items, (list, tuple)) or not set(map(type, items)) <= allowed:
            raise RowError(f"{role} is not a list of whole numbers", f"it is {brief(items)}")
        if len(items) != len(lists["input_ids"]):
            raise RowError(f"{role} and input_ids differ in length", f"{len(items)} and {len(lists['input_ids'])}")
    ids, weights = list(lists["input_ids"]), lists.get("loss_mask")
    if weights is not None and not all(0 <= weight <= 1e30 for weight in weights):
        raise RowError("the loss mask is not made of finite numbers from 0 up")
    real = lists.get("attention_mask") or [1] * len(ids)
    if not set(real) <= {0, 1}:
        raise RowError("attention_mask holds more than 0 and 1", "give each packed document its own row")
    if (labels := lists.get("labels")) is not None:
        if any(kept and label not in (IGNORED, token) for token, label, kept in zip(ids, labels, real, strict=True)):
            raise RowError(f"labels has a value that is neither {IGNORED} nor its input id", "do not shift labels")
        weights = [(label != IGNORED) * w for label, w in zip(labels, weights or [1] * len(ids), strict=True)]
    return Ids(list(itertools.compress(ids, real)), weights and list(itertools.compress(weights, real)))
