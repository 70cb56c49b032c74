"""The keys by which a message, or a part of one, says how much of it trains."""

import functools
import re
from typing import Any

from fstep.data.encode.spellings.cells import decoded_if_possible
from fstep.data.read.rows import RowError
from fstep.validation.quoting import brief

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
