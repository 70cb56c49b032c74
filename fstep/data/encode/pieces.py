"""Where the pieces of a reply that have their own weights lie in the template's text."""

import itertools
import re
from collections.abc import Sequence

from fstep.data.encode.template import MARKER
from fstep.data.encode.tokenizer import TargetSpan
from fstep.data.read.rows import RowError

Pieces = Sequence[tuple[str, float]]

# Templates trim and respace a reply, so white space is passed over. A marker is one unit, so no word is found in it.
_UNIT = re.compile(rf"{MARKER.pattern}|\S")


def piece_spans(text: str, start: int, end: int, reasoning: Pieces, content: Pieces, calls: bool) -> list[TargetSpan]:
    """The reply is `text[start:end]`. The lower weight comes later, so it decides a token that two pieces share."""
    units = list(_UNIT.finditer(text, start, end))
    spans: list[TargetSpan] = []
    for pieces, optional in (reasoning, True), (content, False):
        whole = "".join(piece for piece, _ in pieces)
        own = list(_UNIT.finditer(whole))
        places = _places(own, units)
        if not places and own and text[:start].rstrip().endswith(own[0][0]):  # the generation prompt has its <think>
            places = _places(own := own[1:], units)
        if not own or (optional and not places):  # reasoning that the template leaves out has its own note
            continue
        if not places or (calls and not optional and len(places) > 1):
            raise RowError(
                "the parts of a message cannot be told apart in the chat template's text", "give it one weight"
            )
        first = places[0 if optional else -1]
        found, units = units[first : first + len(own)], units[first + len(own) :]
        ends = list(itertools.accumulate(len(piece) for piece, _ in pieces))
        for (piece, weight), last in zip(pieces, ends, strict=True):
            if inside := [at for unit, at in zip(own, found, strict=True) if last - len(piece) <= unit.start() < last]:
                spans.append((*_with_spaces(piece, text, inside[0].start(), inside[-1].end(), start), weight))
    return sorted(spans, key=lambda span: -span[2])


def _places(needle: list[re.Match[str]], units: list[re.Match[str]]) -> list[int]:
    wanted, whole = ("".join(f"\n{unit[0]}" for unit in part) + "\n" for part in (needle, units))
    places, at = [], whole.find(wanted)
    while at >= 0:
        places.append(whole.count("\n", 0, at))
        at = whole.rfind(wanted, at + 1)  # the first and the last are all that matter
    return places


def _with_spaces(piece: str, text: str, start: int, end: int, least: int) -> tuple[int, int]:
    """Widened by the piece's own white space. A last space is left, since it goes into the next word's token."""
    before, after = piece[: len(piece) - len(piece.lstrip())], piece[len(piece.rstrip()) :].removesuffix(" ")
    return start - len(before) * text.endswith(before, least, start), end + len(after) * text.startswith(after, end)
