"""Pictures in a row. Each becomes a numbered mark in its message's text, and then the processor's tokens."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from fstep.data.encode.apis import from_gemini, role_of
from fstep.data.encode.content import Caution, Chat, Message, Strings, decoded_if_possible
from fstep.data.encode.picture_spellings import (
    MARKER,
    PART_TYPES,
    PATH_IN_TEXT,
    PLACEHOLDER,
    Given,
    is_nothing,
    read_given,
)
from fstep.data.encode.row_forms import Forms, Parsed
from fstep.data.encode.spellings import text_or_messages
from fstep.data.encode.template import Template
from fstep.data.encode.tokenizer import Sequences
from fstep.data.encode.turns import Conversation
from fstep.data.pictures import SEVERAL_FRAMES, Measured, Picture, is_address, source_of
from fstep.data.processor import Processor
from fstep.data.read.columns import plain
from fstep.data.read.rows import RowError, check_depth
from fstep.errors import brief

_MARK = re.compile("\ufdd0(\\d+)\ufdd1")
"""A picture's number, between two code points that Unicode keeps out of text."""
_MARK_OR_MARKER = re.compile(f"{_MARK.pattern}|{MARKER}")
_MISCOUNTED = "the counts of markers and pictures differ"
_FIELD = re.compile(r"(image|img)(_url|_path|_file)?s?")
_LIKE_A_PICTURE = re.compile(r"^(data:|https?://)|\.[a-z][a-z0-9]{1,3}$|^[a-z0-9+/=]{64}", re.IGNORECASE)

Read = Callable[[Any], Measured]


def parse(forms: Forms, row: Any, read: Read) -> Parsed:
    """Parse a row as `forms` does, and read its pictures and mark their places."""
    if not isinstance(row, Mapping):
        return forms.parse(row)
    row = dict(row)
    check_depth(row)
    parts: list[Given] = []
    marked = {name: value if _is_field(name) else _with_marks(value, parts) for name, value in row.items()}
    names = [name for name in filter(_is_field, row) if _holds_pictures(row[name], marked, parts)]
    parsed = forms.parse({name: value for name, value in marked.items() if name not in names})
    parsed.carried = tuple(name for name in parsed.carried if not _is_field(name) or _listed(row.get(name)))
    if parts:
        parsed.fields = {name: _unmarked(value) for name, value in parsed.fields.items()}
    content = parsed.content
    is_document = isinstance(content, Strings) and content.prompt is None and MARKER not in content.completions[0]
    if is_document and all(_is_link(name, row[name]) for name in names):
        parsed.notes.update(Caution(f"the row is plain text, so it trains without its {name}") for name in names)
        parsed.fields |= {name: row[name] for name in names if isinstance(row[name], str)}
        return parsed
    if len(names) > 1:
        raise RowError("the row has pictures in two fields", f"{names[0]} and {names[1]}; keep one with data.function")
    listed = [_with_source(value) for name in names for value in _listed(row[name])]
    if isinstance(content, Strings) and is_document:
        content = _as_chat(MARKER * len(listed), content.completions)
        parsed.notes.add("plain text beside a picture is taken for the answer to a user's turn that shows it")
    elif isinstance(content, Strings) and content.prompt is not None:
        if not (listed or MARKER in content.prompt or PATH_IN_TEXT.search(content.prompt)):
            parsed.notes.update(_as_text(content.prompt))
            return parsed
        content = _as_chat(content.prompt, content.completions)
        parsed.notes.add("strings beside a picture are taken for a user's turn and its answer")
    if not isinstance(content, Chat):
        if listed:
            raise RowError("the row has pictures and no prompt", "give messages, or a prompt and its completion")
        return parsed
    if not (listed or parts or any(PLACEHOLDER.search(text) for side in _sides(content) for text in side)):
        return parsed

    filled, listed = _with_placeholders_filled(content, parts, listed, parsed.notes)
    parsed.content = _numbered(filled, parts, listed, read, parsed.notes)
    if forms.kinds == ["prompt"]:  # for reward functions
        asked = content.prompt if isinstance(parsed.fields["prompt"], str) else parsed.fields["prompt"]
        parsed.fields["prompt"] = asked if filled is content else _with_markers(asked)
        if all(isinstance(picture.source, str) for picture in listed):
            parsed.fields |= {name: row[name] for name in names}
    parsed.form = ", ".join([parsed.form, *names])
    return parsed


@functools.lru_cache(1000)
def _is_field(name: object) -> bool:
    return bool(_FIELD.fullmatch(plain(name)))


def _holds_pictures(value: Any, row: dict[str, Any], parts: list[Given]) -> bool:
    """Whether the field has pictures. An `image` may be a mere name, such as a container's, or a number."""
    items = _listed(value)
    if items and items[0] is value and isinstance(value, (str, int, float)):
        has_place = any(part.source is None for part in parts)
        return bool(_LIKE_A_PICTURE.search(str(value)) or has_place or PLACEHOLDER.search(repr(row)))
    return bool(items)


def _is_link(name: str, value: Any) -> bool:
    """Whether a field only points to pictures, as one beside an article does to its photo."""
    items = _listed(value)
    return all(map(is_address, items)) or ("url" in plain(name) and all(isinstance(item, str) for item in items))


def _listed(value: Any) -> list[Any]:
    """The pictures that a value gives, whether it is one or a list."""
    value = decoded_if_possible(value) if isinstance(value, str) else value
    value = value.tolist() if hasattr(value, "tolist") and not isinstance(value, memoryview) else value
    items = value if isinstance(value, (list, tuple)) else [value]
    return [item for item in items if not is_nothing(item)]


def _with_source(value: Any) -> Given:
    if (given := read_given(value)).source is None:
        raise RowError("a picture is not a path, bytes, a data: URI or a PIL image", f"it is {brief(value)}")
    return given


def _as_chat(prompt: str, answers: Sequence[str]) -> Chat:
    return Chat([{"role": "user", "content": prompt}], tuple([{"role": "assistant", "content": a}] for a in answers))


def _with_marks(value: Any, parts: list[Given]) -> Any:
    """`value`, with a mark in place of each part that is a picture. The mark is its index in `parts`."""

    def marked(given: Given) -> str:
        if given not in parts:  # the two sides of a pair must stay equal
            parts.append(given)
        return _mark(parts.index(given))

    def part(item: Any) -> Any:
        if not isinstance(item, Mapping) or item.get("type") not in PART_TYPES:
            return item
        return {"type": "text", "text": marked(read_given(item))}

    def walk(item: Any) -> Any:
        item = _as_list(item)
        if isinstance(item, (list, tuple)):
            return list(map(walk, item)) if item and isinstance(item[0], Mapping) else item
        if not isinstance(item, Mapping):
            return item
        item = from_gemini(item) if role_of(item) else item
        if "role" not in item and "from" not in item:
            return {**item, "messages": walk(item["messages"])} if "messages" in item else item
        key = "content" if "content" in item else "value"
        content = _as_list(item.get(key))
        if isinstance(content, (list, tuple)):
            return {**item, key: list(map(part, content))}
        if isinstance(content, str) and (images := _listed(item.get("images"))):  # Ollama's form
            return {**item, key: "".join(marked(_with_source(image)) for image in images) + content, "images": None}
        return dict(item)

    if isinstance(value, str) and "image" in value:  # a table's cell may hold the messages as JSON
        with contextlib.suppress(RowError):
            value = text_or_messages(value, "a field")
    return value if isinstance(value, str) else walk(value)


def _as_list(value: Any) -> Any:
    """A list in place of an array of objects, which is how pandas holds one."""
    return value.tolist() if str(getattr(value, "dtype", "")) == "object" else value


def _mark(number: int) -> str:
    return f"\ufdd0{number}\ufdd1"


def _sides(chat: Chat) -> list[list[str]]:
    """For each side of a pair, or the one of another row, the texts that may show a picture: all but the model's."""
    sides = (chat.prompt + completion for completion in chat.completions or [[]])
    return [[message["content"] for message in side if message["role"] != "assistant"] for side in sides]


def _rewritten(messages: list[Message], pattern: re.Pattern[str], new: Callable[[re.Match[str]], str]) -> list[Message]:
    """Replace a pattern in the texts that may show a picture."""
    return [m if m["role"] == "assistant" else m | {"content": pattern.sub(new, m["content"])} for m in messages]


def _with_markers(messages: list[Message]) -> list[Message]:
    return _rewritten(messages, PLACEHOLDER, lambda _: MARKER)


def _part_at(match: re.Match[str], parts: list[Given]) -> Given:
    """What a mark or a marker stands for."""
    return parts[int(match[1])] if match[1] else Given()


def _marker_counts(chat: Chat, parts: list[Given]) -> set[int]:
    """How many pictures each side takes from the row's images field."""
    return {
        sum(_part_at(match, parts).source is None for text in side for match in _MARK_OR_MARKER.finditer(text))
        for side in _sides(chat)
    }


def _with_placeholders_filled(
    chat: Chat, parts: list[Given], listed: list[Given], notes: set[str]
) -> tuple[Chat, list[Given]]:
    """Write markers for other trainers' placeholders, if there is then one for each picture. Else warn of them.

    Returns the pictures too, since a row that lists none may name them inside its placeholders.
    """
    by_side = [[match for text in side for match in PLACEHOLDER.finditer(text)] for side in _sides(chat)]
    if all(match[0] == MARKER for side in by_side for match in side):
        return chat, listed
    paths = [match[1] for match in by_side[0] if match[1]]
    pictures = listed or [Given(source_of(path)) for path in paths]
    filled = replace(chat, prompt=_with_markers(chat.prompt), completions=tuple(map(_with_markers, chat.completions)))
    agree = all([match[0] for match in side] == [match[0] for match in by_side[0]] for side in by_side)
    if agree and _marker_counts(filled, parts) == {len(pictures)} and _are_in_order(by_side[0]):
        notes.add(f"another trainer's placeholder is read as {MARKER}")
        return filled, pictures
    notes.update(note for side in _sides(chat) for text in side for note in _as_text(text))
    return chat, listed


def _are_in_order(placeholders: list[re.Match[str]]) -> bool:
    """Whether those that have a number count up from 0 or 1. Else they refer to pictures, and do not place them."""
    numbers = [int(match["number"]) for match in placeholders if match["number"]]
    return not numbers or any(numbers == list(range(first, first + len(placeholders))) for first in (0, 1))


def _as_text(text: str) -> list[Caution]:
    """Warnings for the placeholders that stay in a text."""
    names = ("<img>PATH</img>" if match[1] else match[0] for match in PLACEHOLDER.finditer(text))
    advice = f"write {MARKER} where each picture goes"
    return [Caution(f"{brief(name)} has no picture, and is read as text; {advice}") for name in names if name != MARKER]


def _numbered(chat: Chat, parts: list[Given], listed: list[Given], read: Read, notes: set[str]) -> Chat:
    """Give the markers the listed pictures in order, and read all. Each side of a pair goes on from the prompt's."""
    counts = _marker_counts(chat, parts)
    held = [part.source for part in parts if part.source is not None]
    if counts == {0} and [picture.source for picture in listed] == held:  # some sets give each picture in both ways
        parts = [part if part.source is None else listed[held.index(part.source)].at(part) for part in parts]
        listed = []
    elif counts == {0} and len(listed) == 1 and not held:
        chat = _opened_by_marker(chat)
        counts = {1}
        notes.add("the picture has no marker, so it opens the first user turn")
    if wrong := counts - {len(listed)}:
        detail = f"{max(wrong)} marker(s), {MARKER} or parts of the type image, and {len(listed)} in an images field"
        raise RowError(_MISCOUNTED, detail)
    for messages in chat.prompt, *chat.completions:
        if any(message["role"] == "assistant" and _MARK.search(message["content"]) for message in messages):
            raise RowError("an assistant message has a picture", "the model writes only text; move it to the user's")

    shown: list[Given] = []

    def numbered(messages: list[Message], waiting: list[Given]) -> list[Message]:
        def mark(match: re.Match[str]) -> str:
            given = _part_at(match, parts)
            given = waiting.pop(0).at(given) if given.source is None else given
            if given not in shown:
                shown.append(given)
            return _mark(shown.index(given))

        return _rewritten(messages, _MARK_OR_MARKER, mark)

    waiting = list(listed)
    prompt = numbered(chat.prompt, waiting)
    completions = tuple(numbered(completion, list(waiting)) for completion in chat.completions)
    return replace(chat, prompt=prompt, completions=completions, pictures=[_read(g, read, notes) for g in shown])


def _read(given: Given, read: Read, notes: set[str]) -> Picture:
    picture, remarks = read(given.source)
    notes.update(Caution(remark) if remark == SEVERAL_FRAMES else remark for remark in remarks)
    return given.sized(picture, notes)


def _opened_by_marker(chat: Chat) -> Chat:
    def marked(messages: list[Message]) -> list[Message]:
        first = next((message for message in messages if message["role"] == "user"), None)
        if first is None:
            raise RowError("the picture has no marker, and the row no user turn", f"put {MARKER} where it belongs")
        opened = first | {"content": MARKER + first["content"]}
        return [opened if message is first else message for message in messages]

    if chat.prompt:
        return replace(chat, prompt=marked(chat.prompt))
    return replace(chat, completions=tuple(map(marked, chat.completions)))


def _unmarked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unmarked, value))
    if isinstance(value, dict):
        return {key: _unmarked(item) for key, item in value.items()}
    return _MARK.sub(MARKER, value) if isinstance(value, str) else value


class PictureConversation(Conversation):
    """A conversation whose messages mark where each picture lies. Its text has the processor's tokens there."""

    def __init__(
        self, template: Template, chat: Chat, tools_as_text: bool, notes: set[str], processor: Processor
    ) -> None:
        super().__init__(template, chat, tools_as_text, notes)
        self._processor = processor

    def render(self, messages: list[Message], prompt: bool = False) -> str:
        text = super().render([message | {"content": _parts(message["content"])} for message in messages], prompt)
        token = self._processor.token
        shown = _shown(messages, self.chat.pictures)
        if len(shown) > 1 and len(self._processor.sample.media) == 1:
            why = "its processor treats several in another way than one, and fstep cannot follow it"
            raise RowError("this model takes one picture a row here", why)
        if (count := text.count(token)) != len(shown):
            advice = "take that token out of the row's text" if count > len(shown) else "put them in a user's turn"
            detail = f"the chat template writes {token} {count} time(s) for {len(shown)} picture(s); {advice}"
            raise RowError(_MISCOUNTED, detail)
        return self._processor.expanded(text, shown)


def add_media(chat: Chat, sequences: Sequences, processor: Processor) -> None:
    """Give each sequence the pictures that lie in it. Their tokens are never targets."""
    sides = chat.completions if len(chat.completions) > 1 else (chat.completions or ([],)) * len(sequences)
    for sequence, completion in zip(sequences, sides, strict=False):
        sequence.media = processor.locate(sequence.ids, _shown(chat.prompt + completion, chat.pictures))
        trained = list(sequence.spans)
        for start, end, _ in sequence.media:
            if any(first < end and start < last for first, last, _ in trained):
                sequence.spans.append((start, end, 0.0))


def _shown(messages: list[Message], pictures: Sequence[Picture]) -> list[Picture]:
    return [pictures[int(number)] for message in messages for number in _MARK.findall(message["content"])]


def _parts(content: str) -> str | list[dict[str, Any]]:
    pieces = _MARK.split(content)  # texts, with a picture's number between each two
    if len(pieces) == 1:
        return content
    return [{"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in enumerate(pieces) if text]
