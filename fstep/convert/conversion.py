"""From another trainer's config to a checked config of fstep's, and its text."""

import json
import re
import textwrap
from pathlib import Path
from typing import Any, NamedTuple, get_args

import tomlkit

from fstep.convert import axolotl, llamafactory, remainder, source, swift, torchtune, trl
from fstep.convert.draft import Draft, Level, Note
from fstep.errors import InputError, one_line
from fstep.objectives.config import BUILT_IN
from fstep.run.config import parsing
from fstep.run.config.sections import Config
from fstep.secrets import scrub
from fstep.settings import keys as keys_of

_CONVERTERS = {
    "Axolotl": axolotl.convert,
    "LLaMA-Factory": llamafactory.convert,
    "TRL": trl.convert,
    "ms-swift": swift.convert,
    "torchtune": torchtune.convert,
}
_TEXTS = ("model.chat_template", "model.eos_token", "model.add_tokens", "data.template_options")
"""The keys in whose values a dollar sign is no variable."""


class Conversion(NamedTuple):
    trainer: str
    settings: dict[str, Any]
    """fstep's keys, dotted."""
    origins: dict[str, list[str]]
    """What each was made from."""
    notes: list[Note]
    """The most urgent come first."""


def convert(path: Path, trainer: str | None = None, gpus: int | None = None) -> Conversion:
    """Convert a config or a shell script. The result passes fstep's check of its keys; its files are not looked for.

    Args:
        path: Their file.
        trainer: Whose it is, as `--from` names them. Default: found from the file.
        gpus: How many it ran on. Default: what the file says, or else the fewest that it could run on.
    """
    try:
        theirs = source.read(path, trainer)
        if theirs.trainer == "torchtune":
            theirs = theirs._replace(tree=torchtune.resolved(theirs.tree))
        elif theirs.trainer == "ms-swift":
            theirs = theirs._replace(tree=swift.flattened(theirs.tree))
        try:
            return _convert(Draft(theirs, gpus))
        except InputError as error:
            raise type(error)(f"{path}, read as {theirs.trainer}'s: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: {error.filename!r:.80} cannot be read: {error.strerror}.") from None


def _convert(draft: Draft) -> Conversion:
    draft.put("output", f"runs/{draft.source.path.stem}")
    _CONVERTERS[draft.source.trainer](draft)
    remainder.carry_renames(draft)
    remainder.explain(draft)
    parsing.check_plain(draft.ours)
    settings = scrub(draft.ours)
    for key, value in settings.items():
        if value != draft.ours[key]:
            draft.to_do("", f"{key} held a secret, which is not copied. Give it through the environment")
        elif key not in _TEXTS and re.search(r"\$[\w{(]|`", str(value)):
            draft.to_do("", f"{key} holds a variable or a command, and fstep expands neither. Write its value out")
    try:
        parsing.to_config(_nested(settings))
    except InputError as error:
        raise InputError(f"in fstep's terms, {error}") from None
    return Conversion(draft.source.trainer, settings, draft.origins, _merged(draft.notes))


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Sort dotted keys into their sections, in the order of docs/config.md."""
    objective = BUILT_IN[settings["objective.kind"]]
    order = [key for key, _ in keys_of(Config[objective])]  # type: ignore[valid-type]
    tree: dict[str, Any] = {}
    for key in sorted(settings, key=order.index):
        section, _, name = key.partition(".")
        tree[section] = {**tree.get(section, {}), name: settings[key]} if name else settings[key]
    return tree


def _merged(notes: list[Note]) -> list[Note]:
    """Give each remark once, with all its keys."""
    keys: dict[tuple[Level, str], dict[str, None]] = {}
    for note in sorted(notes, key=lambda note: get_args(Level).index(note.level)):
        keys.setdefault((note.level, note.text), {}).update(dict.fromkeys(note.keys))
    return [Note(level, tuple(names), text) for (level, text), names in keys.items()]


def sentence(note: Note) -> str:
    """Return a note as one line. It names their keys, and quotes no value that looks like a secret."""
    parts = [", ".join(note.keys), note.text]
    return one_line(": ".join(scrub(part) for part in parts if part)) + "."


def to_toml(conversion: Conversion, theirs: Path) -> str:
    """Write the config. Warnings open it, each key has its origin beside it, and the keys left out close it."""
    document = tomlkit.document()
    document.add(tomlkit.comment(f"Converted from {conversion.trainer}'s {one_line(theirs.name)}."))
    _comment(document, [note for note in conversion.notes if note.level != "left out"])
    document.add(tomlkit.nl())
    for section, value in _nested(conversion.settings).items():
        if isinstance(value, dict):
            table = tomlkit.table()
            _add_origins(table, conversion.origins.get(section, []))
            for name in value:
                table.add(name, _item(conversion, f"{section}.{name}"))
            document.add(section, table)
        else:
            document.add(section, _item(conversion, section))
    document.add(tomlkit.nl())
    _comment(document, [note for note in conversion.notes if note.level == "left out"])
    return tomlkit.dumps(document)


def _comment(document: tomlkit.TOMLDocument, notes: list[Note]) -> None:
    for note in notes:
        text = f"{note.level.capitalize()}: {sentence(note)}"
        for line in textwrap.wrap(text, 118, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False):
            document.add(tomlkit.comment(line))


def _item(conversion: Conversion, key: str) -> Any:
    item = _inline(conversion.settings[key])
    if isinstance(item, tomlkit.items.Array) and len(item.as_string()) > 100:
        item.multiline(True)
    _add_origins(item, conversion.origins[key])
    return item


def _add_origins(item: Any, origins: list[str]) -> None:
    if origins:
        item.comment(one_line(", ".join(origins)))
        item.trivia.comment_ws = "   "


def _inline(value: Any) -> Any:
    """Return a value as a TOML item that stands on its key's own line."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({name: _inline(item) for name, item in value.items() if item is not None})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(_inline(item) for item in value if item is not None)
        return array
    if isinstance(value, str):  # tomlkit would write an escape character as only TOML 1.1 reads it
        escaped = json.dumps(value, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f")
        return tomlkit.string(escaped, escape=False)
    return tomlkit.item(value)
